"""Which server, key and name a string leads to."""

import pytest

from retinue.kernel.errors import UsageError
from retinue.models import ChatCompletionsModel, resolve
from tests.models.harness import ask
from tests.provider import KEY, Provider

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
