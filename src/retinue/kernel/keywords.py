"""A did-you-mean for an unknown keyword. Nothing is looked up until a call has failed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from msgspec import StructMeta

from retinue.kernel.errors import UsageError, choices

P = ParamSpec("P")
T = TypeVar("T")


class UnknownOption(UsageError, TypeError):
    """A call has a keyword that is none of its options."""


def explained(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, with its keywords explained. Where options are passed on, the outermost call speaks."""

    @wraps(fn)
    def call(*args: P.args, **given: P.kwargs) -> T:
        try:
            return fn(*args, **given)
        except TypeError:
            owner = type(args[0]).__name__ if fn.__name__ == "__init__" else fn.__qualname__
            _refuse(owner, given, _options(fn, given))
            raise

    return call


class Explained:
    """A base whose subclasses have an `explained` constructor."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if inspect.isfunction(init := vars(cls).get("__init__")):
            cls.__init__ = explained(init)  # type: ignore[method-assign]


class ExplainedStruct(StructMeta):
    """The metaclass for a struct that users write. It is too slow for those that a run makes."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        _refuse(cls.__name__, given, list(cls.__struct_fields__))
        return super().__call__(*args, **given)


def _options(fn: Callable[..., Any], given: Iterable[str]) -> list[str]:
    spec = inspect.getfullargspec(fn)
    names = [name for name in spec.args + spec.kwonlyargs if name != "self"]
    if spec.varkw:  # It takes the keys of its `Unpack[Options]`, or else whatever it is given.
        hint = str(spec.annotations.get(spec.varkw)).removeprefix("Unpack[").removesuffix("]")
        names += getattr(fn.__globals__.get(hint), "__annotations__", given)
    return names


def _refuse(owner: str, given: Iterable[str], valid: list[str]) -> None:
    for name in given:
        if name not in valid:
            raise UnknownOption(f"{owner} has no option {name!r}. {choices(name, valid)}") from None
