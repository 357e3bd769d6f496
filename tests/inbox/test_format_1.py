"""The requests that format 1 left waiting for workers."""

import json

import pytest

from retinue import SessionError
from retinue.sessions import Header
from retinue.sessions.names import new_id
from tests.inbox.conftest import embedded
from tests.inbox.parts import Gate, reaches, said

pytestmark = pytest.mark.parametrize("place", ["sqlite", "postgres"], indirect=True)


async def leave(runner, session_id, run_id, status="new", **request):
    """Store a request as format 1's client did."""
    service = runner.session_service
    session = await service.require(runner.app_name, "user", session_id, create=True)
    request |= {"agent": "desk", "app_name": runner.app_name, "user_id": "user"}
    names = {"app_name": "retinue:requests", "user_id": session.uid, "id": new_id()}
    header = Header(**names, uid=new_id(), run_id=run_id, status=status)
    row = json.dumps({**request, "session_id": session_id}).encode()
    await service.store.create(header, [row], {})


async def test_they_are_served_once_and_in_order(make, serving):
    gate = Gate()

    async def desk(ctx):
        if ctx.message == "hold":
            await gate.hold()
        return await ctx.ask("Which?") if ctx.message == "ask" else f"{ctx.state.get('n')}"

    runner = make(desk)
    paused = await runner.run("ask", session_id="s")
    decisions = {paused.pending[0].id: {"type": "answer", "value": "red"}}
    await leave(runner, "s", paused.run_id, decisions=decisions)
    drained = await runner.submit("hold", session_id="drained")
    await gate.reached()
    await drained.stop()
    gate.open()
    await leave(runner, "drained", drained.run_id, "ok", message="hold")
    for n in 1, 2:
        await leave(runner, "s", f"r{n}", message="next", state={"n": n})
        await leave(runner, f"gone-{n}", "r", message="next")
        await runner.session_service.delete_session(
            app_name=runner.app_name, session_id=f"gone-{n}"
        )

    async with serving(make(desk)), serving(make(desk)):
        await reaches(runner, "ok", runs=3)
        await reaches(runner, "ok", "drained", runs=1)

    assert await said(runner) == ["ask", "red", "next", "1", "next", "2"]
    assert await runner.session_service.store.headers("retinue:requests") == []
    with pytest.raises(SessionError, match="no session"):
        await runner.result("gone-1")


async def test_one_that_cannot_be_read_stays_and_those_with_nothing_left_to_do_go(make, caplog):
    runner = make(lambda ctx: ctx.message)
    store, done = runner.session_service.store, await runner.run("One", session_id="s")
    await leave(runner, "s", "r1", message=["not", "text"])
    await leave(runner, "s", done.run_id, "ok", message="One")
    for app_name in "retinue:requests", "retinue:errors":
        await store.create(Header(app_name=app_name, user_id="u", id="empty", uid=new_id()), [], {})
    await leave(runner, "s", "r2", message="Two")

    async with embedded(runner):
        await reaches(runner, "ok", runs=2)

    assert await said(runner) == ["One", "One", "Two", "Two"]
    (left,) = await store.headers("retinue:requests")
    assert (left.run_id, await store.headers("retinue:errors")) == ("r1", [])
    assert f"Request {left.id} stays" in caplog.text
    async with runner.session_service.locks.lease(left, 0) as lease:  # The database is shared.
        await store.delete(lease)
