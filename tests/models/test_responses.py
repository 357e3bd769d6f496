"""What is peculiar to OpenAI's Responses protocol."""

import json
from functools import partial

import pytest

from retinue.kernel import ModelError, ToolCall, Usage
from tests.models import harness, sdk_types
from tests.models.harness import Recorder, ask, turn
from tests.support.protocols import ResponsesProvider, typed
from tests.support.provider import Raw, Say, call, error

answer = partial(harness.answer, server=ResponsesProvider)
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "a", "arguments": "{}"}


def message(**part):
    return {"type": "message", "id": "msg_1", "phase": "commentary", "content": [part]}


def stream(*items, **final):
    events = [typed("response.output_item.done", item=item) for item in items]
    return Raw(b"".join([*events, typed("response.completed", response=final)]))


async def test_a_plain_request():
    with ResponsesProvider() as provider:
        await ask(provider.model(max_tokens=99), instruction="Be brief.")
    assert provider.requests == [
        {
            "model": "test-model",
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "max_output_tokens": 99,
            "instructions": "Be brief.",
            "input": [{"type": "message", "role": "user", "content": "Hello"}],
        }
    ]


async def test_a_model_that_does_not_reason_is_asked_for_its_reasoning_once_at_most():
    refusal = error(400, "Encrypted content is not supported with this model.")
    with ResponsesProvider([refusal, "OK", "OK", "OK"]) as provider:
        deployment = provider.model("ours")
        for model in (deployment, deployment, provider.model("gpt-4.1")):
            await ask(model)
    assert ["include" in body for body in provider.requests] == [True, False, False, False]


async def test_the_items_of_a_reply_go_back_together_with_both_ids_and_the_phase():
    with ResponsesProvider([Say("Wait.", [call("a", x=1)], "Hm"), "OK"]) as provider:
        await ask(provider.model(), *turn(await ask(provider.model())))
    _, thought, said, made, result = provider.requests[1]["input"]
    assert provider.signed == {thought["encrypted_content"]: said["id"]}
    assert (said["phase"], said["content"][0]["text"]) == ("commentary", "Wait.")
    assert made["id"].startswith("item_") and made["arguments"] == '{"x":1}'
    assert made["call_id"] == result["call_id"] == "call_0"


async def test_a_call_id_that_recurs_is_replaced_by_ours():
    with ResponsesProvider([stream(CALL, CALL), "OK"]) as provider:
        await ask(provider.model(), *turn(await ask(provider.model())))
    assert [item["call_id"] for item in provider.requests[1]["input"][1:]] == [
        "c1",
        "ours00001",
    ] * 2


async def test_reasoning_with_only_an_id_is_dropped_with_the_ids_that_hang_on_it():
    bare = {"type": "reasoning", "id": "rs_1", "summary": []}
    with ResponsesProvider([stream(bare, message(text="Wait."), CALL), "OK"]) as provider:
        await ask(provider.model(), *turn(await ask(provider.model())))
    _, said, made, _ = provider.requests[1]["input"]
    assert said == {
        "type": "message",
        "role": "assistant",
        "content": "Wait.",
        "phase": "commentary",
    }
    assert "id" not in made


async def test_usage():
    usage = {"input_tokens": 90, "output_tokens": 40}
    usage["input_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 20}
    usage["output_tokens_details"] = {"reasoning_tokens": 30}
    expected = Usage(1, 90, 40, 60, 30, cache_write_tokens=20)
    assert (await answer(stream(usage=usage))).usage == expected


@pytest.mark.parametrize(
    "reply",
    [
        stream(message(text="Hi")),
        stream(output=[message(text="Hi")]),
        Raw(typed("response.output_text.delta", delta="Hi") + stream().body),
        Raw(json.dumps({"object": "response", "output": [message(text="Hi")]}).encode()),
    ],
)
async def test_the_text_is_found_and_emitted_once_wherever_it_comes(reply):
    events = Recorder()
    assert [(await answer(reply, events=events)).text] == events.texts("text_delta") == ["Hi"]


async def test_a_reply_that_used_every_token_was_cut_whatever_the_server_says():
    reply = Say("Half", output_tokens=20)
    assert [(await answer(reply, max_tokens=n)).finish for n in (20, 21)] == ["length", "stop"]


async def test_a_refusal_and_a_call_that_never_finished():
    refused = await answer(stream(message(refusal="No.")))
    assert (refused.finish, refused.text) == ("refusal", "No.")
    begun = Raw(typed("response.output_item.added", item=CALL) + stream().body)
    assert (await answer(begun)).tool_calls == (ToolCall("a", raw=""),)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (typed("error", code="invalid_prompt", message="Not that."), "Not that."),
        (typed("response.failed", response={"error": {"message": "Down"}}), "error: Down"),
        (typed("response.failed"), "gave up"),
        (stream(status="cancelled").body, "cancelled"),
    ],
)
async def test_an_ending_that_is_a_failure(body, words):
    with pytest.raises(ModelError, match=words):
        await answer(Raw(body), retries=0)


def spoken(text, phase):
    item = {"type": "message", "id": f"msg_{phase}", "phase": phase}
    events = typed("response.output_item.added", item=item)
    events += typed("response.output_text.delta", delta=text)
    return events + typed("response.output_item.done", item=item | {"content": [{"text": text}]})


async def test_commentary_is_reasoning_beside_a_final_answer_and_goes_back():
    body = spoken("I will work that out.", "commentary") + spoken('{"n": 4}', "final_answer")
    events = Recorder()
    with ResponsesProvider([Raw(body + stream().body), "OK"]) as provider:
        response = await ask(provider.model(), events=events)
        await ask(provider.model(), *turn(response))
    assert [response.text] == events.texts("text_delta") == ['{"n": 4}']
    assert events.texts("reasoning_delta") == ["I will work that out."]
    sdk_types.check("responses", provider.requests[1])
    assert [(item["phase"], item["content"]) for item in provider.requests[1]["input"][1:3]] == [
        ("commentary", "I will work that out."),
        ("final_answer", '{"n": 4}'),
    ]


async def test_commentary_is_the_text_of_a_reply_with_no_final_answer():
    events = Recorder()
    response = await answer(
        Raw(spoken("Looking.", "commentary") + stream(CALL).body), events=events
    )
    assert [response.text] == events.texts("text_delta") == ["Looking."]
