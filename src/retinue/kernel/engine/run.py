"""What all the contexts of one live run share."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from retinue.kernel.filters import Hooks
from retinue.kernel.journal.journal import Journal
from retinue.kernel.types.errors import Halt, RetinueError, StoreError
from retinue.kernel.types.events import Event, EventLog, Warned
from retinue.kernel.types.limits import Caps, Limits
from retinue.kernel.types.messages import Usage

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.engine.frame import Frame
    from retinue.kernel.engine.model import Model, ModelChoice
    from retinue.kernel.engine.rules import Rule
    from retinue.kernel.journal.run_log import RunLog

STRIDE = 256

logger = logging.getLogger("retinue")

# Each sees every run before it starts. A system test reaches the runners that its subject makes so.
observers: list[Callable[[RunContext], None]] = []


class Writer(Protocol):
    """The hold on a session: the only way to add to its journal."""

    journal: Journal
    session_id: str
    user_id: str
    durable: bool  # If not, a record is stored as soon as it is made.

    async def commit(self, *, sync: bool = False) -> None:
        """Store all that the turn was given. With `sync` it survives a power cut as well."""


class Setup(Protocol):
    """What a runner gives to each of its runs."""

    agents: dict[str, BaseAgent]
    output_keys: frozenset[str]
    rules: list[Rule]
    limits: Limits
    model: ModelChoice | None

    def resolve(self, model: str | None) -> Model: ...

    def price(self, model: Model, usage: Usage) -> float | None: ...

    def hooks_now(self) -> Hooks: ...


class RunContext(Struct, eq=False):
    setup: Setup
    writer: Writer
    journal: Journal
    turn: RunLog
    durable: bool
    limits: Limits
    caps: Caps
    hooks: Hooks
    agents: dict[str, BaseAgent]  # The system's, and those made during the run once called.
    deps: Any
    listener: Callable[[Event], None] | None
    log: EventLog
    emit: Callable[[tuple[Event, tuple[str, ...], str]], None]  # An event, its path and its key.
    loop: asyncio.AbstractEventLoop
    thread: int
    began: float  # As if it had run without a break.
    epoch: int  # The same, in milliseconds.
    stride: int  # Frames left before other tasks get a turn.
    watchful: bool = False  # Whether it is stopping, replaying or timed, so verbs must check.
    filtered: bool = False  # Whether it has any hooks.
    replay: dict[str, str] = {}  # `Turn.seen`, as earlier attempts at this run left it.
    model_calls: int = 0  # Unlike usage, it counts calls under way.
    stop: Halt | None = None
    typed: dict[int, tuple[Any, Any]] = {}  # id(output): (output, its origin)
    tool_rules: dict[str, list[Rule]] = {}  # By the key of the call to their tool.
    asked: dict[str, Model] = {}  # By the key of the model call.
    repeats: dict[str, int] = {}  # key: its children before a filter ran it again
    unknown: list[tuple[str, str]] = []  # (caller, a name that matched no sub-agent)
    listings: dict[str, str] = {}  # Recorded ones, by toolset: a system test fills it.
    warned: dict[tuple[str, str], None] = {}

    @classmethod
    def begin(
        cls, setup: Setup, writer: Writer, deps: Any, listener: Callable[[Event], None] | None
    ) -> RunContext:
        """The live form of the latest turn in the journal of `writer`."""
        turn, limits = writer.journal.turn, setup.limits
        assert turn is not None
        if turn.limits:
            limits = Limits(**limits._named | turn.limits)
        began = monotonic() - turn.seconds
        run = cls(
            setup,
            writer,
            writer.journal,
            turn,
            writer.durable,
            limits,
            limits._caps,
            setup.hooks_now(),
            setup.agents,
            deps,
            listener,
            log := EventLog(),
            log.extend if listener is None else partial(log.tell, listener),
            asyncio.get_running_loop(),
            threading.get_ident(),
            began,
            int(began * 1000),
            0 if listener else STRIDE,
        )
        if turn.called:
            run.replay, run.model_calls = turn.seen, turn.usage.requests
        run.watchful = bool(run.replay) or limits.seconds is not None
        for observe in observers:
            observe(run)
        run.filtered = any(run.hooks)
        return run

    def __repr__(self) -> str:
        return f"RunContext({self.turn.start.run_id!r})"

    @property
    def events(self) -> list[Event]:
        return self.log.read()

    async def breathe(self) -> None:
        self.stride = 0 if self.listener else STRIDE
        await asyncio.sleep(0)

    def halt(self, error: RetinueError) -> Halt:
        """Let no more work start anywhere in the tree. The first reason given stands."""
        self.stop, self.watchful = self.stop or Halt(error), True
        return self.stop

    async def commit(self, *, sync: bool = False) -> None:
        try:
            await self.writer.commit(sync=sync)
        except StoreError as error:
            raise self.halt(error) from None

    def publish(self, frame: Frame, event: Event) -> None:
        """Emit an event that may come from any thread, or be a warning."""
        if threading.get_ident() != self.thread:
            if not self.loop.is_closed():
                self.loop.call_soon_threadsafe(self.publish, frame, event)
            return
        if type(event) is Warned:
            if (about := (frame.place.agent.name, event.text)) in self.warned:
                return
            self.warned[about] = None
            logger.warning("%s: %s", *about)
        frame.emit(event)
