"""What the API takes and gives. Its OpenAPI document is made from these same types."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from retinue.kernel import Decision, Message, Pending, RunStatus, Usage, Wait, to_jsonable
from retinue.runner import RunResult
from retinue.server.users import HIDDEN_USAGE

Id = Annotated[str, Meta(min_length=1, max_length=256)]
Seq = Annotated[int, Meta(ge=0, le=2**53)]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Attachment(Body):
    """A file. `data` is its content, in base64. The type is by default the content's or name's."""

    data: bytes
    name: Annotated[str, Meta(max_length=256)] = ""
    mime_type: Annotated[str, Meta(max_length=256)] | None = None


class Modes(Body, kw_only=True):
    stream: Annotated[bool, Meta(description="Answer with server-sent events.")] = False
    wait: Annotated[
        bool, Meta(description="With false, answer 202 once it has begun or is queued.")
    ] = True


class RunRequest(Modes, kw_only=True):
    """`agent` names the root, and is needed only for a new session among several roots.

    With `queue`, the message is answered after those before it. `steer` queues it so that a run
    under way may read it, and `at` until a time: in RFC 3339, or in seconds since the epoch.
    A steering message's result is that of the run which read it. `state` is written first.
    """

    message: str
    agent: str | None = None
    state: dict[str, Any] | None = None
    media: Annotated[list[Attachment], Meta(max_length=100)] = []
    queue: bool = False
    steer: bool = False
    at: Annotated[datetime, Meta(tz=True)] | float | None = None


class SignalRequest(Body, kw_only=True):
    """For the session's next `ctx.wait_for(name)`.

    A repeat of an `id` is dropped, and is a 409 if its payload differs.
    """

    name: Id
    payload: Any = None
    id: Id | None = None


class ResumeRequest(Modes, kw_only=True):
    """`decisions` go by pending id. With none, a failed or interrupted run is tried again.

    A bad edit is a 400, and its item stays open. Decisions count while other branches run.
    """

    decisions: dict[str, Decision] = {}


class ForkRequest(Body, kw_only=True):
    """`at` is the id of a finished run, by default the latest. Who inspects may give "RUN/KEY"."""

    at: Id | None = None


class Page(Struct):
    after: Annotated[str, Meta(max_length=256, description="The page before's `next`.")] = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Search(Page):
    query: Annotated[str, Meta(description="Words that the conversation must all have.")] = ""
    status: Literal["new"] | RunStatus | None = None
    user: Annotated[str | None, Meta(description="If given, it must be your own id.")] = None
    since: Annotated[float | None, Meta(description="The earliest `last_update_time`.")] = None
    until: Annotated[float | None, Meta(description="The time that it must lie before.")] = None


class Cursor(Struct):
    after: Annotated[Seq, Meta(description="The last `seq` seen. Last-Event-ID overrides it.")] = 0


class AgentInfo(Struct, omit_defaults=True):
    """A pooled agent has a `template`. Its name is also the id of its one session."""

    name: str
    description: str
    template: str | None = None


class Agents(Struct):
    agents: list[AgentInfo]


class SessionInfo(Struct):
    """`status` is "new", or that of the latest run, whose id is `run_id`."""

    id: str
    status: Literal["new"] | RunStatus
    run_id: str
    last_update_time: float


class Sessions(Struct):
    """`next` is the `after` of the next page, or null on the last."""

    sessions: list[SessionInfo]
    next: str | None


class SessionDetail(SessionInfo):
    """`agent` names the root of the latest run, and `runs` has the ids of all, oldest first."""

    agent: str
    user_id: str
    state: dict[str, Any]
    messages: list[Message]
    pending: list[Pending]
    waits: list[Wait]
    runs: list[str]


class PausedSession(SessionInfo):
    agent: str
    user_id: str
    pending: list[Pending]


class Inbox(Struct):
    """The sessions that await a decision. It pages as the list of sessions does."""

    sessions: list[PausedSession]
    next: str | None


class Totals(Usage, frozen=True, omit_defaults=False):
    """What a run's model calls used. `cost` is in US dollars, or null if a price is unknown.

    The tokens are `estimated` if a provider reported none.
    """


class FileInfo(Struct):
    """A file that a run made, of `size` bytes. Its place in the list is its number, from 0."""

    name: str
    mime_type: str
    size: int


class Result(Struct, tag_field="kind", tag="result"):
    """A run as it stands. `agent` names who replied, and `error` says why it stopped short."""

    session_id: str
    run_id: str
    status: Literal["queued"] | RunStatus
    text: str
    output: Any
    agent: str
    state: dict[str, Any]
    pending: list[Pending]
    waits: list[Wait]
    error: str | None
    error_code: str | None
    warnings: list[str]
    media: list[FileInfo]
    usage: Annotated[Totals, Meta(description="Absent for an end user.")] | UnsetType = UNSET


class Accepted(Struct):
    """A run that has begun, or is queued. The Location header says where to read it."""

    session_id: str
    run_id: str


class Signalled(Struct):
    """A signal that is stored."""

    session_id: str
    name: str


class Cancelled(Struct, omit_defaults=True):
    """`cancelled` is false if there was no run to end.

    `pending` has the effects that were under way. They are in doubt, and `resume` settles them:
    `answer` if one took effect, and `retry` if it did not. The run stays cancelled.
    """

    cancelled: bool
    pending: list[Pending] = []


def paged(rows: list[Any], query: Page) -> tuple[list[Any], str | None]:
    """A page and its `next`, from one row more than the page holds."""
    return rows[: query.limit], rows[query.limit - 1].id if rows[query.limit :] else None


def as_result(run: RunResult) -> Result:
    fields = {name: getattr(run, name) for name in Result.__struct_fields__}
    fields["output"] = to_jsonable(run.output, lenient=True)
    fields["usage"] = UNSET if run.usage is HIDDEN_USAGE else Totals(**structs.asdict(run.usage))
    fields["media"] = [FileInfo(each.name, each.mime_type, len(each.content)) for each in run.media]
    return Result(**fields)
