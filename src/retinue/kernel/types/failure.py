"""An error as data, so that it is the same live, on replay and in another process."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from retinue.kernel.types import errors
from retinue.kernel.types.errors import (
    AgentError,
    ContextOverflow,
    Denied,
    ModelError,
    ReplyCutOff,
    RetinueError,
    RunCancelled,
    StateError,
)
from retinue.kernel.types.jsonable import fix_surrogates, to_jsonable
from retinue.kernel.types.secrets import mask, mask_data, mask_error
from retinue.kernel.types.value import Value


class AgentModelError(AgentError, ModelError):
    """A verb failed because a model did, so that either class catches it."""


class AgentContextOverflow(AgentModelError, ContextOverflow):
    """A verb failed because a request was too long."""


class AgentReplyCutOff(AgentModelError, ReplyCutOff):
    """A verb failed because a reply did not end normally."""


_VERB_ERRORS: dict[str, type[AgentError]] = {
    Denied.code: Denied,
    ModelError.code: AgentModelError,
    ContextOverflow.code: AgentContextOverflow,
    ReplyCutOff.code: AgentReplyCutOff,
}
_CODES: dict[type, str] = {
    kind: kind.code
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, RetinueError) and "code" in vars(kind)
}
_RUN_ERRORS: dict[str, type] = {code: kind for kind, code in _CODES.items()}
_RUN_ERRORS |= {"interrupted": RunCancelled, "shutdown": RunCancelled}


class Failure(Value, frozen=True):
    """What a journal keeps of an error.

    `timed_out` marks work that its caller's own timeout cut short. An error that `aborted` the run
    did not come from a verb, so it is raised as itself and not as an `AgentError`.
    """

    type_name: str
    message: str
    path: tuple[str, ...] = ()
    timed_out: bool = False
    code: str = AgentError.code
    status: int | None = None
    details: dict[str, Any] = {}
    aborted: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        if not isinstance(error, RetinueError):
            return cls(type(error).__name__, mask(fix_surrogates(str(error))))
        # A user's subclass may have any use for these attributes, so the nearest class of ours
        # gives the code, and details that are not data are dropped.
        ours = next(kind for kind in type(error).__mro__ if kind in _CODES)
        status, details = getattr(error, "status", None), {}
        with suppress(StateError, TypeError, ValueError):
            details = mask_data(to_jsonable(dict(error.details)))
        return cls(
            type_name=error.type_name if isinstance(error, AgentError) else type(error).__name__,
            message=mask(fix_surrogates(str(error.message))),
            path=error.path,
            code=str(error.code) if ours in (AgentError, RunCancelled) else _CODES[ours],
            status=status if type(status) is int else None,
            details=details,
            aborted=not isinstance(error, AgentError),
        )

    @property
    def is_refusal(self) -> bool:
        """Whether a provider refused a request for what it held, and so would refuse it again."""
        refused = self.status in (400, 413, 422) or self.details.get("refused")
        return bool(refused or self.code == ContextOverflow.code)

    def error(self) -> RetinueError:
        """A new error with these facts."""
        error: RetinueError
        if self.aborted:
            error = _RUN_ERRORS.get(self.code, RetinueError)(self.message)
        else:
            error = _VERB_ERRORS.get(self.code, AgentError)(self.message, type_name=self.type_name)
        error.path, error.code, error.details = self.path, self.code, dict(self.details)
        if isinstance(error, AgentError | ModelError):
            error.status = self.status
        return error


def as_agent_error(error: BaseException, path: tuple[str, ...]) -> AgentError:
    """`error` as the caller of a verb sees it. One from further down keeps its deeper path."""
    if isinstance(error, AgentError) and error.path:
        return error
    failed = Failure.of(error).replace(path=path, aborted=False).error()
    assert isinstance(failed, AgentError)
    failed.__cause__ = mask_error(error)
    return failed
