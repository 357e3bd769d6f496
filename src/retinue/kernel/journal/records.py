"""The facts that a journal holds. A change to any of them is a change of `FORMAT`.

A `key` is a position in the call tree: "0.2.1" is the second verb inside the third verb of the
root agent. Times of day are seconds since the epoch. `began` and `ended` are milliseconds of the
run's running time.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from retinue.kernel.types.clock import clock
from retinue.kernel.types.events import Status, StepStatus
from retinue.kernel.types.failure import Failure
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Actions, Caller, Message, ToolCall, ToolSpec, Usage
from retinue.kernel.types.pending import Decision, Pending, Wait
from retinue.kernel.types.value import Value

FORMAT = 2
TEMP = "temp:"  # The prefix of the state keys that are erased when their run ends.
BLIND = ("set", "replace", "delete")  # The writes that do not depend on what was there.

OperationKind = Literal[
    "call", "branch", "model", "tool", "step", "ask", "sleep", "wait", "timeout"
]


class Operation(Value, frozen=True, array_like=True, gc=False):
    """What the code asked for at a key. Replay compares it with what the code asks for now.

    `digest` stands for the arguments. A "timeout" is that of a caller of `parallel`.
    """

    kind: OperationKind
    name: str = ""
    digest: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.kind, self.name, self.digest and f"#{self.digest}"]))


class Write(NamedTuple):
    """A change of state. `how` says what `value` is.

    "set" has a whole value, and "delete" none. "patch" has a change to what was read (see
    `patches`). "replace" is a "set" of a large value, stored as a patch. "add" has an amount.
    An "update" counts only where a reducer folds it in.
    """

    key: str
    value: Any
    how: Literal["set", "delete", "patch", "replace", "add", "update"] = "set"


# What finished work did to its caller. A number stands for all the changes of the child with that
# number, so that none is stored twice.
Change = Write | Message | int


class BaseRecord(Value, frozen=True, tag_field="is", gc=False):
    """Records hold plain data, which has no cycles, so the garbage collector skips them."""


class Seed(BaseRecord, frozen=True, tag="seed"):
    """The state that a session was created with. Of its `shared` keys, only the names are kept."""

    writes: list[Write]
    shared: tuple[str, ...] = ()


class RunStart(BaseRecord, frozen=True, tag="run"):
    """A run began. That closes the run before it, if it was left unfinished.

    `writes` are the caller's. Only format 1 has `shared`, which brings every shared key up to date.
    `agent` names the root. With a `run_id` of the caller's, `salt` keeps the ids of questions and
    idempotency keys apart from those of another session's run by that id. `seq` counts the
    session's events before this run, so that a reader may start here. A `held` message is shown to
    nobody until it is `Admitted`. A `queued` one came through the inbox, perhaps with plain `data`
    of its sender's. With a `task_id`, the message is that background task's result. In a fork at a
    step, `inherited` has a digest of each shared write that is the original's to publish.
    """

    run_id: str
    message: str
    time: float
    shared: list[Write] | None = None
    writes: list[Write] = []
    media: tuple[Media, ...] = ()
    agent: str = ""
    salt: str = ""
    seq: int = 0
    held: bool = False
    queued: bool = False
    data: Any = None
    task_id: str = ""
    caller: Caller | None = None
    inherited: tuple[str, ...] = ()


class Resumed(BaseRecord, frozen=True, tag="resume"):
    """The run went on, with these `limits` changed. `request_id` is the caller's, if any."""

    time: float
    limits: dict[str, int | float | None] = {}
    request_id: str = ""


class Reentered(BaseRecord, frozen=True, tag="reenter"):
    """The branch at `key` had stopped, and was resumed while others still ran."""

    key: str


class RunStop(BaseRecord, frozen=True, tag="stop"):
    """The run stopped, after `seconds` of running time in all.

    If it is "ok", `changes` are the root's. If not, format 1 has there the writes that unfinished
    agents made. `error` is the text of `failure`, as its caller read it. A "blocked" run has a
    `reply`. One that was stopped has in `cut_short`, by key, the unfinished text that it had shown.
    """

    status: Status
    seconds: float
    changes: list[Change] = []
    error: str = ""
    failure: Failure | None = None
    time: float = 0.0
    reply: str = ""
    cut_short: dict[str, Message] = {}


class Called(BaseRecord, frozen=True, tag="call"):
    """An agent began. If it is `private`, what it says stays out of its caller's conversation.

    `above` names the agents above it in its transfer group, and `parallel` marks a branch. It is
    `held` if a hook may replace its reply, and `guarded` if that hook is a guard's.
    """

    key: str
    operation: Operation
    private: bool = False
    message: str | None = None
    above: tuple[str, ...] = ()
    parallel: bool = False
    held: bool = False
    guarded: bool = False


class Invoked(BaseRecord, frozen=True, tag="invoke"):
    """A tool call began, or began again after a resume. If it `is_reply`, it gives an output."""

    key: str
    operation: Operation
    call: ToolCall
    is_reply: bool = False


class Attempt(BaseRecord, frozen=True, tag="attempt"):
    """A tool or step with an effect is about to run.

    Until it is `Done` it is in doubt, unless it is `idempotent`. `repeats` names an earlier effect
    with the same name and arguments, whose outcome nobody saw. An `inherited` attempt did not run
    here: it brings the doubt about that earlier effect to this key.
    """

    key: str
    operation: Operation
    path: tuple[str, ...]
    tool: str
    arguments: dict[str, Any] | None = None
    idempotency_key: str | None = None
    time: float = 0.0
    idempotent: bool = False
    repeats: str = ""
    inherited: bool = False


class MadeByOriginal(BaseRecord, frozen=True, tag="original"):
    """In a fork, an effect that the original went on to make. A person must allow its repeat."""

    attempt: Attempt


class Done(BaseRecord, frozen=True, tag="done"):
    """A verb finished, or failed in a way that its caller handled. Replay takes it from here.

    `types` gives the origin of a typed result, or of its typed parts: [agent, schema, text].
    `edited` names the state keys that a step read or changed in place. `unseen` marks a tool call
    that did not tell its caller what became of its effects.
    """

    key: str
    operation: Operation
    result: Any = None
    changes: tuple[Change, ...] = ()
    private: bool = False
    actions: Actions | None = None
    types: Any = None
    edited: tuple[str, ...] = ()
    failure: Failure | None = None
    began: int = 0
    ended: int = 0
    unseen: bool = False


class Exited(BaseRecord, frozen=True, tag="exit"):
    """A verb was left with no result. Unless its caller handles that, a resume enters it again."""

    key: str
    operation: Operation
    status: StepStatus
    failure: Failure | None = None
    began: int = 0
    ended: int = 0


class Discarded(BaseRecord, frozen=True, tag="discard"):
    """A filter ran the work at `key` again, and so dropped the results of its first `children`."""

    key: str
    children: int


class Requested(BaseRecord, frozen=True, tag="request"):
    """A model was asked. If it gave no answer, `usage` counts no request.

    The messages are the first `keep` of request number `base`, then `messages`; unless they are
    `rendered` already, `history.render` makes them what was sent. An instruction, tools or schema
    of None is that of this agent's previous request. A number among the tools is the index of
    that tool among all that the session has stored.
    """

    key: str
    agent: str
    usage: Usage
    model: str = ""
    base: int = 0
    keep: int = 0
    messages: tuple[Message, ...] = ()
    rendered: bool = False
    instruction: str | None = None
    tools: tuple[ToolSpec | int, ...] | None = None
    output_schema: dict[str, Any] | None = None
    tool_choice: str | None = None
    shares: tuple[tuple[str, Usage], ...] = ()  # Of `usage`, by model, if several were asked.

    @property
    def by_model(self) -> tuple[tuple[str, Usage], ...]:
        return self.shares or ((self.model, self.usage),)


class Transferred(BaseRecord, frozen=True, tag="transfer"):
    key: str
    source: str
    target: str


class Unrouted(BaseRecord, frozen=True, tag="unrouted"):
    """The agent at `key` called, or transferred to, a `name` that no agent has."""

    key: str
    name: str


class Asked(BaseRecord, frozen=True, tag="ask"):
    """A person was asked. `as_given` marks arguments that are the model's, and not validated."""

    key: str
    operation: Operation
    pending: Pending
    as_given: bool = False


class Decided(BaseRecord, frozen=True, tag="decide"):
    """A pending item was settled: `by` a person, if the caller named one, or by another source."""

    id: str
    decision: Decision
    time: float
    by: str | None = None
    source: Literal["person", "reconcile", "expiry"] = "person"
    request_id: str = ""  # The caller's, if the run was live and so has no `Resumed` for it.


class Withdrawn(BaseRecord, frozen=True, tag="withdraw"):
    """Replay could not accept the decisions on these `ids`, so their items are pending again.

    An edit that did not fit its tool leaves the run paused, so its `failure` is kept here.
    """

    ids: tuple[str, ...]
    failure: Failure | None = None


class Awaited(BaseRecord, frozen=True, tag="await"):
    """A wait began. The result of a "wait" has the signal's "payload", or is None if none came."""

    key: str
    operation: Operation
    wait: Wait


class Steered(BaseRecord, frozen=True, tag="steer"):
    """The model step at `key` read these items of the inbox. Its `Done` has their messages."""

    key: str
    items: tuple[str, ...]


class Patched(BaseRecord, frozen=True, tag="patch"):
    """What `ctx.patched(name)` gave, just `before` that position."""

    name: str
    before: str
    is_new: bool


class WarningRecord(BaseRecord, frozen=True, tag="warning"):
    key: str
    agent: str
    text: str


class Wrote(BaseRecord, frozen=True, tag="wrote"):
    """What a verb's own code wrote just `before` its child at that key, whose patches build on it.

    Code that stopped without a result has its last writes here too. A resume may replace them.
    """

    before: str
    writes: tuple[Write, ...]


class Forked(BaseRecord, frozen=True, tag="fork"):
    """The `branches` from key `first` on ran side by side, and their changes must be merged.

    A reducer is code, so what it makes of the `reduced` keys is in `writes`, which follow those of
    earlier such records.
    """

    first: str
    branches: int
    reduced: tuple[str, ...] = ()
    writes: tuple[Write, ...] = ()


class SharedRead(BaseRecord, frozen=True, tag="read"):
    """The run first read a shared key. `patch` leads there from what the session last knew."""

    name: str
    patch: list[list[Any]]
    version: float = 0.0


class SharedListed(BaseRecord, frozen=True, tag="list"):
    """The run first listed its state, and found these shared keys."""

    names: tuple[str, ...]


class Stamped(BaseRecord, frozen=True, tag="stamp"):
    """When a shared key was written, `before` that position. A replacement has a `digest`."""

    name: str
    before: str
    digest: str
    time: float


class Settled(BaseRecord, frozen=True, tag="settle"):
    """This commit published the run's shared writes, or none of them if there are `conflicts`."""

    conflicts: tuple[str, ...] = ()


class Checking(BaseRecord, frozen=True, tag="check"):
    """A guard's check began at `key`. What happens below it has no events."""

    key: str


class Admitted(BaseRecord, frozen=True, tag="admit"):
    """The run's message, which was held, has passed its guards."""


class Amended(BaseRecord, frozen=True, tag="amend"):
    """`record` stands in for the run's record number `index`, whose text a filter has replaced.

    If it `erases`, the earlier row is rewritten when the run stops. If not, it is kept for those
    who read the run's steps, and only the conversation changes.
    """

    index: int
    record: Any
    erases: bool = True


Record = (
    Seed
    | RunStart
    | Resumed
    | Reentered
    | RunStop
    | Called
    | Invoked
    | Attempt
    | MadeByOriginal
    | Done
    | Exited
    | Discarded
    | Requested
    | Transferred
    | Unrouted
    | Asked
    | Decided
    | Withdrawn
    | Awaited
    | Steered
    | Patched
    | WarningRecord
    | Wrote
    | Forked
    | SharedRead
    | SharedListed
    | Stamped
    | Settled
    | Checking
    | Admitted
    | Amended
)


def now() -> float:
    """The time of day for a record, to the millisecond."""
    return int(clock.time() * 1000) / 1000


WRITES_FIELDS: dict[type, str] = {
    **dict.fromkeys([Done, RunStop], "changes"),
    **dict.fromkeys([Seed, RunStart, Wrote, Forked], "writes"),
}


def holds_temp(record: Record) -> bool:
    field = WRITES_FIELDS.get(type(record))
    for change in getattr(record, field) if field else ():
        if type(change) is Write and change.key.startswith(TEMP):
            return True
    return False


def child_key(key: str, number: int) -> str:
    return f"{key}.{number}" if key else str(number)


def is_within(key: str, branch: str) -> bool:
    """Whether `key` is `branch`, or below it."""
    return key == branch or key.startswith(f"{branch}.")


def ancestors(key: str) -> list[str]:
    """The keys above `key`, nearest first."""
    found = []
    while key := key.rpartition(".")[0]:
        found.append(key)
    return found


def key_order(key: str) -> list[int]:
    """Sorts keys as the code declared them, whatever the order in which they finished."""
    return [int(part) for part in key.split(".")]
