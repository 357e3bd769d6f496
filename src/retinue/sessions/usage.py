"""What model requests used, as a store keeps it beside the journals."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from operator import add
from typing import Any

from msgspec.structs import astuple

from retinue.kernel import Record, Requested, Usage, Value

GROUPS = ("user", "agent", "model")
UNUSED = Usage()


class UsageTotal(Value, frozen=True, gc=False):
    """What some model requests used. `user`, `agent` and `model` are None unless grouped by.

    `known_cost` is in US dollars, and leaves out the `unpriced` requests. `estimated` counts the
    requests whose tokens no provider reported. The `user` of one who was deleted is "".
    """

    user: str | None
    agent: str | None
    model: str | None
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    known_cost: float = 0.0
    unpriced: int = 0
    estimated: int = 0

    @property
    def cost(self) -> float | None:
        """In US dollars, or None if the price of any request is unknown."""
        return None if self.unpriced else self.known_cost


AMOUNTS = UsageTotal.__struct_fields__[len(GROUPS) :]


def usage_of(user_id: str, record: Requested, model: str, usage: Usage) -> UsageTotal:
    model = model.replace("\0", "")
    cost = usage.cost or 0.0
    tokens = usage.input_tokens + usage.output_tokens + usage.cached_tokens
    # A database would refuse a faulty provider's numbers.
    if not 0 <= tokens + usage.cache_write_tokens + usage.reasoning_tokens + cost < 2**40:
        return UsageTotal(user_id, record.agent, model, requests=1, unpriced=1, estimated=1)
    return UsageTotal(
        user=user_id,
        agent=record.agent,
        model=model,
        requests=usage.requests,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        known_cost=cost,
        unpriced=usage.requests if usage.cost is None else 0,
        estimated=usage.requests if usage.estimated else 0,
    )


def usage_in(user_id: str, records: Iterable[Record]) -> list[UsageTotal]:
    """An entry for each model of each request among `records` that used anything."""
    requests = (r for r in records if type(r) is Requested and r.usage != UNUSED)
    return [usage_of(user_id, r, *share) for r in requests for share in r.by_model]


def summed(parts: Iterable[UsageTotal], by: Collection[str]) -> list[UsageTotal]:
    """One total for each combination of the groups in `by`, in the order of their names."""
    sums: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    for part in parts:
        key = tuple(getattr(part, group) if group in by else None for group in GROUPS)
        amounts = astuple(part)[len(GROUPS) :]
        sums[key] = tuple(map(add, sums[key], amounts)) if key in sums else amounts
    return [UsageTotal(*key, *sums[key]) for key in sorted(sums)]
