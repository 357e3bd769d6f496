"""Each feature through each interface, at a usual size and ten times that.

    python benchmarks/interfaces.py [CONVERSATIONS.jsonl] [--postgres] [--quick] [--only WORD]

Each line of the file has "messages" in Chat Completions form. With no file, text is made up.
A figure is the median CPU time of this process and its children. Clients run in this process.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
import tracemalloc
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1]))

import httpx

from retinue import (
    FunctionAgent,
    LlmAgent,
    Model,
    ModelResponse,
    RetinueError,
    Runner,
    SessionService,
    Usage,
    testing,
)
from retinue.analysis import diff
from retinue.server import create_app
from retinue.tools import Workspace

PATTERN = r"def +\w+_booking\("
ids = map(str, itertools.count())
rng = random.Random(0)


def read_texts(path):
    """What users, tools and assistants said, by role."""
    texts = {"user": [], "tool": [], "assistant": []}
    if path is None:
        words = ["".join(rng.choices(string.ascii_lowercase, k=2 + n % 7)) for n in range(3000)]
        for role, length in ("user", 20), ("tool", 100), ("assistant", 50):
            texts[role] = [" ".join(rng.choices(words, k=length)) for _ in range(1000)]
        return texts
    for line in filter(str.strip, Path(path).read_text("utf-8-sig").splitlines()):
        for message in json.loads(line)["messages"]:
            if message["role"] in texts and isinstance(message.get("content"), str):
                texts[message["role"]] += [message["content"]] * bool(message["content"].strip())
    if not (texts["user"] and texts["assistant"]):
        sys.exit(f"{path} has no message of a user, or no reply. Give whole conversations.")
    return texts | {"tool": texts["tool"] or texts["assistant"]}


TEXTS = read_texts(None)


def text(role, number):
    return TEXTS[role][number % len(TEXTS[role])]


async def look_up(number: int) -> str:
    """Look up a booking."""
    return text("tool", number)


class Clerk(Model):
    """Calls the tool, then streams a reply. It reports usage, as a hosted model does."""

    async def generate(self, request, ctx):
        turn, usage = len(request.messages) // 4, Usage(1, 1000, 100)
        if request.messages[-1].role != "tool":
            return ModelResponse("", [testing.call("look_up", number=turn)], usage)
        ctx.emit(reply := text("assistant", turn))
        return ModelResponse(reply, (), usage)


desk = LlmAgent(name="desk", tools=[look_up], model=Clerk())


def said():
    return text("user", int(next(ids)))


async def post(at, path, body, **headers):
    response = await at.http.post(path, json=body, headers=headers)
    response.raise_for_status()
    if any(sign in response.text for sign in ('"error":{', "RUN_ERROR", "STATE_FAILED")):
        raise RuntimeError(f"{path} failed: {response.text[-500:]}")


async def get(at, path, **query):
    (await at.http.get(path, params=query)).raise_for_status()


def http_turn(at, stream=False, **headers):
    return post(at, "/api/sessions/s/runs", {"message": said(), "stream": stream}, **headers)


def a2a(at, method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return post(at, "/a2a/desk", body, **{"A2A-Version": "1.0"})


def a2a_turn(at, method):
    message = {"messageId": next(ids), "contextId": "s", "role": "ROLE_USER"}
    return a2a(at, method, message=message | {"parts": [{"text": said()}]})


def agui_turn(at):
    messages = [{"id": next(ids), "role": "user", "content": said()}]
    body = {"threadId": "s", "runId": next(ids), "messages": messages, "state": {}}
    return post(at, "/agui", body | {"tools": [], "context": [], "forwardedProps": {}})


def openai_turn(at, stream):
    """This protocol has no session, so its client would send the history. Here it has none."""
    body = {"model": "desk", "messages": [{"role": "user", "content": said()}], "stream": stream}
    return post(at, "/v1/chat/completions", body)


async def queued_turn(at):
    await (await at.runner.enqueue(said(), session_id="s")).result()


async def cold_result(at):
    await Runner(desk, session_service=SessionService(at.service.store)).result("s")


async def cli(at, *words):
    command = [sys.executable, "-m", "retinue", *words, "--db", at.db]
    await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


async def replay(at):
    report = await asyncio.to_thread(testing.run_multiagent, desk, recording=at.recording)
    report.assert_healthy()


WHOLE = {
    "Export": lambda at: at.service.export_session(session_id="s"),
    "Fork": lambda at: at.service.fork_session(session_id="s"),
    "`diff`": lambda at: asyncio.to_thread(diff, at.export, at.export),
    "Replay": replay,
    "Backtest": lambda at: testing.backtest_async(desk, at.recording),
}
READS = {
    "Latest result, Python": lambda at: at.runner.result("s"),
    "Any result, Python": lambda at: at.runner.result("s", rng.choice(at.runs)),
    "Any result, HTTP": lambda at: get(at, f"/api/sessions/s/runs/{rng.choice(at.runs)}"),
    "First result that a process reads": cold_result,
    "Events after a cursor, HTTP": lambda at: get(at, "/api/sessions/s/events", after=at.last),
    "The whole session, HTTP": lambda at: get(at, "/api/sessions/s"),
    "A run's tree, Studio": lambda at: get(at, "/api/studio/tree", id="s", run=at.runs[-1]),
    "ListTasks of one context, A2A": lambda at: a2a(at, "ListTasks", contextId="s", pageSize=5),
}
TURNS = {
    "Turn, Python": lambda at: at.runner.run(said(), session_id="s"),
    "Turn, Python, queued": queued_turn,
    "Turn, HTTP": http_turn,
    "Turn, HTTP, streamed": partial(http_turn, stream=True),
    "Turn, HTTP, keyed": lambda at: http_turn(at, **{"Idempotency-Key": next(ids)}),
    "Turn, A2A": partial(a2a_turn, method="SendMessage"),
    "Turn, A2A, streamed": partial(a2a_turn, method="SendStreamingMessage"),
    "Turn, AG-UI": agui_turn,
    "Turn, OpenAI": partial(openai_turn, stream=False),
    "Turn, OpenAI, streamed": partial(openai_turn, stream=True),
}
COMMANDS = {"`sessions show`, CLI": lambda at: cli(at, "sessions", "show", "s")}
LISTS = {
    "A page of sessions, HTTP": lambda at: get(at, "/api/sessions", limit=20),
    "A page of a search, HTTP": lambda at: get(at, "/api/sessions", limit=20, query="booking"),
    "A page of sessions, Studio": lambda at: get(at, "/api/studio/sessions", limit=20),
    "An empty inbox, HTTP": lambda at: get(at, "/api/pending", limit=20),
    "A page of ListTasks, A2A": lambda at: a2a(at, "ListTasks", pageSize=20),
}


def cpu():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def timed(work):
    began = cpu()
    await work()
    return (cpu() - began) * 1000


async def peak(work):
    tracemalloc.start()
    try:
        await work()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


async def serve(stack, db):
    runner = await stack.enter_async_context(Runner(desk, session_service=db))
    app = await stack.enter_async_context(create_app(runner, studio=True))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    http = await stack.enter_async_context(client)
    return SimpleNamespace(db=db, runner=runner, service=runner.session_service, http=http)


async def long_session(stack, db, folder, turns):
    at = await serve(stack, db)
    at.runs = [(await at.runner.run(said(), session_id="s")).run_id for _ in range(turns)]
    at.export, at.recording = await at.service.export_session(session_id="s"), folder / next(ids)
    at.recording = at.recording.with_suffix(".jsonl")
    at.recording.write_text(at.export, "utf-8")
    async with at.service.follow(session_id="s") as feed:
        at.last = feed.last
    return at


async def many_sessions(stack, db, folder, count):
    """Every other session ends in a failure."""

    async def down(ctx):
        raise ValueError("The provider is down.")

    async def fail():
        with suppress(RetinueError):
            await failing.run(said())

    at = await serve(stack, db)
    failing = Runner(FunctionAgent(down), session_service=at.service)
    for _ in range(count // 2):
        await asyncio.gather(at.runner.run(f"My booking: {said()}"), fail())
    return at


async def rows(table, places, label, only, *, rounds, measure=timed):
    """Rows and sizes take turns, so that a busy machine slows them all alike."""
    taken = {name: [] for name in table if only.lower() in name.lower()}
    for _ in range(rounds + (rounds > 1)):  # One more, to warm up.
        for name, figures in taken.items():
            figures.append([await measure(partial(table[name], at)) for at in places])
    for name, figures in taken.items():
        usual, large = map(statistics.median, zip(*figures[-rounds:], strict=True))
        name += ", MiB" * (measure is peak)
        print(f"| {name} | {label} | {usual:.1f} | {large:.1f} | {large / usual:.1f} |", flush=True)


def source_tree(root, mib):
    """Python's own library, copied until there is that much of it."""
    sources, left = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), mib * 2**20
    for number, source in enumerate(itertools.cycle(sources)):
        (place := root / str(number // len(sources))).mkdir(parents=True, exist_ok=True)
        if (left := left - os.path.getsize(shutil.copy(source, place))) < 0:
            return root


async def search(db, folder, size, only):
    if not (shutil.which("grep") and only.lower() in "fs_grep"):
        return
    places = [source_tree(folder / f"text-{mib}", mib) for mib in (size, size * 10)]

    service = SessionService(db)

    def ours(root):
        asks = testing.FunctionModel(
            lambda request: (
                request.messages[-1].text
                if request.messages[-1].role == "tool"
                else testing.call("fs_grep", pattern=PATTERN)
            )
        )
        agent = LlmAgent(name="a", tools=Workspace(root).tools(), model=asks)
        return Runner(agent, session_service=service).run("Search.")

    async def checked(root):
        if not (found := (await ours(root)).text).startswith("No matches"):
            raise RuntimeError(found)

    def theirs(root):
        return asyncio.to_thread(subprocess.run, ["grep", "-rnE", PATTERN, root])

    table = {"`fs_grep`": checked, "`grep -rnE`, for scale": theirs}
    await rows(table, places, f"{size} MiB", "", rounds=3)
    await service.close()


async def main(options):
    turns, sessions, mib = (3, 4, 1) if options.quick else (options.turns, 200, 10)
    rounds, only = 2 if options.quick else 9, options.only
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.postgres:
            from tests.postgres.server import Postgres

            new_db = stack.enter_context(Postgres()).database
        else:
            new_db = (str(folder / f"{n}.db") for n in ids).__next__

        async def both(make, size, *tables):
            wanted = any(only.lower() in name.lower() for table in tables for name in table)
            return [await make(stack, new_db(), folder, n) for n in (size, size * 10) if wanted]

        print("| Work | n | ms at n | At ten times n | Times |\n| --- | --- | --- | --- | --- |")
        await search(new_db(), folder, mib, only)
        places = await both(long_session, turns, READS, WHOLE, COMMANDS, TURNS)
        label = f"{turns} turns"
        await rows(READS, places, label, only, rounds=rounds)
        if not options.quick:
            await rows(COMMANDS, places, label, only, rounds=1)
        await rows(WHOLE, places, label, only, rounds=1)
        if options.memory:
            await rows(WHOLE, places, label, only, rounds=1, measure=peak)
        await rows(TURNS, places, label, only, rounds=rounds)
        places = await both(many_sessions, sessions, LISTS)
        await rows(LISTS, places, f"{sessions} sessions", only, rounds=min(rounds, 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("conversations", nargs="?")
    parser.add_argument("--postgres", action="store_true", help="start a server, and use it")
    parser.add_argument("--quick", action="store_true", help="only show that the rows work")
    parser.add_argument("--memory", action="store_true", help="add peaks of memory, slowly")
    parser.add_argument("--turns", type=int, default=100, help="the usual length of a session")
    parser.add_argument("--only", default="", metavar="WORD", help="the rows that name it")
    options = parser.parse_args()
    TEXTS = read_texts(options.conversations)
    asyncio.run(main(options))
