"""An effect whose outcome nobody saw is not repeated unasked."""

import uuid
from contextlib import suppress
from typing import Annotated

import pytest
from pydantic import Field

from retinue import (
    AgentError,
    AgentTool,
    Answer,
    BaseFilter,
    CycleAgent,
    Deny,
    FunctionAgent,
    FunctionTool,
    LimitExceeded,
    Limits,
    ModelError,
    OutcomeUnknown,
    Retry,
    RunCancelled,
    Runner,
    TeamAgent,
    ToolError,
)
from retinue.testing import ScriptedModel, call
from tests.kernel.bank import PAY, Bank
from tests.support.parts import llm, results


@pytest.fixture(params=["memory", "sqlite"])
async def session(request, tmp_path):
    """Runs and resumes one session. On SQLite, each call reads the file anew."""
    memory = Runner(llm("idle")).session_service

    class Session:
        def runner(self, agent, **options):
            store = memory if request.param == "memory" else tmp_path / "s.db"
            return Runner(agent, session_service=store, **options)

        async def run(self, agent, **options):
            async with self.runner(agent, **options) as runner:
                return await runner.run("Go", session_id="s")

        async def decide(self, agent, paused, decision):
            async with self.runner(agent) as runner:
                return await runner.resume("s", {paused.pending[0].id: decision})

    return Session()


def doubts(result):
    return [(item.kind, item.tool, item.idempotency_key) for item in result.pending]


@pytest.mark.parametrize("error", [TimeoutError("Slow"), KeyError("x"), OutcomeUnknown("Lost")])
@pytest.mark.parametrize("again", [PAY, call("pay", euros="80.0", currency="EUR")])
async def test_the_same_call_after_an_error_is_in_doubt(session, error, again):
    bank = Bank(error)
    agent = llm("a", PAY, again, "Done", tools=[bank.tool()])

    paused = await session.run(agent)

    assert doubts(paused) == [("in_doubt", "pay", bank.keys[0])]
    assert str(error).strip("'") in results(agent)[0]
    assert "read_only" in paused.pending[0].prompt and "idempotent" in paused.pending[0].prompt
    assert (await session.decide(agent, paused, Retry())).text == "Done"
    assert bank.keys == [bank.keys[0]] * 2


@pytest.mark.parametrize(
    ("error", "again", "options"),
    [
        (ToolError("No funds"), PAY, {}),
        (TimeoutError(), call("pay", euros=81), {}),
        (TimeoutError(), PAY, {"read_only": True}),
        (None, PAY, {}),
    ],
)
async def test_a_seen_outcome_or_another_call_is_not(session, error, again, options):
    bank = Bank(error)
    result = await session.run(llm("a", PAY, again, "Done", tools=[bank.tool(**options)]))
    assert (result.text, len(set(bank.keys))) == ("Done", 2)


async def test_an_idempotent_tool_is_not_asked_about_and_keeps_its_key(session):
    bank = Bank(TimeoutError(), TimeoutError())
    agent = llm("a", PAY, PAY, "Sorry", PAY, PAY, "Done", tools=[bank.tool(idempotent=True)])
    assert [(await session.run(agent)).text for _ in range(2)] == ["Sorry", "Done"]
    assert bank.keys[:3] == [bank.keys[0]] * 3 and bank.keys[3] != bank.keys[0]


async def test_a_default_that_differs_each_time_does_not_hide_a_repeat(session):
    made = []

    def order(item: str, id: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]):
        made.append(id)
        raise ConnectionError

    agent = llm("a", *[call("order", item="tea")] * 2, tools=[order])
    assert ((await session.run(agent)).status, len(made)) == ("paused", 1)


async def test_an_answer_settles_it_and_a_denial_does_not(session):
    bank = Bank(TimeoutError())
    agent = llm("a", PAY, PAY, PAY, PAY, "Done", tools=[bank.tool()])

    again = await session.decide(agent, await session.run(agent), Deny("Unsure"))
    assert doubts(again) == [("in_doubt", "pay", bank.keys[0])]

    assert (await session.decide(agent, again, Answer("It went through"))).text == "Done"
    assert results(agent)[2:] == ["It went through", "Paid"]
    assert len(set(bank.keys)) == len(bank.keys) == 2


async def test_it_holds_in_the_next_run_and_not_in_the_one_after(session):
    bank = Bank(TimeoutError(), TimeoutError())
    agent = llm("a", PAY, "Sorry", PAY, "Sorry again", "Hello", PAY, "Done", tools=[bank.tool()])
    await session.run(agent)

    paused = await session.run(agent)
    assert doubts(paused) == [("in_doubt", "pay", bank.keys[0])]
    await session.decide(agent, paused, Retry())

    assert [(await session.run(agent)).text for _ in range(2)] == ["Hello", "Done"]


async def test_cancelling_the_question_does_not_make_the_next_call_safe(session):
    bank = Bank(TimeoutError())
    agent = llm("a", PAY, PAY, PAY, tools=[bank.tool()])
    await session.run(agent)
    async with session.runner(agent) as runner:
        await runner.cancel("s")
    assert doubts(await session.run(agent)) == [("in_doubt", "pay", bank.keys[0])]


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
@pytest.mark.parametrize("kind", ["tool", "step"])
async def test_an_effect_that_was_cut_short_is_in_doubt_in_the_next_run(session, how, kind):
    bank = Bank("hang")
    agent = llm("a", PAY, PAY, "Paid", tools=[bank.tool()])
    agent = agent if kind == "tool" else FunctionAgent(bank.step)
    async with session.runner(agent) as runner:
        job = await runner.submit("Go", session_id="s")
        await bank.entered.wait()
        await (job.stop() if how == "interrupt" else runner.cancel("s"))
        stored = await runner.session_service.get_session(session_id="s")
        assert (
            doubts(stored) == doubts(await runner.result("s")) == [("in_doubt", "pay", *bank.keys)]
        )

    paused = await session.run(agent)

    assert doubts(paused) == [("in_doubt", "pay", *bank.keys)]
    assert (await session.decide(agent, paused, Retry())).text == "Paid"
    assert bank.keys == [bank.keys[0]] * 2


@pytest.mark.parametrize(("decision", "status"), [(Retry(), "ok"), (Deny(), "paused")])
async def test_the_doubt_of_a_cancelled_run_can_be_decided_and_runs_nothing(decision, status):
    bank = Bank("hang")
    runner = Runner(FunctionAgent(bank.step))
    await runner.submit("Go", session_id="s")
    await bank.entered.wait()
    await runner.cancel("s")

    (doubt,) = (await runner.result("s")).pending
    decided = await runner.resume("s", {doubt.id: decision})

    assert (decided.status, decided.pending, len(bank.keys)) == ("cancelled", [], 1)
    with pytest.raises(RunCancelled):
        await runner.resume("s")
    assert (await runner.run("Again", session_id="s")).status == status


def as_tool(clerk):
    return llm("boss", *[call("clerk", request="Pay")] * 2, "Done", tools=[AgentTool(clerk)])


def in_team(clerk):
    delegate = call("delegate_to_member", member_name="clerk", task="Pay")
    return TeamAgent("boss", members=[clerk], model=ScriptedModel([delegate, delegate, "Done"]))


@pytest.mark.parametrize("boss_of", [as_tool, in_team])
async def test_a_failed_delegate_says_what_it_completed_and_does_not_repeat_it(session, boss_of):
    bank = Bank()
    boss = boss_of(llm("clerk", PAY, ModelError("Down"), PAY, "Settled", tools=[bank.tool()]))

    paused = await session.run(boss)

    assert 'pay({"euros": 80.0, "currency": "EUR"}) -> Paid' in results(boss)[0]
    assert doubts(paused) == [("in_doubt", "pay", *bank.keys)]
    assert (await session.decide(boss, paused, Answer("Paid"))).text == "Done"
    assert len(bank.keys) == 1


@pytest.mark.parametrize("verb", ["call", "parallel"])
async def test_so_does_one_that_code_delegates_to(session, verb):
    bank, heard = Bank(), []
    clerk = llm("clerk", PAY, ModelError("Down"), PAY, "Settled", tools=[bank.tool()])

    async def boss(ctx):
        for _ in range(2):
            try:
                await (ctx.call(clerk, "Pay") if verb == "call" else ctx.parallel([(clerk, "Pay")]))
            except AgentError as error:
                heard.append((error.message, error.details["completed"]))

    agent = FunctionAgent(boss)
    await session.decide(agent, await session.run(agent), Answer("Paid"))

    assert heard == [("Down", ['pay({"euros": 80.0, "currency": "EUR"}) -> Paid'])] * 2
    assert len(bank.keys) == 1


async def test_an_effect_inside_a_delegation_that_a_limit_ended_is_in_doubt_next_time(session):
    bank = Bank()
    boss = as_tool(llm("clerk", PAY, PAY, tools=[bank.tool()]))
    with pytest.raises(LimitExceeded):
        await session.run(boss, limits=Limits(model_calls=2))
    assert doubts(await session.run(boss)) == [("in_doubt", "pay", *bank.keys)]


async def test_each_of_two_equal_effects_in_a_failed_delegation_is_asked_about(session):
    bank = Bank()
    boss = as_tool(llm("clerk", PAY, PAY, ModelError("Down"), PAY, PAY, tools=[bank.tool()]))
    first = await session.run(boss)
    second = await session.decide(boss, first, Answer("Paid"))
    assert doubts(first) + doubts(second) == [("in_doubt", "pay", key) for key in bank.keys]


@pytest.mark.parametrize("error", [ValueError("Late"), ToolError("Late")])
async def test_a_reentrant_tool_that_fails_after_its_step_does_not_repeat_it(session, error):
    bank = Bank()

    async def checkout(tool_context):
        await bank.step(tool_context)
        raise error

    agent = llm("a", *[call("checkout")] * 2, tools=[FunctionTool(checkout, reentrant=True)])
    assert doubts(await session.run(agent)) == [("in_doubt", "pay", *bank.keys)]
    assert "pay -> Paid" in results(agent)[0]


class Soothing(BaseFilter):
    def __init__(self, outcome):
        self.outcome = outcome

    async def tool(self, ctx, request, call_next):
        with suppress(TimeoutError):
            await call_next(request)
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


@pytest.mark.parametrize(
    ("mishap", "outcome"),
    [
        (TimeoutError(), ToolError("Try again")),
        (TimeoutError(), "Try again"),
        (None, ToolError("")),
    ],
)
async def test_a_filter_that_hides_what_happened_does_not_make_it_seen(session, mishap, outcome):
    bank = Bank(mishap)
    agent = llm("a", PAY, PAY, tools=[bank.tool()], filters=[Soothing(outcome)])
    assert doubts(await session.run(agent)) == [("in_doubt", "pay", *bank.keys)]


async def test_code_that_catches_a_steps_error_may_try_again_under_the_same_key(session):
    bank = Bank(TimeoutError(), TimeoutError())

    async def persistent(ctx):
        while True:
            with suppress(AgentError):
                return await bank.step(ctx)

    agent = FunctionAgent(persistent)
    assert [(await session.run(agent)).text for _ in range(2)] == ["Paid", "Paid"]
    assert bank.keys[:3] == [bank.keys[0]] * 3 and bank.keys[3] != bank.keys[0]


async def test_a_step_whose_error_was_swallowed_is_in_doubt_when_its_agent_runs_again(session):
    bank = Bank(TimeoutError())

    async def careless(ctx):
        with suppress(AgentError):
            await bank.step(ctx)

    cycle = CycleAgent("c", sub_agents=[FunctionAgent(careless)], max_iterations=2)
    assert doubts(await session.run(cycle)) == [("in_doubt", "pay", *bank.keys)]


@pytest.mark.parametrize(("error", "status"), [(ToolError("No"), "ok"), (OSError(), "paused")])
@pytest.mark.parametrize("next_", ["resume", "run"])
async def test_a_step_that_failed_the_run_is_in_doubt_unless_it_said_why(error, status, next_):
    runner = Runner(FunctionAgent(Bank(error).step))
    with pytest.raises(AgentError):
        await runner.run("Go", session_id="s")
    again = runner.resume("s") if next_ == "resume" else runner.run("Go", session_id="s")
    assert (await again).status == status
