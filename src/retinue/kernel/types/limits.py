"""One budget for the whole tree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import UNSET

from retinue.kernel.types.errors import LimitExceeded, UsageError

DEFAULT_LIMITS: dict[str, int | None] = {
    "model_calls": 500,
    "tool_calls": 10_000,
    "transfers": 20,
    "depth": 16,
    "calls": 10_000,
    "tokens": None,
    "cost": None,
    "seconds": None,
}
DEFAULT: Any = UNSET  # A resume changes only the limits that it names, even to their defaults.


@dataclass(frozen=True, kw_only=True, repr=False)
class Limits:
    """The most that one run may use, over all its resumes. None lifts a limit.

    The defaults are 500 `model_calls`, 10,000 `tool_calls`, 20 `transfers`, a `depth` of 16 and
    10,000 `calls`, which counts agents run. `tokens` and `cost` are checked before each model call,
    so calls under way may overshoot them. `seconds` is running time, without pauses and waits.
    A resume changes the limits that it names, and a bare `Limits()` restores the defaults.
    """

    model_calls: int | None = DEFAULT
    tool_calls: int | None = DEFAULT
    transfers: int | None = DEFAULT
    depth: int | None = DEFAULT
    calls: int | None = DEFAULT
    tokens: int | None = DEFAULT
    cost: float | None = DEFAULT
    seconds: float | None = DEFAULT
    _named: dict[str, Any] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        named = {name: value for name, value in vars(self).items() if value is not DEFAULT}
        for name, value in named.items():
            kinds = (int, float) if name in ("cost", "seconds") else (int,)
            if value is not None and not (type(value) in kinds and 0 <= value < 2**63):
                raise UsageError(
                    f"Limits({name}={value!r}) is no limit. "
                    f"Give {'a' if float in kinds else 'a whole'} number from 0 up, or None."
                )
        vars(self).update(DEFAULT_LIMITS | named, _named=named)

    def __repr__(self) -> str:
        return f"Limits({', '.join(f'{name}={value}' for name, value in self._named.items())})"

    def changes(self) -> dict[str, Any]:
        """What a resume changes: the limits that were named, or with none named, all of them."""
        return dict(self._named or DEFAULT_LIMITS)

    def exceeded(self, name: str, agents: Sequence[str], path: tuple[str, ...]) -> LimitExceeded:
        """The error for the limit `name`. It shows the last loop among the recent `agents`."""
        loop = ""
        for start in range(len(agents) - 2, -1, -1):
            if agents[start] == agents[-1]:
                loop = f" The last loop: {' -> '.join(agents[start:])}."
                break
        value = getattr(self, name)
        return LimitExceeded(
            f"The run reached its limit of {name}={value}.{loop} If it is not stuck, raise the "
            f"limit: resume(limits=Limits({name}=N)).",
            path=path,
            limit=name,
            value=value,
        )
