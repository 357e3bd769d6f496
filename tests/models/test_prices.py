"""What a call costs beyond its plain tokens. The prices are those of genai-prices' list."""

import json

import pytest

from retinue import LimitExceeded, Limits, LlmAgent, Priced, Runner
from tests.support.protocols import PROVIDERS, AnthropicProvider
from tests.support.provider import Raw

HOUR = {
    "cache_creation_input_tokens": 100_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 100_000, "ephemeral_5m_input_tokens": 0},
}
SEARCHES = {"server_tool_use": {"web_search_requests": 10, "web_fetch_requests": 0}}


def claude(stop_reason="end_turn", **usage):
    from anthropic.types import Message

    message = {"id": "m", "type": "message", "role": "assistant", "model": "claude-opus-4-8"}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    last = search if stop_reason == "pause_turn" else {"type": "text", "text": "Hi"}
    message |= {"content": [last], "stop_reason": stop_reason}
    message |= {"usage": {"input_tokens": 1000, "output_tokens": 500, **usage}}
    return Raw(Message.model_validate(message).model_dump_json().encode())


async def cost_of(model):
    return (await Runner(LlmAgent("a", model=model)).run("Go")).usage.cost


@pytest.mark.parametrize(
    ("usage", "listed", "ours"),
    [
        ({}, 0.0175, 0.0175),
        (SEARCHES, 0.1175, 0.1175),
        ({"cache_creation_input_tokens": 100_000}, 0.6425, 0.6425),
        (HOUR, 1.0175, 1.0175),
        ({"speed": "fast"}, 0.035, 0.0175),
    ],
)
async def test_cache_writes_searches_and_speed_are_counted(usage, listed, ours):
    with AnthropicProvider([claude(**usage)] * 2) as provider:
        model = provider.model("claude-opus-4-8")
        costs = [await cost_of(model), await cost_of(Priced(model, input=5, output=25))]
    assert costs == pytest.approx([listed, ours])


async def test_a_paused_turn_adds_up_its_searches_and_a_deployment_has_its_models_price():
    with AnthropicProvider([claude("pause_turn", **SEARCHES), claude(**SEARCHES)]) as provider:
        assert await cost_of(provider.model("ours", vendor="foundry")) == pytest.approx(0.235)


async def test_a_limit_on_cost_sees_searches():
    with AnthropicProvider(lambda body: claude(**SEARCHES)) as provider:
        agent = LlmAgent("a", model=provider.model("claude-opus-4-8"), output_schema=int)
        with pytest.raises(LimitExceeded):
            await Runner(agent, limits=Limits(cost=0.1)).run("Go")
    assert len(provider.requests) == 1


SAID = {"type": "message", "content": [{"text": "Hi"}]}
SEARCH, OPEN = ({"type": "web_search_call", "action": {"type": t}} for t in ("search", "open_page"))
RESPONSE = {"object": "response", "output": [SAID], "usage": {"input_tokens": 100_000}}
CHAT = {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 100_000}}
CANDIDATE = {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}
GROUNDED = CANDIDATE | {"groundingMetadata": {"webSearchQueries": ["a", "b"]}}
READ = {"promptTokenCount": 100_000}
HEARD = READ | {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 100_000}]}


@pytest.mark.parametrize(
    ("protocol", "reply", "cost"),
    [
        ("responses", RESPONSE, 0.25),
        ("responses", RESPONSE | {"service_tier": "priority"}, 0.5),
        ("responses", RESPONSE | {"output": [SEARCH, OPEN, SEARCH, SAID]}, 0.27),
        ("chat", CHAT | {"service_tier": "flex"}, 0.125),
        ("gemini", {"candidates": [GROUNDED], "usageMetadata": READ}, 0.078),
        ("gemini", {"candidates": [CANDIDATE], "usageMetadata": HEARD}, 0.1),
    ],
)
async def test_tiers_server_tools_and_sound_on_the_other_protocols(protocol, reply, cost):
    with PROVIDERS[protocol]([Raw(json.dumps(reply).encode())]) as provider:
        model = provider.model("gemini-3-flash-preview" if protocol == "gemini" else "gpt-5.4")
        assert await cost_of(model) == pytest.approx(cost)
