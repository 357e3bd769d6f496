"""One budget for the whole tree."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any, NoReturn, TypedDict, Unpack

from msgspec import Struct

from retinue.kernel.types.errors import LimitExceeded, UsageError, choices


class Given(TypedDict, total=False):
    model_calls: int | None
    transfers: int | None
    depth: int | None
    calls: int | None
    tokens: int | None
    cost: float | None
    seconds: float | None


NAMES = tuple(Given.__annotations__)


class Caps(Struct):
    """The limits that are checked on every call, with infinity for none."""

    metered: bool  # Whether there is one on tokens or cost.
    model_calls: float
    depth: float
    calls: float
    seconds: float


class Limits:
    """The most that one run may use, over all its resumes. None lifts a limit.

    `calls` counts agents run, and `depth` how deep they nest. `tokens` and `cost` are checked
    before each model call, so calls under way may overshoot them. `seconds` is running time.
    """

    model_calls: int | None = 500
    transfers: int | None = 20
    depth: int | None = 16
    calls: int | None = 10_000
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None
    _named: dict[str, Any]
    _caps: Caps

    def __init__(self, **given: Unpack[Given]) -> None:
        for name, value in given.items():
            if name not in NAMES:
                raise UsageError(f"There is no limit {name!r}. {choices(name, NAMES)}")
            kinds = (int, float) if name in ("cost", "seconds") else (int,)
            if value is not None and not (type(value) in kinds and 0 <= value < 2**63):  # type: ignore[operator]
                raise UsageError(
                    f"Limits({name}={value!r}) is no limit. "
                    f"Give {'a' if float in kinds else 'a whole'} number from 0 up, or None."
                )
        vars(self).update(given, _named=given)
        most = [getattr(self, name) for name in ("model_calls", "depth", "calls", "seconds")]
        metered = self.tokens is not None or self.cost is not None
        vars(self)["_caps"] = Caps(metered, *(inf if n is None else n for n in most))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Limits cannot be changed. Make new ones.")

    def __repr__(self) -> str:
        return f"Limits({', '.join(f'{name}={value}' for name, value in self._named.items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Limits) and all(
            getattr(self, n) == getattr(other, n) for n in NAMES
        )

    def changes(self) -> dict[str, int | float | None]:
        """What a resume changes: the limits that were named, or with none named, all of them."""
        return dict(self._named) or {name: getattr(self, name) for name in NAMES}

    def exceeded(self, name: str, trail: Sequence[str], path: tuple[str, ...]) -> LimitExceeded:
        """The error for the limit `name`. It shows the last loop in `trail`, if there is one."""
        loop = ""
        for start in range(len(trail) - 2, -1, -1):
            if trail[start] == trail[-1]:
                loop = f" The last loop: {' -> '.join(list(trail)[start:])}."
                break
        error = LimitExceeded(
            f"The run reached its limit of {name}={getattr(self, name)}.{loop} "
            f"If it is not stuck, raise it with --limit {name}=N, or in Python "
            f"resume(limits=Limits({name}=N)).",
            path=path,
        )
        error._reached = name, getattr(self, name)
        return error
