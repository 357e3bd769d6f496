"""What a model call cost, from the price list that genai-prices ships. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

from retinue.kernel import Model, Usage

PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "gemini": "google",
    "vertex": "google",
    "bedrock": "aws",
    "foundry": "azure",
    "xai": "x-ai",
}
OWN_HARDWARE = ("local", "ollama")
# The keys of `ModelResponse.details` that bear on the price, which are genai-prices' own names.
COUNTS = ("cache_write_1h_tokens", "input_audio_tokens", "web_searches", "storage_searches")
TIERS = ("service_tier", "speed")


def price(model: Model, usage: Usage, details: Mapping[str, Any] = {}) -> float | None:
    """US dollars at list price, or None if that is unknown."""
    if model.vendor in OWN_HARDWARE and not model.name.endswith("cloud"):
        return 0.0
    # A server that reports no tokens has not made them free.
    if not (model.vendor and usage.input_tokens and _installed()):
        return None
    import genai_prices

    extras = {key: details[key] for key in COUNTS if key in details}
    written = max(usage.cache_write_tokens, extras.get("cache_write_1h_tokens", 0))
    cached = usage.cached_tokens + written
    if cached:  # Providers do not say how much of the audio was cached.
        extras.pop("input_audio_tokens", None)
    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, cached, extras.get("input_audio_tokens", 0)),
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=written,
        output_tokens=usage.output_tokens,
        **extras,
    )
    tiers = {key: details[key] for key in TIERS if key in details}
    provider = PROVIDERS.get(model.vendor, model.vendor)
    # A deployment may have any name, and any gateway may stand behind "openai".
    for name in dict.fromkeys([model.name, details.get("model", model.name)]):
        for seller in (provider, None) if provider == "openai" else (provider,):
            with suppress(LookupError):
                found = genai_prices.calc_price(
                    counts, name, provider_id=seller, price_context=tiers
                )
                return float(found.total_price)
    return None


@cache
def _installed() -> bool:
    return find_spec("genai_prices") is not None
