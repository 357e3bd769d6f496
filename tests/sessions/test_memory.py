"""Keeping the memory store bounded."""

import pytest

from retinue import AgentError, Answer, FunctionAgent, Runner, UsageError
from retinue.sessions import MemoryStore
from tests.sessions.agents import Gate


async def asks(ctx):
    return await ctx.ask("Sure?") if ctx.message == "Ask" else "Done"


async def test_the_longest_unused_sessions_go_and_unfinished_ones_stay():
    runner = Runner(FunctionAgent(asks), session_service=MemoryStore(max_sessions=3))
    paused = await runner.run("Ask", session_id="waiting")
    for session_id in "a", "b", "a", "c":
        await runner.run("Go", session_id=session_id)
    listed = await runner.session_service.list_sessions()
    assert [header.id for header in listed] == ["a", "c", "waiting"]
    assert (await runner.resume("waiting", {paused.pending[0].id: Answer("Yes")})).text == "Yes"
    assert len((await runner.run("Go", session_id="b")).messages) == 2


async def test_failed_runs_go_too_unless_a_step_is_in_doubt():
    store, gate = MemoryStore(max_sessions=3), Gate()
    job = await Runner(gate.agent, session_service=store).submit("Go", session_id="doubt")
    await gate.reached.wait()
    await job.stop()
    runner = Runner(FunctionAgent(lambda ctx: 1 / 0, name="broken"), session_service=store)
    for number in range(9):
        with pytest.raises(AgentError):
            await runner.run("Go", session_id=f"s{number}")
    assert [header.id for header in await store.headers("app")] == ["doubt", "s7", "s8"]


def test_a_bound_is_a_count():
    with pytest.raises(UsageError, match="max_sessions is 0"):
        MemoryStore(max_sessions=0)
