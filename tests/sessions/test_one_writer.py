"""One writer per session, among the tasks and threads of one process."""

import asyncio
import itertools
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


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("everything", [False, True])
async def test_a_run_cancelled_as_any_task_begins_frees_its_session(
    open_store, everything, started
):
    """`asyncio.run` cancels every task at its end, the store's own among them."""
    runner = Runner(counter, session_service=SessionService(open_store(), wait=5))
    loop, tasks = asyncio.get_running_loop(), []

    def cancel():
        for task in tasks if everything else tasks[:1]:
            task.cancel()

    def make_task(loop, work, **options):
        if len(tasks) == moment and not started:
            loop.call_soon(cancel)
        tasks.append(asyncio.Task(work, loop=loop, **options))
        if len(tasks) == moment + 1 and started:
            loop.call_soon(cancel)
        return tasks[-1]

    for moment in itertools.count(1):
        tasks.clear()
        loop.set_task_factory(make_task)
        await asyncio.gather(runner.run("Add", session_id="s"), return_exceptions=True)
        loop.set_task_factory(None)
        assert all(task.done() for task in tasks)
        assert (await runner.run("Add", session_id="s")).status == "ok"
        if len(tasks) <= moment:
            break
    await runner.session_service.close()
