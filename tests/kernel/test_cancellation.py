"""G9: every task has an owner."""

import asyncio
import threading

import pytest

from retinue import (
    AgentError,
    ChainAgent,
    FunctionAgent,
    ParallelAgent,
    RunCancelled,
    Runner,
)
from retinue.kernel.engine import threads
from retinue.testing import call
from tests.support.parts import llm, read, results, run, runner_of


def no_task_is_left():
    return asyncio.all_tasks() == {asyncio.current_task()}


class Stuck:
    """A system with a tool that never ends, in a branch beside one that finishes."""

    def __init__(self):
        self.entered, self.stopped = asyncio.Event(), False

        async def wait():
            self.entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.stopped = True

        self.waiter = llm("waiter", call("wait"), "Back", tools=[wait])
        first = llm("first", "One", "Two", output_key="k")
        panel = ParallelAgent("p", sub_agents=[self.waiter, FunctionAgent(lambda ctx: None)])
        self.runner = Runner(ChainAgent("c", sub_agents=[first, panel]))

    async def check_the_next_turn(self):
        assert self.stopped and no_task_is_left()
        session = await self.runner.session_service.get_session(session_id="s")
        assert session.state == {"k": "One"}
        await self.runner.run("Again", session_id="s")
        assert [role for role, _ in read(self.waiter)] == ["user", "assistant", "tool", "user"]
        assert "interrupted" in results(self.waiter)[0]


async def test_cancelling_the_caller_stops_the_tree():
    stuck = Stuck()
    task = asyncio.create_task(stuck.runner.run("Go", session_id="s"))
    await stuck.entered.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await stuck.check_the_next_turn()


async def test_leaving_a_stream_stops_the_tree():
    stuck = Stuck()
    async with stuck.runner.stream("Go", session_id="s") as stream:
        await stuck.entered.wait()
    with pytest.raises(RunCancelled):
        _ = stream.result
    await stuck.check_the_next_turn()


async def test_cancel_ends_the_run_with_its_result_so_far():
    stuck = Stuck()
    task = asyncio.create_task(stuck.runner.run("Go", session_id="s"))
    await stuck.entered.wait()

    assert await stuck.runner.cancel("s")

    with pytest.raises(RunCancelled) as caught:
        await task
    result = caught.value.result
    assert (result.status, [item.kind for item in result.pending]) == ("cancelled", ["in_doubt"])
    await stuck.check_the_next_turn()


async def test_swallowing_a_cancellation_starts_nothing_more():
    entered, after = asyncio.Event(), llm("after", "Too late")

    async def agent(ctx):
        entered.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return await ctx.call(after)

    async with runner_of(agent).stream("Go"):
        await entered.wait()
    assert after.model.requests == [] and no_task_is_left()


@pytest.mark.parametrize("finishes", [True, False])
async def test_a_thread_gets_a_grace_and_is_then_in_doubt(finishes, monkeypatch):
    monkeypatch.setattr(threads, "GRACE", 30 if finishes else 0.01)
    entered, release, paid = threading.Event(), threading.Event(), []

    def pay():
        entered.set()
        release.wait()
        paid.append(1)

    runner = Runner(llm("a", call("pay"), "Done", tools=[pay]))
    async with runner.stream("Go", session_id="s"):
        await asyncio.to_thread(entered.wait)
        if finishes:
            asyncio.get_running_loop().call_later(0.01, release.set)
    result = await runner.resume("s")

    assert [item.kind for item in result.pending] == ([] if finishes else ["in_doubt"])
    assert paid == [1] * finishes
    release.set()


async def test_a_stray_cancellation_is_a_failure_and_not_a_silent_end():
    async def stray(ctx):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    with pytest.raises(AgentError, match="p > stray failed with CancelledError"):
        await run(ParallelAgent("p", sub_agents=[FunctionAgent(stray), llm("b", "Hi")]))


async def test_cancelling_one_reader_of_a_stream_spares_another():
    async def speak(ctx):
        await may_speak.wait()
        return "Hello"

    async def read(stream):
        return [event async for event in stream]

    may_speak = asyncio.Event()
    async with Runner(FunctionAgent(speak)).stream("Hi") as stream:
        await anext(stream)
        first, second = asyncio.create_task(read(stream)), asyncio.create_task(read(stream))
        await asyncio.sleep(0)
        first.cancel()
        may_speak.set()
        assert await second
    assert stream.result.text == "Hello"
