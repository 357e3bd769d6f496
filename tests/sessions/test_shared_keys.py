"""`user:`, `app:` and `temp:` keys: no write is lost, and no session holds more than it must."""

import asyncio
import operator
import subprocess
from contextlib import suppress

import pytest

from retinue import AgentError, Answer, FunctionAgent, Runner, SessionService, StateConflict
from tests.sessions.tally import survive_kills


def paused_after(change, service):
    """A runner whose agent makes `change` on the message "Go", and then waits for a person."""

    async def agent(ctx):
        if ctx.message == "Go":
            change(ctx.state)
            await ctx.ask("Sure?")

    return Runner(FunctionAgent(agent), session_service=service)


async def finish(runner, paused):
    return await runner.resume(paused.session_id, {paused.pending[0].id: Answer("yes")})


async def meanwhile(change, service):
    runner = paused_after(change, service)
    await finish(runner, await runner.run("Go"))


async def shared(service):
    return (await service.create_session()).state


def put(value):
    return lambda state: state.update({"user:k": value})


def append(item):
    return lambda state: state["user:k"].append(item)


def tick(number):
    return lambda state: state["user:k"][number].update(done=True)


def add(amount):
    return lambda state: state.add("user:k", amount)


def spend(state):
    state["user:k"] -= 1


def delete(state):
    del state["user:k"]


A, B = {"id": "a"}, {"id": "b"}


@pytest.mark.parametrize(
    ("given", "older", "newer", "expected"),
    [
        ([A], append(1), [append(2), append(3)], [A, 2, 3, 1]),
        ([A, B], tick(0), [tick(1)], [A | {"done": True}, B | {"done": True}]),
        ([A, B], append(1), [lambda state: state["user:k"].pop(0)], [B, 1]),
        (10, add(1), [add(2), spend], 12),
        ([A], append(1), [put([])], [1]),
        (10, add(1), [put(0)], 1),
        (10, spend, [put(10)], 9),
        ("a", put("old"), [put("new")], "new"),
        ("a", put("old"), [delete], None),
        ("a", delete, [put("new")], "new"),
        (10, put(0), [add(1)], 11),
    ],
)
async def test_changes_merge_and_an_older_write_never_replaces_a_newer(
    service, given, older, newer, expected
):
    await service.create_session(state={"user:k": given})
    runner = paused_after(older, service)
    paused = await runner.run("Go")
    for change in newer:
        await meanwhile(change, service)
    await finish(runner, paused)
    assert (await shared(service)).get("user:k") == expected


@pytest.mark.parametrize(
    ("given", "older", "newer"),
    [
        (10, spend, [spend]),
        ([A], tick(0), [delete]),
        ([A], tick(0), [put([B])]),
        ([A], tick(0), [lambda state: state["user:k"].pop(), append(B)]),
        (10, add(1), [put("text")]),
    ],
)
async def test_a_run_that_loses_a_conflict_fails_and_publishes_nothing(
    service, given, older, newer
):
    await service.create_session(state={"user:k": given})
    runner = paused_after(lambda state: (state.add("app:spent", 1), older(state)), service)
    paused = await runner.run("Go", session_id="s")
    for change in newer:
        await meanwhile(change, service)
    before = await shared(service)
    for attempt in finish(runner, paused), runner.resume("s"):
        with pytest.raises(StateConflict, match=r"'user:k'.*state\.add.*reducers=.*new message"):
            await attempt
        session = await service.get_session(session_id="s")
        assert (session.status, session.state) == ("failed", before)
    assert (await runner.run("Hello", session_id="s")).state == await shared(service) == before


@pytest.mark.parametrize("ending", ["resume", "cancel", "message"])
async def test_a_failed_runs_write_counts_from_when_it_was_first_made(service, ending):
    failures = [ValueError("down")]

    async def agent(ctx):
        if ctx.message == "Go":
            ctx.state.update({"user:k": "old", "user:other": "kept"})
            ctx.state.add("user:tries", 1)
            if failures:
                raise failures.pop()

    runner = Runner(FunctionAgent(agent), session_service=service)
    with pytest.raises(AgentError):
        await runner.run("Go", session_id="s")
    await service.create_session(state={"user:k": "new"})
    await (
        runner.run("Hello", session_id="s") if ending == "message" else getattr(runner, ending)("s")
    )
    await runner.run("Hello", session_id="s")
    assert await shared(service) == {"user:k": "new", "user:other": "kept", "user:tries": 1}


@pytest.mark.parametrize("ending", ["message", "queued", "cancel", "live cancel"])
async def test_closing_a_run_never_drops_a_change_in_silence(service, ending):
    began = asyncio.Event()

    async def agent(ctx):
        if ctx.message != "Go":
            return "Hello"
        spend(ctx.state)
        ctx.state["user:other"] = "kept"
        began.set()
        await ctx.step("hang", asyncio.sleep, 60, idempotent=True)

    async with Runner(FunctionAgent(agent), session_service=service) as runner:
        await service.create_session(state={"user:k": 10})
        job = await runner.submit("Go", session_id="s")
        await began.wait()
        if ending != "live cancel":
            await job.stop()
        await meanwhile(add(5), service)
        if "cancel" in ending:
            assert await runner.cancel("s")
            (warning,) = (await runner.result("s")).warnings
            assert "without its changes to 'user:k'" in warning
        else:
            send = runner.submit if ending == "message" else runner.enqueue
            answered = await (await send("Hi", session_id="s")).result()
            assert answered.text == "Hello"
            assert "without its changes to 'user:k'" in answered.warnings[0]
        result = await runner.run("Hi", session_id="s")
    assert result.state == {"user:k": 15, "user:other": "kept"}


async def test_concurrent_runs_lose_no_update(service):
    async def vote(ctx):
        ctx.state["app:votes"] = 1

    async def agent(ctx):
        ctx.state.setdefault("user:seen", {})[ctx.run_id] = True
        await ctx.parallel([vote, vote], reducers={"app:votes": operator.add})
        if ctx.message == "Spend":
            spend(ctx.state)

    async def attempt(message):
        with suppress(StateConflict):
            return (await runner.run(message)).status == "ok"

    runner = Runner(FunctionAgent(agent), session_service=service)
    await service.create_session(state={"user:k": 100})
    ended = await asyncio.gather(*map(attempt, ["Vote"] * 20 + ["Spend"] * 10))
    state, spent = await shared(service), ended[20:].count(True)
    assert all(ended[:20]) and spent
    assert (state["user:k"], state["app:votes"]) == (100 - spent, 2 * (20 + spent))
    assert len(state["user:seen"]) == 20 + spent


async def test_replay_sees_the_shared_keys_that_the_first_attempt_saw(service):
    seen = []
    runner = paused_after(lambda s: seen.append((s["user:k"], s.get("app:new"), list(s))), service)
    await service.create_session(state={"user:k": 1})
    paused = await runner.run("Go")
    await service.create_session(state={"user:k": 2, "app:new": 2, "app:newer": 2})
    await finish(runner, paused)
    assert seen == [(1, None, ["user:k"])] * 2


@pytest.mark.parametrize("use", [list, len, repr, delete, put("other")])
async def test_a_session_holds_no_shared_value_that_it_did_not_read(service, use):
    await service.create_session(state={"user:k": "X1234567"})
    runner = paused_after(use, service)
    paused = await runner.run("Go", session_id="s")
    await finish(runner, paused)
    assert paused.state == (await service.get_session(session_id="s")).state
    assert "X1234567" not in await service.export_session(session_id="s")


SECRET = "a secret that is long enough to be referred to"


@pytest.mark.parametrize("ending", ["resume", "cancel", "message"])
async def test_temp_values_last_until_their_run_ends_and_are_then_in_no_file(
    open_store, path, ending
):
    async def note(ctx):
        ctx.state["temp:all"] = [ctx.state["temp:otp"]]

    async def agent(ctx):
        if ctx.message == "Go":
            ctx.state.setdefault("temp:list", []).append({1: ctx.state["temp:otp"]})
            await ctx.parallel([note, note], reducers={"temp:all": operator.add})
            if ending == "message":
                raise ValueError("down")
            await ctx.ask("Sure?")
            assert ctx.state["temp:all"] == [SECRET, SECRET] == [ctx.state["temp:list"][0][1]] * 2
        return "a reply that is long enough to be referred to"

    async with Runner(FunctionAgent(agent), session_service=open_store()) as first:
        with suppress(AgentError):
            paused = await first.run("Go", session_id="s", state={"temp:otp": SECRET})
    async with Runner(FunctionAgent(agent), session_service=open_store()) as runner:
        if ending == "message":
            await runner.run("Hello", session_id="s", state={"temp:otp": SECRET})
        else:
            await (finish(runner, paused) if ending == "resume" else runner.cancel("s"))
        assert SECRET not in await runner.session_service.export_session(session_id="s")
        assert subprocess.run(["/bin/grep", "-rq", SECRET, path.parent]).returncode == 1
        assert (await runner.run("Hello", session_id="s")).state == {}


async def test_processes_that_are_killed_at_random_count_exactly(path, spawn):
    await survive_kills(SessionService(path), lambda *args: spawn("tally", path, *args))
