"""The semaphore behind `Throttled` and the queue for a session."""

import asyncio

import pytest

from retinue._util.semaphore import SharedSemaphore


async def enter(semaphore, *options):
    async with semaphore.slot(*options):
        pass


async def test_tasks_enter_in_order_and_a_cancelled_one_gives_way():
    semaphore, entered, inside, go = SharedSemaphore(2), [], set(), asyncio.Event()

    async def work(number):
        async with semaphore.slot():
            inside.add(number)
            entered.append((number, len(inside) <= 2))
            await go.wait()
            await asyncio.sleep(0)
            inside.remove(number)

    tasks = [asyncio.create_task(work(number)) for number in range(6)]
    await asyncio.sleep(0)
    tasks[2].cancel()
    go.set()
    await asyncio.wait(tasks)
    assert entered == [(number, True) for number in (0, 1, 3, 4, 5)]


async def test_keys_are_apart_and_a_wait_can_time_out():
    semaphore = SharedSemaphore()
    async with semaphore.slot("a"):
        await enter(semaphore, "b", 0)
        with pytest.raises(TimeoutError):
            await enter(semaphore, "a", 0)
    await enter(semaphore, "a", 0)


async def test_a_waiter_whose_loop_has_closed_does_not_keep_the_slot():
    semaphore = SharedSemaphore()

    def abandon():
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda loop, context: None)
        task = loop.create_task(enter(semaphore))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        return task

    async with semaphore.slot():
        abandoned = await asyncio.to_thread(abandon)
    await enter(semaphore, None, 0)
    assert not abandoned.done()

    async with semaphore.slot():
        abandoned.get_coro().close()  # As the collector does, which must free no one's slot.
        with pytest.raises(TimeoutError):
            await enter(semaphore, None, 0)
