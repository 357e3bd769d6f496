"""An event loop on a thread, for sync code and other loops to run coroutines on.

Work that must go on while a user's code blocks, such as renewing a lease, needs a portal of its
own: the one behind `wait_for` runs users' agents.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, TypeVar, cast

from retinue.kernel import UsageError

T = TypeVar("T")


class Portal:
    """The thread starts at the first use, and again in a forked child or after `close`.

    Args:
        name: The thread's name.
        new_loop: Makes the loop.
        closing: Awaited on the loop before it stops, which it does when the program exits.
        grace: The most seconds that `close` waits.
    """

    def __init__(
        self,
        name: str,
        *,
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
        closing: Callable[[], Awaitable[object]] | None = None,
        grace: float = 2.0,
    ) -> None:
        self._name = name
        self._new_loop = new_loop
        self._closing = closing
        self._grace = grace

    @property
    def started(self) -> bool:
        return self in _threads

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Block until `work` has ended. Ctrl-C cancels it, and waits until it has stopped."""
        thread = self._thread()
        if thread is threading.current_thread():
            raise UsageError(
                "A sync method was called from async code inside a sync run, which would block "
                "that run for ever. Await the async method, or call this one from a sync tool."
            )
        outcome, cancel = thread.submit(work, copy_context())
        try:
            return outcome.result()
        except BaseException:
            if not outcome.done():
                cancel()
                outcome.exception()
            raise

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work` from any loop. A cancellation reaches it, and waits until it has stopped."""
        outcome, cancel = self._thread().submit(work, copy_context())
        waiting = asyncio.wrap_future(outcome)
        # Read here, so that asyncio does not report an error that a cancellation overtook.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError:
            cancel()
            await asyncio.wait([waiting])
            raise
        return waiting.result()

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Begin `work`, with none of the caller's context. Its future cannot be cancelled.

        A portal that has `started` takes no lock here, so a finalizer may call this.
        """
        return self._thread().submit(work, Context())[0]

    def local(self, factory: Callable[[], T]) -> T:
        """The one object that `factory` makes for the running loop. Call this on that loop."""
        made = cast(_LoopThread, threading.current_thread()).locals
        if factory not in made:
            made[factory] = factory()
        return cast(T, made[factory])

    def close(self) -> None:
        """Await `closing`, then stop the loop. Tasks that are still running are left undone."""
        if thread := _threads.pop(self, None):
            thread.loop.call_soon_threadsafe(thread.loop.stop)
            thread.join(self._grace)

    def _thread(self) -> _LoopThread:
        if thread := _threads.get(self):
            return thread
        with _starting:
            if self not in _threads:
                thread = _LoopThread(self._name, self._new_loop(), self._closing)
                thread.start()
                _threads[self] = thread
            return _threads[self]


class _LoopThread(threading.Thread):
    def __init__(
        self,
        name: str,
        loop: asyncio.AbstractEventLoop,
        closing: Callable[[], Awaitable[object]] | None,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.loop = loop
        self.locals: dict[object, Any] = {}
        self._closing = closing
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.

    def run(self) -> None:
        while True:
            # asyncio lets these two escape from a task, whose caller is told as well.
            with suppress(KeyboardInterrupt, SystemExit):
                self.loop.run_forever()
                break
        if self._closing:
            self.loop.run_until_complete(self._closing())
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())  # HTTP pools close here.
        self.loop.close()

    def submit(
        self, work: Callable[[], Awaitable[T]], context: Context
    ) -> tuple[Future[T], Callable[[], object]]:
        """Schedule `work`. Returns its outcome, and a function that cancels it from any thread."""
        loop = self.loop
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()
        task: asyncio.Task[None]

        async def main() -> None:
            try:
                outcome.set_result(await work())
            except GeneratorExit:  # The loop was closed first, and the task is being collected.
                raise
            except BaseException as error:
                outcome.set_exception(error)

        def begin() -> None:
            nonlocal task
            task = loop.create_task(main())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        def cancel() -> None:
            # One turn of the loop later, so that `main` has started and will report.
            loop.call_soon_threadsafe(loop.call_soon, lambda: task.cancel())

        loop.call_soon_threadsafe(begin, context=context)
        return outcome, cancel


_threads: dict[Portal, _LoopThread] = {}
_inherited: list[_LoopThread] = []
_starting = threading.Lock()

wait_for = Portal("retinue").call
"""Run a coroutine from sync code, even where a loop runs already, as in a notebook."""


@atexit.register
def _close_all() -> None:
    for portal in list(_threads):  # Oldest first, since a run starts the portals that it needs.
        portal.close()


def _forget_parent() -> None:
    global _starting
    _starting = threading.Lock()
    # Collecting the parent's loops would disturb the sockets that the parent still uses.
    _inherited.extend(_threads.values())
    _threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
