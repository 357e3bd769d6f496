"""Every error that Retinue raises. A message gives the fact, the likely cause and the fix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from retinue.kernel.types.pending import Pending


class RetinueError(Exception):
    """The base of them all.

    `path` names the agents from the root to the one at fault. If the error ended a run, `result`
    is the `RunResult` so far.
    """

    result: Any = None

    def __init__(self, message: str, *, path: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.path = path

    def __str__(self) -> str:
        return f"{' > '.join(self.path)}: {self.message}" if self.path else self.message


class UsageError(RetinueError, ValueError):
    """An agent, tool, model or runner was set up or used in a way that cannot work."""


class StateError(RetinueError, ValueError):
    """A value cannot be stored."""


class AgentError(RetinueError):
    """A verb failed. `type_name` and `message` are the original's, live and on replay."""

    def __init__(self, message: str, *, type_name: str = "", path: tuple[str, ...] = ()) -> None:
        super().__init__(message, path=path)
        self.type_name = type_name or type(self).__name__

    def __str__(self) -> str:
        return f"{' > '.join(self.path) or 'The agent'} failed with {self.reason}"

    @property
    def reason(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


class Denied(AgentError):
    """A person answered with `Deny`. `message` is their note."""


class ModelError(RetinueError):
    """A model gave no usable reply. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ContextOverflow(ModelError):
    """The request is too long for the model. An agent with `history=` shortens it and retries."""


class ReplyCutOff(ModelError):
    """The model's reply did not end normally: it reached the token limit, or was aborted."""


class ToolError(RetinueError):
    """Raise this in a tool or a tool filter to give the model exactly this message."""


class OutcomeUnknown(ToolError):
    """A `ToolError` from a tool that may have acted, so the same call is in doubt next time."""


class LimitExceeded(RetinueError):
    """The run used up one of its `Limits`."""

    _reached: tuple[str, float] | None = None  # The limit's name and value.


class ReplayMismatch(RetinueError):
    """On resume, the code asked for something other than what the journal holds."""


class RunCancelled(RetinueError):
    """`Runner.cancel` ended the run."""


class StoreError(RetinueError):
    """The store could not be read or written."""


class SessionError(RetinueError):
    """A session is missing, exists already, or is in no state for what was asked."""


class SessionBusy(SessionError):
    """Another run holds the session."""


class RunExists(SessionError):
    """The session has had a run with that `run_id`, so the message was not taken again."""


class SessionPaused(SessionError):
    """A new message came while `pending` still awaits decisions."""

    def __init__(self, message: str, *, pending: Sequence[Pending] = ()) -> None:
        super().__init__(message)
        self.pending = list(pending)


class Halt(BaseException):
    """Unwinds the tree past every `except Exception`. With no `error`, it is a pause."""

    def __init__(self, error: RetinueError | None = None) -> None:
        self.error = error


def choices(wrong: str, names: Iterable[str]) -> str:
    """The sentences that follow "there is no X": the nearest name, and the valid ones."""
    from difflib import get_close_matches

    valid = list(names)
    if not valid:
        return "There are none to choose from."
    near = get_close_matches(str(wrong)[:200], valid, n=1)
    listed = ", ".join(valid[:50]) + (f" and {len(valid) - 50} more" if valid[50:] else "")
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from: {listed}."
