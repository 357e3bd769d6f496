"""Calling a user's function without blocking the loop."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from retinue.kernel.engine.frame import Frame, frame_of
from retinue.kernel.interfaces import InvocationContext

GRACE = 2.0  # Seconds that a stopping run waits for a thread, so as to keep its result.
CLEAN_UP = 0.25  # Seconds that a timeout waits for cancelled work to end.

_unfinished: set[asyncio.Task[Any]] = set()  # A loop holds its tasks only weakly.


async def invoke(
    ctx: InvocationContext, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Await `fn(*args, **kwargs)` if it is async, and else run it in a thread."""
    try:
        if inspect.iscoroutinefunction(fn):
            return await fn(*args, **kwargs)
        return await _in_thread(frame_of(ctx), partial(fn, *args, **kwargs))
    except SystemExit as exit:  # As argparse raises on a model's bad argument.
        raise RuntimeError(f"It called sys.exit({exit.code!r}).") from exit


async def abandonable(frame: Frame, work: Coroutine[Any, Any, Any]) -> Any:
    """Await `work` in a task of its own, which a timeout leaves to finish its clean-up alone."""
    task = frame.run.loop.create_task(work)
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Nobody else may.
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await asyncio.wait([task], timeout=None if frame.run.aborted else CLEAN_UP)
        if not task.done():
            frame.thread_runs_on = True
            raise
    return task.result()


async def _in_thread(frame: Frame, fn: Callable[[], Any]) -> Any:
    run = frame.run
    ended: asyncio.Future[tuple[Any, BaseException | None]] = run.loop.create_future()

    def target() -> None:
        end: tuple[Any, BaseException | None]
        try:
            end = fn(), None
        except BaseException as error:
            end = None, error
        with suppress(RuntimeError):  # The loop has closed, and nobody waits.
            run.loop.call_soon_threadsafe(ended.set_result, end)

    # A pool would cap how many tools run at once, and a stuck one would keep the process alive.
    threading.Thread(target=contextvars.copy_context().run, args=[target], daemon=True).start()
    try:
        await asyncio.wait([ended])
    except asyncio.CancelledError:
        if run.aborted:
            await asyncio.wait([ended], timeout=GRACE)
        if not (run.aborted and ended.done()) or inspect.isawaitable(ended.result()[0]):
            frame.thread_runs_on = not ended.done()
            if ended.done() and inspect.iscoroutine(unstarted := ended.result()[0]):
                unstarted.close()
            raise
    result, error = ended.result()
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result
