"""Sessions as an app sees them, in every store."""

import asyncio
from datetime import date, timedelta

import pytest

from retinue import (
    AgentError,
    Answer,
    FunctionAgent,
    Runner,
    SessionError,
    SessionService,
    StateError,
    UsageError,
)
from tests.sessions.agents import Gate, asker, counter


@FunctionAgent
async def failer(ctx):
    raise ValueError("no")


def ids(sessions):
    return [session.id for session in sessions]


async def test_a_created_session_seeds_its_first_run(service):
    made = await service.create_session(session_id="s", state={"count": 4, "on": date(2030, 1, 2)})
    assert (made.status, made.state) == ("new", {"count": 4, "on": date(2030, 1, 2)})
    assert await service.get_session(session_id="s") == made

    result = await Runner(counter, session_service=service).run("Add", session_id="s")
    session = await service.get_session(session_id="s")
    assert (session.status, session.runs, session.state["count"]) == ("ok", [result.run_id], 5)
    assert [message.text for message in session.messages] == ["Add", "5"]


async def test_a_taken_id_or_a_bad_value_stores_nothing(service):
    await service.create_session(session_id="s", state={"a": 1})
    with pytest.raises(SessionError, match="exists already"):
        await service.create_session(session_id="s", state={"a": 2, "app:b": 2})
    with pytest.raises(StateError, match="'lock'"):
        await service.create_session(session_id="t", state={"lock": object()})
    assert ids(await service.list_sessions()) == ["s"]
    assert (await service.get_session(session_id="s")).state == {"a": 1}


async def test_changing_a_session_that_was_read_changes_nothing(service):
    (await service.create_session(session_id="s", state={"cart": [1]})).state["cart"].append(2)
    (await service.get_session(session_id="s")).state["cart"].append(3)
    assert (await service.get_session(session_id="s")).state == {"cart": [1]}


async def test_a_session_belongs_to_its_user(service):
    runner = Runner(asker, session_service=service)
    paused = await runner.run("Hi", session_id="s", user_id="ann")
    as_bob = {"session_id": "s", "user_id": "bob"}
    assert await service.get_session(**as_bob) is None
    assert await service.delete_session(**as_bob) is False
    assert await service.list_sessions(user_id="bob") == []
    assert await service.list_pending(user_id="bob") == []
    for attempt in (
        runner.run("Hi", **as_bob),
        runner.resume(decisions={paused.pending[0].id: Answer("7")}, **as_bob),
        runner.cancel(**as_bob),
        runner.fork(**as_bob),
        service.export_session(**as_bob),
    ):
        with pytest.raises(SessionError, match="does not belong to user 'bob'"):
            await attempt
    assert (await service.get_session(session_id="s", user_id="ann")).pending == paused.pending


async def test_listing_pages_through_one_app(service):
    for number in range(7):
        await service.create_session(session_id=f"s{number}", user_id=f"u{number % 2}")
    await service.create_session(app_name="other")
    pages, after = [], ""
    while page := await service.list_sessions(after=after, limit=3):
        pages.append(ids(page))
        after = page[-1].id
    assert pages == [["s0", "s1", "s2"], ["s3", "s4", "s5"], ["s6"]]
    assert ids(await service.list_sessions(user_id="u1", limit=10**30)) == ["s1", "s3", "s5"]


@pytest.mark.parametrize(
    "options", [{"limit": -1}, {"limit": "3"}, {"after": None}, {"user_id": ""}, {"app_name": 3}]
)
async def test_a_bad_listing_is_refused(service, options):
    for listing in service.list_sessions, service.list_pending:
        with pytest.raises(UsageError):
            await listing(**options)


@pytest.mark.parametrize("id", ["", "a\nb", "a\0", "\ud800", "x" * 257, 7])
async def test_a_bad_id_is_refused(service, id):
    with pytest.raises(UsageError, match="cannot be a session_id"):
        await service.create_session(session_id=id)


@pytest.mark.parametrize("place", ["", 7, "mysql://ann:secret@host/db"])
def test_a_bad_place_is_refused_without_its_password(place):
    with pytest.raises(UsageError) as caught:
        SessionService(place)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("wait", [-1, None, float("nan")])
def test_a_bad_wait_is_refused(wait):
    with pytest.raises(UsageError, match="seconds"):
        SessionService(wait=wait)


async def test_a_deleted_id_starts_afresh_even_for_a_runner_that_knew_it(service, open_store):
    runner, other = Runner(counter, session_service=service), SessionService(open_store())
    await runner.run("Add", session_id="s")
    erased = await asyncio.gather(*(other.delete_session(session_id="s") for _ in range(3)))
    assert erased == [True, False, False]
    assert await service.get_session(session_id="s") is None
    assert (await runner.run("Add", session_id="s")).text == "1"
    await other.close()


async def test_a_fork_goes_its_own_way(service):
    runner = Runner(counter, session_service=service)
    runs = [(await runner.run("Add", session_id="s")).run_id for _ in range(3)]
    latest, early = await runner.fork("s"), await runner.fork("s", at=runs[0])
    assert (await service.get_session(session_id=early)).runs == runs[:1]
    assert (await runner.run("Add", session_id=early)).text == "2"
    assert (await service.get_session(session_id="s")).runs == runs
    await service.delete_session(session_id="s")
    assert (await runner.run("Add", session_id=latest)).text == "4"


async def test_a_fork_leaves_out_an_unfinished_run(service):
    await service.create_session(session_id="s", state={"tier": "gold"})
    runner = Runner(asker, session_service=service)
    paused = await runner.run("Hi", session_id="s")
    copy = await service.fork_session(session_id="s", new_session_id="copy")
    assert (copy.status, copy.state, copy.messages) == ("new", {"tier": "gold"}, [])
    with pytest.raises(SessionError, match="no finished run"):
        await runner.fork("s", at=paused.run_id)
    with pytest.raises(SessionError, match="exists already"):
        await runner.fork("s", new_session_id="copy")


async def test_pruning_takes_only_what_is_old_and_finished(service):
    await service.create_session(session_id="empty")
    await service.create_session(session_id="elsewhere", app_name="other")
    await Runner(counter, session_service=service).run("Add", session_id="done")
    asking, gate = Runner(asker, session_service=service), Gate()
    await asking.run("Hi", session_id="paused")
    await asking.run("Hi", session_id="cancelled")
    await asking.cancel("cancelled")
    with pytest.raises(AgentError):
        await Runner(failer, session_service=service).run("Hi", session_id="failed")
    async with Runner(gate.agent, session_service=service).stream("Hi", session_id="running"):
        await gate.reached.wait()
        assert await service.prune_sessions(older_than=timedelta(hours=1)) == []
        assert await service.prune_sessions(older_than=timedelta(0), user_id="bob") == []
        pruned = await service.prune_sessions(older_than=timedelta(0))
    assert pruned == ["cancelled", "done", "empty", "failed"]
    assert await service.prune_sessions(older_than=timedelta(0)) == []
    assert ids(await service.list_sessions()) == ["paused", "running"]
    assert ids(await service.list_sessions(app_name="other")) == ["elsewhere"]
    with pytest.raises(UsageError, match="timedelta"):
        await service.prune_sessions(older_than=30)


async def test_the_inbox_pages_through_what_awaits_a_decision(service):
    runner = Runner(asker, session_service=service)
    paused = {id: await runner.run("Hi", session_id=id) for id in "acde"}
    with pytest.raises(AgentError):
        await Runner(failer, session_service=service).run("Hi", session_id="b")
    await runner.resume("d", {paused["d"].pending[0].id: Answer("7")})
    first = await service.list_pending(limit=2)
    assert [session.pending for session in first] == [paused["a"].pending, paused["c"].pending]
    assert ids(await service.list_pending(after="c")) == ["e"]


async def test_a_step_under_way_is_in_the_inbox_only_once_it_is_interrupted(service):
    gate = Gate()
    async with Runner(gate.agent, session_service=service).stream("Hi", session_id="s"):
        await gate.reached.wait()
        assert (await service.get_session(session_id="s")).status == "running"
        assert await service.list_pending() == []
    (session,) = await service.list_pending()
    assert [(item.kind, item.tool) for item in session.pending] == [("in_doubt", "wait")]


async def test_each_scope_reaches_as_far_as_its_prefix_says(service):
    async def state(**who):
        return (await service.create_session(**who)).state

    @FunctionAgent
    async def writer(ctx):
        ctx.state.update({"own": 1, "user:name": "Ann", "app:motd": "Hi", "temp:draft": 1})

    result = await Runner(writer, session_service=service).run("Go", user_id="ann")
    assert result.state == {"own": 1, "user:name": "Ann", "app:motd": "Hi"}
    assert await state(user_id="ann") == {"user:name": "Ann", "app:motd": "Hi"}
    assert await state(user_id="bob") == {"app:motd": "Hi"}
    assert await state(user_id="ann", app_name="other") == {}


async def test_shared_keys_stay_as_they_were_read_and_are_published_at_the_end(service):
    @FunctionAgent
    async def slow(ctx):
        ctx.state["temp:draft"] = "kept"
        ctx.state["user:plan"] = "pro"
        del ctx.state["user:trial"]
        price = ctx.state["app:price"]
        await ctx.ask("Sure?")
        return f"{price} {ctx.state['temp:draft']}"

    runner = Runner(slow, session_service=service)
    await service.create_session(state={"app:price": 1, "user:trial": True})
    paused = await runner.run("Go", session_id="s")
    meanwhile = await service.create_session(state={"app:price": 2})
    assert meanwhile.state == {"app:price": 2, "user:trial": True}

    assert (await runner.resume("s", {paused.pending[0].id: Answer("yes")})).text == "1 kept"
    assert (await service.get_session(session_id="s")).state == {"app:price": 2, "user:plan": "pro"}
    following = await Runner(counter, session_service=service).run("Add", session_id="s")
    assert following.state == {"app:price": 2, "user:plan": "pro", "count": 1}


async def test_a_cancelled_run_with_nothing_in_doubt_is_not_listed_as_pending(service):
    async def ask(ctx):
        await ctx.ask("Sure?")

    runner = Runner(FunctionAgent(ask), session_service=service)
    for session_id in "ab":
        await runner.run("Go", session_id=session_id)
    await runner.cancel("a")
    assert [session.id for session in await service.list_pending()] == ["b"]
