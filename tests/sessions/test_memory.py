"""Keeping the memory store bounded."""

import pytest

from retinue import Answer, FunctionAgent, Runner, UsageError
from retinue.sessions import MemoryStore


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


def test_a_bound_is_a_count():
    with pytest.raises(UsageError, match="max_sessions is 0"):
        MemoryStore(max_sessions=0)
