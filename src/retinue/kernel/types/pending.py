"""What a stopped run waits for, and the decisions that let it go on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, Literal

from retinue.kernel.types.value import Value


class Pending(Value, frozen=True):
    """One thing that a person must decide. Its `id` is unique and can be used once.

    A step in doubt has the `idempotency_key` that it ran with, by which to look for its effect.
    `created_at` and `expires_at` are in seconds since the epoch. An approval's `warning` is also in
    its `prompt`, and its `arguments` are those that will run: validated, with their defaults. Once
    it has expired a session does not list it, and a decision on it is dropped with a warning.
    """

    id: str
    kind: Literal["approval", "question", "in_doubt"]
    agent: str
    path: tuple[str, ...]
    prompt: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    idempotency_key: str | None = None
    created_at: float = 0.0
    warning: str = ""
    expires_at: float | None = None
    for_reviewer: bool = False  # Whether a question needs the right to approve.


class Wait(Value, frozen=True):
    """A sleep, or a wait for the signal `name`. It needs no person.

    `until` is its end or its timeout, if it has one. Times are seconds since the epoch, by the
    store's clock.
    """

    kind: Literal["sleep", "signal"]
    agent: str
    path: tuple[str, ...]
    name: str | None
    until: float | None
    created_at: float

    def __str__(self) -> str:
        what = "the end of a sleep" if self.name is None else f"the signal {self.name!r}"
        if self.until is None:
            return what
        end = datetime.fromtimestamp(max(self.until, 0), UTC)
        return f"{what}, {'at' if self.name is None else 'until'} {end:%Y-%m-%d %H:%M:%S} UTC"


class Allow(Value, frozen=True, tag="allow", forbid_unknown_fields=True):
    """Run the tool that awaits approval. `arguments`, if given, replace all of the call's own.

    Filters and permissions judge an edited call again, and the conversation shows it as it ran.
    Arguments that do not fit the tool raise `UsageError`, and the item stays pending.
    """

    arguments: dict[str, Any] | None = None


class Retry(Value, frozen=True, tag="retry", forbid_unknown_fields=True):
    """Run the step in doubt again: its effect did not happen."""


class Answer(Value, frozen=True, tag="answer", forbid_unknown_fields=True):
    """Take `value` as the answer to the question, or as the result of the tool or step."""

    value: Any


class Deny(Value, frozen=True, tag="deny", forbid_unknown_fields=True):
    """Say no. A model reads `note` as the tool's error; an agent's own code gets `Denied`."""

    note: str = ""


Decision = Allow | Retry | Answer | Deny

# Given an effect's idempotency key, it says whether the effect happened. None is "I cannot tell".
Reconcile = Callable[[str], Answer | Retry | Awaitable[Answer | Retry | None] | None]
