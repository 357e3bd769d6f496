"""Sleeps, signals and patches."""

import asyncio
import operator
import time
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from retinue import (
    AgentError,
    Allow,
    Answer,
    FunctionAgent,
    FunctionTool,
    InboxFull,
    InvocationContext,
    Limits,
    ReplayMismatch,
    RunCancelled,
    RunExists,
    SessionBusy,
    SessionError,
    StateError,
    UsageError,
)
from retinue.runner.queued import resume_item
from retinue.sessions import items
from retinue.testing import call
from tests.inbox.parts import DAY, Gate, due, pending_of, reaches, session_of, soon
from tests.support.parts import llm, results, run, runner_of


async def parcel(ctx):
    try:
        return f"came {await ctx.wait_for('delivered', timeout=timedelta(days=3))}"
    except TimeoutError:
        return "refunded"


async def test_a_long_sleep_holds_nothing_and_keeps_its_first_deadline(make, clock):
    steps = []

    async def remind(ctx):
        await ctx.step("before", steps.append, "before")
        await ctx.sleep(clock.now() + timedelta(days=3))
        await ctx.step("after", steps.append, "after")
        return "reminded"

    runner, began = make(remind, limits=Limits(seconds=60)), clock.now().timestamp()
    result = await runner.run("Go", session_id="s")
    (wait,) = result.waits
    assert (result.status, result.pending, wait.kind) == ("waiting", [], "sleep")
    assert wait.until - began == pytest.approx(3 * DAY, abs=60)
    assert (await session_of(runner)).waits == [wait]
    assert await runner.session_service.list_pending(app_name=runner.app_name) == []
    clock.advance(DAY)
    assert (await runner.resume("s")).waits == [wait]
    assert (await runner.advance("s"), await due(runner)) == (wait.until, [])
    clock.advance(2 * DAY + 60)
    assert await due(runner) == ["s"]
    assert [await runner.advance("s") for _ in range(2)] == [None, None]
    assert ((await runner.result("s")).text, steps) == ("reminded", ["before", "after"])


async def test_short_sleeps_are_waited_in_place_and_side_by_side(make, clock):
    woke = []

    def nap(seconds):
        async def branch(ctx):
            await ctx.sleep(seconds)
            woke.append(seconds)
            return ""

        return branch

    async def naps(ctx):
        await ctx.parallel([nap(10), nap(4), nap(7)])
        return "rested"

    began, really = clock.now(), time.monotonic()
    assert (await make(naps).run("Go")).text == "rested"
    skipped = (clock.now() - began).total_seconds() - (time.monotonic() - really)
    assert woke == [4, 7, 10]
    assert 0 < skipped <= 10


async def test_a_short_sleep_takes_real_time_with_no_virtual_clock():
    async def nap(ctx):
        began = time.time()
        await ctx.sleep(0.05)
        await ctx.sleep(-1)
        return str(time.time() - began >= 0.05)

    assert (await run(nap)).text == "True"


async def test_a_signal_wakes_a_run_in_another_process_with_its_types(make, serving):
    sender = make(parcel)
    result = await sender.run("Go", session_id="s")
    assert [(w.kind, w.name, w.agent) for w in result.waits] == [("signal", "delivered", "desk")]
    assert "delivered" in str(result)
    async with serving(make(parcel)):
        await sender.signal("s", "other", 1)
        await sender.signal("s", "delivered", {"fee": Decimal("1.50")})
        session = await reaches(sender, "ok")
    assert (session.messages[-1].text, session.waits) == ("came {'fee': Decimal('1.50')}", [])


async def test_a_timer_fires_under_a_scheduler(make, serving, clock):
    runner = make(parcel)
    await runner.run("Go", session_id="s")
    async with serving(make(parcel)):
        clock.advance(timedelta(days=3, seconds=1))
        assert (await reaches(runner, "ok")).messages[-1].text == "refunded"


async def test_a_signal_after_the_timeout_loses_and_is_kept_for_the_next_wait(make, clock):
    runner = make(parcel)
    await runner.run("Go", session_id="s")
    clock.advance(4 * DAY)
    await runner.signal("s", "delivered", "late")
    assert (await runner.wait("s")).text == "refunded"
    assert (await runner.run("Again", session_id="s")).text == "came late"


async def test_a_signal_before_the_timeout_wins_however_late_the_worker(make, clock):
    runner = make(parcel)
    await runner.run("Go", session_id="s")
    await runner.signal("s", "delivered")
    clock.advance(9 * DAY)
    assert (await runner.wait("s")).text == "came None"


async def test_a_timeout_stays_a_timeout_on_replay(make, clock):
    async def then_ask(ctx):
        return f"{await parcel(ctx)}, {await ctx.ask('And?')}"

    runner = make(then_ask)
    await runner.run("Go", session_id="s")
    (question,) = (await runner.wait("s")).pending
    await runner.signal("s", "delivered")
    assert (await runner.resume("s", {question.id: Answer("yes")})).text == "refunded, yes"


async def test_signals_arrive_in_order_and_each_once(make):
    async def collect(ctx):
        return str([await ctx.wait_for("n") for _ in range(5)])

    runner = make(collect)
    await runner.session_service.create_session(app_name=runner.app_name, session_id="s")
    for n in 0, 1, 1:
        await runner.signal("s", "n", {"n": n, "same": True}, id=f"e{n}")
    assert (await runner.run("Go", session_id="s")).status == "waiting"
    await runner.signal("s", "n", {"same": True, "n": 0}, id="e0")
    await runner.advance("s")
    for name, payload in ("n", "another"), ("m", {"n": 0, "same": True}):
        with pytest.raises(SessionError, match="other content"):
            await runner.signal("s", name, payload, id="e0")
    for _ in range(3):
        await runner.signal("s", "n", 2)
        await runner.advance("s")
    expected = [{"n": 0, "same": True}, {"n": 1, "same": True}, 2, 2, 2]
    assert (await runner.result("s")).text == str(expected)


@pytest.mark.parametrize("one_by_one", [True, False])
async def test_two_branches_that_wait_for_one_name_take_turns(make, one_by_one):
    async def two(ctx):
        return f"{await ctx.wait_for('n')}{await ctx.wait_for('n')}"

    async def both(ctx):
        return " ".join(reply.text for reply in await ctx.parallel([two, two]))

    runner = make(both)
    assert len((await runner.run("Go", session_id="s")).waits) == 2
    for n in range(4):
        await runner.signal("s", "n", n)
        if one_by_one:
            await runner.advance("s")
    assert (await runner.wait("s")).text == "02 13"


async def test_a_wait_in_a_tool_of_a_delegate(make, clock):
    async def cool_off(ctx: InvocationContext):
        """Wait a week."""
        await ctx.sleep(timedelta(weeks=1))
        return "cooled"

    clerk = llm("clerk", call("cool_off"), "done", tools=[FunctionTool(cool_off, reentrant=True)])

    async def boss(ctx):
        return await ctx.call(clerk, "Wait")

    runner = make(FunctionAgent(boss, sub_agents=[clerk]))
    result = await runner.run("Go", session_id="s")
    assert result.waits[0].path == ("boss", "clerk")
    assert ((await runner.wait("s")).text, results(clerk)) == ("done", ["cooled"])


async def test_a_run_that_waits_and_needs_a_person_is_paused_and_its_timers_fire(make, clock):
    fired = []

    async def timer(ctx):
        await ctx.sleep(DAY)
        await ctx.step("fire", fired.append, 1)
        return "fired"

    async def both(ctx):
        return " ".join(r.text for r in await ctx.parallel([timer, lambda c: c.ask("Well?")]))

    runner = make(both)
    result = await runner.run("Go", session_id="s")
    assert (result.status, len(result.pending), len(result.waits)) == ("paused", 1, 1)
    assert ((await runner.wait("s")).status, fired) == ("paused", [])
    clock.advance(DAY + 60)
    later = await runner.wait("s")
    assert (later.status, later.pending, later.waits, fired) == ("paused", result.pending, [], [1])
    assert (await runner.resume("s", {result.pending[0].id: Answer("yes")})).text == "fired yes"


@pytest.mark.parametrize("what", ["signal", "timeout", "decision"])
async def test_a_stopped_branch_goes_on_while_its_sibling_runs(make, what):
    gate, lock, emitted = Gate(), asyncio.Lock(), []

    async def waiter(ctx):
        ctx.state["log"] = ["before"]
        ctx.emit("once")
        async with lock:  # A stopped branch must not keep this.
            if what == "decision":
                await ctx.ask("Well?")
            else:
                try:
                    await ctx.wait_for("go", timeout=0.05 if what == "timeout" else None)
                except TimeoutError:
                    assert what == "timeout"
        ctx.state["log"] = ["after"]
        gate.open()
        return "waiter"

    async def slow(ctx):
        async with lock:
            ctx.state["log"] = ["slow"]
        await ctx.step("slow", gate.hold)
        return "slow"

    async def inner(ctx):
        return (await ctx.parallel([FunctionAgent(waiter)]))[0].text

    async def both(ctx):
        replies = await ctx.parallel([inner, slow], reducers={"log": operator.add})
        return " ".join(reply.text for reply in replies)

    async def first_call():
        async with make(both).stream("Go", session_id="s") as stream:
            emitted.extend([event async for event in stream])
        return stream.result

    running, other = asyncio.create_task(first_call()), make(both)
    await gate.reached()
    if what == "signal":
        await other.signal("s", "go")
    elif what == "decision":
        while not (pending := (await session_of(other)).pending):
            await asyncio.sleep(0.005)
        resumed = await other.resume("s", {pending[0].id: Answer(1)}, request_id="r")
        assert resumed.text == "waiter slow"
    result = await running
    assert (result.text, result.state["log"]) == ("waiter slow", ["before", "after", "slow"])
    assert (await session_of(other)).state == result.state
    assert [event.text for event in emitted if event.kind == "text_delta"] == ["once"]
    ends = [e.status for e in emitted if e.kind == "agent_end" and e.agent == "waiter"]
    starts = [e for e in emitted if e.kind == "agent_start" and e.agent == "waiter"]
    assert (ends[-1], len(starts)) == ("ok", len(ends))
    assert await due(other) == []


async def test_two_people_decide_at_once_and_each_call_starts_without_the_other(make):
    started = asyncio.Barrier(2)

    async def pay(who: str):
        """Pay."""
        await soon(started.wait())
        return who

    calls, tool = (
        [call("pay", who="a"), call("pay", who="b")],
        FunctionTool(pay, requires_approval=True),
    )
    agent = llm("desk", calls, "paid", tools=[tool], parallel_tool_calls=True)
    pending = (await make(agent).run("Go", session_id="s")).pending
    done = await asyncio.gather(*[make(agent).resume("s", {p.id: Allow()}) for p in pending])
    assert ([result.text for result in done], results(agent)) == (["paid"] * 2, ["a", "b"])


@pytest.mark.parametrize("how", ["submit", "stream"])
async def test_every_kind_of_resume_reaches_a_live_run(make, how):
    gate = Gate()

    async def slow(ctx):
        await ctx.step("slow", gate.hold)
        return ""

    asker = FunctionAgent(lambda ctx: ctx.ask("Well?"), name="asker")

    async def both(ctx):
        return (await ctx.parallel([asker, slow]))[0].text

    await make(both).submit("Go", session_id="s")
    await gate.reached()
    other = make(both)
    decisions = {(await pending_of(other)).id: Answer("yes")}
    if how == "submit":
        job = await other.submit_resume("s", decisions, request_id="r")
        with pytest.raises(RunExists):
            await other.submit_resume("s", decisions, request_id="r")
        gate.open()
        assert (await job.result()).text == "yes"
        return
    async with other.resume_stream("s", decisions) as stream:
        async for event in stream:
            if (event.kind, event.agent) == ("agent_end", "asker") and event.status == "ok":
                gate.open()
    assert (stream.result.text, event.kind, event.agent) == ("yes", "agent_end", "desk")


async def test_a_bad_decision_for_a_live_run_is_refused_and_harms_nothing(make):
    gate = Gate()

    async def slow(ctx):
        await ctx.step("slow", gate.hold)
        return ""

    async def both(ctx):
        return (await ctx.parallel([lambda c: c.ask("Well?"), slow]))[0].text

    job, other = await make(both).submit("Go", session_id="s"), make(both)
    await gate.reached()
    question = await pending_of(other)
    with pytest.raises(SessionError, match="not a pending id"):
        await other.resume("s", {"nonsense": Answer("no")})
    with pytest.raises(UsageError, match="takes one of"):
        await other.resume("s", {question.id: Allow()})
    gate.open()
    assert (await job.result()).pending == [question]


async def test_a_waiting_run_refuses_a_direct_message_until_it_is_cancelled(make, clock):
    runner = make(parcel)
    await runner.run("Go", session_id="s")
    with pytest.raises(SessionBusy, match=r"delivered.*enqueue"):
        await runner.run("Hello?", session_id="s")
    assert await runner.cancel("s")
    clock.advance(4 * DAY)
    session = await session_of(runner)
    assert (session.status, session.waits, await due(runner)) == ("cancelled", [], [])
    with pytest.raises(RunCancelled) as raised:
        await runner.wait("s")
    assert raised.value.result.status == "cancelled"
    assert (await runner.run("Hello?", session_id="s")).status == "waiting"


async def test_finally_and_emits_behave_as_for_a_pause(clock):
    cleaned = []

    async def careful(ctx):
        ctx.emit("before")
        try:
            await ctx.sleep(DAY)
        finally:
            ctx.state.add("left", 1)
            await ctx.step("clean", cleaned.append, 1)
        ctx.emit("after")
        return "done"

    def deltas(result):
        return [event.text for event in result.events if event.kind == "text_delta"]

    runner = runner_of(careful)
    first = await runner.run("Go", session_id="s")
    assert (deltas(first), first.state, cleaned) == (["before"], {}, [])
    last = await runner.wait("s")
    assert (deltas(last), last.state, cleaned) == (["after"], {"left": 1}, [1])


async def test_a_timeout_that_nobody_catches_fails_the_run(make, clock):
    runner = make(lambda ctx: ctx.wait_for("never", timeout=DAY))
    await runner.run("Go", session_id="s")
    with pytest.raises(AgentError, match=r"TimeoutError.*never"):
        await runner.wait("s")
    assert await due(runner) == []


async def test_a_wait_that_changed_code_does_not_reach_is_not_due_for_ever(make, clock):
    async def cool_off(ctx: InvocationContext):
        """Wait a day."""
        await ctx.sleep(DAY)

    def desk(**options):
        tool = FunctionTool(cool_off, reentrant=True, **options)
        return make(llm("desk", call("cool_off"), tools=[tool]))

    await desk().run("Go", session_id="s")
    strict = desk(requires_approval=True)
    assert ((await strict.wait("s")).status, await due(strict)) == ("paused", [])


@pytest.mark.parametrize(
    "length", ["1", None, True, float("nan"), float("inf"), timedelta.max, datetime(2030, 1, 1)]
)
async def test_a_length_that_is_no_time_is_refused(length):
    with pytest.raises(AgentError, match=r"UsageError.*aware datetime"):
        await run(FunctionAgent(lambda ctx: ctx.sleep(length), name="nap"))


async def test_what_cannot_be_signalled_is_refused(make, monkeypatch):
    runner = make(parcel)
    with pytest.raises(SessionError, match="no session"):
        await runner.signal("s", "delivered")
    await runner.run("Go", session_id="s")
    with pytest.raises(SessionError, match="does not belong"):
        await runner.signal("s", "delivered", user_id="eve")
    with pytest.raises(UsageError, match="signal"):
        await runner.signal("s", "")
    with pytest.raises(StateError, match="payload"):
        await runner.signal("s", "delivered", object())
    monkeypatch.setattr(items, "MAX_OPEN", 2)
    for n in 1, 2, 2:
        await runner.signal("s", "delivered", n, id=str(n))
    with pytest.raises(InboxFull, match="2 messages and signals"):
        await runner.signal("s", "delivered", 3)
    assert (await runner.wait("s")).text == "came 1"
    await runner.signal("s", "delivered", 3)


async def test_signals_that_nothing_waits_for_are_listed_and_deleted(make, monkeypatch):
    runner = make(parcel)
    sessions, names = runner.session_service, {"app_name": runner.app_name, "session_id": "s"}
    await runner.run("Go", session_id="s")
    monkeypatch.setattr(items, "MAX_OPEN", 3)
    for id, name in enumerate(["typo", "other", "typo"]):
        await runner.signal("s", name, {"at": DAY}, id=str(id))
    with pytest.raises(InboxFull, match="delete_signals"):
        await runner.signal("s", "delivered", "late")
    listed = await sessions.list_signals(**names)
    assert [(s.id, s.name) for s in listed] == [("0", "typo"), ("1", "other"), ("2", "typo")]
    assert listed[0].payload == {"at": DAY}

    assert await sessions.delete_signals("typo", **names) == 2
    await runner.signal("s", "typo", {"at": DAY}, id="0")  # Its id still drops a repeat.
    await runner.signal("s", "delivered", "late")
    assert await sessions.delete_signals(**names) == 1
    assert (await runner.wait("s")).text == "came late"
    assert await sessions.list_signals(**names) == []


async def test_a_patch_is_old_only_for_runs_that_passed_it(make):
    def version(patched):
        async def order(ctx):
            done = []
            await ctx.wait_for("first")
            if patched and ctx.patched("audit"):
                done.append(await ctx.step("audit", lambda: "audit"))
            await ctx.wait_for("second")
            if patched and ctx.patched("audit"):
                done.append(await ctx.step("report", lambda: "report"))
            await ctx.wait_for("third")
            return str(done)

        return make(order)

    old, new = version(False), version(True)
    for session_id in "before", "past":
        await old.run("Go", session_id=session_id)
    await old.signal("past", "first")
    await old.advance("past")
    await new.signal("before", "first")
    for session_id, expected in ("before", "['audit', 'report']"), ("past", "[]"):
        for name in "second", "third":
            await new.signal(session_id, name)
            await new.advance(session_id)
        assert (await new.result(session_id)).text == expected


@pytest.mark.parametrize(
    ("code", "error"),
    [(lambda ctx: ctx.wait_for("arrived"), ReplayMismatch), (lambda ctx: 1 / 0, AgentError)],
)
async def test_a_wait_outlives_a_bad_deploy(make, clock, code, error):
    await make(parcel).run("Go", session_id="s")
    changed = make(code)
    await changed.signal("s", "delivered", "kept")
    with pytest.raises(error):
        await changed.wait("s")
    with pytest.raises(SessionBusy, match="tried again later"):
        await changed.run("Hello", session_id="s")
    await changed.enqueue("Any news?", session_id="s")  # It must not close the run.
    for pause in 60, 120:
        assert await changed.advance("s") - clock.now().timestamp() == pytest.approx(pause, abs=30)
        clock.advance(pause)
    first = (await session_of(changed)).runs[0]
    await make(parcel).advance("s")
    assert (await changed.result("s", first)).text == "came kept"
    assert len((await session_of(changed)).runs) == 2


def refunds(**options):
    paid = []

    def refund(amount: int):
        """Refund."""
        paid.append(amount)

    return FunctionTool(refund, requires_approval=True, **options), paid


async def test_an_expired_approval_is_denied_with_nobody_calling(make, serving, clock):
    tool, paid = refunds(approval_timeout=timedelta(days=1))
    agent = llm("desk", call("refund", amount=5), "sorry", tools=[tool])
    runner = make(agent)
    (item,) = (await runner.run("Go", session_id="s")).pending
    assert await runner.advance("s") == item.expires_at
    async with serving(make(agent)):
        clock.advance(DAY + 60)
        await reaches(runner, "ok")
    assert ("expired" in results(agent)[0], paid) == (True, [])


@pytest.mark.parametrize("how", ["edited", "expired"])
async def test_an_approval_is_settled_while_another_call_runs(make, how):
    gate, (tool, paid) = Gate(), refunds(approval_timeout=0.05 if how == "expired" else None)
    calls = [call("refund", amount=5), call("hold")]
    agent = llm("desk", calls, "done", tools=[tool, gate.hold], parallel_tool_calls=True)
    runner = make(agent)
    job = await runner.submit("Go", session_id="s")
    await gate.reached()
    header = await runner.session_service.require(runner.app_name, "user", "s")
    if how == "edited":
        while not (pending := (await session_of(runner)).pending):
            await asyncio.sleep(0.005)
        decision = resume_item(job.run_id, {pending[0].id: Allow({"amount": 3})}, by="maria")
        await (await make(agent).inbox.send(header, decision)).taken()
    while not (run := (await runner.session_service.read(header)).run()).done.get("0.1"):
        await asyncio.sleep(0.005)
    gate.open()
    result = await job.result()
    (decided,), (asked, _) = run.decided.values(), agent.model.requests[1].messages[1].tool_calls
    expected = ("maria", [3], 3) if how == "edited" else (None, [], 5)
    assert (decided.by, paid, asked.arguments["amount"]) == expected
    assert result.messages == (await session_of(runner)).messages


async def test_a_run_that_is_woken_gets_its_deps_from_the_factory(make, clock):
    async def desk(ctx):
        await ctx.sleep(DAY)
        return ctx.deps

    runner = make(desk, deps_factory=lambda user_id, session_id: f"{user_id} {session_id}")
    for session_id in "st":
        await runner.run("Go", session_id=session_id, deps="gone")
    assert (await runner.wait("s")).text == "user s"
    assert (await runner.wait("t", deps="given")).text == "given"
