"""A fork at a step."""

import pytest

from retinue import (
    Allow,
    Answer,
    FunctionAgent,
    FunctionTool,
    Guard,
    InvocationContext,
    LlmAgent,
    Retry,
    Runner,
    SessionError,
)
from retinue.sessions.forks import NO_EFFECT
from retinue.testing import FunctionModel, call
from retinue.tools.toolset import LISTING_STEPS
from tests.sessions.test_transcripts import calls, result, said


@pytest.fixture
async def desk(tmp_path):
    made, runners = [], []

    def pay(ctx: InvocationContext, amount: int) -> str:
        made.append(ctx.idempotency_key)
        return "paid"

    def answer(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("pay", amount=int(last.text[-1]))

    def build(**options):
        agent = LlmAgent("desk", model=FunctionModel(answer), tools=[FunctionTool(pay, **options)])
        runners.append(Runner(agent, session_service=tmp_path / "s.db"))
        return runners[-1], made

    yield build
    for runner in runners:
        await runner.close()


@pytest.mark.parametrize("options", [{}, {"idempotent": True}, {"reconcile": lambda key: Retry()}])
@pytest.mark.parametrize("at", ["0", "0.0", "0.1"])
async def test_it_asks_before_it_repeats_an_effect_under_a_key_of_its_own(desk, at, options):
    runner, made = desk(**options)
    await runner.run("5", session_id="s")
    fork = await runner.fork("s", at=at)
    (pending,) = (await runner.resume(fork)).pending
    assert (pending.tool, len(made)) == ("pay", 1)
    assert "fork" in pending.prompt
    assert (await runner.resume(fork)).pending == [pending]
    assert (await runner.resume(fork, {pending.id: Retry()})).text == "paid"
    assert len(made) == len(set(made)) == 2


async def test_what_came_before_the_step_is_kept_and_not_made_again(desk):
    runner, made = desk()
    await runner.run("5", session_id="s")
    ended = await runner.resume(await runner.fork("s", at="0.2"))
    assert (ended.text, len(made), ended.usage.requests) == ("paid", 1, 2)


async def test_it_has_no_approvals(desk):
    runner, made = desk(requires_approval=True)
    (asked,) = (await runner.run("5", session_id="s")).pending
    await runner.resume("s", {asked.id: Allow()})
    (again,) = (await runner.resume(await runner.fork("s", at="0.1"))).pending
    assert (again.kind, again.id != asked.id, len(made)) == ("approval", True, 1)


async def test_later_turns_and_forks_of_forks_know_the_effects_too(desk):
    runner, made = desk()
    first = await runner.run("5", session_id="s")
    await runner.run("6", session_id="s")
    fork = await runner.fork("s", at=f"{first.run_id}/0.2")
    await runner.resume(fork)
    fork = await runner.fork(fork, at="0.2")
    await runner.resume(fork)
    assert (await runner.run("7", session_id=fork)).status == "ok"
    (pending,) = (await runner.run("6", session_id=fork)).pending
    assert (await runner.resume(fork, {pending.id: Answer("as before")})).text == "as before"
    assert len(made) == 3


async def test_a_branch_that_was_under_way_has_no_approval_and_asks_too():
    made = []

    async def branch(ctx):
        return await ctx.step("send", made.append, await ctx.ask("What?"))

    async def both(ctx):
        await ctx.parallel([branch, branch])
        return "done"

    runner = Runner(FunctionAgent(both))
    asked = (await runner.run("go", session_id="s")).pending
    await runner.resume("s", {item.id: Answer(n) for n, item in enumerate(asked)})
    fork = await runner.fork("s", at="0.0.0")
    asked = (await runner.resume(fork)).pending
    ended = await runner.resume(fork, {item.id: Answer(n) for n, item in enumerate(asked)})
    assert ([item.kind for item in ended.pending], made) == (["in_doubt"] * 2, [0, 1])


async def test_what_a_guard_replaced_stays_replaced(desk, tmp_path):
    plain, made = desk()
    guard = Guard(input=lambda text, ctx: "Pay 6", output=lambda text, ctx: "It is settled.")
    runner = Runner(plain.agent, session_service=plain.session_service, filters=[guard])
    await runner.run("My card is 4111111111111115", session_id="s")
    fork = await runner.fork("s", at="0.2")
    (pending,) = (await runner.resume(fork)).pending
    ended = await runner.resume(fork, {pending.id: Retry()})
    assert (pending.arguments, ended.text, len(set(made))) == ({"amount": 6}, "It is settled.", 2)
    assert "4111" not in await runner.session_service.export_session(session_id=fork)


@pytest.mark.parametrize(("at", "asks"), [("0.0", True), ("0.1", True), ("0.2", False)])
async def test_any_agent_resumes_a_fork_of_an_imported_conversation(desk, at, asks):
    runner, made = desk()
    chat = [said("user", "5"), calls(("a", "pay", '{"amount": 5}')), result("a", "paid")]
    await runner.session_service.import_messages([*chat, said("assistant", "Ok")], session_id="s")
    fork = await runner.fork("s", at=at)
    resumed = await runner.resume(fork)
    assert ([item.kind for item in resumed.pending], made) == (["in_doubt"] * asks, [])
    resumed = await runner.resume(fork, {item.id: Retry() for item in resumed.pending})
    assert (resumed.text, len(made)) == ("paid", asks)
    log = await runner.session_service.read(
        await runner.session_service.require("app", "user", fork)
    )
    assert list(log.events())[-1][1].text == "paid"


async def test_an_unknown_step_is_refused(desk):
    runner, _ = desk()
    await runner.run("5", session_id="s")
    with pytest.raises(SessionError, match="no such step"):
        await runner.fork("s", at="0.9")


def test_listing_tools_is_no_effect():
    assert LISTING_STEPS == NO_EFFECT


async def test_shared_changes_made_before_the_step_count_once():
    async def spend(ctx):
        for amount in 1, 10:
            ctx.state.add("user:spent", amount)
            ctx.state["user:log"] = [*ctx.state.get("user:log", []), amount]
            await ctx.call(FunctionAgent(lambda ctx: "done", name="rest"))

    runner = Runner(FunctionAgent(spend))
    await runner.run("go", session_id="s")
    for at, spent, log in ("0.1", 11, [1, 10]), ("0.0", 21, [1, 10, 10]):
        await runner.resume(await runner.fork("s", at=at))
        state = (await runner.session_service.get_session(session_id="s")).state
        assert (state["user:spent"], state["user:log"]) == (spent, log)
