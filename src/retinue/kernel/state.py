"""`ctx.state`: a dict whose every change reaches the journal."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Protocol

from msgspec import Struct

from retinue.kernel.journal.patches import MISSING, apply, diff
from retinue.kernel.journal.records import Write
from retinue.kernel.journal.shared import SHARED, shared_values
from retinue.kernel.journal.state import (
    HIDDEN,
    NUMBERS,
    BranchState,
    added,
    can_add,
    listed,
    visible,
)
from retinue.kernel.types.errors import StateError
from retinue.kernel.types.frozen import FROZEN, check_limits, freeze, same
from retinue.kernel.types.jsonable import check_size, fix_surrogates, to_jsonable
from retinue.kernel.types.lending import is_large, lend, overwrite, take_back

_adding = threading.Lock()


class Read(Struct):
    """A context has read a key. For a list or dict, `copy` holds what it got for `original`.

    `as_text` says that the key was missing, and the context took it for empty text.
    """

    copy: list[Any] = []
    original: Any = None
    as_text: bool = False


class StateOwner(Protocol):
    """The position in the call tree whose state it is."""

    state: BranchState
    reads: dict[str, Read]
    has_lent: bool

    @property
    def writes_blindly(self) -> bool: ...

    def write(self, write: Write, value: Any = ...) -> None: ...

    def writes(self) -> list[Write]: ...

    def upwards(self) -> Iterator[StateOwner]: ...


@contextmanager
def _storing(key: object) -> Iterator[None]:
    if not isinstance(key, str):
        raise StateError(f"State keys are text, and {key!r} is not.")
    try:
        yield
    except StateError as error:
        raise StateError(
            f"State key {key!r} cannot be stored: {error.message}. "
            "Store plain data, and pass live objects as deps."
        ) from error.__cause__


def checked(state: Iterable[tuple[object, Any]]) -> list[Write]:
    """The writes of a caller's state, or a `StateError` that names the key at fault."""
    pairs, writes = list(state), []
    try:
        check_size([value for _, value in pairs] if len(pairs) > 1 else ())
    except StateError as error:
        for key, value in pairs:
            with _storing(key):
                check_size(value)
        raise StateError(f"The state cannot be stored: all in all {error.message}.") from None
    for key, value in pairs:
        with _storing(key):
            writes.append(Write(freeze(key), freeze(value)))
    return writes


class State(MutableMapping[str, Any]):
    """The state as one context sees it.

    A list or dict is read as this context's own copy. A change made to it in place is recorded
    at the context's next verb or at its end. A write to a key that this context has read is a
    change to what it read, which merges with those of other branches and sessions. Any other
    write replaces the key. `state[key]`, `get`, `in`, `setdefault`, `pop` and `dict(state)` are
    reads, even of a missing key.

    Merging goes by value. Two changes to one part conflict even if they are equal, and so does a
    change to a part that the other side replaced, deleted or moved. A dict that replaces a similar
    one counts as an edit of the fields that differ. Text that replaces "" counts as an append, so
    mark a free slot with None.
    """

    __slots__ = ("_owner", "_reads")

    def __init__(self, owner: StateOwner) -> None:
        self._owner = owner
        self._reads = owner.reads

    def _current(self, key: str) -> Any:
        state = self._owner.state
        if key not in state.values and key.startswith(SHARED) and state.shared:
            state.shared.read(key)
        return state.get(key)

    def _read(self, key: object) -> Any:
        if not isinstance(key, str):
            return MISSING
        if key not in self._reads:
            self._reads[key] = Read()
        values = self._owner.state.values
        return values[key] if key in values else self._current(key)

    def __getitem__(self, key: str) -> Any:
        value = self._read(key)
        if value is MISSING:
            raise KeyError(key)
        if type(value) not in FROZEN:
            return value
        read = self._reads[key]
        if read.copy and read.original is not value:
            self._keep(key, read)
        if not read.copy or read.original is not value:
            read.copy, read.original, self._owner.has_lent = [lend(value)], value, True
        return read.copy[0]

    def get(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self[key]
        if isinstance(key, str):
            self._reads[key].as_text = type(default) is str and not default
        return default

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = self.get(key, default)
        return self[key]

    def __contains__(self, key: object) -> bool:
        return self._read(key) is not MISSING

    def __setitem__(self, key: str, value: Any) -> None:
        state, read = self._owner.state, self._reads.get(key) if isinstance(key, str) else None
        is_update = isinstance(key, str) and key in state.reducers
        if is_update and read and read.copy:
            self._keep(key, read)
        with _storing(key):
            key = fix_surrogates(key) if type(key) is str else freeze(key)
            kept = self._as_kept(value)
            if is_update:
                write, new = Write(key, freeze(kept), "update"), ...
            else:
                write, new = self._change(key, kept, read)
        self._owner.write(write, new)
        if read and read.copy:
            if read.copy[0] is value and not is_update:
                read.original = state.get(key)
            else:
                read.copy = []

    def _change(self, key: str, value: Any, read: Read | None) -> tuple[Write, Any]:
        """The write that gives `key` this value, and the value as it is then kept."""
        current = self._owner.state.get(key)
        is_blind = self._replaces(key)
        if is_blind and type(current) not in FROZEN and not is_large(current):
            return Write(key, frozen := freeze(value)), frozen
        if current is MISSING and read and read.as_text and type(value) is str:
            patch = [["append", freeze(value)]]
        else:
            patch = diff(current, value)
        new = check_limits(apply(current, patch))
        if is_blind and not is_large(new):
            return Write(key, new), new
        return Write(key, patch, "replace" if is_blind else "patch"), new

    def __delitem__(self, key: str) -> None:
        read, state = self._reads.get(key), self._owner.state
        # A shared key is not read just to be deleted, or the journal would get its value.
        unread = isinstance(key, str) and key.startswith(SHARED) and key not in state.values
        if not (unread and state.shared and state.shared.may_delete(key)) and key not in self:
            raise KeyError(key)
        if read is None:
            self._reads.pop(key, None)
        else:
            read.copy = []
        if self._replaces(key) or key in state.reducers:
            self._owner.write(Write(key, None, "delete"))
        else:
            self._owner.write(Write(key, [["delete"]], "patch"))

    def add(self, key: str, amount: float | Decimal) -> None:
        """Add `amount` to the number at `key`, from 0 if there is none.

        It never conflicts with other branches or sessions, and may be called from any thread.
        """
        with _storing(key):
            key, amount = freeze(key), freeze(amount)
        if type(amount) not in NUMBERS or (type(amount) is Decimal and not amount.is_finite()):
            raise StateError(f"state.add({key!r}, ...) takes a number, not {amount!r:.80}.")
        with _adding:
            current = self._current(key)
            if not can_add(current, amount):
                raise StateError(
                    f"State key {key!r} holds {current!r:.80}, to which {amount!r} cannot be added."
                )
            with _storing(key):
                total = freeze(added(current, amount))
            self._owner.write(Write(key, amount, "add"), total)

    def __iter__(self) -> Iterator[str]:
        state = self._owner.state
        shared = dict.fromkeys(state.shared.names() if state.shared else ())
        return iter(listed(shared | state.values))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        """Printing the state is no read of it."""
        state = self._owner.state
        values = shared_values(state.shared.stored) | state.shared.values if state.shared else {}
        copies = {
            key: read.copy[0]
            for key, read in self._reads.items()
            if read.copy and read.original is state.get(key) and not key.startswith(HIDDEN)
        }
        return repr(visible(values | state.values) | copies)

    def written(self, *, in_run: bool = False) -> set[str]:
        """The keys that this context has written so far, itself or through its verbs.

        With `in_run`, also those that the work before it in this run has written.
        """
        owners = self._owner.upwards() if in_run else [self._owner]
        return {write.key for owner in owners for write in owner.writes()}

    def repeat(self, writes: Iterable[Write]) -> None:
        """Make the writes that a step of another run recorded."""
        for write in writes:
            if write.how in ("set", "update"):
                self[write.key] = write.value
            elif write.how == "replace":
                self[write.key] = apply(self._current(write.key), write.value)
            else:
                self._owner.write(write)

    def flush(self, *, before_verb: bool = False) -> tuple[str, ...]:
        """Record the changes made in place, and return their keys."""
        lent = [(key, read) for key, read in list(self._reads.items()) if read.copy]
        changed = tuple([key for key, read in lent if self._keep(key, read)])
        for _, read in lent if before_verb else ():
            if read.copy and is_large(read.original):
                take_back(read.copy, read.original)
        return changed

    def refresh(self, keys: Iterable[str]) -> None:
        """Repeat in this context what a replayed step read, and what it changed in place."""
        for key in keys:
            read, value = self._reads.setdefault(key, Read()), self._owner.state.get(key)
            if read.copy and type(read.original) is type(value):
                overwrite(read.copy[0], read.original, value)
                read.original = value

    def _keep(self, key: str, read: Read) -> bool:
        (copy,), state = read.copy, self._owner.state
        if not is_large(read.original) and same(read.original, copy):
            return False
        lent, read.copy = read.copy, []  # If this raises, the next flush does not raise again.
        with _storing(key):
            patch = diff(read.original, self._as_kept(copy))
            new = check_limits(apply(read.original, patch))
        if patch and key in state.reducers:
            raise StateError(
                f"State key {key!r} was changed in place, but it has a reducer, which takes "
                f"updates. Assign only what is new: state[{key!r}] = [item]."
            )
        if patch and state.get(key) is not read.original:
            raise StateError(
                f"State key {key!r} was changed in place through a copy from before another agent "
                "or step wrote it. Read it from the state again first."
            )
        if patch:
            self._owner.write(Write(key, patch, "replace" if self._replaces(key) else "patch"), new)
            read.original = state.get(key)
        read.copy = lent
        return bool(patch)

    def _as_kept(self, value: Any) -> Any:
        """Format 1 kept no types, and replay of its runs must read what they read then."""
        return to_jsonable(freeze(value)) if self._owner.writes_blindly else value

    def _replaces(self, key: str) -> bool:
        """Whether a write replaces `key`. Users could not mend a conflict on a hidden key."""
        return key not in self._reads or key.startswith(HIDDEN) or self._owner.writes_blindly
