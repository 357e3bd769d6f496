"""One budget for the runs of an exchange: a `say` and its relay, or messages between agents."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from retinue.kernel import (
    BaseFilter,
    InvocationContext,
    Limits,
    ModelRequest,
    ModelResponse,
    RunLog,
    ToolRequest,
    Value,
    clock,
)
from retinue.runner.budget import Spent

MAX_EXCHANGES = 1000  # An older one that goes on is counted again from the store.
SEND_MESSAGE = "send_message"
MAX_CHAIN = 32  # Speakers kept, to show a loop.


class ExchangeData(Value, frozen=True):
    """The `data` of a message from a room or from another agent.

    `chain` has the speakers that led to it, of which `hops` used `send_message`. `limits` are those
    that resumes changed, and `spent` is what earlier runs had used, by their ids. No run of
    the exchange is older than `began`.
    """

    exchange: str
    room: str = ""
    chain: tuple[str, ...] = ()
    hops: int = 0
    limits: dict[str, Any] = {}
    spent: dict[str, Spent] = {}
    began: float = 0.0

    @classmethod
    def begun_by(cls, run: RunLog) -> ExchangeData:
        return cls(run.id, began=run.start.time)

    @classmethod
    def of(cls, run: RunLog) -> ExchangeData | None:
        data = run.start.data
        return msgspec.convert(data, cls) if isinstance(data, dict) and "exchange" in data else None


class SharedBudget(BaseFilter):
    """Stops a run when its exchange has used up `limits`.

    `follow_room(room_id, run_id)` has a room `note` what its members used. `recount(exchange,
    user_id)` reads from the store what was used before this process knew of the exchange.
    """

    observes_only = True

    def __init__(
        self,
        limits: Limits,
        follow_room: Callable[[str, str], Awaitable[None]],
        recount: Callable[[ExchangeData, str], Awaitable[dict[str, Spent]]],
    ) -> None:
        self._limits = limits
        self._follow_room = follow_room
        self._recount = recount
        self._began = clock.time()
        self._recounted: set[str] = set()  # Among the exchanges that are older than this budget.
        self._spent: dict[str, dict[str, Spent]] = {}  # By exchange, and by run.

    def note(self, exchange_id: str, spent: Mapping[str, Spent]) -> dict[str, Spent]:
        """Count at least `spent` for those runs. Returns all that the exchange has used."""
        known = self._spent[exchange_id] = self._spent.pop(exchange_id, {})
        for run_id, new in spent.items():
            known[run_id] = new.at_least(known.get(run_id, new))
        if len(self._spent) > MAX_EXCHANGES:
            del self._spent[oldest := next(iter(self._spent))]
            self._recounted.discard(oldest)
        return known

    def limits_of(self, exchange: ExchangeData, run: RunLog) -> Limits:
        return Limits(**self._limits.changes() | exchange.limits | run.limits)

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        if (exchange := await self._exchange(ctx)) is None:
            return await call_next(request)
        own = self._check(ctx, exchange, ("model_calls", "tokens", "cost"))
        # A call counts from its start, or members who run at once could all make the last one.
        self.note(exchange.exchange, {ctx.run_id: own.replace(model_calls=own.model_calls + 1)})
        try:
            return await call_next(request)
        finally:
            self.note(exchange.exchange, {ctx.run_id: Spent.by(ctx.run_log)})

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        if exchange := await self._exchange(ctx):
            self._check(ctx, exchange, ("tool_calls",))
        return await call_next(request)

    async def _exchange(self, ctx: InvocationContext) -> ExchangeData | None:
        """A run that nobody else's message began is an exchange once it has sent one."""
        run = ctx.run_log
        exchange = ExchangeData.of(run)
        if exchange is None and (run.id in self._spent or _has_sent_before_a_resume(run)):
            exchange = ExchangeData.begun_by(run)
        if exchange is None:
            return None
        if exchange.room:
            await self._follow_room(exchange.room, run.id)
        id, is_older = exchange.exchange, exchange.began <= self._began
        if id not in (self._recounted if is_older else self._spent):
            self.note(id, await self._recount(exchange, ctx.user_id))
            if is_older:
                self._recounted.add(id)
        return exchange

    def _check(
        self, ctx: InvocationContext, exchange: ExchangeData, names: tuple[str, ...]
    ) -> Spent:
        known = self.note(exchange.exchange, {**exchange.spent, ctx.run_id: Spent.by(ctx.run_log)})
        limits = self.limits_of(exchange, ctx.run_log)
        for name in names:
            total = sum(getattr(spent, name) for spent in known.values())
            total -= name == "tool_calls"  # The journal has the call at hand already.
            if (most := getattr(limits, name)) is not None and total >= most:
                ctx.abort(limits.exceeded(name, exchange.chain, ctx.path))
        return known[ctx.run_id]


def _has_sent_before_a_resume(run: RunLog) -> bool:
    return bool(run.resumes) and any(i.call.name == SEND_MESSAGE for i in run.invoked.values())
