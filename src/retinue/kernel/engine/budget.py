"""The limits on model calls, tokens and cost."""

from __future__ import annotations

import msgspec

from retinue.kernel.engine.frame import Frame
from retinue.kernel.interfaces import Model
from retinue.kernel.types.errors import Abort, UsageError
from retinue.kernel.types.messages import ModelRequest, ModelResponse, Usage

BYTES_PER_TOKEN = 4
BYTES_PER_MEDIA = 6000  # An image takes about 1,500 tokens, whatever its size.

_encode = msgspec.json.Encoder(enc_hook=str).encode


def check_budget(frame: Frame) -> None:
    """Abort the run if it may make no more model calls."""
    run, limits = frame.run, frame.run.limits
    reached = None
    if limits.model_calls is not None and run.model_calls >= limits.model_calls:
        reached = "model_calls"
    elif limits.tokens is not None or limits.cost is not None:
        usage = run.log.usage
        if limits.cost is not None and usage.requests and usage.cost is None:
            unpriced(frame, "The cost of this run so far is unknown")
        if limits.tokens is not None and usage.input_tokens + usage.output_tokens >= limits.tokens:
            reached = "tokens"
        elif limits.cost is not None and (usage.cost or 0) >= limits.cost:
            reached = "cost"
    if reached:
        run.exceeded(reached, [*run.recent_agents(), frame.node.agent.name], frame.node.path)
    if run.aborted:
        raise run.aborted


def check_price(frame: Frame, model: Model, name: str) -> None:
    """Abort a run with a limit on cost before it spends on a model whose price is in no list."""
    listed = model.vendor and not model.reports_cost
    if listed and frame.run.settings.price(model, Usage(1, 1), {}) is None:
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
    texts, extra = [request.instruction], 0
    for message in request.messages:
        texts.append(message.text)
        if message.tool_calls or message.media:
            extra += _json_size(message.tool_calls) + len(message.media) * BYTES_PER_MEDIA
    read = len("".join(texts).encode(errors="replace")) + extra
    written = len(response.text.encode(errors="replace"))
    if request.tools:
        read += _json_size(request.tools)
    if response.tool_calls:
        written += _json_size(response.tool_calls)
    return Usage(
        requests=response.usage.requests or 1,
        input_tokens=-(-read // BYTES_PER_TOKEN),
        output_tokens=-(-written // BYTES_PER_TOKEN),
        cost=response.usage.cost,
        estimated=True,
    )


def _json_size(value: object) -> int:
    try:
        return len(_encode(value))
    except (TypeError, ValueError, RecursionError):  # Such a call is refused, and never stored.
        return 0
