"""What all the frames of one live run share."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol

from msgspec import Struct

from retinue.kernel.engine.node import AgentNode
from retinue.kernel.hooks import CheckSwap, Hooks, StepSwap
from retinue.kernel.interfaces import (
    BaseAgent,
    BaseTool,
    ForeignModel,
    InvocationContext,
    Model,
    ModelChoice,
    Rule,
)
from retinue.kernel.journal.journal import Journal
from retinue.kernel.journal.live_events import LiveEvents
from retinue.kernel.journal.records import (
    Done,
    Operation,
    Record,
    Reentered,
    Unrouted,
    WarningRecord,
    Write,
    ancestors,
    is_within,
)
from retinue.kernel.journal.retraction import Retraction
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.types.errors import Abort, RetinueError, StoreError
from retinue.kernel.types.events import Event, ModelRetry, ReasoningDelta, TextDelta
from retinue.kernel.types.limits import Limits
from retinue.kernel.types.messages import Message, ToolCall, Usage
from retinue.kernel.types.pending import Wait
from retinue.kernel.types.secrets import get_logger
from retinue.kernel.types.value import T

CHECKPOINT_EVERY = 256  # Frames, if nobody reads the run's events as they come.

# Records the decisions that have come for a live run, which has stopped at these pending ids.
TakeDecisions = Callable[[Collection[str]], Awaitable[None]]

logger = get_logger("retinue")


class RunInbox(Protocol):
    """The open items of the session's inbox, as far as its writer has read them."""

    @property
    def is_behind(self) -> bool:
        """Whether an item is known to have come since the last `read`."""

    @property
    def may_have_items(self) -> bool: ...

    async def read(self) -> None: ...

    def now(self) -> float:
        """The time by the store's clock, once the inbox has been read."""

    def signals(self) -> dict[str, tuple[str, Any]]:
        """For each wait whose signal has come, by its key: the item's id and the payload."""

    def steering(self) -> dict[str, tuple[Message, list[Write]]]:
        """The messages for the latest run's next request, by the item's id."""

    def take(self, item_id: str) -> None:
        """Have the next commit close the item, as one that the latest run has had."""


class Writer(Protocol):
    """The one writer of a session: the only way to add to its journal."""

    journal: Journal
    session_id: str
    user_id: str
    loop: asyncio.AbstractEventLoop
    durable: bool  # Whether a commit outlives the process, and so is worth waiting for.

    @property
    def inbox(self) -> RunInbox: ...

    def append(self, record: Record) -> None: ...

    async def commit(self, *, sync: bool = False) -> None:
        """Store all that was appended. With `sync` it survives a power cut as well."""

    async def recall(self, query: str) -> list[dict[str, Any]]:
        """Excerpts of the user's other sessions that match `query`."""

    def commit_soon(self) -> None:
        """Begin a commit once the calling task waits, unless one has begun by then."""

    @property
    def owes_commit(self) -> bool:
        """Whether what `commit_soon` was asked to store is not stored yet."""


class CallSite(Struct, frozen=True, kw_only=True):
    """A background tool's call, and all that a task needs to make it as if in that place."""

    tool: BaseTool
    call: ToolCall
    route: list[tuple[str, str]]  # Each "agent" or "tool" from the root down, with its name.
    rules: list[Rule]
    depth: int
    limits: Limits
    state: dict[str, Any]


class RunSettings(Struct, frozen=True, kw_only=True):
    """What a runner gives to each of its runs. `root` is the node from which it calls its agent."""

    root: AgentNode
    agents: dict[str, BaseAgent]
    output_keys: frozenset[str]
    hooks: Hooks
    rules: list[Rule]
    limits: Limits
    model: ModelChoice | None
    resolve: Callable[[str | ForeignModel | None], Model]
    price: Callable[[Model, Usage, Mapping[str, Any]], float | None]
    innermost: Hooks = Hooks()  # Model and tool hooks that go inside those of agents and tools.
    step_swaps: tuple[StepSwap, ...] = ()
    check_swaps: tuple[CheckSwap, ...] = ()
    start_task: Callable[[InvocationContext, CallSite], Awaitable[str]] | None = None
    is_task: bool = False  # Nobody waits for a task, so a background tool in one runs in place.
    observer: Callable[[Event], None] | None = None  # It hears every run, however that began.


class RunContext:
    """The latest run in the journal of `writer`, from its start or a resume until it stops."""

    awaiting_verdict: tuple[Callable[[bool], None], ...] = ()  # See `when_judged`.

    def __init__(
        self,
        settings: RunSettings,
        writer: Writer,
        deps: Any,
        listener: Callable[[Event], None] | None,
        new_context: Callable[[Any], InvocationContext],
        take_decisions: TakeDecisions,
    ) -> None:
        assert writer.journal.run is not None
        if settings.observer:
            listener = partial(_tell_both, settings.observer, listener)
        self.settings = settings
        self.writer = writer
        self.inbox = writer.inbox
        self.take_decisions = take_decisions
        self.journal = writer.journal
        self.log: RunLog = writer.journal.run
        self.deps = deps
        self.new_context = new_context  # Of a frame. The context's class imports the whole engine.
        self.loop = writer.loop
        self.events = LiveEvents(self.log.records, listener)
        self.agents = settings.agents  # With those made during the run, once they are called.
        self.typed: dict[int, tuple[Any, Any]] = {}  # id(output): (output, its origin)
        self.limits = settings.limits
        self.began = monotonic() - self.log.seconds  # As if it had run without a break.
        self.model_calls = 0  # Unlike usage, this counts calls under way.
        self.aborted: Abort | None = None
        self.draining: RetinueError | None = None  # What stops the run at its next effect.
        self.ended = False
        self.expected: dict[str, Operation] = {}  # What replay must ask for, by key.
        self.reached: set[str] = set()  # The keys that the run had got to before this resume.
        self.holds: dict[str, list[Event]] = {}  # The deltas that wait, by the key of the hook.
        self.retractions: list[Retraction] = []  # Of texts that other branches may still record.
        self.blocked: dict[str, Wait | str] = {}  # Where it has stopped, for a wait or pending id.
        self.sleeping: dict[Any, float] = {}  # The frames that sleep in place, and until when.
        self.taking: dict[str, list[str]] = {}  # By key, the items that its `Done` will close.
        self.frames_left = 0 if listener else CHECKPOINT_EVERY  # Until the next checkpoint.
        self._unrecorded = writer.journal.shared.unrecorded
        self._thread = threading.get_ident()
        self._noted: set[object] = set()
        if self.log.resumes:
            self._prepare_replay()
        if listener:
            self.events.tell()

    def _prepare_replay(self) -> None:
        log = self.log
        self.limits = Limits(**self.limits.changes() | log.limits)
        self.model_calls = log.usage.requests
        self.expected = log.operations()
        self.reached = {key for record in log.records if (key := getattr(record, "key", None))}
        self._noted = {_identity(r) for r in log.records if isinstance(r, WarningRecord | Unrouted)}

    def reenter(self, branch: str) -> None:
        """Prepare to replay `branch` alone, which has stopped."""
        keys = {key for record in self.log.records if (key := getattr(record, "key", None))}
        self.reached |= {key for key in keys if is_within(key, branch)}
        self.expected |= {k: op for k, op in self.log.operations().items() if is_within(k, branch)}
        self.unblock(branch)
        self.record(Reentered(branch))

    def unblock(self, branch: str) -> None:
        self.blocked = {k: on for k, on in self.blocked.items() if not is_within(k, branch)}

    def __repr__(self) -> str:
        return f"RunContext({self.log.id!r})"

    def elapsed_ms(self) -> int:
        return int((monotonic() - self.began) * 1000)

    def record(self, record: Record) -> None:
        if not self.ended:  # A task or thread may outlive the run.
            if self._unrecorded:
                self.record_reads()
            self.writer.append(record)
            if self.taking and type(record) is Done:
                for item_id in self.taking.pop(record.key, ()):
                    self.inbox.take(item_id)
            if self.events.listener:
                self.events.tell()

    def record_reads(self) -> None:
        """Record what has been seen of the shared keys, before anything that depends on it."""
        while self._unrecorded:
            self.writer.append(self._unrecorded.popleft())

    def publish(self, event: Event) -> None:
        """Publish a transient event, unless a hook holds it back or a guard's check made it."""
        if self.log.is_checking(event.key):
            return
        if isinstance(event, TextDelta | ReasoningDelta | ModelRetry):
            for key in (event.key, *ancestors(event.key)):
                if key in self.holds:
                    return self.holds[key].append(event)
        self.events.add(event)

    def note(self, record: WarningRecord | Unrouted) -> None:
        """Record a fact once, however often replay or a loop comes to it."""
        if _identity(record) not in self._noted:
            self._noted.add(_identity(record))
            self.record(record)
            if isinstance(record, WarningRecord):
                logger.warning("%s: %s", record.agent, record.text, extra={"run_id": self.log.id})

    async def commit(self, *, sync: bool = False) -> None:
        if not self.writer.durable:
            return self.writer.commit_soon()
        try:
            await self.writer.commit(sync=sync)
        except StoreError as error:
            raise self.abort(error) from None

    async def read_inbox(self) -> None:
        try:
            await self.inbox.read()
        except StoreError as error:
            raise self.abort(error) from None

    async def checkpoint(self) -> None:
        """Give a stream's reader and other tasks a turn, even if no work ever waits."""
        self.frames_left = 0 if self.events.listener else CHECKPOINT_EVERY
        await asyncio.sleep(0)

    def abort(self, error: RetinueError) -> Abort:
        """Let no more work start anywhere in the tree. The first reason given stands."""
        self.aborted = self.aborted or Abort(error)
        return self.aborted

    def exceeded(self, limit: str, agents: Sequence[str], path: tuple[str, ...]) -> Abort:
        return self.abort(self.limits.exceeded(limit, agents, path))

    def recent_agents(self) -> list[str]:
        """The agents that asked a model last, to show a loop."""
        return [request.agent for request in self.log.requests[-64:]]

    def call_in_loop(self, fn: Callable[[T], None], argument: T) -> None:
        """Call `fn` on the run's loop, from any thread."""
        if threading.get_ident() == self._thread:
            fn(argument)
        elif not self.loop.is_closed():
            self.loop.call_soon_threadsafe(fn, argument)


def _tell_both(
    observer: Callable[[Event], None], listener: Callable[[Event], None] | None, event: Event
) -> None:
    observer(event)
    if listener:
        listener(event)


def _identity(record: WarningRecord | Unrouted) -> object:
    return (record.agent, record.text) if isinstance(record, WarningRecord) else record
