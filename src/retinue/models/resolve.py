"""From a string such as "openai:gpt-5.4-mini" to a model."""

from __future__ import annotations

import os
import re

from retinue._util.endpoint import parse_url
from retinue.kernel import ForeignModel, Model, UsageError, choices
from retinue.models.anthropic import AnthropicModel
from retinue.models.bridge import PydanticAIModel
from retinue.models.chat import ChatCompletionsModel
from retinue.models.gemini import GeminiModel
from retinue.models.hosted import HostedModel
from retinue.models.local import LocalModel
from retinue.models.responses import OpenAIResponsesModel
from retinue.models.vendors import OPENAI, VENDORS, Vendor, is_azure_host

# A colon does not always follow a vendor: "qwen3:8b", "llama:latest", "ft:BASE:acme::x".
_NAME_WITH_COLON = re.compile(r"ft:|[^:]*[\d/.][^:]*:|[^:]+:(\d|latest$)")
_MISTRAL_AT_OLLAMA = re.compile(r"mistral($|:(\d|latest$))")
# Azure has no Responses under a deployment's path, nor in a version of its API before 2025-03.
_CHAT_ONLY = re.compile(r"/chat/completions|/deployments/|api-version=(202[0-4]|2025-0[12])")


def resolve(spec: str | ForeignModel | None) -> Model:
    """Make the model that `spec` names, or with None, the one that `RETINUE_MODEL` names.

    A spec is "VENDOR:NAME", "local", "local:NAME-OR-PATH", "pydantic-ai:ITS-STRING" or a bare name.
    Nothing is sent or downloaded until the model is asked.
    """
    if not isinstance(spec, str | None):
        return PydanticAIModel(spec)
    spec = (os.environ.get("RETINUE_MODEL", "") if spec is None else spec).strip()
    if not spec:
        raise UsageError(
            "No model is chosen. Pass --model, give model= to the agent or the runner, or set"
            " RETINUE_MODEL. Choose from: openai:NAME, anthropic:NAME, gemini:NAME, ollama:NAME,"
            " another vendor's, or local, which needs no key and downloads a model."
        )
    prefix, colon, name = spec.partition(":")
    if prefix == "local":
        return LocalModel(name) if name else LocalModel()
    if prefix == "pydantic-ai":
        return PydanticAIModel(name)
    if prefix in VENDORS and not _MISTRAL_AT_OLLAMA.match(spec):
        if not name:
            raise UsageError(f"{spec!r} names a vendor and no model. Write it as {prefix}:NAME.")
        return _hosted(VENDORS[prefix], name)
    if colon and not _NAME_WITH_COLON.match(spec):
        raise UsageError(
            f"There is no model vendor {prefix!r}. {choices(prefix, [*VENDORS, 'local'])}"
            f" For a provider that pydantic-ai knows, write pydantic-ai:{spec}, and for a model"
            f" of that name at OPENAI_BASE_URL, openai:{spec}."
        )
    return _hosted(_vendor_of(spec), spec)


def _hosted(vendor: Vendor, name: str) -> Model:
    return _protocol(vendor, name)(name, vendor=vendor.name)


def _protocol(vendor: Vendor, name: str) -> type[HostedModel]:
    match vendor.name:
        case "vertex" if name.startswith("claude"):
            raise UsageError(
                "Vertex AI serves Claude in a protocol of its own. Give pydantic-ai's"
                " AnthropicModel, with an AsyncAnthropicVertex client, as the model."
            )
        case "gemini" | "vertex":
            return GeminiModel
        case "anthropic" | "foundry":
            return AnthropicModel
        case "bedrock" if "anthropic." in name:
            return AnthropicModel
        case "bedrock" if re.search(r"openai\.gpt-\d", name):
            return OpenAIResponsesModel
        case "openai-responses":
            return OpenAIResponsesModel
        case "openai" | "azure" if vendor.base_url():
            # Current OpenAI models take tools on Responses alone, which few other servers speak.
            url = parse_url(vendor.base_url(), vendor.url_variable)
            if (OPENAI.hosts(url) or is_azure_host(url)) and not _CHAT_ONLY.search(url.geturl()):
                return OpenAIResponsesModel
    return ChatCompletionsModel


def _vendor_of(name: str) -> Vendor:
    # With no other server to try, the vendor's own missing key is the useful error.
    has_gateway = OPENAI.base_url() != OPENAI.url
    owner, slash, rest = name.partition("/")
    if slash and not has_gateway:
        direct = f"{owner}:{rest}" if owner in VENDORS else "VENDOR:NAME"
        raise UsageError(
            f"{name!r} is a gateway's name for a model. Write {direct} or openrouter:{name},"
            " or set OPENAI_BASE_URL to your gateway."
        )
    for vendor in VENDORS.values():
        # With a slash or a tag, it is some other host's copy of the vendor's model.
        named = vendor.names and re.fullmatch(f"({vendor.names})[^/:]*", name)
        if named and (vendor.key() or not has_gateway):
            return vendor
    return OPENAI
