"""One writer per session, among the tasks and threads of one process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from retinue import AgentError, FunctionAgent, RunCancelled, Runner, SessionBusy, SessionService
from tests.sessions.agents import Gate, counter


async def test_tasks_take_turns(service):
    runner = Runner(counter, session_service=service)
    results = await asyncio.gather(*(runner.run("Add", session_id="s") for _ in range(30)))
    assert sorted(int(result.text) for result in results) == list(range(1, 31))


def test_threads_with_their_own_loops_and_services_take_turns(open_store):
    async def add():
        runner = Runner(counter, session_service=open_store())
        counts = [int((await runner.run("Add", session_id="s")).text) for _ in range(10)]
        await runner.session_service.close()
        return counts

    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(asyncio.run, [add() for _ in range(4)])
        assert sorted(count for each in counts for count in each) == list(range(1, 41))


async def test_a_held_session_can_be_read_and_forked_but_not_written(service, open_store):
    gate, impatient = Gate(), SessionService(open_store(), wait=0.05)
    other = Runner(counter, session_service=impatient)
    await other.run("Add", session_id="s")
    holder = asyncio.create_task(
        Runner(gate.agent, session_service=service).run("Hi", session_id="s")
    )
    await gate.reached.wait()
    for write in other.run("Add", session_id="s"), impatient.delete_session(session_id="s"):
        with pytest.raises(SessionBusy, match=r"still held by another run after 0\.05 s"):
            await write
    assert (await impatient.get_session(session_id="s")).status == "running"
    assert (await other.run("Add", session_id=await other.fork("s"))).text == "2"
    gate.opened.set()
    assert (await holder).text == "through"
    assert (await other.run("Add", session_id="s")).text == "2"
    await impatient.close()


async def test_a_run_that_waits_on_itself_is_told_so(service, open_store):
    inner = Runner(counter, session_service=open_store())

    @FunctionAgent
    async def outer(ctx):
        await inner.run("Add", session_id=ctx.session_id)

    with pytest.raises(AgentError, match=r"SessionBusy.*held by the run that is asking for it"):
        await Runner(outer, session_service=service).run("Go")
    await inner.session_service.close()


async def test_cancel_reaches_the_holder_through_another_service(service, open_store):
    gate, other = Gate(), Runner(counter, session_service=open_store())
    holder = asyncio.create_task(
        Runner(gate.agent, session_service=service).run("Hi", session_id="s")
    )
    await gate.reached.wait()
    assert await other.cancel("s") is True
    with pytest.raises(RunCancelled):
        await holder
    assert (await other.run("Add", session_id="s")).text == "1"
    await other.session_service.close()


@pytest.mark.parametrize("cancel", ["the caller", "every task"])
async def test_a_run_cancelled_at_any_moment_frees_its_session(open_store, cancel):
    """`asyncio.run` cancels every task at its end, the store's own among them."""
    runner = Runner(counter, session_service=SessionService(open_store(), wait=5))
    for moment in range(1000):
        before = asyncio.all_tasks()
        task = asyncio.create_task(runner.run("Add", session_id="s"))
        for _ in range(moment):
            await asyncio.sleep(0)
            await asyncio.to_thread(int)  # The store's thread gets a turn too.
        if task.done():
            break
        doomed = {task} if cancel == "the caller" else asyncio.all_tasks() - before
        for each in doomed:
            each.cancel()
        await asyncio.gather(*doomed, return_exceptions=True)
        assert (await runner.run("Add", session_id="s")).status == "ok"
    assert task.result().status == "ok"
    await runner.session_service.close()
