"""G1 and G7: a failure is loud, and resuming it repeats nothing that finished."""

import asyncio
import datetime

import pytest

from retinue import (
    AgentError,
    Answer,
    BaseAgent,
    BaseFilter,
    ChainAgent,
    FunctionAgent,
    ParallelAgent,
    ReplayMismatch,
    Runner,
    SessionError,
    SessionService,
)
from retinue.testing import call
from tests.support.parts import always, fails, llm, run, runner_of


async def test_a_custom_agent_needs_only_the_verbs():
    class BestOfTwo(BaseAgent):
        async def run(self, ctx):
            *writers, judge = self.sub_agents
            drafts = await ctx.parallel(writers)
            return await ctx.call(judge, "\n\n".join(d.text for d in drafts))

    judge = llm("judge", "Two wins")
    result = await run(BestOfTwo("best", sub_agents=[llm("a", "One"), llm("b", "Two"), judge]))

    assert (result.text, result.agent) == ("Two wins", "judge")
    assert [m.text for m in judge.model.requests[0].messages] == ["One\n\nTwo"]
    assert [m.text for m in result.messages] == ["Hello", "One", "Two", "Two wins"]


async def test_a_failure_names_its_path_and_keeps_the_run_so_far():
    inner = ChainAgent("inner", sub_agents=[fails("second")])
    agent = ChainAgent("outer", sub_agents=[llm("first", "One", output_key="one"), inner])

    with pytest.raises(AgentError, match="outer > inner > second failed with ValueError") as caught:
        await run(agent)

    error = caught.value
    assert (error.type_name, error.message) == ("ValueError", "second broke")
    assert isinstance(error.__cause__, ValueError)
    assert (error.result.status, error.result.state) == ("failed", {"one": "One"})
    assert [m.text for m in error.result.messages] == ["Hello", "One"]
    assert error.result.usage.requests == 1


async def test_resume_enters_no_finished_model_tool_agent_or_filter():
    entered = []

    class Spy(BaseFilter):
        async def tool(self, ctx, request, call_next):
            entered.append("filter")
            return await call_next(request)

    def pay():
        entered.append("tool")

    first = FunctionAgent(lambda ctx: entered.append("agent"), name="first")
    payer = llm("payer", call("pay"), OSError("down"), "Paid", tools=[pay])
    runner = Runner(ChainAgent("all", sub_agents=[first, payer]), filters=[Spy()])
    with pytest.raises(AgentError, match="down"):
        await runner.run("Pay", session_id="s")

    result = await runner.resume("s")

    assert (result.text, result.usage.requests) == ("Paid", 2)
    assert entered == ["agent", "filter", "tool"]
    assert payer.model.requests[1] == payer.model.requests[2]


async def test_resume_of_a_finished_run_gives_its_result_and_of_none_an_error():
    runner = Runner(llm("a", "Done", output_key="k"))
    first = await runner.run("Go", session_id="s")
    again = await runner.resume("s")
    assert (again.text, again.state, again.run_id) == ("Done", {"k": "Done"}, first.run_id)

    with pytest.raises(SessionError, match="no session 'other'"):
        await runner.resume("other")


async def test_a_handled_failure_replays_as_the_same_error():
    flaky, last, seen = fails("flaky", times=1), fails("last", times=1), []

    async def careful(ctx):
        try:
            await ctx.call(flaky)
        except AgentError as error:
            seen.append((error.type_name, error.message, error.path, error.__cause__ is None))
        return await ctx.call(last)

    runner = runner_of(careful)
    with pytest.raises(AgentError, match="last broke"):
        await runner.run("Go", session_id="s")

    assert (await runner.resume("s")).text == "last works"
    facts = ("ValueError", "flaky broke", ("careful", "flaky"))
    assert seen == [(*facts, False), (*facts, True)]


async def test_only_the_failed_branch_runs_again():
    good = llm("good", "Fine", output_key="good")
    runner = Runner(ParallelAgent("both", sub_agents=[fails("bad", times=1), good]))
    with pytest.raises(AgentError) as caught:
        await runner.run("Go", session_id="s")

    assert caught.value.result.state == {"good": "Fine"}
    assert (await runner.resume("s")).output == {"bad": "bad works", "good": "Fine"}


async def test_a_step_gives_its_json_form_and_replays_all_that_it_did():
    runs, values, last = [], [], fails("last", times=1)

    async def agent(ctx):
        def book(day):
            runs.append(day)
            ctx.state["booked"] = True
            ctx.say("Booked")
            ctx.actions.skip_summarization = True
            return (day, 2)

        values.append(await ctx.step("book", book, datetime.date(2030, 1, 2)))
        values.append(ctx.actions.skip_summarization)
        return await ctx.call(last)

    runner = runner_of(agent)
    with pytest.raises(AgentError):
        await runner.run("Go", session_id="s")
    result = await runner.resume("s")

    assert len(runs) == 1
    assert values == [[datetime.date(2030, 1, 2), 2], True] * 2
    assert result.state == {"booked": True}
    assert [m.text for m in result.messages] == ["Go", "Booked", "last works"]


@pytest.mark.parametrize("change", ["name", "argument", "kind", "less"])
async def test_code_that_asks_for_something_else_is_a_mismatch(change):
    changed = False

    async def agent(ctx):
        try:
            if changed and change == "kind":
                await ctx.ask("Sure?")
            if changed and change == "less":
                return "Nothing to do"
            name = "other" if changed and change == "name" else "pay"
            await ctx.step(name, abs, 2 if changed and change == "argument" else 1)
        except Exception:
            return "Swallowed"
        return await ctx.ask("Go on?")

    runner = runner_of(agent)
    pending = (await runner.run("Go", session_id="s")).pending[0]
    changed = True
    with pytest.raises(ReplayMismatch, match=r"agent: At 0\S* the journal holds `step pay"):
        await runner.resume("s")

    changed = False
    assert (await runner.resume("s", {pending.id: Answer("Yes")})).text == "Yes"


async def test_a_new_instruction_or_model_is_no_mismatch():
    service = SessionService()

    def runner(first, second):
        return Runner(ChainAgent("c", sub_agents=[first, second]), session_service=service)

    with pytest.raises(AgentError):
        await runner(llm("a", "One"), llm("b", OSError())).run("Go", session_id="s")
    result = await runner(llm("a", instruction="New"), llm("b", "Two")).resume("s")

    assert [m.text for m in result.messages] == ["Go", "One", "Two"]


async def test_gather_is_refused_even_where_nothing_waits():
    async def agent(ctx):
        await asyncio.gather(ctx.call(always("a", "A")), ctx.call(always("b", "B")))

    with pytest.raises(AgentError, match=r"Use ctx\.parallel"):
        await run(agent)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_callers_own_timeout_replays_as_a_timeout():
    entered = []

    async def stuck(ctx):
        entered.append(1)
        await asyncio.Event().wait()

    async def agent(ctx):
        try:
            async with asyncio.timeout(0.2):
                await ctx.call(FunctionAgent(stuck))
        except TimeoutError:
            return await ctx.ask("It was too slow. What now?")

    runner = runner_of(agent)
    paused = await runner.run("Go", session_id="s")
    result = await runner.resume("s", {paused.pending[0].id: Answer("Skip it")})

    assert (result.text, entered) == ("Skip it", [1])


async def test_a_new_message_closes_a_failed_run_and_keeps_its_finished_work():
    first = llm("first", "One", "Two", output_key="k")
    runner = Runner(ChainAgent("c", sub_agents=[first, fails("last", times=1)]))
    with pytest.raises(AgentError):
        await runner.run("A", session_id="s")

    result = await runner.run("B", session_id="s")

    assert [m.text for m in result.messages] == ["A", "One", "B", "Two", "last works"]
