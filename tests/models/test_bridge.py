"""pydantic-ai's models, over their vendors' SDKs, on the loopback servers."""

import pydantic_ai as ai
import pytest
from anthropic import AsyncAnthropic
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.providers.anthropic import AnthropicProvider as Account

from retinue import ContextOverflow, Fallback, LlmAgent, ModelError, ReplyCutOff, Runner, UsageError
from retinue.models import PydanticAIModel, resolve
from retinue.testing import run_multiagent
from tests.models.harness import HELLO, IMAGE, WEATHER, Recorder, ask
from tests.support.protocols import AnthropicProvider, typed
from tests.support.provider import KEY, Raw, Say, call, error


class Server(AnthropicProvider):
    """Frames its events as the SDK needs them, and takes what the SDK sends."""

    def check(self, request):
        pass

    def bridged(self):
        self.client = AsyncAnthropic(base_url=self.address, api_key=KEY, max_retries=0)
        return AnthropicModel("claude-opus-4-8", provider=Account(anthropic_client=self.client))


@pytest.fixture
async def server():
    with Server([]) as server:
        yield server
        await server.client.close()


def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


async def test_a_tool_loop_streams_returns_signed_thinking_and_is_priced(server, tmp_path):
    server.script = [Say("Let me see.", [call("weather", city="Oslo")], "Hm"), "Sunny."]
    agent = LlmAgent("guide", instruction="Be brief.", model=server.bridged(), tools=[weather])
    runner = Runner(agent, session_service=str(tmp_path / "s.db"))
    async with runner, runner.stream("Oslo?") as run:
        events = Recorder([each async for each in run])
    assert "".join(events.texts("text_delta")) == "Let me see.Sunny."
    assert events.texts("reasoning_delta") == ["Hm"]
    assert run.result.usage.cost == pytest.approx((20 * 5 + 10 * 25) / 1e6)
    body = server.requests[1]
    (thought, said, made), [result] = (turn["content"] for turn in body["messages"][1:])
    assert thought["signature"] in server.signed and said["text"] == "Let me see."
    assert (made["input"], made["id"]) == ({"city": "Oslo"}, result["tool_use_id"])
    assert "Be brief." in str(body["system"]) and "Sunny in Oslo" in str(result)


async def test_a_tool_choice_an_image_and_a_cut_reply(server):
    server.script = [error(400, "Could not process image"), Say("Half", finish="length")]
    model = PydanticAIModel(server.bridged()).with_name("claude-opus-4-7")
    shown = HELLO.replace(media=(IMAGE,))
    response = await ask(model, shown, tools=[WEATHER], tool_choice="weather")
    assert (response.text, response.finish) == ("Half", "length")
    first, second = server.requests
    assert first["model"] == "claude-opus-4-7" and first["tool_choice"]["type"] in ("any", "tool")
    assert IMAGE.data in str(first) and IMAGE.label in str(second)


@pytest.mark.parametrize(
    ("reply", "kind", "status"),
    [
        (error(400, "prompt is too long: 9 tokens > 8 maximum"), ContextOverflow, 400),
        (error(401, f"Bad key {KEY}"), ModelError, 401),
        (Raw(typed("ping"), then="drop"), ModelError, None),
    ],
)
async def test_its_errors_become_ours_without_the_key(server, reply, kind, status):
    server.script = [reply]
    with pytest.raises(ModelError) as caught:
        await ask(PydanticAIModel(server.bridged()))
    failure = caught.value
    assert (type(failure), failure.status, failure.__context__) == (kind, status, None)
    assert KEY not in str(failure)


@pytest.mark.parametrize("given", [lambda m: m, lambda m: lambda ctx: m, Fallback])
async def test_a_model_that_does_not_stream_goes_wherever_a_model_does(given):
    model = FunctionModel(lambda messages, info: ai.ModelResponse([ai.TextPart("Hi")]))
    assert (await Runner(LlmAgent("a"), model=given(model)).run("Go")).text == "Hi"


async def test_a_string_names_one():
    assert (await ask(resolve("pydantic-ai:test"))).text
    with pytest.raises(UsageError, match="pydantic-ai cannot make that model"):
        resolve("pydantic-ai:nobody:x")


def test_a_system_test_records_one_and_replays_it(tmp_path):
    texts = iter(["Live"])
    model = FunctionModel(lambda messages, info: ai.ModelResponse([ai.TextPart(next(texts))]))
    agent, file = LlmAgent("a", model=model), tmp_path / "run.jsonl"
    reports = run_multiagent(agent, input="Go", record=file), run_multiagent(agent, recording=file)
    assert [report.assert_healthy().final_output for report in reports] == ["Live", "Live"]


@pytest.mark.parametrize(
    ("reason", "own", "finish"),
    [
        (None, None, "stop"),
        (None, "eos", "stop"),
        ("tool_call", "tool_calls", "malformed"),
        (None, "abort", None),
        ("error", None, None),
    ],
)
async def test_only_a_normal_end_counts(reason, own, finish):
    import pydantic_ai as ai
    from pydantic_ai.models.function import FunctionModel

    reply = ai.ModelResponse(
        [ai.TextPart("Half")], finish_reason=reason, provider_details={"finish_reason": own}
    )
    model = PydanticAIModel(FunctionModel(lambda messages, info: reply))
    if finish:
        assert (await ask(model)).finish == finish
    else:
        with pytest.raises(ReplyCutOff) as caught:
            await ask(model)
        assert caught.value.usage.output_tokens > 0
