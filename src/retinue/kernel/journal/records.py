"""The facts that a journal holds. A change to any of them is a change of `FORMAT`.

A `key` is a place in the call tree, such as "0.2.1". A `what` holds a verb's kind, its name and a
digest of its arguments: replay compares it with what the code asks for at that place.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Actions, Message, ToolSpec, Usage, Value
from retinue.kernel.types.pending import Decision, Pending

FORMAT = 2

Status = Literal["running", "ok", "paused", "failed", "interrupted", "cancelled"]


class Write(NamedTuple):
    """A change of state. An "update" counts only where a reducer folds it in."""

    key: str
    value: Any
    how: Literal["set", "update", "delete"] = "set"


# A number stands for the effects of the child with that number, so that none is stored twice.
Effect = Write | Message | int


class Base(Value, frozen=True, tag_field="is", gc=False):
    """Records hold plain data, which has no cycles. So the collector need not go over them."""


class Seed(Base, frozen=True, tag="seed"):
    """The state that a session was created with."""

    writes: list[Write]


class RunStart(Base, frozen=True, tag="run"):
    """A turn began. It closes the turn before it, if that was left unfinished.

    `shared` brings the `user:` and `app:` keys up to date, and `writes` are the caller's.
    `agent` names the root. With a `run_id` of the caller's, `salt` keeps the ids of questions and
    idempotency keys apart from those of another session's run by that id.
    """

    run_id: str
    message: str
    time: float
    shared: list[Write] = []
    writes: list[Write] = []
    media: tuple[Media, ...] = ()
    agent: str = ""
    salt: str = ""


class Resumed(Base, frozen=True, tag="resume"):
    time: float
    limits: dict[str, int | float | None] = {}


class RunStop(Base, frozen=True, tag="stop"):
    """A turn stopped after `seconds` of running time in all.

    If it is "ok", `effects` are the root's. If not, they are the writes that unfinished agents
    made and so no other record holds.
    """

    status: Status
    seconds: float
    effects: list[Effect] = []
    error: str = ""


class Called(Base, frozen=True, tag="call"):
    """An agent began. If it is `private`, what it says stays out of its caller's conversation.

    `above` names the agents above it in its transfer group, and `parallel` marks a branch.
    """

    key: str
    what: str
    private: bool = False
    message: str | None = None
    above: tuple[str, ...] = ()
    parallel: bool = False

    @property
    def name(self) -> str:
        name = self.what.removeprefix("call ")
        return name.rpartition(" #")[0] if self.private else name


class Attempt(Base, frozen=True, tag="attempt"):
    """A step with an effect is about to run. Until it is `Done`, it is in doubt."""

    key: str
    what: str
    path: tuple[str, ...]
    tool: str
    arguments: dict[str, Any] | None = None
    idempotency_key: str | None = None


class Failure(Value, frozen=True):
    type_name: str
    message: str
    path: tuple[str, ...]
    timed_out: bool = False


class Done(Base, frozen=True, tag="done"):
    """A call or step finished, or failed in a way that its caller handled.

    `types` gives the origin of a typed result, or of its typed parts: [agent, schema, text].
    `edited` names the state keys that a step changed in place. `began` and `ended` are
    milliseconds of the run's running time.
    """

    key: str
    what: str
    result: Any = None
    effects: tuple[Effect, ...] = ()
    private: bool = False
    actions: Actions | None = None
    types: Any = None
    edited: tuple[str, ...] = ()
    failure: Failure | None = None
    began: int = 0
    ended: int = 0


class Requested(Base, frozen=True, tag="request"):
    """A model answered a request.

    Its messages are the first `keep` of request number `base`, then `messages`; unless they are
    `rendered` already, `history.render` makes them what was sent. An instruction, tools or schema
    of None is that of this agent's previous request. A number among the tools is the place of
    that tool among all that the session has stored.
    """

    key: str
    agent: str
    usage: Usage
    model: str | None = None
    base: int = 0
    keep: int = 0
    messages: tuple[Message, ...] = ()
    rendered: bool = False
    instruction: str | None = None
    tools: tuple[ToolSpec | int, ...] | None = None
    output_schema: dict[str, Any] | None = None


class Transferred(Base, frozen=True, tag="transfer"):
    key: str
    source: str
    target: str


class Asked(Base, frozen=True, tag="ask"):
    key: str
    what: str
    pending: Pending


class Decided(Base, frozen=True, tag="decide"):
    id: str
    decision: Decision
    time: float


Record = (
    Seed
    | RunStart
    | Resumed
    | RunStop
    | Called
    | Attempt
    | Done
    | Requested
    | Transferred
    | Asked
    | Decided
)


def child_key(key: str, number: int) -> str:
    return f"{key}.{number}" if key else str(number)


def key_order(key: str) -> list[int]:
    """Sorts keys as the code declared them, whatever the order in which they finished."""
    return [int(part) for part in key.split(".")]
