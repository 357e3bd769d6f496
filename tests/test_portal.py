"""The loop on a thread that sync runs, MCP and PostgreSQL each have one of."""

import asyncio
import contextvars
import os
import threading

import pytest

from retinue import UsageError
from retinue._util.portal import Portal


@pytest.fixture
def portal():
    portal = Portal("test-portal")
    yield portal
    portal.close()


async def test_a_cancellation_reaches_the_work_and_waits_for_it(portal):
    began, log = threading.Event(), []

    async def work():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            log.append("stopped")

    task = asyncio.create_task(portal.run(work))
    await asyncio.to_thread(began.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["stopped"]


def test_started_work_cannot_be_cancelled_and_has_no_context(portal):
    who = contextvars.ContextVar("who", default="nobody")
    who.set("caller")

    async def read():
        return who.get()

    future = portal.start(read)
    assert not future.cancel()
    assert (future.result(), portal.call(read)) == ("nobody", "caller")


def test_a_blocking_call_on_the_portals_own_thread_is_refused(portal):
    async def nested():
        portal.call(lambda: asyncio.sleep(0))

    with pytest.raises(UsageError, match="for ever"):
        portal.call(nested)


def test_closing_sees_the_loops_objects_and_a_later_use_starts_afresh():
    seen = []

    async def add():
        portal.local(list).append(1)

    async def closing():
        seen.append(portal.local(list))

    portal = Portal("test-portal", closing=closing)
    for uses in 2, 1:
        for _ in range(uses):
            portal.call(add)
        portal.close()
    assert seen == [[1, 1], [1]]
    assert not portal.started


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_loop_of_its_own(portal):
    async def count():
        portal.local(list).append(1)
        return len(portal.local(list))

    assert portal.call(count) == 1
    if (child := os.fork()) == 0:
        os._exit(portal.start(count).result(10))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert portal.call(count) == 2
