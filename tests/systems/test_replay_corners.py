"""Corners in which a resumed run could part from the live one, each as small as it can be."""

import asyncio
import operator

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Answer,
    ChainAgent,
    Denied,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ParallelAgent,
    Runner,
    StateError,
)
from retinue.sessions.memory import MemoryStore
from retinue.testing import ScriptedModel, call
from tests.systems.trees import Verdict


async def live_and_replayed(code, store=None):
    """What `code(ctx)` gives before a pause, and again after it."""
    seen = []

    async def root(ctx):
        seen.append(await code(ctx))
        await ctx.ask("Go on?")

    runner = Runner(FunctionAgent(root), session_service=store)
    paused = await runner.run("Hello", session_id="s")
    assert (await runner.resume("s", {paused.pending[0].id: Answer("Yes")})).status == "ok"
    return seen


def writer(name, key, value):
    async def write(ctx):
        ctx.state[key] = value

    return FunctionAgent(write, name=name)


async def test_a_typed_agent_may_run_tools_at_once():
    look = FunctionTool(lambda: "seen", name="look", read_only=True)
    model = ScriptedModel([[call("look"), call("look")], call("final_answer", tag="a", score=1)])
    agent = LlmAgent("judge", model=model, tools=[look], output_schema=Verdict)
    assert (await Runner(agent).run("Hello")).output == Verdict(tag="a", score=1)


@pytest.mark.parametrize("width", [None, 1])
async def test_a_parallel_that_its_caller_timed_out_replays_as_timed_out(width):
    started = []

    async def code(ctx):
        async def quick(ctx):
            ctx.state["quick"] = True

        async def stuck(ctx):
            clock.reschedule(0)
            await asyncio.Event().wait()

        async def last(ctx):
            started.append("last")
            await asyncio.Event().wait()

        try:
            async with asyncio.timeout(None) as clock:
                await ctx.parallel([quick, stuck, last], max_concurrency=width)
        except TimeoutError:
            return "late", dict(ctx.state)

    async with asyncio.timeout(30):
        assert await live_and_replayed(code) == [("late", {"quick": True})] * 2
    assert started == ([] if width else ["last"])


async def test_a_step_that_timed_out_while_it_was_stored_replays_as_timed_out():
    gave_up = asyncio.Event()

    class Stalling(MemoryStore):
        in_process = False

        async def append(self, lease, batch):
            if any(b"step quick" in row for row in batch.rows):
                await gave_up.wait()
            await super().append(lease, batch)

    async def code(ctx):
        async def quick():
            clock.reschedule(0)

        try:
            async with asyncio.timeout(None) as clock:
                await ctx.step("quick", quick, idempotent=True)
        except TimeoutError:
            gave_up.set()
            return "late"

    assert await live_and_replayed(code, Stalling()) == ["late", "late"]


async def test_the_actions_of_a_failed_step_are_replayed():
    async def code(ctx):
        async def escalate_and_fail():
            ctx.actions.escalate = True
            raise ValueError

        with pytest.raises(AgentError):
            await ctx.step("try", escalate_and_fail)
        return ctx.actions.escalate

    assert await live_and_replayed(code) == [True, True]


async def test_a_denial_that_a_step_raises_has_one_type_live_and_replayed():
    async def code(ctx):
        async def refuse():
            raise Denied("No.")

        with pytest.raises(AgentError) as caught:
            await ctx.step("refuse", refuse)
        return type(caught.value)

    assert await live_and_replayed(code) == [Denied, Denied]


async def test_a_reduced_key_has_one_place_in_the_state_live_and_replayed():
    branches = [writer("a", "notes", ["a"]), writer("b", "other", 1)]
    both = ParallelAgent("both", sub_agents=branches, reducers={"notes": operator.add})

    async def code(ctx):
        await ctx.call(both)
        return list(ctx.state)

    assert await live_and_replayed(code) == [["other", "notes"]] * 2


async def test_a_reducer_that_fails_in_a_merge_ends_the_run_and_can_be_mended():
    def runner(reducer, answers):
        branches = [writer("a", "notes", ["a"]), writer("b", "notes", "b")]
        both = ParallelAgent("both", sub_agents=branches, reducers={"notes": reducer})
        boss = LlmAgent("boss", model=ScriptedModel(answers), tools=[AgentTool(both)])
        return Runner(boss, session_service=store)

    store = MemoryStore()
    with pytest.raises(StateError, match="reducer of 'notes' failed with TypeError") as caught:
        await runner(operator.add, [call("both", request="Go"), "Done"]).run("Hi", session_id="s")
    assert isinstance(caught.value.__cause__, TypeError)
    result = await runner(lambda notes, new: [*notes, *new], ["Done"]).resume("s")
    assert result.state == {"notes": ["a", "b"]}


async def test_a_question_is_void_once_its_agent_has_failed_and_that_was_handled():
    attempts = []

    async def flaky(ctx):
        attempts.append(1)
        if len(attempts) > 1:
            raise ConnectionError
        await ctx.ask("First?")

    async def root(ctx):
        with pytest.raises(AgentError):
            await ctx.call("flaky")
        await ctx.ask("Second?")

    runner = Runner(FunctionAgent(root, sub_agents=[FunctionAgent(flaky)]))
    await runner.run("Hello", session_id="s")
    assert [item.prompt for item in (await runner.resume("s")).pending] == ["Second?"]


async def test_leaving_a_resume_early_keeps_the_state_of_finished_work():
    async def ask(ctx):
        ctx.state["asking"] = True
        await ctx.ask("Go on?")

    steps = [writer("first", "done", True), FunctionAgent(ask)]
    runner = Runner(ChainAgent("chain", sub_agents=steps))
    await runner.run("Hello", session_id="s")
    async with runner.resume_stream("s") as run:
        await anext(run)
    session = await runner.session_service.get_session(session_id="s")
    assert (session.status, session.state) == ("interrupted", {"done": True, "asking": True})
