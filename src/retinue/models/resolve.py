"""From a string such as "openai:gpt-5-mini" to a model."""

from __future__ import annotations

import os
import re

from retinue.kernel import Model, UsageError, choices
from retinue.models.anthropic import AnthropicModel
from retinue.models.chat import ChatCompletionsModel
from retinue.models.gemini import GeminiModel
from retinue.models.hosted import HostedModel
from retinue.models.local import LocalModel
from retinue.models.responses import OpenAIResponsesModel
from retinue.models.vendors import VENDORS

_PROTOCOLS: dict[str, type[HostedModel]] = {
    "anthropic": AnthropicModel,
    "gemini": GeminiModel,
    "openai-responses": OpenAIResponsesModel,
}
# A colon does not always follow a vendor: "qwen3:8b", "mistral:latest", "ft:gpt-4.1:acme::x".
_NAME_WITH_COLON = re.compile(r"ft:|[^:]*[\d/.][^:]*:|[^:]+:(\d|latest$)")


def resolve(spec: str | None) -> Model:
    """Make the model that `spec` names, or with None, the one that `RETINUE_MODEL` names.

    A spec is "VENDOR:NAME", "local", "local:NAME-OR-PATH" or a bare name. Nothing is sent or
    downloaded until the model is asked.
    """
    spec = (os.environ.get("RETINUE_MODEL", "") if spec is None else spec).strip()
    if not spec:
        hosted = ", ".join(f"{vendor}:NAME" for vendor in VENDORS)
        raise UsageError(
            "No model is chosen. Pass --model, give model= to the agent or the runner, or set"
            f" RETINUE_MODEL. Choose from: {hosted}, or local, which needs no key and downloads"
            " a model."
        )
    prefix, colon, name = spec.partition(":")
    if prefix == "local":
        return LocalModel(name) if name else LocalModel()
    if prefix in VENDORS:
        if not name:
            raise UsageError(f"{spec!r} names a vendor and no model. Write it as {prefix}:NAME.")
        return _hosted(prefix, name)
    if colon and not _NAME_WITH_COLON.match(spec):
        raise UsageError(
            f"There is no model vendor {prefix!r}. {choices(prefix, [*VENDORS, 'local'])}"
            f" For a model of that name at OPENAI_BASE_URL, write openai:{spec}."
        )
    return _hosted(_vendor_of(spec), spec)


def _hosted(vendor: str, name: str) -> Model:
    return _PROTOCOLS.get(vendor, ChatCompletionsModel)(name, vendor=vendor)


def _vendor_of(name: str) -> str:
    openai = VENDORS["openai"]
    # With no other server to try, the vendor's own missing key is the useful error.
    has_gateway = openai.base_url() != openai.url
    for vendor in VENDORS.values():
        # With a slash or a tag, it is some other host's copy of the vendor's model.
        named = vendor.names and re.fullmatch(f"({vendor.names})[^/:]*", name)
        if named and (vendor.key() or not has_gateway):
            return vendor.name
    return openai.name
