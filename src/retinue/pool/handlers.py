"""Functions that watch the events of a pooled agent, from outside its runs."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, get_args

from retinue.kernel import Event, UsageError, choices

KINDS = [event.kind for event in get_args(Event)]
logger = logging.getLogger("retinue")


class Handlers:
    def __init__(self, tasks: set[asyncio.Task[None]]) -> None:
        self._handlers: dict[object, tuple[str, Callable[[Any], Any]]] = {}
        self._tasks = tasks

    def add(self, kind: str, fn: Callable[[Any], Any]) -> Callable[[], None]:
        if kind not in KINDS:
            raise UsageError(f"There is no event {kind!r}. {choices(kind, KINDS)}")
        if not callable(fn):
            raise UsageError(f"A handler is a function of the event, and {fn!r} is not.")
        token = object()
        self._handlers[token] = kind, fn

        def unsubscribe() -> None:
            self._handlers.pop(token, None)

        return unsubscribe

    def notify(self, event: Event) -> None:
        for kind, fn in list(self._handlers.values()):
            if kind == event.kind:
                try:
                    result = fn(event)
                except Exception:
                    logger.exception("A handler of %s failed.", kind)
                    continue
                if inspect.isawaitable(result):
                    task = asyncio.create_task(_finish(kind, result))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)


async def _finish(kind: str, work: Awaitable[Any]) -> None:
    try:
        await work
    except Exception:
        logger.exception("A handler of %s failed.", kind)
