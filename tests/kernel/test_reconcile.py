"""A doubt that the user's own check can settle needs no person."""

import asyncio
import threading

import pytest

from retinue import Allow, Answer, FunctionAgent, FunctionTool, Retry, Runner
from retinue.testing import call
from tests.kernel.bank import PAY, Bank
from tests.support.parts import llm, results, run


def check_for(decision, keys, is_async=False):
    def check(key):
        keys.append(key)
        if isinstance(decision, Exception):
            raise decision
        return decision

    async def later(key):
        return check(key)

    return later if is_async else check


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("mishap", "script"), [(OSError(), [PAY, PAY]), ("hang", [PAY])])
@pytest.mark.parametrize(
    ("decision", "read", "times"), [(Answer("Found"), "Found", 1), (Retry(), "Paid", 2)]
)
async def test_a_tools_check_settles_a_repeat_and_a_timeout(
    is_async, mishap, script, decision, read, times
):
    bank, asked = Bank(mishap), []
    tool = bank.tool(reconcile=check_for(decision, asked, is_async), timeout=0.05)

    result = await run(agent := llm("a", *script, "Done", tools=[tool]))

    assert (result.text, results(agent)[-1]) == ("Done", read)
    assert bank.keys == asked * times
    assert "pending" not in [event.kind for event in result.events]


@pytest.mark.parametrize(("decision", "text"), [(Answer("Found"), "Found"), (Retry(), "Paid")])
async def test_a_steps_check_is_asked_on_resume_and_only_once(decision, text):
    bank, asked = Bank("hang"), []

    async def desk(ctx):
        paid = await bank.step(ctx, reconcile=check_for(decision, asked))
        await ctx.ask("Anything else?")
        return paid

    runner = Runner(FunctionAgent(desk))
    job = await runner.submit("Go", session_id="s")
    await bank.entered.wait()
    await job.stop()

    (question,) = (await runner.resume("s")).pending
    assert (await runner.resume("s", {question.id: Answer("No")})).text == text
    assert asked == bank.keys[:1]


@pytest.mark.parametrize(
    ("decision", "outcome"), [(Answer("Found"), "Found"), (Retry(), "Timed out"), (None, "")]
)
async def test_it_is_asked_when_the_callers_own_timeout_cuts_a_step(decision, outcome):
    async def desk(ctx):
        try:
            async with asyncio.timeout(0.05):
                return await Bank("hang").step(ctx, reconcile=check_for(decision, []))
        except TimeoutError:
            return "Timed out"

    result = await run(desk)
    assert (result.text, result.status) == (outcome, "ok" if outcome else "paused")


@pytest.mark.parametrize(("decision", "warnings"), [(None, 0), (OSError("Down"), 1), (Allow(), 1)])
async def test_a_check_that_cannot_tell_leaves_it_to_a_person(decision, warnings):
    bank = Bank(OSError())
    result = await run(llm("a", PAY, PAY, tools=[bank.tool(reconcile=check_for(decision, []))]))
    assert ([item.kind for item in result.pending], len(bank.keys)) == (["in_doubt"], 1)
    assert len(result.warnings) == warnings


async def test_a_check_does_not_retry_for_ever():
    bank = Bank(*["hang"] * 10)
    tool = bank.tool(reconcile=lambda key: Retry(), timeout=0.02)
    assert ((await run(llm("a", PAY, tools=[tool]))).status, len(bank.keys)) == ("paused", 3)


async def test_a_thread_that_may_yet_act_is_not_retried_on_a_checks_word():
    release, started = threading.Event(), []

    def pay():
        started.append(1)
        release.wait(30)

    tool = FunctionTool(pay, reconcile=lambda key: Retry(), timeout=0.05)
    result = await run(llm("a", call("pay"), tools=[tool]))
    release.set()
    assert (result.status, started) == ("paused", [1])
