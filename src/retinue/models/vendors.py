"""Where each vendor's API is, and which variables hold its URL and its key."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from retinue._util.endpoint import parse_url
from retinue._util.masking import host_of
from retinue.kernel import UsageError, choices

ApiKey = str | Callable[[], str | Awaitable[str]]

OLLAMA_PORT = 11434
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_BEDROCK_PATHS = {"/messages": "/anthropic/v1", "/responses": "/openai/v1"}


# What a variable held before a system test set it for other frameworks, by its name and new value.
diverted: dict[tuple[str, str], str] = {}


def _first_set(*variables: str) -> str:
    items = ((name, os.environ.get(name, "")) for name in variables)
    return next(filter(None, (diverted.get(item, item[1]).strip() for item in items)), "")


def _bedrock_url() -> str:
    region = _first_set("AWS_REGION", "AWS_DEFAULT_REGION")
    return region and f"https://bedrock-mantle.{region}.api.aws"


def _foundry_url() -> str:
    resource = _first_set("ANTHROPIC_FOUNDRY_RESOURCE")
    return resource and f"https://{resource}.services.ai.azure.com/anthropic"


def _vertex_url() -> str:
    project, place = _first_set("GOOGLE_CLOUD_PROJECT"), _first_set("GOOGLE_CLOUD_LOCATION")
    place = place or "global"
    host = f"aiplatform.{place}.rep" if place in ("us", "eu") else f"{place}-aiplatform"
    scope = project and f"/projects/{project}/locations/{place}"
    return f"https://{host.removeprefix('global-')}.googleapis.com/v1{scope}/publishers/google"


class Vendor(NamedTuple):
    """`names` is a pattern for the start of the model names that are plainly this vendor's.

    The URL is in `<NAME>_BASE_URL`, or else in `usual_url_variable`, which the vendor's SDK reads.
    `other_hosts` is a pattern for the vendor's hosts in other regions, and must match no host
    that a customer can rent. `header_variables` maps a header to the variable that holds it.
    """

    name: str
    default_url: str | Callable[[], str]
    key_variables: tuple[str, ...]
    names: str = ""
    other_hosts: str = ""
    usual_url_variable: str = ""
    region_variable: str = ""
    header_variables: Mapping[str, str] = {}

    @property
    def url(self) -> str:
        return self.default_url() if callable(self.default_url) else self.default_url

    @property
    def url_variable(self) -> str:
        """The URL's variable that is set, or else the one to set."""
        own, usual = f"{self.name.upper().replace('-', '_')}_BASE_URL", self.usual_url_variable
        return usual if usual and not _first_set(own) else own

    def base_url(self) -> str:
        return _first_set(self.url_variable) or self.url

    def key(self) -> str:
        return _first_set(*self.key_variables)

    def hosts(self, url: SplitResult) -> bool:
        """Whether `url` is the vendor's own, in any region, and not a gateway's."""
        host = url.hostname or "?"
        return host == urlsplit(self.url).hostname or bool(re.fullmatch(self.other_hosts, host))

    def at_azure(self, url: SplitResult) -> bool:
        return self.name == "azure" or "/openai/deployments/" in url.path or is_azure_host(url)

    def locate(self, base: SplitResult, route: str, model: str) -> SplitResult:
        """The URL of `route` under a base URL, which may lack the version path or be complete."""
        model = quote(model.removeprefix("models/"))
        route, _, query = route.format(model=model).partition("?")
        path = base.path.rstrip("/")
        dated = "api-version=" in base.query
        if path.endswith(route):
            path = path.removesuffix(route)
        elif not path and (
            self.name == "bedrock" or (route == "/messages" and is_azure_host(base))
        ):
            path = _BEDROCK_PATHS.get(route, "/v1")
        elif self.at_azure(base) and path in ("", "/openai"):
            deployment = f"/deployments/{model}" if route == "/chat/completions" else ""
            path = f"/openai{deployment if dated else '/v1'}"
        elif not path and (self.hosts(base) or self.name == "vertex"):
            path = urlsplit(self.url).path
        elif not re.search(r"/v\d", path) and not dated:
            path += "/v1beta" if self.name == "gemini" else "/v1"
        if query and query not in base.query:
            base = base._replace(query=f"{base.query}&{query}".lstrip("&"))
        return base._replace(path=path + route)


def is_azure_host(url: SplitResult) -> bool:
    return (url.hostname or "").endswith(_AZURE_HOSTS)


OPENAI = Vendor(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    names=r"(chat)?gpt-|o\d",
    other_hosts=r"[a-z]+\.api\.openai\.com",
    usual_url_variable="OPENAI_BASE_URL",
    header_variables={
        "OpenAI-Organization": "OPENAI_ORG_ID",
        "OpenAI-Project": "OPENAI_PROJECT_ID",
    },
)
VENDORS = {
    vendor.name: vendor
    for vendor in (
        OPENAI,
        OPENAI._replace(name="openai-chat", names=""),
        OPENAI._replace(name="openai-responses", names=""),
        Vendor(
            "anthropic",
            "https://api.anthropic.com/v1",
            ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            names="claude-",
        ),
        Vendor(
            "gemini",
            "https://generativelanguage.googleapis.com/v1beta",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            names="gemini-",
        ),
        Vendor("azure", "", ("AZURE_OPENAI_API_KEY",), usual_url_variable="AZURE_OPENAI_ENDPOINT"),
        Vendor(
            "bedrock",
            _bedrock_url,
            ("AWS_BEARER_TOKEN_BEDROCK",),
            other_hosts=r"bedrock-mantle\.[a-z0-9-]+\.api\.aws",
            region_variable="AWS_REGION",
        ),
        Vendor(
            "foundry",
            _foundry_url,
            ("ANTHROPIC_FOUNDRY_API_KEY",),
            usual_url_variable="ANTHROPIC_FOUNDRY_BASE_URL",
            region_variable="ANTHROPIC_FOUNDRY_RESOURCE",
        ),
        Vendor(
            "vertex",
            _vertex_url,
            ("VERTEX_API_KEY", "GOOGLE_API_KEY"),
            other_hosts=r"([a-z]+-[a-z]+\d+-)?aiplatform(\.(us|eu)\.rep)?\.googleapis\.com",
        ),
        Vendor("deepseek", "https://api.deepseek.com/v1", ("DEEPSEEK_API_KEY",), names="deepseek-"),
        Vendor(
            "dashscope",
            "https://dashscope.aliyuncs.com/compatible-mode/v1",
            ("DASHSCOPE_API_KEY", "AI_DASHSCOPE_API_KEY"),
            names="qwen|qwq|qvq",
            other_hosts=r"dashscope-(intl|us)\.aliyuncs\.com",
        ),
        Vendor("groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
        Vendor("mistral", "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
        Vendor("xai", "https://api.x.ai/v1", ("XAI_API_KEY",)),
        Vendor(
            "together",
            "https://api.together.xyz/v1",
            ("TOGETHER_API_KEY",),
            other_hosts=r"api\.together\.ai",
        ),
        Vendor("ollama", "http://localhost:11434/v1", ("OLLAMA_API_KEY",)),
        Vendor("openrouter", "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    )
}


class Access:
    """A model's URL and key, as given or from its vendor's variables.

    `url_setting` and `key_setting` name where each came from. `headers` are those that the
    environment asks for. `header` is the protocol's for a key, or empty for a bearer token.
    """

    def __init__(
        self, name: str, route: str, header: str, model: str, key: ApiKey | None, base: str | None
    ) -> None:
        if name not in VENDORS:
            raise UsageError(f"There is no model vendor {name!r}. {choices(name, VENDORS)}")
        if not (isinstance(key, str | None) or callable(key)):
            raise UsageError(f"api_key= takes text or a function, not {type(key).__name__}.")
        vendor = VENDORS[name]
        self.url_setting = "base_url=" if base else vendor.url_variable
        if not (base or vendor.base_url()):
            wanted = vendor.region_variable or f"{self.url_setting} to your resource's"
            raise UsageError(f"Model {model!r} has no URL. Set {wanted}.")
        url = parse_url(base or vendor.base_url(), self.url_setting)
        self.url = vendor.locate(url, route, model)
        self.at_vendor = name != "ollama" and (vendor.hosts(url) or is_azure_host(url))
        self.at_azure = vendor.at_azure(url)
        self.at_ollama = name == "ollama" or url.port == OLLAMA_PORT
        self.key: ApiKey = key if callable(key) else (key or "").strip()
        self.key_setting, self.headers = "api_key=", dict[str, str]()
        # A key from the environment was meant for one host, and must not follow any base_url.
        its_host = vendor.hosts(url) or host_of(url) == host_of(urlsplit(vendor.base_url()))
        if key is None and its_host:
            self.key, self.key_setting = vendor.key(), " or ".join(vendor.key_variables)
            # An organization belongs with this key, and another tenant's key would fail on it.
            named = vendor.header_variables
            self.headers = {field: value for field in named if (value := _first_set(named[field]))}
        # A cloud tells a key from a token by the header. Entra's tokens are JWTs.
        is_token = callable(self.key) or self.key.startswith(("eyJ", "ya29."))
        in_cloud = self.at_azure or name in ("vertex", "foundry")
        by_token = name == "anthropic" and key is None and not _first_set("ANTHROPIC_API_KEY")
        is_bearer = (in_cloud and is_token) or by_token or name == "bedrock"
        self._header = "" if is_bearer else header or ("api-key" if self.at_azure else "")

    def credentials(self, key: str) -> dict[str, str]:
        if not key:
            return {}
        return {self._header: key} if self._header else {"Authorization": f"Bearer {key}"}
