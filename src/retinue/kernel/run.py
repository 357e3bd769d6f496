"""What all the contexts of one live run share."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from retinue.kernel.errors import Halt, RetinueError, StoreError
from retinue.kernel.events import Event, EventLog, Warned
from retinue.kernel.filters import Hooks
from retinue.kernel.journal import Journal
from retinue.kernel.limits import Limits
from retinue.kernel.messages import Usage

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.frame import Frame
    from retinue.kernel.model import Model, ModelChoice
    from retinue.kernel.rules import Rule

STRIDE = 256

logger = logging.getLogger("retinue")

# Each sees every run before it starts. A system test reaches the runners that its subject makes so.
observers: list[Callable[[Run], None]] = []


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
    ids: frozenset[int]  # Of those agents.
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
        turn = writer.journal.turn
        assert turn is not None
        self.setup = setup
        self.writer = writer
        self.append = turn.add
        self.durable = writer.durable
        self.journal = writer.journal
        self.turn = turn
        self.limits = Limits(**vars(setup.limits) | turn.limits) if turn.limits else setup.limits
        self.hooks = setup.hooks_now()
        self.deps = deps
        self.listener = listener
        self.log = EventLog()
        self.replay = turn.seen if turn.called else {}  # What earlier attempts at this run left.
        self.model_calls = turn.usage.requests  # Unlike usage, it counts calls under way.
        self.stride = 0 if listener else STRIDE  # Frames left before others get a turn.
        self.agents = setup.agents  # And those made during the run, once they are called.
        self.typed: dict[int, tuple[Any, Any]] = {}  # id(output): (output, its origin)
        self.tool_rules: dict[str, list[Rule]] = {}  # By the key of the call to their tool.
        self.asked: dict[str, Model] = {}  # By the key of the model call.
        self.repeats: dict[str, int] = {}  # key: its children before a filter ran it again
        self.unknown: list[tuple[str, str]] = []  # (caller, a name that matched no sub-agent)
        self.stop: Halt | None = None
        self.listings: dict[str, str] = {}  # Recorded ones, by toolset: a system test fills it.
        self.warned: set[tuple[str, str]] = set()
        self.began = monotonic() - turn.seconds
        self.epoch = int(self.began * 1000)
        self.deadline = None if self.limits.seconds is None else self.began + self.limits.seconds
        self.max_depth = inf if self.limits.depth is None else self.limits.depth
        self.max_calls = inf if self.limits.calls is None else self.limits.calls
        self.max_model_calls = inf if self.limits.model_calls is None else self.limits.model_calls
        self.metered = self.limits.tokens is not None or self.limits.cost is not None
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        for observe in observers:
            observe(self)
        self.filtered = any(self.hooks)

    @property
    def events(self) -> list[Event]:
        return self.log.read()

    async def breathe(self) -> None:
        self.stride = 0 if self.listener else STRIDE
        await asyncio.sleep(0)

    def halt(self, error: RetinueError) -> Halt:
        """Let no more work start anywhere in the tree. The first reason given stands."""
        self.stop = self.stop or Halt(error)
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
            self.warned.add(about)
            logger.warning("%s: %s", *about)
        frame.emit(event)
