"""Who asks, and the one view of a session that they get on every protocol.

For anyone who does not inspect, the view builds each event, message and result anew from the
fields that it names. So an event or a field that is added elsewhere is hidden until it is named.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from retinue.kernel import (
    Allow,
    Decision,
    Event,
    Message,
    Pending,
    RunLog,
    ToolCall,
    Usage,
    UsageError,
    ancestors,
    events,
    to_jsonable,
)
from retinue.runner import RunResult
from retinue.runner.result import messages_of_run
from retinue.server.errors import IN_LOG, Forbidden, logger
from retinue.sessions import Session
from retinue.sessions.names import check_name

AWAITED = "A reviewer's decision is awaited."
TOOL_FAILED = "The tool failed."
HIDDEN_USAGE = Usage()  # Stands in a result for usage that is to be left out.


def names_of(setting: str, given: Iterable[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else [*given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{setting} is {given!r:.80}. Give a list of names, as text.")
    return frozenset(names)


@dataclass(frozen=True)
class User:
    """What `authenticate` may return. A plain id stands for `User(id)`: an end user.

    Args:
        id: The `user_id` of their sessions, and the `by` of their decisions.
        approves: Which approvals and doubts they decide: those in their "own" sessions, those of
            "all" users, or those of any user for which a function of the `Pending` is true. That
            function is sync. If it raises, that is logged and counts as no.
        inspects: Whether they see all of a session, may set any state but `app:` keys, and may
            send signals. Deciding still needs `approves`.
        signals: The names of the signals that they may send to any user's session, as a webhook
            does. This lets them see and decide nothing there.
    """

    id: str
    _: KW_ONLY
    approves: Literal["own", "all"] | Callable[[Pending], bool] | None = None
    inspects: bool = False
    signals: Collection[str] = ()

    def __post_init__(self) -> None:
        check_name("user id", self.id)
        is_rule = callable(self.approves) and not inspect.iscoroutinefunction(self.approves)
        if not (is_rule or self.approves in (None, "own", "all")):
            raise UsageError(
                f'approves is {self.approves!r:.80}. Give "own", "all", None, or a function of '
                "the Pending that is not async."
            )
        if not isinstance(self.inspects, bool):
            raise UsageError(f"inspects is {self.inspects!r:.80}. Give True or False.")
        object.__setattr__(self, "signals", names_of("signals", self.signals))


ONLY_USER = User("user", approves="own", inspects=True)  # With a token, or on loopback.


@dataclass(frozen=True)
class UserView:
    """What `user` may see and do. An `owner` is the id of the user whose session it is."""

    user: User
    client_state: frozenset[str] = frozenset()
    client_tools: frozenset[str] = frozenset()

    @property
    def id(self) -> str:
        return self.user.id

    @property
    def inspects(self) -> bool:
        return self.user.inspects

    @property
    def reviews(self) -> bool:
        """Whether they may decide anything in other users' sessions."""
        return self.user.approves not in (None, "own")

    def decides(self, item: Pending, owner: str) -> bool:
        approves = self.user.approves
        if _is_for_owner(item):
            return owner == self.id
        if not callable(approves):
            return approves == "all" or (approves == "own" and owner == self.id)
        try:
            verdict = approves(item)
            if inspect.isawaitable(verdict):
                raise TypeError("It returned an awaitable. Give a function that is not async.")
            return bool(verdict)
        except Exception:  # One odd item must not close the whole inbox.
            logger.exception("approves= of %r failed on %s, which counts as no.", self.id, item.id)
            return False

    def is_reviewing(self, run: RunLog, owner: str) -> bool:
        """Whether another user's run awaits their decision, or has had one from them."""
        decided = any(record.by == self.id for record in run.decided.values())
        return decided or any(self.decides(item, owner) for item in run.pending())

    def check_decides(self, item: Pending, decision: Decision, owner: str) -> None:
        if not self.decides(item, owner):
            whose = "the session's owner" if _is_for_owner(item) else "a reviewer"
            raise Forbidden(f"{item.id} is for {whose} to decide, so nothing was resumed.")
        edit = decision.arguments if isinstance(decision, Allow) else None
        if edit is not None and not self.decides(item.replace(arguments=edit), owner):
            raise Forbidden("You may not approve the call as you edited it. Nothing was resumed.")

    def check_sets(self, key: str) -> None:
        if key.startswith("app:") and self.user is not ONLY_USER:
            raise Forbidden(
                f"All users share the state key {key!r:.80}, so a request may not set it. "
                "Use a user: key, or set it in an agent."
            )
        if not (self.inspects or key in self.client_state):
            raise Forbidden(
                f"A client may not set the state key {key!r:.80}, so nothing was run. "
                "Leave it out, or name it in the app's client_state."
            )

    def check_inspects(self, why: str = "This shows what agents do in private.") -> None:
        if not self.inspects:
            raise Forbidden(f"{why} It needs a user who inspects.")

    def state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in state.items() if self.inspects or k in self.client_state}

    def pending(self, item: Pending, owner: str) -> Pending:
        """Only who decides an approval or a doubt learns what it is about."""
        is_question = _is_for_owner(item)
        if self.inspects or (not is_question and self.decides(item, owner)):
            return item
        return Pending(
            id=item.id,
            kind=item.kind,
            agent=item.path[0],  # The agent that waits may be a delegate.
            path=item.path[:1],
            prompt=item.prompt if is_question else AWAITED,
            created_at=item.created_at,
            expires_at=item.expires_at,
            for_reviewer=item.for_reviewer,
        )

    def decisions(self, run: RunLog, owner: str) -> dict[str, Decision]:
        """Those that the user could have made. Another's may have a note or a tool's result."""
        if self.inspects:
            return run.decisions
        theirs = {id for id, asked in run.asked.items() if self.decides(asked.pending, owner)}
        return {id: decision for id, decision in run.decisions.items() if id in theirs}

    def error(self, text: str, status: str, run_id: str) -> str:
        """Why a run stopped short, or "" if `text` is empty."""
        if self.inspects or not text:
            return text
        if status in ("cancelled", "interrupted"):
            return f"The run was {status}."
        return f"The run failed. {IN_LOG.format(run_id)}"

    def reply(self, value: Any, messages: Iterable[Message]) -> Any:
        """A reply's text or output, less the reasons of the failed branches that it gathers."""
        if self.inspects:
            return value
        failures = [m for m in messages if m.role == "assistant" and m.is_error]
        return _without(to_jsonable(value, lenient=True), failures) if failures else value

    def text(self, run: RunLog) -> str:
        """The text of a stored run's reply."""
        if self.inspects or not run.reply.said:
            return run.reply.text
        said = (message for step in run.steps().values() for message in step.messages)
        return str(self.reply(run.reply.text, said))

    def calls(self, calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
        watched = (call for call in calls if call.name in self.client_tools)
        return tuple(ToolCall(call.name, call.arguments, call.id) for call in watched)

    def messages(self, messages: list[Message]) -> list[Message]:
        if self.inspects:
            return messages
        shown, watched = list[Message](), set[str]()
        for message in messages:
            role, text, agent, media = message.role, message.text, message.agent, message.media
            # A user message with an agent is a note for that agent. A task's is a tool's result.
            if role == "user" and not (agent or message.task_id):
                shown.append(Message(role, text, media=media))
            elif role == "assistant":
                calls, transfer = self.calls(message.tool_calls), message.transfer
                watched.update(call.id for call in calls)
                text = _failed(message) if message.is_error else text
                if text or calls or transfer or media:
                    shown.append(Message(role, text, agent, calls, transfer=transfer, media=media))
            elif role == "tool" and message.call_id in watched:
                id = message.call_id
                if message.is_error:
                    shown.append(Message(role, TOOL_FAILED, agent, call_id=id, is_error=True))
                else:
                    shown.append(Message(role, text, agent, call_id=id, media=media))
        return shown

    def session(self, session: Session) -> Session:
        if self.inspects:
            return session
        return Session(
            id=session.id,
            app_name=session.app_name,
            user_id=session.user_id,
            status=session.status,
            state=self.state(session.state),
            messages=self.messages(session.messages),
            pending=[self.pending(item, session.user_id) for item in session.pending],
            runs=session.runs,
            last_update_time=session.last_update_time,
            agent=session.agent,
        )

    def result(self, result: RunResult, owner: str) -> RunResult:
        """The `messages` of what it gives are only those of the run."""
        messages = messages_of_run(result)
        if self.inspects:
            whole = copy.copy(result)
            whole.messages = messages
            return whole
        pending = [self.pending(item, owner) for item in result.pending]
        shown = RunResult(
            status=result.status,
            text=self.reply(result.text, messages),
            output=self.reply(result.output, messages),
            agent=pending[0].agent if pending else result.agent,
            pending=pending,
            session_id=result.session_id,
            run_id=result.run_id,
            error=self.error(result.error or "", result.status, result.run_id) or None,
            error_code=result.error_code,
            started_at=result.started_at,
            ended_at=result.ended_at,
        )
        shown.state, shown.messages = self.state(result.state), self.messages(messages)
        files = {file for message in shown.messages for file in message.media}
        shown.usage = HIDDEN_USAGE
        shown.media = [file for file in result.media if file in files]
        return shown

    def in_room(self, result: RunResult, owner: str) -> RunResult:
        """A member's result. Of another user's agent, only the reply is shown."""
        return (self if owner == self.id else UserView(User(self.id))).result(result, owner)


class EventView:
    """The events that a user who does not inspect gets. It must see each run from its start."""

    def __init__(self, view: UserView, owner: str) -> None:
        self._view = view
        self._owner = owner
        self._private: set[str] = set()  # The keys of delegations and private model calls.
        self._tools: set[str] = set()  # A tool's own events may be shown, but none below it.
        self._speakers: set[str] = set()  # The keys whose text is known to join the conversation.
        self._has_failure = False  # Whether an agent of the run has failed.
        self._quotes_failure = False  # Whether the latest reply may give that agent's reason.

    def select(self, event: Event) -> Event | None:
        match event:
            case events.RunStarted(resumed=False):
                self._private, self._tools, self._speakers = set(), set(), set()
                self._has_failure = self._quotes_failure = False
            case events.AgentEnd():
                self._has_failure |= event.status == "failed"
                self._quotes_failure = self._has_failure and event.gathered
            case events.AgentStart(message=None) | events.ModelStart(private=False):
                self._speakers.add(event.key)
            case events.AgentStart() | events.ModelStart():
                self._private.add(event.key)
            case events.ToolCalled():
                self._tools.add(event.key)
        if isinstance(event, events.Waiting):
            item = self._view.pending(event.pending, self._owner)
            return events.Waiting(
                item, agent=item.agent, path=item.path, key=event.key, seq=event.seq
            )
        above = ancestors(event.key)
        if self._private.intersection([event.key, *above]) or self._tools.intersection(above):
            return None
        if shown := self._copy(event):
            shown.agent, shown.path = event.agent, event.path
            shown.key, shown.seq = event.key, event.seq
        return shown

    def _copy(self, event: Event) -> Event | None:
        view, speaks = self._view, event.key in self._speakers
        match event:
            case events.RunStarted():
                message = "" if event.task_id else event.message
                return events.RunStarted(event.run_id, message, event.resumed, event.task_id)
            case events.RunEnded(run_id=run_id, status=status):
                error = view.error(event.error, status, run_id)
                text = "" if self._quotes_failure else event.text
                return events.RunEnded(run_id, status, text, error, event.error_code)
            case events.AgentStart():
                return events.AgentStart(parallel=event.parallel)
            case events.AgentEnd():
                text = "" if self._quotes_failure else event.text
                return events.AgentEnd(text, event.status, event.gathered)
            case events.Transfer():
                return events.Transfer(event.target)
            case events.ModelStart():
                return events.ModelStart()
            case events.TextDelta() if speaks:
                return events.TextDelta(event.text)
            case events.ModelRetry() if speaks:
                return events.ModelRetry("", event.delay)
            case events.ModelEnd(private=False):
                return events.ModelEnd(event.text, view.calls(event.tool_calls), Usage())
            case events.Progress():
                return events.Progress(event.text, event.done, event.total)
            case events.ToolCalled(tool=tool) if tool in view.client_tools:
                return events.ToolCalled(tool, event.arguments, event.call_id)
            case events.ToolExecuted(tool=tool) if tool in view.client_tools:
                text, output = (TOOL_FAILED, None) if event.is_error else (event.text, event.output)
                return events.ToolExecuted(tool, text, output, event.is_error, event.call_id)
        return None


def _failed(stand_in: Message) -> str:
    return f"{stand_in.agent} failed."


def _without(value: Any, failures: list[Message]) -> Any:
    match value:
        case str():
            for failure in failures:
                value = value.replace(failure.text, _failed(failure))
        case {"error": str(reason)} if any(f.text.endswith(reason) for f in failures):
            return {"error": "The branch failed."}
        case dict():
            return {key: _without(item, failures) for key, item in value.items()}
    return value


def _is_for_owner(item: Pending) -> bool:
    return item.kind == "question" and not item.for_reviewer
