"""Running a coroutine from sync code, even where a loop runs already, as in a notebook."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from retinue.kernel import UsageError

T = TypeVar("T")

_lock = threading.Lock()
_loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}  # A fork needs its own.


def wait_for(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `work` on the background loop. Ctrl-C cancels it, and waits until it has stopped."""
    loop, thread = _background()
    if thread is threading.current_thread():
        raise UsageError(
            "A sync method was called from async code inside a sync run, which would block that "
            "run for ever. Await the async method, or call this one from a sync tool."
        )
    outcome: Future[T] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def main() -> None:
        try:
            outcome.set_result(await work())
        except BaseException as error:
            outcome.set_exception(error)

    loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(main())))
    try:
        return outcome.result()
    except BaseException:
        if not outcome.done():
            # One turn of the loop later, so that `main` has started and will report.
            loop.call_soon_threadsafe(loop.call_soon, lambda: tasks[0].cancel())
            outcome.exception()
        raise


def _background() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=_serve, args=[loop], name="retinue", daemon=True)
            _loops[os.getpid()] = loop, thread
            thread.start()
        return _loops[os.getpid()]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these escape from a task. The caller of that task is told as well.
        with suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()
            break
    loop.run_until_complete(loop.shutdown_asyncgens())  # This closes the connection pool.
    loop.close()


@atexit.register
def _shut_down() -> None:
    if os.getpid() in _loops:
        loop, thread = _loops.pop(os.getpid())
        loop.call_soon_threadsafe(loop.stop)
        thread.join(2)
