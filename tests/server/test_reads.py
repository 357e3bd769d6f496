"""How much of the store a request reads, and that reading less changes no answer."""

import random
from collections import Counter
from contextlib import asynccontextmanager
from datetime import datetime

import pytest

from retinue import ChainAgent, FunctionAgent, Runner, SessionService
from retinue.server.a2a import listing
from tests.server.harness import refused
from tests.server.test_users import Bank, data, pause, serving
from tests.support.parts import always


@asynccontextmanager
async def counted(agent, *names, db=None):
    """Users' clients, a runner on their sessions, and counts of the store's reads."""
    service, reads = SessionService(db), Counter()

    def counting(name, read):
        async def call(*args, **options):
            found = await read(*args, **options)
            reads.update({name: 1, f"{name} found": len(found or ())})
            return found

        return call

    for name in "rows", "items":
        setattr(service.store, name, counting(name, getattr(service.store, name)))
    async with serving(agent, *names, session_service=service) as users:
        yield *users, Runner(agent, session_service=service), reads
    await service.close()


async def test_a_stream_reads_no_rows_that_its_own_process_wrote(tmp_path):
    chain = ChainAgent("bank", sub_agents=[always(f"step{n}", f"Step {n}") for n in range(12)])
    async with counted(chain, "dev", db=tmp_path / "s.db") as (dev, _, reads):
        await dev.send("Hi")
        reads.clear()
        live = [event for event in data(await dev.send("Hi", stream=True)) if event.get("seq")]
        assert "Step 11" in (await dev.agui("Hi")).text
        assert reads["rows"] < 12  # Each stream has more commits than that.
    async with counted(chain, "dev", db=tmp_path / "s.db") as (dev, *_):
        stored = data(await dev.get("/api/sessions/s/events", after=live[0]["seq"] - 1))
    assert stored[: len(live)] == live


async def test_a_keyed_message_reads_only_the_new_items_of_the_inbox():
    async with counted(always("bank", "Hi"), "ann") as (ann, _, reads):

        def queue(text, key):
            body = {"message": text, "at": 4e9, "wait": False}
            return ann.request(
                "POST", "/api/sessions/s/runs", json=body, headers={"Idempotency-Key": key}
            )

        ids = [(await queue("Later", str(key))).json()["run_id"] for key in range(20)]
        reads.clear()
        assert (await queue("Later", "3")).json()["run_id"] == ids[3]
        refused(await queue("Something else", "3"), 422, "KeyReused")
        assert reads["items found"] <= 3


async def test_a_reviewers_inbox_rereads_only_what_is_theirs_or_has_changed():
    async with counted(Bank().agent, "own", "junior") as (ann, junior, _, reads):

        async def waiting():
            return [each["id"] for each in (await junior.get("/api/pending")).json()["sessions"]]

        ids = [await pause(ann, "large", f"s{number}") for number in range(6)]
        assert await waiting() == []
        await ann.decide(ids[2], "s2")
        await pause(ann, "small", "s2")
        reads.clear()
        assert (await waiting(), reads["rows"]) == (["s2"], 1)


@pytest.mark.parametrize("remembers", [True, False])
async def test_pages_give_each_task_once_while_sessions_go_on(remembers, monkeypatch):
    monkeypatch.setattr(listing, "SKEW", 0.001)
    rng, agent = random.Random(1), FunctionAgent(lambda ctx: "Hi", name="bank")
    async with counted(agent, "ann") as (ann, runner, reads):

        async def turn():
            result = await runner.run("Hi", session_id=f"s{rng.randrange(60)}", user_id="ann")
            return f"{result.session_id}:{result.run_id}"

        made, seen, token, costs = [await turn() for _ in range(120)], [], "", []
        while token or not seen:
            if not remembers:
                listing._bookmarks.clear()
            reads.clear()
            page = (await ann.rpc("ListTasks", pageSize=5, pageToken=token)).json()["result"]
            seen, token = seen + page["tasks"], page["nextPageToken"]
            costs.append(reads["rows"])
            await turn()
    assert sorted(task["id"] for task in seen if task["id"] in made) == sorted(made)
    stamps = [datetime.fromisoformat(task["status"]["timestamp"]) for task in seen]
    assert stamps == sorted(stamps, reverse=True)
    assert (max(costs[1:]) < 30) == remembers
