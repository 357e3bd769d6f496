"""Which server, key and name a string leads to."""

import pytest

from retinue.kernel import UsageError
from retinue.models import ChatCompletionsModel, OpenAIResponsesModel, resolve
from tests.models.harness import ask
from tests.support.protocols import AnthropicProvider, GeminiProvider, ResponsesProvider
from tests.support.provider import KEY, Provider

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
        ("openai:gpt-5", "gpt-5", OPENAI),
        ("deepseek:deepseek-chat", "deepseek-chat", DEEPSEEK),
        ("dashscope:qwen-plus", "qwen-plus", DASHSCOPE),
        ("ollama:qwen3:8b", "qwen3:8b", "http://localhost:11434/v1"),
        ("openrouter:a/b:free", "a/b:free", "https://openrouter.ai/api/v1"),
        (" gpt-5\n", "gpt-5", OPENAI),
        ("deepseek-chat", "deepseek-chat", DEEPSEEK),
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
        ("openrouter", "OPENROUTER_API_KEY"),
    ],
)
async def test_a_vendor_reads_its_own_variables(vendor, variable, monkeypatch):
    with Provider(key=KEY) as provider:
        monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", provider.address)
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
    assert repr(resolve("openai:a")) == described("a", "https://ours.openai.azure.com/openai/v1")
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
    [("opnai:gpt-5", "Did you mean 'openai'"), ("ollama", "ollama:NAME"), ("openai:", "no model")],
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
