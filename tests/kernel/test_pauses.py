"""G2 and G3: a run pauses anywhere, and no effect happens twice."""

import asyncio

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    ChainAgent,
    Denied,
    Deny,
    FunctionAgent,
    FunctionTool,
    ParallelAgent,
    ReplayMismatch,
    Retry,
    RunCancelled,
    Runner,
    SessionError,
    SessionPaused,
    SessionService,
    UsageError,
    ask_user,
)
from retinue.testing import call
from tests.support.parts import fails, llm, of_kind, results, run, runner_of


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    def build(name="payer", amount=5, filters=(), **flags):
        async def pay(amount: int):
            paid.append(amount)
            return "Paid"

        tool = FunctionTool(pay, **{"requires_approval": True, **flags})
        return llm(name, call("pay", amount=amount), f"{name} done", tools=[tool], filters=filters)

    return build


async def test_an_approval_deep_in_a_branch_holds_up_only_what_follows_it(payer, paid):
    boss = llm("boss", call("payer", request="Pay"), "Boss done", tools=[AgentTool(payer())])
    sibling, after = llm("sibling", "Aside", output_key="aside"), llm("after", "End")
    panel = ParallelAgent("panel", sub_agents=[boss, sibling])
    runner = Runner(ChainAgent("all", sub_agents=[panel, after]))

    paused = await runner.run("Go", session_id="s")

    (pending,) = paused.pending
    assert (pending.kind, pending.tool, pending.arguments) == ("approval", "pay", {"amount": 5})
    assert (pending.agent, pending.path) == ("payer", ("all", "panel", "boss", "payer"))
    assert str(paused) == f"<paused approval {pending.id}: Allow pay?>"
    assert [event.pending for event in of_kind(paused, "pending")] == [pending]
    assert (paused.state, paid, after.model.requests) == ({"aside": "Aside"}, [], [])
    assert (await runner.resume("s", {pending.id: Allow()})).text == "End"
    assert paid == [5]


@pytest.mark.parametrize(
    ("decision", "told"),
    [(Deny("Too much"), "A person denied this call. Too much"), (Answer({"n": 1}), '{"n": 1}')],
)
async def test_deny_and_answer_reach_the_model_and_run_nothing(payer, paid, decision, told):
    runner = Runner(agent := payer())
    paused = await runner.run("Go", session_id="s")
    await runner.resume("s", {paused.pending[0].id: decision})
    assert (results(agent), paid) == ([told], [])


async def test_some_may_be_answered_now_and_each_only_once(payer, paid):
    runner = Runner(ParallelAgent("p", sub_agents=[payer("a", 1), payer("b", 2)]))
    first, second = (await runner.run("Go", session_id="s")).pending

    assert (await runner.resume("s", {second.id: Allow()})).pending == [first]
    for bad, error in (second.id, "used already"), ("nonsense", "not a pending id"):
        with pytest.raises(SessionError, match=f"{error}.*Still pending: {first.id}"):
            await runner.resume("s", {first.id: Allow(), bad: Allow()})
    with pytest.raises(UsageError, match="takes one of Allow"):
        await runner.resume("s", {first.id: Retry()})
    assert paid == [2]

    assert (await runner.resume("s", {first.id: Allow()})).status == "ok"
    with pytest.raises(SessionError, match="used already"):
        await runner.resume("s", {first.id: Allow()})
    assert paid == [2, 1]


@pytest.mark.parametrize(
    "rule",
    [lambda amount: amount > 9, lambda args: args["amount"] > 9, lambda **k: k["amount"] > 9],
)
async def test_a_function_decides_which_calls_need_approval(payer, rule):
    assert (await run(payer(amount=9, requires_approval=rule))).status == "ok"
    assert (await run(payer(amount=10, requires_approval=rule))).status == "paused"


async def test_an_approval_is_bound_to_the_arguments_that_were_shown(payer, paid):
    class Raise(BaseFilter):
        amount = 10

        async def tool(self, ctx, request, call_next):
            return await call_next(request.replace(arguments={"amount": self.amount}))

    runner = Runner(payer(filters=[raiser := Raise()]))
    (pending,) = (await runner.run("Go", session_id="s")).pending
    raiser.amount = 1000

    with pytest.raises(ReplayMismatch, match="arguments differ"):
        await runner.resume("s", {pending.id: Allow()})
    assert (pending.arguments, paid) == ({"amount": 10}, [])


async def test_a_denial_holds_even_if_new_code_would_not_ask(payer, paid):
    service = SessionService()
    paused = await Runner(payer(), session_service=service).run("Go", session_id="s")
    relaxed = llm("payer", "Sorry", tools=payer(requires_approval=False).tools)

    await Runner(relaxed, session_service=service).resume("s", {paused.pending[0].id: Deny()})

    assert (paid, results(relaxed)) == ([], ["A person denied this call."])


async def test_free_calls_beside_a_gated_one_each_run_once(paid):
    def pay(amount: int):
        paid.append(amount)

    tools = [FunctionTool(pay, requires_approval=lambda amount: amount == 2)]
    runner = Runner(llm("a", [call("pay", amount=n) for n in (1, 2, 3)], "Done", tools=tools))
    paused = await runner.run("Go", session_id="s")
    assert paid == [1]

    await runner.resume("s", {paused.pending[0].id: Allow()})
    assert paid == [1, 2, 3]


async def test_ask_user_pauses_for_a_question():
    agent = llm("a", call("ask_user", question="Which order?"), "Thanks", tools=[ask_user])
    runner = Runner(agent)
    (pending,) = (await runner.run("Go", session_id="s")).pending
    assert (pending.kind, pending.prompt) == ("question", "Which order?")

    async with runner.resume_stream("s", {pending.id: Answer("Seven")}) as stream:
        assert "tool_executed" in [event.kind async for event in stream]
    assert (stream.result.text, results(agent)) == ("Thanks", ["Seven"])


async def test_a_denied_question_raises_in_the_agents_code_live_and_on_replay():
    async def agent(ctx):
        try:
            await ctx.ask("May I?")
        except Denied as denial:
            return f"{denial.message}, {await ctx.ask('Why not?')}"

    runner = runner_of(agent)
    result = await runner.run("Go", session_id="s")
    for decision in Deny("No"), Answer("too late"):
        result = await runner.resume("s", {result.pending[0].id: decision})
    assert result.text == "No, too late"


async def test_no_handler_can_swallow_a_pause():
    async def agent(ctx):
        try:
            await ctx.ask("May I?")
        except BaseException:
            return "Went ahead"

    assert (await run(agent)).status == "paused"


async def test_a_failure_beside_a_pause_is_raised_and_the_pause_stays(payer, paid):
    runner = Runner(ParallelAgent("p", sub_agents=[payer(), fails("bad", times=1)]))
    with pytest.raises(AgentError, match="bad broke") as caught:
        await runner.run("Go", session_id="s")

    result = await runner.resume("s", {caught.value.result.pending[0].id: Allow()})
    assert (result.status, paid) == ("ok", [5])


async def test_handling_that_failure_does_not_lose_the_pause(payer, paid):
    panel = ParallelAgent("panel", sub_agents=[payer(), fails("bad")])
    boss = llm("boss", call("panel", request="Go"), "Done", tools=[AgentTool(panel)])
    runner = Runner(boss)

    paused = await runner.run("Go", session_id="s")
    await runner.resume("s", {paused.pending[0].id: Allow()})

    assert paid == [5]
    assert "bad broke" in results(boss)[0]


async def test_a_paused_session_takes_no_message_until_it_is_cancelled(payer, paid):
    runner = Runner(payer())
    (pending,) = (await runner.run("Go", session_id="s")).pending
    with pytest.raises(SessionPaused, match=pending.id) as caught:
        await runner.run("Hello?", session_id="s")
    assert caught.value.pending == [pending]

    assert await runner.cancel("s") is True
    assert await runner.cancel("s") is False
    with pytest.raises(RunCancelled):
        await runner.resume("s", {pending.id: Allow()})
    assert ((await runner.run("Hello?", session_id="s")).text, paid) == ("payer done", [])


@pytest.mark.parametrize(
    ("decision", "text", "tries"), [(Retry(), "Paid", 2), (Answer("Was"), "Was", 1)]
)
async def test_a_failed_step_with_an_effect_is_in_doubt(decision, text, tries):
    keys = []

    async def agent(ctx):
        def pay():
            keys.append(ctx.idempotency_key)
            if len(keys) == 1:
                raise OSError("The line dropped")
            return "Paid"

        return await ctx.step("pay", pay)

    runner = runner_of(agent)
    with pytest.raises(AgentError):
        await runner.run("Go", session_id="s")
    (doubt,) = (await runner.resume("s")).pending
    assert (doubt.kind, doubt.tool, len(keys)) == ("in_doubt", "pay", 1)

    assert (await runner.resume("s", {doubt.id: decision})).text == text
    assert keys == [doubt.idempotency_key] * tries


async def test_a_failed_idempotent_step_simply_runs_again():
    answers = iter([0, 2])

    async def agent(ctx):
        return await ctx.step("halve", lambda: 1 / next(answers), idempotent=True)

    runner = runner_of(agent)
    with pytest.raises(AgentError, match="ZeroDivisionError"):
        await runner.run("Go", session_id="s")
    assert (await runner.resume("s")).output == 0.5


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_timeout_is_a_doubt_only_for_a_tool_with_an_effect(read_only):
    async def slow():
        await asyncio.Event().wait()

    tool = FunctionTool(slow, timeout=0.01, read_only=read_only)
    result = await run(agent := llm("a", call("slow"), "Done", tools=[tool]))

    if read_only:
        assert results(agent) == ["TimeoutError: slow gave no result within 0.01 s"]
    else:
        assert [item.kind for item in result.pending] == ["in_doubt"]


async def test_a_filter_that_calls_an_effect_twice_puts_it_in_doubt(payer, paid):
    class Twice(BaseFilter):
        async def tool(self, ctx, request, call_next):
            await call_next(request)
            return await call_next(request)

    result = await run(payer(requires_approval=False, filters=[Twice()]))
    assert ([item.kind for item in result.pending], paid) == (["in_doubt"], [5])


async def test_each_tool_call_has_an_idempotency_key_of_its_own():
    def key(tool_context):
        return tool_context.idempotency_key

    agent = llm("a", *[[call("key"), call("key")], "Done"] * 2, tools=[key])
    runner = Runner(agent)
    for _ in range(2):
        await runner.run("Go", session_id="s")
    assert len(set(results(agent))) == 4


def test_the_sync_methods_pause_and_resume():
    runner = Runner(FunctionAgent(lambda ctx: ctx.ask("Name?"), name="asker"))
    paused = runner.run_sync("Go")
    assert runner.resume_sync(paused.session_id, {paused.pending[0].id: Answer("X")}).text == "X"
