"""The condition that ends a cycle or a room, and the state as that condition sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from retinue.agents.function import resolved
from retinue.kernel import HIDDEN, InvocationContext, UsageError

Until = Callable[[Mapping[str, Any]], Any]


def check_until(until: object) -> None:
    if until is not None and not callable(until):
        raise UsageError(f"until is {until!r}. Give a function of the state.")


class FreshState(Mapping[str, Any]):
    """The state without what earlier activations of one cycle or room left in it.

    A key is the cycle's own if it is the `output_key` of one of its agents, or if an earlier
    activation wrote it. The journal tells that of earlier runs' finished work. For the rest, each
    activation leaves a hidden key beside every key that it wrote.

    What another agent wrote in an earlier turn may be a setting or an old verdict. So it is shown,
    but a condition that reads it and was true from the start waits until every agent has run.
    """

    def __init__(self, ctx: InvocationContext, until: Until, output_keys: set[str]) -> None:
        self._state, self._until = ctx.state, until
        self._note = f"{HIDDEN}cycle:{ctx.agent.name}:"
        self._own = output_keys.union(ctx.run_log.earlier_writes.get(ctx.agent.name, ()))
        self._written: set[str] = set()
        self._withheld: set[str] = set()  # The keys that `until` asked for and was not given.
        self._asked: set[str] = set()
        self._was_false = False
        new = ctx.state.written(in_run=True).union(write.key for write in ctx.run_log.start.writes)
        self._of_earlier_turns = set().union(*ctx.run_log.earlier_writes.values()) - new

    async def ends_cycle(self, all_ran: bool) -> bool:
        """Whether `until` holds. An absent or old verdict counts only once every agent has run."""
        self._withheld.clear()
        self._asked.clear()
        try:
            holds = await resolved(self._until(self))
        except KeyError as error:
            if all_ran and not self._withheld.intersection(map(str, error.args)):
                raise
            return False
        if not holds:
            self._was_false = True
            return False
        return all_ran or not (self._withheld or self._may_lack_verdict())

    def _may_lack_verdict(self) -> bool:
        if self._was_false:
            return False
        unwritten = self._asked - self._state.written()
        is_absent = unwritten == self._asked and any(key not in self._state for key in unwritten)
        return is_absent or bool(unwritten & self._of_earlier_turns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for key in sorted(self._state.written()):
            if not (key.startswith(HIDDEN) or self._is_own(key)):
                self._state[self._note + key] = True

    def _is_own(self, key: str) -> bool:
        return key in self._own or self._note + key in self._state

    def _is_stale(self, key: str) -> bool:
        if key in self._written or not self._is_own(key):
            return False
        self._written = self._state.written()
        return key not in self._written

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        if self._is_stale(key):
            self._withheld.add(key)
            raise KeyError(key)
        return self._state[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._state if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
