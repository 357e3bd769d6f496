"""Which server, key and name a string leads to."""

from urllib.parse import urlsplit

import pytest

from retinue.kernel import ModelError, UsageError
from retinue.models import (
    ChatCompletionsModel,
    OpenAIResponsesModel,
    resolve,
)
from retinue.models.vendors import VENDORS
from tests.models import sdk_types
from tests.models.harness import ask
from tests.support.protocols import PROVIDERS, AnthropicProvider, GeminiProvider, ResponsesProvider
from tests.support.provider import KEY, Provider, error

pytestmark = pytest.mark.usefixtures("clean_environment")

OPENAI = "https://api.openai.com/v1"
DEEPSEEK = "https://api.deepseek.com/v1"
DASHSCOPE = "https://dashscope.aliyuncs.com/compatible-mode/v1"
GATEWAY = "http://localhost:9/v1"


def described(name, url):
    return f"<ChatCompletionsModel {name!r} at {url}/chat/completions>"


@pytest.mark.parametrize(
    ("spec", "name", "url"),
    [
        ("openai-chat:gpt-5", "gpt-5", OPENAI),
        ("groq:openai/gpt-oss-120b", "openai/gpt-oss-120b", "https://api.groq.com/openai/v1"),
        ("mistral:mistral-large-latest", "mistral-large-latest", "https://api.mistral.ai/v1"),
        ("xai:grok-4", "grok-4", "https://api.x.ai/v1"),
        ("together:a/b", "a/b", "https://api.together.xyz/v1"),
        ("deepseek:deepseek-chat", "deepseek-chat", DEEPSEEK),
        ("dashscope:qwen-plus", "qwen-plus", DASHSCOPE),
        ("ollama:qwen3:8b", "qwen3:8b", "http://localhost:11434/v1"),
        ("openrouter:a/b:free", "a/b:free", "https://openrouter.ai/api/v1"),
        (" deepseek-chat\n", "deepseek-chat", DEEPSEEK),
    ],
)
def test_presets(spec, name, url):
    assert repr(resolve(spec)) == described(name, url)


@pytest.mark.parametrize(
    ("vendor", "variable"),
    [
        ("openai", "OPENAI_API_KEY"),
        ("deepseek", "DEEPSEEK_API_KEY"),
        ("dashscope", "DASHSCOPE_API_KEY"),
        ("dashscope", "AI_DASHSCOPE_API_KEY"),
        ("ollama", "OLLAMA_API_KEY"),
        ("openai-chat", "OPENAI_API_KEY"),
        ("groq", "GROQ_API_KEY"),
        ("mistral", "MISTRAL_API_KEY"),
        ("xai", "XAI_API_KEY"),
        ("together", "TOGETHER_API_KEY"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK"),
        ("openrouter", "OPENROUTER_API_KEY"),
    ],
)
async def test_a_vendor_reads_its_own_variables(vendor, variable, monkeypatch):
    with Provider(key=KEY) as provider:
        monkeypatch.setenv(f"{vendor.upper().replace('-', '_')}_BASE_URL", provider.address)
        monkeypatch.setenv(variable, f"{KEY}\n")
        assert (await ask(resolve(f"{vendor}:some-model"))).text == "OK"
    assert provider.received[0].target == "/v1/chat/completions"


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("http://localhost:9/", GATEWAY),
        ("http://localhost:9/v1/", GATEWAY),
        ("http://localhost:9/api", "http://localhost:9/api/v1"),
        ("http://localhost:9/v1beta/openai", "http://localhost:9/v1beta/openai"),
        ("http://localhost:9/own/chat/completions", "http://localhost:9/own"),
        ("http://localhost:9/own?api-version=1", "http://localhost:9/own"),
        ("https://dashscope-intl.aliyuncs.com", DASHSCOPE.replace("scope", "scope-intl")),
    ],
)
def test_a_base_url_may_lack_the_version(given, meant, monkeypatch):
    monkeypatch.setenv("DASHSCOPE_BASE_URL", given)
    assert repr(resolve("dashscope:q")) == described("q", meant)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("qwen-plus", DASHSCOPE),
        ("deepseek-chat", GATEWAY),
        ("qwen3:8b", GATEWAY),
        ("qwen/qwen3-32b", GATEWAY),
        ("mistral:latest", GATEWAY),
        ("mistral:7b", GATEWAY),
        ("mistral", GATEWAY),
        ("ft:gpt-4.1:acme::x", GATEWAY),
        ("anything", GATEWAY),
    ],
)
def test_a_bare_name_goes_to_its_vendor_only_if_that_has_a_key(name, url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", GATEWAY)
    monkeypatch.setenv("DASHSCOPE_API_KEY", KEY)
    assert repr(resolve(name)) == described(name, url)


GEMINI = "/v1beta/models/gemini-3-pro-image-preview:streamGenerateContent"


@pytest.mark.parametrize(
    ("spec", "vendor", "url"),
    [
        ("anthropic:any", "anthropic", "https://api.anthropic.com/v1/messages"),
        ("claude-haiku-4-5", "anthropic", "https://api.anthropic.com/v1/messages"),
        ("openai-responses:gpt-5", "openai-responses", f"{OPENAI}/responses"),
        ("gemini-3-pro-image-preview", "gemini", f"generativelanguage.googleapis.com{GEMINI}"),
        ("gemini:models/gemini-3-pro-image-preview", "gemini", GEMINI),
    ],
)
def test_the_other_protocols(spec, vendor, url):
    model = resolve(spec)
    assert model.vendor == vendor
    assert repr(model).endswith(f"{url}>")


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize(
    ("server", "vendor", "url", "key", "target"),
    [
        (AnthropicProvider, "anthropic", "ANTHROPIC", "ANTHROPIC", "/v1/messages"),
        (ResponsesProvider, "openai-responses", "OPENAI", "OPENAI", "/v1/responses"),
        (ResponsesProvider, "openai-responses", "OPENAI_RESPONSES", "OPENAI", "/v1/responses"),
        (GeminiProvider, "gemini", "GEMINI", "GEMINI", f"{GEMINI}?alt=sse"),
        (GeminiProvider, "gemini", "GEMINI", "GOOGLE", f"{GEMINI}?alt=sse"),
    ],
)
async def test_they_read_their_own_variables(
    server, vendor, url, key, target, versioned, monkeypatch
):
    with server(key=KEY) as provider:
        version = f"/{target.split('/')[1]}" if versioned else ""
        monkeypatch.setenv(f"{url}_BASE_URL", provider.address + version)
        monkeypatch.setenv(f"{key}_API_KEY", KEY)
        assert (await ask(resolve(f"{vendor}:gemini-3-pro-image-preview"))).text == "OK"
    assert provider.received[0].target == target


@pytest.mark.parametrize(
    ("server", "given", "target"),
    [
        (Provider, "/", "/openai/v1/chat/completions"),
        (Provider, "/openai/v1/", "/openai/v1/chat/completions"),
        (Provider, "?api-version=1", "/openai/deployments/ours/chat/completions?api-version=1"),
        (
            Provider,
            "/openai/deployments/other?api-version=1",
            "/openai/deployments/other/chat/completions?api-version=1",
        ),
        (ResponsesProvider, "", "/openai/v1/responses"),
        (ResponsesProvider, "/openai?api-version=1", "/openai/responses?api-version=1"),
    ],
)
async def test_azure(server, given, target, monkeypatch):
    with server(key=KEY) as provider:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.address + given)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
        on_responses = OpenAIResponsesModel("ours", vendor="azure")
        await ask(resolve("azure:ours") if server is Provider else on_responses)
    [request] = provider.received
    assert (request.target, request.headers["api-key"]) == (target, KEY)
    assert "Authorization" not in request.headers


async def test_azure_is_known_by_its_path_and_takes_a_token_as_a_bearer():
    with Provider() as provider:
        url = f"{provider.address}/openai/deployments/ours?api-version=1"
        await ask(provider.model(base_url=url, max_tokens=9))
        await ask(provider.model(base_url=url, api_key="eyJhbGciOi.x.y"))
    keyed, signed_in = provider.received
    assert (keyed.headers["api-key"], keyed.body["max_completion_tokens"]) == (KEY, 9)
    assert signed_in.headers["Authorization"] == "Bearer eyJhbGciOi.x.y"


def test_azure_is_known_by_its_host_and_has_no_default(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://ours.openai.azure.com")
    assert repr(resolve("openai:a")).endswith("https://ours.openai.azure.com/openai/v1/responses>")
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    with pytest.raises(UsageError, match="Set AZURE_OPENAI_ENDPOINT"):
        resolve("azure:a")


def test_none_means_the_variable(monkeypatch):
    with pytest.raises(UsageError, match=r"RETINUE_MODEL.*openai:NAME.*local"):
        resolve(None)
    monkeypatch.setenv("RETINUE_MODEL", "openai:gpt-5")
    assert resolve(None).name == "gpt-5"


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("opnai:gpt-5", "Did you mean 'openai'"),
        ("ollama", "ollama:NAME"),
        ("openai:", "no model"),
        ("anthropic/claude-x", "Write anthropic:claude-x or openrouter:anthropic/claude-x"),
        ("cohere:command", "write pydantic-ai:cohere:command"),
        ("vertex:claude-x", "AsyncAnthropicVertex"),
        ("bedrock:a", "Set AWS_REGION"),
        ("foundry:a", "Set ANTHROPIC_FOUNDRY_RESOURCE"),
    ],
)
def test_a_wrong_string(spec, words):
    with pytest.raises(UsageError, match=words):
        resolve(spec)


def test_local():
    from retinue.models.local import LocalModel

    assert isinstance(resolve("local"), LocalModel)
    assert "owner/other" in resolve("local:owner/other").name


async def test_a_missing_key_is_named_before_anything_is_sent(monkeypatch):
    with Provider() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        with pytest.raises(UsageError, match=r"has no API key\. Set DEEPSEEK_API_KEY"):
            await ask(resolve("deepseek-chat"))


async def test_the_key_of_the_environment_does_not_follow_a_base_url(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Provider() as provider:
        await ask(ChatCompletionsModel("test-model", base_url=provider.url))
    assert "Authorization" not in provider.received[0].headers


AZURE = "https://ours.openai.azure.com"
MANTLE = "https://bedrock-mantle.eu-west-1.api.aws"
VERTEX = "publishers/google/models/g:streamGenerateContent"


@pytest.mark.parametrize(
    ("spec", "variables", "url"),
    [
        ("openai:a", "", f"{OPENAI}/responses"),
        ("gpt-6-astra", "", f"{OPENAI}/responses"),
        ("openai:a", "OPENAI_BASE_URL=https://eu.api.openai.com", "/v1/responses"),
        ("openai:a", f"OPENAI_BASE_URL={GATEWAY}", "/v1/chat/completions"),
        ("openai:a", "OPENAI_BASE_URL=https://api.openai.com.example", "/v1/chat/completions"),
        ("openai:a", f"OPENAI_BASE_URL={OPENAI}/chat/completions", "/v1/chat/completions"),
        ("openai-chat:a", f"OPENAI_BASE_URL={AZURE}", "/openai/v1/chat/completions"),
        ("azure:a", f"AZURE_OPENAI_ENDPOINT={AZURE}", f"{AZURE}/openai/v1/responses"),
        ("azure:a", f"AZURE_BASE_URL={AZURE}?api-version=2025-04-01-preview", "/openai/responses"),
        ("azure:a", f"AZURE_BASE_URL={AZURE}?api-version=2024-10-21", "/a/chat/completions"),
        (
            "azure:a",
            f"AZURE_BASE_URL={AZURE}/openai/deployments/b?api-version=2026-01-01",
            "/b/chat/completions",
        ),
        ("bedrock:anthropic.claude", "AWS_REGION=eu-west-1", f"{MANTLE}/anthropic/v1/messages"),
        ("bedrock:openai.gpt-5.4", "AWS_DEFAULT_REGION=eu-west-1", f"{MANTLE}/openai/v1/responses"),
        ("bedrock:openai.gpt-oss-20b", "AWS_REGION=eu-west-1", f"{MANTLE}/v1/chat/completions"),
        (
            "foundry:a",
            "ANTHROPIC_FOUNDRY_RESOURCE=r",
            "https://r.services.ai.azure.com/anthropic/v1/messages",
        ),
        ("foundry:a", "FOUNDRY_BASE_URL=https://r.services.ai.azure.com", "/anthropic/v1/messages"),
        ("vertex:g", "", f"https://aiplatform.googleapis.com/v1/{VERTEX}"),
        (
            "vertex:g",
            "GOOGLE_CLOUD_PROJECT=p",
            f"//aiplatform.googleapis.com/v1/projects/p/locations/global/{VERTEX}",
        ),
        (
            "vertex:g",
            "GOOGLE_CLOUD_PROJECT=p GOOGLE_CLOUD_LOCATION=us-east5",
            f"//us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/{VERTEX}",
        ),
    ],
)
def test_the_host_and_the_name_choose_the_protocol(spec, variables, url, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("=", 1))
    assert repr(resolve(spec)).endswith(f"{url}>")


def test_the_clouds_urls_are_those_of_the_vendors_sdks(monkeypatch):
    import anthropic

    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_RESOURCE", "ours")
    clients = {"bedrock": anthropic.AnthropicBedrockMantle, "foundry": anthropic.AnthropicFoundry}
    for vendor, make in clients.items():
        with make(api_key=KEY) as client:
            assert f"{client.base_url}v1/messages>" in repr(resolve(f"{vendor}:anthropic.claude"))


@pytest.mark.parametrize(
    ("spec", "protocol", "variable", "key", "header"),
    [
        ("bedrock:anthropic.claude", "anthropic", "AWS_BEARER_TOKEN_BEDROCK", KEY, "Authorization"),
        ("bedrock:openai.gpt-5.4", "responses", "AWS_BEARER_TOKEN_BEDROCK", KEY, "Authorization"),
        ("foundry:a", "anthropic", "ANTHROPIC_FOUNDRY_API_KEY", KEY, "x-api-key"),
        ("foundry:a", "anthropic", "ANTHROPIC_FOUNDRY_API_KEY", "eyJ.x.y", "Authorization"),
        ("vertex:g", "gemini", "GOOGLE_API_KEY", KEY, "x-goog-api-key"),
        ("vertex:g", "gemini", "VERTEX_API_KEY", "ya29.token", "Authorization"),
        ("anthropic:a", "anthropic", "ANTHROPIC_AUTH_TOKEN", KEY, "Authorization"),
    ],
)
async def test_a_key_goes_in_the_one_header_that_its_vendor_reads(
    spec, protocol, variable, key, header, monkeypatch
):
    with PROVIDERS[protocol]() as provider:
        monkeypatch.setenv(f"{spec.partition(':')[0].upper()}_BASE_URL", provider.address)
        monkeypatch.setenv(variable, key)
        assert (await ask(resolve(spec))).text == "OK"
    [request] = provider.received
    sdk_types.check(protocol, request.body)
    sent = {name.lower(): value for name, value in request.headers.items() if key in value}
    assert sent == {header.lower(): f"Bearer {key}" if header == "Authorization" else key}


@pytest.mark.parametrize(
    ("vendor", "host", "is_own"),
    [
        ("openai", "eu.api.openai.com", True),
        ("openai", "chat.openai.com", False),
        ("dashscope", "dashscope-intl.aliyuncs.com", True),
        ("dashscope", "bucket.oss-cn-hangzhou.aliyuncs.com", False),
        ("gemini", "generativelanguage.googleapis.com", True),
        ("gemini", "aiplatform.googleapis.com", False),
        ("vertex", "europe-west4-aiplatform.googleapis.com", True),
        ("vertex", "aiplatform.storage.googleapis.com", False),
        ("bedrock", "bedrock-mantle.us-east-1.api.aws", True),
        ("bedrock", "ours.execute-api.us-east-1.api.aws", False),
        ("azure", "theirs.openai.azure.com", False),
    ],
)
def test_only_a_vendors_exact_hosts_are_its_own(vendor, host, is_own):
    assert VENDORS[vendor].hosts(urlsplit(f"https://{host}")) == is_own


async def test_the_organization_goes_only_with_the_key_of_the_environment(monkeypatch):
    with Provider() as provider:
        for name, value in {**provider.env, "OPENAI_ORG_ID": "org-1"}.items():
            monkeypatch.setenv(name, value)
        await ask(resolve(None))
        await ask(provider.model(api_key="a-tenants-key"))
    sent = [request.headers.get("OpenAI-Organization") for request in provider.received]
    assert sent == ["org-1", None]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("protocol", "vendor"), [("chat", "azure"), ("gemini", "vertex"), ("anthropic", "foundry")]
)
async def test_a_function_gives_a_token_for_each_attempt(protocol, vendor, is_async):
    tokens = iter(["first-token", "second-token"])

    async def later():
        return next(tokens)

    script = [error(500), error(401, "second-token has expired")]
    with PROVIDERS[protocol](script) as provider, pytest.raises(ModelError) as caught:
        await ask(provider.model(vendor=vendor, api_key=later if is_async else tokens.__next__))
    sent = [request.headers["Authorization"] for request in provider.received]
    assert sent == ["Bearer first-token", "Bearer second-token"]
    assert "*** has expired" in str(caught.value)


async def test_a_key_function_that_fails_is_named():
    with Provider() as provider:
        with pytest.raises(ModelError, match=r"got no key: KeyError.*api_key="):
            await ask(provider.model(api_key=lambda: {}["token"]))
        with pytest.raises(UsageError, match="returned no text, but a NoneType"):
            await ask(provider.model(api_key=lambda: None))
    assert not provider.received
