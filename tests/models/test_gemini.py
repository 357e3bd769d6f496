"""What is peculiar to the Gemini protocol."""

import json
from functools import partial

import pytest

from retinue import LlmAgent, Runner
from retinue.kernel import Message, ModelError, ModelResponse, Usage
from tests.models import harness
from tests.models.harness import HELLO, IMAGE, SCHEMA, WEATHER, ask, turn
from tests.support.protocols import GeminiProvider
from tests.support.provider import Raw, Say, call, error, event

answer = partial(harness.answer, server=GeminiProvider)
CALLS = (call("weather", city="Oslo"), call("weather", city="Rome"))


def chunk(*parts, **fields):
    return {"candidates": [{"content": {"parts": parts}, **fields}]}


async def test_a_plain_request_with_extra_fields_among_the_settings():
    extra = {"generationConfig": {"thinkingConfig": {"includeThoughts": True}}}
    with GeminiProvider() as provider:
        model = provider.model(max_tokens=9, reasoning_effort="low", extra_body=extra)
        await ask(model, instruction="Be brief.", tools=[WEATHER])
    tool = {"name": "weather", "description": "Today's weather.", "parametersJsonSchema": SCHEMA}
    thinking = {"thinkingLevel": "low", "includeThoughts": True}
    assert provider.requests == [
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "tools": [{"functionDeclarations": [tool]}],
            "contents": [{"role": "user", "parts": [{"text": "Hello"}]}],
            "generationConfig": {"maxOutputTokens": 9, "thinkingConfig": thinking},
        }
    ]


async def test_a_batch_goes_back_as_one_turn_and_its_results_as_another():
    results = Message("tool", '{"$ref": "#/a"}'), Message("tool", "No such city", is_error=True)
    with GeminiProvider([Say(calls=CALLS, reasoning="Hm"), "OK"]) as provider:
        await ask(provider.model(), *turn(await ask(provider.model()), *results), HELLO)
    _, said, answered, last = provider.requests[1]["contents"]
    assert [part.get("thoughtSignature") for part in said["parts"]] == [*provider.signed, None]
    assert [part["functionResponse"] for part in answered["parts"]] == [
        {"name": "weather", "id": "g0", "response": {"output": '{"$ref": "#/a"}'}},
        {"name": "weather", "id": "g1", "response": {"error": "No such city"}},
    ]
    assert last["parts"] == [{"text": "Hello"}]


async def test_another_models_calls_and_media_in_a_result_on_old_and_new_models():
    history = turn(ModelResponse(tool_calls=CALLS), *[Message("tool", media=(IMAGE,))] * 2)
    with GeminiProvider() as provider:
        await ask(provider.model("gemini-3-flash"), *history)
        await ask(provider.model("gemini-2.5-flash"), *history)
    new, old = [body["contents"] for body in provider.requests]
    signatures = [part.get("thoughtSignature") for part in new[1]["parts"] + old[1]["parts"]]
    assert signatures == ["skip_thought_signature_validator", None, None, None]
    image = {"inlineData": {"mimeType": "image/png", "data": IMAGE.data}}
    assert new[-1]["parts"][0]["functionResponse"]["parts"] == [image]
    assert old[-1]["parts"][:2] == [image, image]


async def test_a_signed_text_goes_back_apart_from_its_neighbours():
    with GeminiProvider() as provider:
        signed = {"text": "c", "thoughtSignature": provider.sign(False)}
        parts = [{"text": "Hm", "thought": True}, {"text": "a"}, {"text": "b"}, signed]
        provider.script = [Raw(event(chunk(*parts, finishReason="STOP"))), "OK"]
        await ask(provider.model(), *turn(await ask(provider.model())))
    assert provider.requests[1]["contents"][1]["parts"] == [{"text": "ab"}, signed]


async def test_the_last_usage_counts_and_thinking_is_output():
    usage = {"promptTokenCount": 50, "candidatesTokenCount": 7, "thoughtsTokenCount": 30}
    chunks = [
        chunk({"text": "Hi"}, finishReason="STOP") | {"usageMetadata": {"promptTokenCount": 99}},
        {"usageMetadata": usage | {"cachedContentTokenCount": 40}},
    ]
    for body in (b"".join(map(event, chunks)), json.dumps(chunks, indent=1).encode()):
        assert await answer(Raw(body)) == ModelResponse("Hi", (), Usage(1, 50, 37, 40, 30))


async def test_a_malformed_call_is_asked_for_again():
    malformed = Raw(event({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}))
    with GeminiProvider([malformed, "Sorry."]) as provider:
        result = await Runner(LlmAgent(name="guide", model=provider.model())).run("Oslo?")
    assert (result.text, provider.refused) == ("Sorry.", [])


async def test_a_blocked_prompt_is_a_refusal():
    response = await answer(Raw(event({"promptFeedback": {"blockReason": "OTHER"}})))
    assert (response.finish, response.text) == ("refusal", "OTHER")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Say("Hi", finish="NEVER_SEEN"), "unknown reason: NEVER_SEEN"),
        (Raw(event([{"error": {"code": 400, "message": "In a list"}}])), "In a list"),
        (error(400, "API key not valid. Please pass a valid API key."), "check api_key="),
    ],
)
async def test_a_failure(reply, words):
    with pytest.raises(ModelError, match=words):
        await answer(reply)
