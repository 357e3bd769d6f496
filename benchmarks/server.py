"""Many streams at once, and memory over many runs: python benchmarks/server.py [STREAMS [RUNS]]

`retinue serve` runs as a child, on SQLite. This process is both its clients and its model, which
speaks Chat Completions. Memory is read from /proc, so it needs Linux.
"""

import asyncio
import json
import os
import re
import resource
import socket
import statistics
import sys
import tempfile
import time
from asyncio.subprocess import PIPE
from pathlib import Path

from aiohttp import ClientSession, ClientTimeout, TCPConnector, web

AGENT = """
from retinue import LlmAgent

async def look_up(order: int) -> str:
    return "shipped"

agent = LlmAgent(name="desk", model="openai:bench", tools=[look_up])
"""
STORED = "run_start agent_start model_end tool_call tool_executed model_end agent_end run_end"


class Model:
    """Calls the tool, then answers in `words` deltas, once `together` runs have got that far."""

    def set(self, *, together, words, pause):
        self.barrier, self.pause = asyncio.Barrier(together), pause
        self.words = [f"word{n} " for n in range(words)]

    async def answer(self, request):
        last = (await request.json())["messages"][-1]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def say(finish=None, **delta):
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            await response.write(b"data: %b\n\n" % json.dumps(chunk).encode())

        if last["role"] == "user":
            call = {"name": "look_up", "arguments": '{"order": 7}'}
            await say("tool_calls", tool_calls=[{"index": 0, "id": "c", "function": call}])
        else:
            await self.barrier.wait()
            for word in self.words:
                await say(content=word)
                await asyncio.sleep(self.pause)
            await say("stop")
        await response.write(b"data: [DONE]\n\n")
        return response


async def stream(http, session, words):
    """One run. Returns how many events came, and fails unless they are all there, in order."""
    body = {"message": "Where is order 7?", "stream": True}
    async with http.post(f"/api/sessions/{session}/runs", json=body) as response:
        response.raise_for_status()
        lines = (await response.read()).split(b"\n")
    *told, result = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
    stored = [(event["seq"], event["kind"]) for event in told if event["seq"]]
    assert stored == list(enumerate(STORED.split(), 1)), stored
    assert [event["text"] for event in told if event["kind"] == "text_delta"] == words
    assert result["status"] == "ok", result
    return len(told)


def mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


async def at_once(http, model, pid, count):
    model.set(together=count, words=200, pause=0.02)
    idle, began = mib(pid, "VmRSS"), time.perf_counter()
    events = await asyncio.gather(*[stream(http, f"c{n}", model.words) for n in range(count)])
    print(
        f"{count} streams at once: {sum(events):,} events, none lost, in "
        f"{time.perf_counter() - began:.1f} s; {idle:.0f} MiB idle, {mib(pid, 'VmHWM'):.0f} at peak"
    )


async def one_after_another(http, model, pid, count):
    model.set(together=1, words=5, pause=0)
    numbers, sizes, times = iter(range(1, count + 1)), [], []

    async def client():
        for n in numbers:
            began = time.perf_counter()
            await stream(http, f"r{n}", model.words)
            times.append(time.perf_counter() - began)
            if not n % (count // 10):
                sizes.append(f"{mib(pid, 'VmRSS'):.1f}")

    began = time.perf_counter()
    await asyncio.gather(*[client() for _ in range(20)])
    print(
        f"{count:,} runs from 20 clients: {count / (time.perf_counter() - began):.0f} a second, "
        f"median {statistics.median(times) * 1000:.0f} ms; MiB at each tenth: {' '.join(sizes)}"
    )


async def measure(work, count, model, model_url):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "desk.py").write_text(AGENT)  # noqa: ASYNC240
        env = {name: value for name, value in os.environ.items() if "RETINUE" not in name}
        env |= {"OPENAI_BASE_URL": model_url, "OPENAI_API_KEY": "none"}
        command = sys.executable, "-m", "retinue", "serve", "desk.py", "--port", "0"
        server = await asyncio.create_subprocess_exec(*command, cwd=folder, env=env, stderr=PIPE)
        try:
            url = re.search(r"http\S+", (await server.stderr.readline()).decode())[0]
            options = {"connector": TCPConnector(limit=0), "timeout": ClientTimeout(total=600)}
            async with ClientSession(url, **options) as http:
                await work(http, model, server.pid, count)
        finally:
            server.terminate()
            print((await server.communicate())[1].decode(), end="")


async def main(streams=500, runs=10_000):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    model, app = Model(), web.Application()
    app.router.add_post("/v1/chat/completions", model.answer)
    await (site := web.AppRunner(app)).setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(site, listener, backlog=2048).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    try:
        await measure(at_once, streams, model, url)
        await measure(one_after_another, runs, model, url)
    finally:
        await site.cleanup()


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
