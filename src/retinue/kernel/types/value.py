"""The base of every immutable value, and the type variables that users fill in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

if TYPE_CHECKING:  # Before Python 3.13, only type checkers know a type variable's default.
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", default=Any, covariant=True)
    Output = TypeVar("Output", default=Any, covariant=True)
else:
    from typing import TypeVar

    Deps = TypeVar("Deps", covariant=True)
    Output = TypeVar("Output", covariant=True)

T = TypeVar("T")


class Value(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """An immutable value whose defaults take no room in the journal."""

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self:
            """A copy with some fields changed."""

    else:
        replace = Struct.__replace__
