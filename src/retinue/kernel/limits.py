"""One budget for the whole tree."""

from __future__ import annotations

from collections.abc import Sequence

from retinue.kernel.errors import LimitExceeded, UsageError
from retinue.kernel.messages import Value


class Limits(Value, frozen=True, kw_only=True):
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

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            kinds = (int, float) if name in ("cost", "seconds") else (int,)
            if value is not None and not (type(value) in kinds and 0 <= value < 2**63):
                raise UsageError(
                    f"Limits({name}={value!r}) is no limit. "
                    f"Give {'a' if float in kinds else 'a whole'} number from 0 up, or None."
                )

    def exceeded(self, name: str, trail: Sequence[str], path: tuple[str, ...]) -> LimitExceeded:
        """The error for the limit `name`. It shows the last loop in `trail`, if there is one."""
        loop = ""
        for start in range(len(trail) - 2, -1, -1):
            if trail[start] == trail[-1]:
                loop = f" The last loop: {' -> '.join(list(trail)[start:])}."
                break
        return LimitExceeded(
            f"The run reached its limit of {name}={getattr(self, name)}.{loop} "
            f"If it is not stuck, go on with resume(limits=Limits({name}=...)).",
            path=path,
        )
