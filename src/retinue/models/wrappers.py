"""Models made of other models: a fallback, a throttle, a price."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections import deque
from contextlib import nullcontext
from time import monotonic
from typing import Any

from retinue._util.checks import check_count
from retinue._util.semaphore import SharedSemaphore
from retinue.kernel import (
    ContextOverflow,
    ForeignModel,
    InvocationContext,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    ReplyCutOff,
    Usage,
    UsageError,
    Warned,
    ask_model,
    check_model,
    resolve_model,
)
from retinue.models.failure import NO_USAGE, add_tokens, after_failures
from retinue.models.resolve import resolve

Shares = tuple[tuple[str, Usage], ...]

MINUTE = 60.0
# What Anthropic and OpenAI charge: a multiple of the price of input, and dollars for a search.
CACHE_WRITE, CACHE_WRITE_1H = 1.25, 2.0
WEB_SEARCH = 0.01


class Wrapper(Model):
    """A model that goes by the name of `model`. A string there is resolved at first use."""

    def __init__(self, model: Model | ForeignModel | str) -> None:
        self._wrap(_checked(model))

    def with_name(self, name: str) -> Model:
        other, inner = copy.copy(self), self.model
        other._wrap((resolve(inner) if isinstance(inner, str) else inner).with_name(name))
        return other

    def _wrap(self, model: Model | str) -> None:
        self.model = model
        self.name = model if isinstance(model, str) else model.name


class Fallback(Wrapper):
    """Asks each model in turn until one answers. Each has first used up its own retries.

    A mistake in the set-up, such as a missing key, is raised and not passed over.
    """

    def __init__(
        self, model: Model | ForeignModel | str, *others: Model | ForeignModel | str
    ) -> None:
        super().__init__(model)
        self.others = tuple(map(_checked, others))

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        errors: list[ModelError] = []
        spent, shares = NO_USAGE, list[tuple[str, Usage]]()
        for choice in self.model, *self.others:
            model = resolve_model(ctx, choice)
            if errors:
                ctx.emit(ModelRetry(f"Falling back to {model.name}. {errors[-1]}"))
            try:
                response = await ask_model(model, request, ctx)
            except ModelError as error:
                errors.append(error)
                if error.usage not in (None, NO_USAGE):
                    spent = add_tokens(spent, error.usage)
                    shares += error.shares or [(model.name or type(model).__name__, error.usage)]
                continue
            for failure in errors:  # Unlike a retry, a warning is stored.
                ctx.emit(Warned(f"{model.name} answered for a model that failed: {failure}"))
            if not shares:
                return response
            shares += response.details.get("shares") or [(response.model, response.usage)]
            response = response.replace(details=response.details | {"shares": tuple(shares)})
            return after_failures(response, spent)
        kind = ReplyCutOff if isinstance(errors[-1], ReplyCutOff) else ModelError
        if any(isinstance(error, ContextOverflow) for error in errors):
            kind = ContextOverflow  # A shorter request is worth trying.
        text = "\n".join(["Every model failed.", *(f"- {error}" for error in errors)])
        failure = kind(text, status=errors[-1].status, usage=spent)
        failure.shares = tuple(shares)
        raise failure


class Throttled(Wrapper):
    """Makes requests wait their turn. All agents, loops and threads that share it share its limits.

    A request counts once, however often its model retries it.
    """

    def __init__(
        self,
        model: Model | ForeignModel | str,
        *,
        max_concurrency: int | None = None,
        requests_per_minute: int | None = None,
    ) -> None:
        super().__init__(model)
        check_count("max_concurrency", max_concurrency, optional=True)
        check_count("requests_per_minute", requests_per_minute, optional=True)
        self._semaphore = SharedSemaphore(max_concurrency) if max_concurrency else None
        self._starts: deque[float] = deque(maxlen=requests_per_minute or 0)
        self._lock = threading.Lock()

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        async with self._semaphore.slot() if self._semaphore else nullcontext():
            await asyncio.sleep(self._book())
            return await ask_model(resolve_model(ctx, self.model), request, ctx)

    def _book(self) -> float:
        """Take the next start that keeps every minute within the limit. Returns the wait."""
        with self._lock:
            now, starts = monotonic(), self._starts
            full = starts and len(starts) == starts.maxlen
            start = max(now, starts[0] + MINUTE) if full else now
            starts.append(start)
        return start - now


class Priced(Wrapper):
    """`model` at your own prices, in US dollars for a million tokens.

    A write to the cache costs 1.25 times `input`, or twice for an hour, and a web search a cent.
    """

    def __init__(
        self,
        model: Model | ForeignModel | str,
        *,
        input: float,
        output: float,
        cached: float | None = None,
    ) -> None:
        super().__init__(model)
        self._rates = input, input if cached is None else cached, output
        if not all(type(rate) in (int, float) and rate >= 0 for rate in self._rates):
            raise UsageError("Prices are numbers from 0 up: Priced(model, input=0.5, output=2).")

    def with_name(self, name: str) -> Model:
        return Fallback(self.model).with_name(name)  # These prices are not another model's.

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        model = resolve_model(ctx, self.model)
        try:
            response = await ask_model(model, request, ctx, priced=True)
        except ModelError as error:
            if error.usage and error.usage.requests:
                error.usage = self._priced(error.usage, {})
                error.shares = self._priced_shares(error.shares, {})
            raise
        details = response.details
        if shares := details.get("shares"):
            last = self._priced_shares(shares[-1:], details)
            details = details | {"shares": self._priced_shares(shares[:-1], {}) + last}
        return response.replace(usage=self._priced(response.usage, details), details=details)

    def _priced_shares(self, shares: Shares, details: dict[str, Any]) -> Shares:
        return tuple((name, self._priced(usage, details)) for name, usage in shares)

    def _priced(self, usage: Usage, details: dict[str, Any]) -> Usage:
        plain = usage.input_tokens - usage.cached_tokens
        plain_worth = (
            plain
            + usage.cache_write_tokens * (CACHE_WRITE - 1)
            + details.get("cache_write_1h_tokens", 0) * (CACHE_WRITE_1H - CACHE_WRITE)
        )
        counts = plain_worth, usage.cached_tokens, usage.output_tokens
        cost = sum(count * rate for count, rate in zip(counts, self._rates, strict=True)) / 1e6
        return usage.replace(cost=cost + details.get("web_searches", 0) * WEB_SEARCH)


def _checked(model: Model | ForeignModel | str) -> Model | str:
    check_model(model)
    if isinstance(model, ForeignModel):
        return resolve(model)
    if not isinstance(model, Model | str):
        raise UsageError(f"Give a model or its string here, not {model!r}.")
    return model
