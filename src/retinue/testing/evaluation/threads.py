"""Passing a context variable on to threads, which Python starts with an empty context."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import cache, partial
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def pass_to_threads(variable: ContextVar[T | None]) -> None:
    """From now on, a new thread and an executor's work get the value that their starter has.

    This wraps the standard library for good. Where `variable` is None, nothing changes.
    """
    start, submit = Thread.start, ThreadPoolExecutor.submit

    def call_with(value: T, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = variable.set(value)
        try:
            return function(*args, **kwargs)
        finally:
            variable.reset(token)

    def start_with_value(self: Thread) -> None:
        if (value := variable.get()) is not None:
            self.run = partial(call_with, value, self.run)  # type: ignore[method-assign]
        start(self)

    def submit_with_value(
        self: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if (value := variable.get()) is None:
            return submit(self, fn, *args, **kwargs)
        # The executor's threads go on to other callers' work, so they start without the value.
        return Context().run(submit, self, partial(call_with, value, fn, *args, **kwargs))

    Thread.start = start_with_value  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_with_value  # type: ignore[assignment, method-assign]
