"""What a model call cost, from the price list that genai-prices ships. Nothing is downloaded."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

from retinue.kernel import Model, Usage

PROVIDERS = {"openai-responses": "openai", "gemini": "google"}
OWN_HARDWARE = ("local", "ollama")


def price(model: Model, usage: Usage) -> float | None:
    """US dollars at list price, or None if that is unknown."""
    vendor = model.vendor
    if vendor in OWN_HARDWARE and not model.name.endswith("cloud"):
        return 0.0
    # A server that reports no tokens has not made them free.
    if not (vendor and usage.input_tokens and _installed()):
        return None
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
    )
    # Any gateway may stand behind "openai", so there the name alone is tried as well.
    for provider in [PROVIDERS.get(vendor, vendor), *[None] * (vendor == "openai")]:
        try:
            return float(
                genai_prices.calc_price(counts, model.name, provider_id=provider).total_price
            )
        except LookupError:
            continue
    return None


@cache
def _installed() -> bool:
    return find_spec("genai_prices") is not None
