"""What all the contexts of one live run share."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from retinue.kernel.errors import Halt, RetinueError, StoreError
from retinue.kernel.events import Event, Warned
from retinue.kernel.filters import Hooks
from retinue.kernel.journal import Journal
from retinue.kernel.limits import Limits
from retinue.kernel.messages import Usage
from retinue.kernel.records import Record

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.model import Model, ModelChoice
    from retinue.kernel.rules import Rule

logger = logging.getLogger("retinue")

# Each sees every run before it starts. A system test reaches the runners that its subject makes so.
observers: list[Callable[[Run], None]] = []


class Writer(Protocol):
    """The hold on a session: the only way to add to its journal."""

    journal: Journal
    session_id: str
    user_id: str

    def append(self, record: Record) -> None:
        """Add `record` to `journal` now, and to the store with the next commit."""

    async def commit(self, *, sync: bool = False) -> None:
        """Store all that was appended. With `sync` it survives a power cut as well."""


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


class Run:
    def __init__(
        self, setup: Setup, writer: Writer, deps: Any, listener: Callable[[Event], None] | None
    ) -> None:
        assert writer.journal.turn is not None
        self.setup = setup
        self.writer = writer
        self.append = writer.append
        self.turn = writer.journal.turn
        self.limits = setup.limits
        if self.turn.limits:
            self.limits = Limits(**vars(setup.limits) | self.turn.limits)
        self.hooks = setup.hooks_now()
        self.deps = deps
        self.listener = listener
        self.events: list[Event] = []
        self.resumed = bool(self.turn.seen)
        self.model_calls = self.turn.usage.requests  # Unlike usage, it counts calls under way.
        self.frames = 0
        self.agents = setup.agents  # And those made during the run, once they are called.
        self.typed: dict[int, tuple[Any, Any]] = {}  # id(output): (output, its origin)
        self.tool_rules: dict[str, list[Rule]] = {}  # By the key of the call to their tool.
        self.asked: dict[str, Model] = {}  # By the key of the model call.
        self.repeats: dict[str, int] = {}  # key: its children before a filter ran it again
        self.unknown: list[tuple[str, str]] = []  # (caller, a name that matched no sub-agent)
        self.stop: Halt | None = None
        self.listings: dict[str, str] = {}  # Recorded ones, by toolset: a system test fills it.
        self.warned: set[tuple[str, str]] = set()
        self.began = monotonic() - self.turn.seconds
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        for observe in observers:
            observe(self)

    def now(self) -> int:
        """Milliseconds of running time, over all resumes."""
        return int((monotonic() - self.began) * 1000)

    def halt(self, error: RetinueError) -> Halt:
        """Let no more work start anywhere in the tree. The first reason given stands."""
        self.stop = self.stop or Halt(error)
        return self.stop

    async def commit(self, *, sync: bool = False) -> None:
        try:
            await self.writer.commit(sync=sync)
        except StoreError as error:
            raise self.halt(error) from None

    def publish(self, event: Event) -> None:
        if threading.get_ident() != self.thread:
            if not self.loop.is_closed():
                self.loop.call_soon_threadsafe(self.publish, event)
            return
        if type(event) is Warned:
            if (event.agent, event.text) in self.warned:
                return
            self.warned.add((event.agent, event.text))
            logger.warning("%s: %s", event.agent, event.text)
        event.seq = len(self.events)
        self.events.append(event)
        if self.listener is not None:
            self.listener(event)
