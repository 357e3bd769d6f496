"""A runner does not look up a session that it has just written, and is never misled by that."""

import asyncio

import pytest

from retinue import Runner, SessionError, SessionService
from tests.sessions.agents import counter


@pytest.fixture
async def runner(service):
    runner = Runner(counter, session_service=service)
    for _ in range(3):
        await runner.run("Add", session_id="s")
    return runner


@pytest.fixture
async def other(open_store):
    """The service of another process."""
    other = SessionService(open_store())
    yield other
    await other.close()


async def test_a_turn_needs_no_lookup(runner, monkeypatch):
    monkeypatch.setattr(runner.session_service.store, "header", None)
    assert (await runner.run("Add", session_id="s")).text == "4"


@pytest.mark.parametrize("made_again", [False, True])
async def test_turns_after_a_deletion_elsewhere_start_afresh(runner, other, made_again):
    await other.delete_session(session_id="s")
    if made_again:
        await other.create_session(session_id="s")
    results = await asyncio.gather(*(runner.run("Add", session_id="s") for _ in range(3)))
    assert sorted(result.text for result in results) == ["1", "2", "3"]


async def test_a_session_stays_its_users(runner, other):
    with pytest.raises(SessionError, match="does not belong"):
        await runner.run("Add", session_id="s", user_id="bo")
    await other.delete_session(session_id="s")
    await other.create_session(session_id="s", user_id="bo")
    with pytest.raises(SessionError, match="does not belong"):
        await runner.run("Add", session_id="s")
