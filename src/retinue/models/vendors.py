"""Where each vendor's API is, and which variables hold its URL and its key."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from retinue._util.endpoint import parse_url
from retinue._util.masking import host_of
from retinue.kernel import UsageError, choices

OLLAMA_PORT = 11434
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")


class Vendor(NamedTuple):
    """`names` is a pattern for the start of the model names that are plainly this vendor's.

    The URL is in `<NAME>_BASE_URL`, or else in `usual_url_variable`, which the vendor's SDK reads.
    """

    name: str
    url: str
    key_variables: tuple[str, ...]
    names: str = ""
    needs_key: bool = True
    usual_url_variable: str = ""
    version: str = "/v1"
    reports_cost: bool = False

    @property
    def url_variable(self) -> str:
        """The URL's variable that is set, or else the one to set."""
        own, usual = f"{self.name.upper().replace('-', '_')}_BASE_URL", self.usual_url_variable
        return usual if usual and not os.environ.get(own, "").strip() else own

    def base_url(self) -> str:
        return os.environ.get(self.url_variable, "").strip() or self.url

    def key(self) -> str:
        keys = (os.environ.get(variable, "").strip() for variable in self.key_variables)
        return next(filter(None, keys), "")

    def hosts(self, url: SplitResult) -> bool:
        """Whether `url` is the vendor's own, in any region, and not a gateway's."""
        domain = (urlsplit(self.url).hostname or "").split(".")[-2:]
        return (url.hostname or "").split(".")[-2:] == domain

    def at_azure(self, url: SplitResult) -> bool:
        deployed = "/openai/deployments/" in url.path
        return self.name == "azure" or deployed or (url.hostname or "").endswith(_AZURE_HOSTS)

    def locate(self, base: SplitResult, route: str, model: str) -> SplitResult:
        """The URL of `route` under a base URL, which may lack the version path or be complete."""
        model = quote(model.removeprefix("models/"))
        route, _, query = route.format(model=model).partition("?")
        path = base.path.rstrip("/")
        dated = "api-version=" in base.query
        if path.endswith(route):
            path = path.removesuffix(route)
        elif self.at_azure(base) and path in ("", "/openai"):
            deployment = f"/deployments/{model}" if route == "/chat/completions" else ""
            path = f"/openai{deployment if dated else '/v1'}"
        elif not path and self.hosts(base):
            path = urlsplit(self.url).path
        elif not re.search(r"/v\d", path) and not dated:
            path += self.version
        if query and query not in base.query:
            base = base._replace(query=f"{base.query}&{query}".lstrip("&"))
        return base._replace(path=path + route)


VENDORS = {
    vendor.name: vendor
    for vendor in (
        Vendor("openai", "https://api.openai.com/v1", ("OPENAI_API_KEY",), r"(chat)?gpt-|o\d"),
        Vendor(
            "openai-responses",
            "https://api.openai.com/v1",
            ("OPENAI_API_KEY",),
            usual_url_variable="OPENAI_BASE_URL",
        ),
        Vendor("anthropic", "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), "claude-"),
        Vendor(
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            "gemini-",
            version="/v1beta",
        ),
        Vendor("azure", "", ("AZURE_OPENAI_API_KEY",), usual_url_variable="AZURE_OPENAI_ENDPOINT"),
        Vendor("deepseek", "https://api.deepseek.com/v1", ("DEEPSEEK_API_KEY",), "deepseek-"),
        Vendor(
            "dashscope",
            "https://dashscope.aliyuncs.com/compatible-mode/v1",
            ("DASHSCOPE_API_KEY", "AI_DASHSCOPE_API_KEY"),
            "qwen|qwq|qvq",
        ),
        Vendor("ollama", "http://localhost:11434/v1", ("OLLAMA_API_KEY",), needs_key=False),
        Vendor(
            "openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), reports_cost=True
        ),
    )
}


@dataclass(frozen=True, repr=False)
class Access:
    """A URL and a key, with the names of the settings that they came from.

    `missing_key` holds the fix, if the URL is known to need a key and there is none.
    """

    url: SplitResult
    key: str
    url_setting: str
    key_setting: str
    missing_key: str
    at_azure: bool
    at_ollama: bool


def find_access(
    name: str, route: str, model: str, *, api_key: str | None, base_url: str | None
) -> Access:
    """Fill in from the vendor's variables whatever was not given."""
    if name not in VENDORS:
        raise UsageError(f"There is no model vendor {name!r}. {choices(name, VENDORS)}")
    vendor = VENDORS[name]
    url_setting = "base_url=" if base_url else vendor.url_variable
    if not (base_url or vendor.base_url()):
        raise UsageError(f"Model {model!r} has no URL. Set {url_setting} to your resource's.")
    url = parse_url(base_url or vendor.base_url(), url_setting)
    # A key from the environment was meant for one host, and must not follow any base_url.
    its_host = vendor.hosts(url) or host_of(url) == host_of(urlsplit(vendor.base_url()))
    if api_key is None and its_host:
        key, key_setting = vendor.key(), " or ".join(vendor.key_variables)
    elif isinstance(api_key, str | None):
        key, key_setting = (api_key or "").strip(), "api_key="
    else:
        raise UsageError(f"api_key= takes text, not {type(api_key).__name__}.")
    missing_key = ""
    if not key and vendor.needs_key and vendor.hosts(url):
        missing_key = (
            f"Set {key_setting}, or point {url_setting} to a server of your own."
            " The model 'local' needs no key."
        )
    located = vendor.locate(url, route, model)
    at_ollama = name == "ollama" or url.port == OLLAMA_PORT
    return Access(
        located, key, url_setting, key_setting, missing_key, vendor.at_azure(url), at_ollama
    )
