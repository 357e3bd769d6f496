"""`ctx.state`: a dict whose every change reaches the journal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, Protocol

from retinue.kernel.journal.records import Write
from retinue.kernel.journal.state import HIDDEN, BranchState, same
from retinue.kernel.types.errors import StateError
from retinue.kernel.types.jsonable import copy_json, to_jsonable


class StateOwner(Protocol):
    """The position in the call tree whose state it is."""

    state: BranchState
    mutable_copies: dict[str, tuple[Any, Any]]  # By key: the copy handed out, and its original.

    def write(self, write: Write) -> None: ...

    def writes(self) -> list[Write]: ...


def checked(key: object, value: Any) -> Write:
    """The write of `value` in its JSON form, or a `StateError` that names the key."""
    if not isinstance(key, str):
        raise StateError(f"State keys are text, and {key!r} is not.")
    try:
        return Write(to_jsonable(key), to_jsonable(value))
    except StateError as error:
        raise StateError(
            f"State key {key!r} cannot be stored: {error.message}. "
            "Store plain data, and pass live objects as deps."
        ) from error.__cause__


class State(MutableMapping[str, Any]):
    """The state as one context sees it.

    A list or dict is read as this context's own copy. A change made to it in place is recorded
    at the context's next verb or at its end.
    """

    __slots__ = ("_copies", "_owner")

    def __init__(self, owner: StateOwner) -> None:
        self._owner = owner
        self._copies = owner.mutable_copies

    def __getitem__(self, key: str) -> Any:
        value = self._owner.state.values[key]
        if not isinstance(value, (list, dict)):
            return value
        if key in self._copies:
            copy, original = self._copies[key]
            if original is value:
                return copy
            self._keep(key)
        copy = copy_json(value)
        self._copies[key] = copy, value
        return copy

    def __setitem__(self, key: str, value: Any) -> None:
        write = checked(key, value)
        copy = self._copies.get(key)
        if key in self._owner.state.reducers:
            if copy:
                self._keep(key)
            write = write._replace(how="update")
        self._owner.write(write)
        if copy and copy[0] is value and write.how == "set":
            self._copies[key] = value, write.value
        elif copy:
            del self._copies[key]

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._copies.pop(key, None)
        self._owner.write(Write(key, None, "delete"))

    def __contains__(self, key: object) -> bool:
        return key in self._owner.state.values

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self._owner.state.values if not key.startswith(HIDDEN)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def written(self) -> set[str]:
        """The keys that this context has written so far, itself or through its verbs."""
        return {write.key for write in self._owner.writes()}

    def flush(self) -> tuple[str, ...]:
        """Record the changes made in place, and return their keys."""
        return tuple([key for key in list(self._copies) if self._keep(key)])

    def refresh(self, keys: Iterable[str]) -> None:
        """Repeat in this context's copies what a replayed step changed in place."""
        for key in keys:
            value = self._owner.state.values.get(key)
            if key in self._copies and type(copy := self._copies[key][0]) is type(value):
                _overwrite(copy, copy_json(value))
                self._copies[key] = copy, value

    def _keep(self, key: str) -> bool:
        copy, original = self._copies[key]
        if same(copy, original):
            return False
        del self._copies[key]
        state = self._owner.state
        if key in state.reducers:
            raise StateError(
                f"State key {key!r} was changed in place, but it has a reducer, which takes "
                f"updates. Assign only what is new: state[{key!r}] = [item]."
            )
        if state.values.get(key) is not original:
            raise StateError(
                f"State key {key!r} was changed in place through a copy from before another agent "
                "or step wrote it. Read it from the state again first."
            )
        write = checked(key, copy)
        self._owner.write(write)
        self._copies[key] = copy, write.value
        return True


def _overwrite(old: Any, new: Any) -> Any:
    """`new`, held in the lists and dicts of `old` as far as it has any, so that aliases see it."""
    if type(old) is type(new) is list:
        old[:] = map(_overwrite, old[:], new) if len(old) == len(new) else new
    elif type(old) is type(new) is dict:
        items = [(key, _overwrite(old.get(key), value)) for key, value in new.items()]
        old.clear()
        old.update(items)
    else:
        return new
    return old
