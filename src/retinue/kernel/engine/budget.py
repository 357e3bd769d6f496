"""The limits on model calls, tokens and cost."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from retinue.kernel.engine.frame import Frame
from retinue.kernel.interfaces import Model
from retinue.kernel.types.errors import Abort, UsageError
from retinue.kernel.types.messages import ModelRequest, ModelResponse, Usage

BYTES_PER_TOKEN = 4
TOKENS_PER_MEDIA = 1500


def check_budget(frame: Frame) -> None:
    """Abort the run if it may make no more model calls."""
    run, limits = frame.run, frame.run.limits
    used: dict[str, float] = {"model_calls": run.model_calls}
    if limits.tokens is not None or limits.cost is not None:
        usage = run.log.usage
        if limits.cost is not None and usage.requests and usage.cost is None:
            unpriced(frame, "The cost of this run so far is unknown")
        used |= {"tokens": usage.input_tokens + usage.output_tokens, "cost": usage.cost or 0}
    for name, amount in used.items():
        if (limit := getattr(limits, name)) is not None and amount >= limit:
            run.exceeded(name, [*run.recent_agents(), frame.node.agent.name], frame.node.path)
    if run.aborted:
        raise run.aborted


def check_price(frame: Frame, model: Model, name: str) -> None:
    """Abort a run with a limit on cost before it spends on a model whose price is in no list."""
    run = frame.run
    listed = run.limits.cost is not None and model.vendor and not model.reports_cost
    if listed and run.settings.price(model, Usage(1, 1)) is None:
        raise unpriced(frame, f"The price of {name!r} is unknown")


def unpriced(frame: Frame, fact: str) -> Abort:
    error = UsageError(
        f"{fact}, so Limits(cost=) cannot be kept. Install the price list with "
        "pip install '.[cost]' in Retinue's checkout, give the model as "
        "Priced(model, input=..., output=...), or limit tokens instead.",
        path=frame.node.path,
    )
    return frame.run.abort(error)


def estimate_usage(request: ModelRequest, response: ModelResponse) -> Usage:
    """The usage of a response whose provider reported no tokens, so that budgets still count."""
    read = _size([request.instruction, *[message.text for message in request.messages]])
    calls = [message.tool_calls for message in request.messages if message.tool_calls]
    if calls or request.tools:
        read += _json_size([calls, request.tools])
    media = sum([len(message.media) for message in request.messages])
    written = _size([response.text])
    if response.tool_calls:
        written += _json_size(response.tool_calls)
    return Usage(
        requests=response.usage.requests or 1,
        input_tokens=-(-read // BYTES_PER_TOKEN) + media * TOKENS_PER_MEDIA,
        output_tokens=-(-written // BYTES_PER_TOKEN),
        cost=response.usage.cost,
        estimated=True,
    )


def _size(texts: Iterable[str]) -> int:
    return len("".join(texts).encode(errors="replace"))


def _json_size(value: object) -> int:
    try:
        return len(msgspec.json.encode(value, enc_hook=str))
    except (TypeError, ValueError, RecursionError):  # Such a call is refused, and never stored.
        return 0
