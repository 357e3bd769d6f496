"""Whole runs over HTTP, against a server that refuses any request that is not valid."""

import pytest

from retinue import LlmAgent, ModelError, RetinueError, Runner
from retinue.kernel import ToolCall
from tests.support.provider import KEY, Provider, Raw, Say, call, delta, error

pytestmark = pytest.mark.usefixtures("clean_environment", "no_backoff")


def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


def guide(model=None):
    return LlmAgent(name="guide", model=model, tools=[weather])


async def test_a_tool_turn_on_the_model_of_the_environment(monkeypatch):
    calls = [call("weather", city="Oslo"), call("weather", city="Rome")]
    with Provider([Say(calls=calls, reasoning="Look it up."), "Both sunny."], key=KEY) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        result = await Runner(guide()).run("Oslo or Rome?")
    assert result.text == "Both sunny."
    assert (result.usage.requests, result.usage.input_tokens) == (2, 20)
    *_, asked, first, second = provider.requests[1]["messages"]
    assert asked["reasoning_content"] == "Look it up."
    assert (first["content"], second["content"]) == ("Sunny in Oslo", "Sunny in Rome")


@pytest.mark.parametrize(
    "mistake",
    [
        ToolCall("weather", raw='{"city": "Os'),
        call("the weather!"),
        error(400, "Arguments do not fit", code="tool_use_failed"),
    ],
)
async def test_a_model_may_mend_its_mistake(mistake):
    with Provider([mistake, "Sorry."]) as provider:
        result = await Runner(guide(provider.model())).run("Oslo?")
    assert (result.text, provider.refused) == ("Sorry.", [])


async def test_a_call_that_the_provider_keeps_rejecting_goes_back_and_then_fails():
    rejection = error(400, "Arguments do not fit", code="tool_use_failed")
    with (
        Provider(lambda body: rejection) as provider,
        pytest.raises(RetinueError, match="4 malformed replies"),
    ):
        await Runner(guide(provider.model())).run("Oslo?")
    assert "Arguments do not fit" in str(provider.requests[-1]["messages"])


async def test_the_stream_marks_a_retry():
    with Provider([Raw(delta(content="Half")), "Whole"]) as provider:
        async with Runner(guide(provider.model())).stream("Oslo?") as run:
            kinds = [event.kind async for event in run]
    assert kinds[kinds.index("text_delta") :][:3] == ["text_delta", "model_retry", "text_delta"]
    assert run.result.text == "Whole"


async def test_a_wrong_key_names_the_agent_and_the_variable(monkeypatch):
    with Provider(key=KEY) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-not-the-right-one")
        with pytest.raises(RetinueError, match=r"guide.*HTTP 401.*OPENAI_API_KEY") as caught:
            await Runner(guide("openai:test-model")).run("Oslo?")
    assert "sk-not" not in str(caught.value) + repr(caught.value.result.events)
    assert isinstance(caught.value.__cause__, ModelError)
    assert caught.value.__cause__.status == 401
