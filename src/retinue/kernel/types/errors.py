"""Every error that Retinue raises. A message gives the fact, the likely cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from retinue.kernel.types.pending import Pending


class RetinueError(Exception):
    """The base of every error.

    `code` says what kind of error it is, and `details` holds its facts as data. Both are stored, so
    they are the same on replay. `path` names the agents from the root to the one at fault. If the
    error ended a run, `result` is the `RunResult` so far.
    """

    code = "error"
    result: Any = None

    def __init__(self, message: str, *, path: tuple[str, ...] = (), **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.path = path
        self.details = {name: fact for name, fact in details.items() if fact is not None}

    def __str__(self) -> str:
        return f"{' > '.join(self.path)}: {self.message}" if self.path else self.message


class UsageError(RetinueError, ValueError):
    """An agent, tool, model or runner was set up or used in a way that cannot work."""

    code = "usage_error"


class StateError(RetinueError, ValueError):
    """A value cannot be stored."""

    code = "state_error"


class StateConflict(RetinueError):
    """Two branches or sessions read a state key, and changed the same part of it.

    `details` has the `key`. The run fails, and none of its writes to shared keys is published.
    Agents cannot catch it, and a resume fails again: send a new message.
    """

    code = "state_conflict"


class AgentError(RetinueError):
    """A verb failed. `type_name`, `message` and `code` are the original's, live and on replay.

    The `code` of an exception that is not Retinue's is "exception". If a model failed, this is a
    `ModelError` as well, with its `status`.
    """

    code = "exception"
    status: int | None = None

    def __init__(
        self, message: str, *, type_name: str = "", path: tuple[str, ...] = (), **details: Any
    ) -> None:
        super().__init__(message, path=path, **details)
        self.type_name = type_name or type(self).__name__

    def __str__(self) -> str:
        return f"{' > '.join(self.path) or 'The agent'} failed with {self.reason}"

    @property
    def reason(self) -> str:
        """The original's type and message, and the effects that a failed delegation completed."""
        reason = f"{self.type_name}: {self.message}" if self.message else self.type_name
        return reason + list_completed(self.details.get("completed", ()))


class Denied(AgentError):
    """A person answered with `Deny`. `message` is their note."""

    code = "denied"


class ModelError(RetinueError):
    """A model gave no usable reply. `status` is the HTTP status, if there was one.

    `usage` is the `Usage` that the provider will charge for all the same. If several models were
    asked, `shares` has the name and the usage of each.
    """

    code = "model_error"
    usage: Any = None
    shares: tuple[tuple[str, Any], ...] = ()

    def __init__(
        self, message: str, *, status: int | None = None, usage: Any = None, **details: Any
    ) -> None:
        super().__init__(message, **details)
        self.status = status
        self.usage = usage


class ContextOverflow(ModelError):
    """The request is too long for the model. An agent with `history=` shortens it and retries."""

    code = "context_overflow"


class ReplyCutOff(ModelError):
    """The model's reply did not end normally: it reached the token limit, or was aborted."""

    code = "reply_cut_off"


class ToolError(RetinueError):
    """Raise this in a tool or a tool filter to give the model exactly this message.

    From a tool it says that the outcome is known, so the model may make the same call again.
    """

    code = "tool_error"


class BadCall(ToolError):
    """The model's call is malformed, so nothing was run."""

    code = "bad_call"


class BadEdit(UsageError):
    """The arguments of an `Allow` do not fit their tool. The item is still pending."""

    code = "bad_edit"

    @classmethod
    def of(cls, pending: Pending, fault: ToolError) -> BadEdit:
        return cls(
            f"The edited arguments do not fit {pending.tool}, so it was not run, and {pending.id} "
            f"is still pending. Give all of its arguments. {fault.message}"
        )


class OutcomeUnknown(ToolError):
    """A `ToolError` from a tool that may have acted, so the same call is in doubt next time."""

    code = "outcome_unknown"


class LimitExceeded(RetinueError):
    """The run used up one of its `Limits`. `details` has the `limit`'s name and its `value`."""

    code = "limit_exceeded"


class ReplayMismatch(RetinueError):
    """On resume, the code asked for something other than what the journal holds."""

    code = "replay_mismatch"


class RunCancelled(RetinueError):
    """The run was stopped. `code` is "cancelled" if that is for good.

    It is "interrupted" if the run can be resumed, and "shutdown" if a scheduler resumes it.
    """

    code = "cancelled"

    def __init__(self, message: str, *, code: str = "cancelled", **details: Any) -> None:
        super().__init__(message, **details)
        self.code = code


class Blocked(RetinueError):
    """Raise this in a guard to end the run with the status "blocked", and `reply` as its text."""

    code = "blocked"

    def __init__(self, reply: str = "I cannot help with that.") -> None:
        super().__init__(str(reply))

    @property
    def reply(self) -> str:
        return self.message


class StoreError(RetinueError):
    """The store could not be read or written."""

    code = "store_error"


class SessionError(RetinueError):
    """A session is missing, exists already, or is in no state for what was asked."""

    code = "session_error"


class SessionBusy(SessionError):
    """Another run holds the session, or is waiting in it."""

    code = "session_busy"


class InboxFull(SessionError):
    """The session's inbox is at its limit, so nothing was sent."""

    code = "inbox_full"


class RunExists(SessionError):
    """The session has had that `run_id` or `request_id`, so the request was not taken again."""

    code = "run_exists"


class SessionPaused(SessionError):
    """A new message came while the items in `pending` still await decisions."""

    code = "session_paused"

    def __init__(self, message: str, *, pending: Sequence[Pending] = (), **details: Any) -> None:
        super().__init__(message, **details)
        self.pending = list(pending)


class Halt(BaseException):
    """Unwinds the call tree past every `except Exception`."""


class Suspend(Halt):
    """The run stops for a decision, a signal or a time."""


class Abort(Halt):
    """The run ends with `error`."""

    def __init__(self, error: RetinueError) -> None:
        self.error = error


def list_completed(effects: Sequence[str]) -> str:
    """The lines that tell a caller what a failed delegate had done already."""
    heading = "\nBefore it failed it completed these, so do not have them done again:"
    return "\n- ".join([heading, *effects]) if effects else ""


def choices(wrong: str, names: Iterable[str]) -> str:
    """The sentences that follow "there is no X": the nearest name, and the valid ones."""
    from difflib import get_close_matches

    valid = list(names)
    if not valid:
        return "There are none to choose from."
    near = get_close_matches(str(wrong)[:200], valid, n=1)
    listed = ", ".join(valid[:50]) + (f" and {len(valid) - 50} more" if valid[50:] else "")
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from: {listed}."
