"""Where a context stands in the call tree, for tools and tests that need to know."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from retinue.kernel.engine.frame import frame_of
from retinue.kernel.interfaces import InvocationContext
from retinue.kernel.journal.records import (
    Operation,
    child_key,
)


def next_key(ctx: InvocationContext) -> str:
    """The position of the next verb that `ctx` uses."""
    return frame_of(ctx).next_key()


def recorded_next(ctx: InvocationContext) -> str | None:
    """The name of the verb that replay expects `ctx` to use next. None where the run is new.

    Code may thus use a verb only sometimes. One that began and left no record has the name "".
    """
    run, key = frame_of(ctx).run, next_key(ctx)
    if operation := run.expected.get(key):
        return operation.name
    return "" if key in run.reached or child_key(key, 0) in run.reached else None


class StackEntry(Struct, frozen=True):
    """A verb under way, and the tasks that run it or wait for its latest child."""

    key: str
    operation: Operation
    tasks: tuple[asyncio.Task[Any] | None, ...]


def call_stack(ctx: InvocationContext) -> Iterator[StackEntry]:
    """The verb that `ctx` belongs to, and then each verb above it."""
    for frame in frame_of(ctx).upwards():
        yield StackEntry(frame.key, frame.operation, (frame.task, frame.verb_task))
