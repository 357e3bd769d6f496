"""What is peculiar to Anthropic's protocol."""

import json
from functools import partial
from typing import Any

import pytest
from pydantic import BaseModel, Field

from retinue.kernel import Message, ModelError, Usage
from retinue.tools.schema import Schema
from tests.models import harness
from tests.models.harness import HELLO, WEATHER, Recorder, ask, turn
from tests.support.protocols import AnthropicProvider, typed
from tests.support.provider import Raw, Say, call, error

pytestmark = pytest.mark.usefixtures("no_backoff")

answer = partial(harness.answer, server=AnthropicProvider)
MARK = {"cache_control": {"type": "ephemeral"}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "x"}}


def text(words):
    return {"type": "text", "text": words}


def stream(*blocks, reason="end_turn", first=None, last=None, **stop):
    events = [typed("message_start", message={"usage": first or {"input_tokens": 3}})]
    events += [typed("content_block_start", index=n, content_block=b) for n, b in enumerate(blocks)]
    events += [typed("unheard_of", index=0)]
    events += [typed("message_delta", delta={"stop_reason": reason, **stop}, usage=last)]
    return Raw(b"".join([*events, typed("message_stop")]))


async def test_a_plain_request():
    with AnthropicProvider() as provider:
        await ask(provider.model(cache=False, temperature=0), instruction="Be brief.")
    assert provider.requests == [
        {
            "model": "test-model",
            "max_tokens": 16_000,
            "temperature": 0,
            "stream": True,
            "system": [text("Be brief.")],
            "messages": [{"role": "user", "content": [text("Hello")]}],
        }
    ]


async def test_the_cache_is_marked_after_what_is_shared_and_after_the_last_two_requests():
    history = [HELLO, Message("assistant", "Hi")] * 2 + [HELLO]
    with AnthropicProvider() as provider:
        await ask(provider.model(), *history, instruction="Be brief.", tools=[WEATHER])
        await ask(provider.model(), instruction=" ", tools=[WEATHER])
    first, second = provider.requests
    assert first["system"] == [text("Be brief.") | MARK]
    marked = ["cache_control" in each["content"][-1] for each in first["messages"]]
    assert marked == [False, False, True, False, True]
    assert ["cache_control" in body["tools"][0] for body in (first, second)] == [False, True]


async def test_counts_are_running_totals_and_the_input_includes_the_cache():
    first = {"input_tokens": 7, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    last = {"input_tokens": 9, "output_tokens": 40, "cache_read_input_tokens": None}
    last["output_tokens_details"] = {"thinking_tokens": 30}
    response = await answer(stream(text("Hi"), first=first | {"output_tokens": 1}, last=last))
    assert response.usage == Usage(1, 129, 40, 100, 30, cache_write_tokens=20)


async def test_blocks_go_back_whole_and_in_order_and_results_lead_the_next_turn():
    use = {"type": "tool_use", "id": "toolu_7", "name": "weather", "input": {"city": "Oslo"}}
    hidden = {"type": "redacted_thinking", "data": "c2VhbGVk"}
    with AnthropicProvider() as provider:
        thought = {"type": "thinking", "thinking": "Hm", "signature": provider.sign("Hm")}
        blocks = [thought, text("One. "), SEARCH, hidden, text("Two."), use]
        provider.script = [stream(*blocks[:2], text("\n"), *blocks[2:]), "OK"]
        response = await ask(provider.model())
        await ask(provider.model(cache=False), *turn(response), HELLO)
    assert response.tool_calls == (call("weather", city="Oslo"),)
    _, said, answered = provider.requests[1]["messages"]
    assert said["content"] == blocks
    result = {"type": "tool_result", "tool_use_id": "toolu_7", "content": [text("Sunny")]}
    assert answered["content"] == [result, text("Hello")]


async def test_a_paused_turn_goes_on():
    paused = stream(text("One. "), SEARCH, reason="pause_turn")
    search, events = {"type": "web_search_20250305", "name": "web_search"}, Recorder()
    with AnthropicProvider([paused, error(529), stream(text("Two."))]) as provider:
        model = provider.model(extra_body={"tools": [search]})
        response = await ask(model, tools=[WEATHER], events=events)
    assert (response.text, response.usage.input_tokens) == ("One. Two.", 6)
    assert [getattr(each, "text", "drop") for each in events] == ["One. ", "drop", "One. ", "Two."]
    assert provider.requests[2]["messages"][-1]["content"] == [text("One. "), SEARCH]
    assert [tool["name"] for tool in provider.requests[0]["tools"]] == ["weather", "web_search"]
    with pytest.raises(ModelError, match="paused its turn more than 10 times"):
        await answer(*[paused] * 11)


async def test_how_a_reply_may_stop():
    refused = await answer(stream(reason="refusal", stop_details={"explanation": "Not that."}))
    assert (refused.finish, refused.text) == ("refusal", "Not that.")
    unfit = await answer(Say(calls=[call("weather")], finish="schema_enforcement_failed"))
    assert (unfit.finish, unfit.tool_calls) == ("malformed", ())
    cut = await answer(stream({"type": "thinking", "thinking": "Hm"}, reason="max_tokens"))
    assert (cut.finish, cut.opaque) == ("length", None)
    with pytest.raises(ModelError, match="unknown reason: tired"):
        await answer(Say("Hi", finish="tired"))


async def test_a_server_that_does_not_stream_is_understood():
    body = {"type": "message", "content": [text("Hi")], "stop_reason": "max_tokens"}
    response = await answer(Raw(json.dumps(body).encode()))
    assert (response.text, response.finish) == ("Hi", "length")


async def test_a_call_may_come_whole_in_the_first_event_and_be_repeated_in_deltas():
    use = {"type": "tool_use", "id": "toolu_7", "name": "a", "input": {"x": 1}}
    start, stop = typed("message_start", message={"content": [use]}), typed("message_stop")
    again = typed("content_block_delta", index=0, delta={"partial_json": '{"x": 1}'})
    for body in (start + stop, start + again + stop):
        assert (await answer(Raw(body))).tool_calls == (call("a", x=1),)


class Stop(BaseModel):
    nights: int = Field(ge=1)


class Trip(BaseModel):
    stops: list[Stop] = Field(max_length=3)


async def test_a_schema_is_closed_or_else_left_to_the_agent():
    with AnthropicProvider() as provider:
        for kind in (Trip, dict[str, int], list[Any], tuple[int, str]):
            await ask(provider.model(reasoning_effort="low"), output_schema=Schema(kind, "").json)
    trip, *others = [body["output_config"] for body in provider.requests]
    assert others == [{"effort": "low"}] * 3
    closed = {"type": "object", "additionalProperties": False}
    stop = closed | {"properties": {"nights": {"type": "integer"}}, "required": ["nights"]}
    stops = {"type": "array", "items": {"$ref": "#/$defs/Stop"}}
    schema = closed | {
        "properties": {"stops": stops},
        "required": ["stops"],
        "$defs": {"Stop": stop},
    }
    assert trip == {"effort": "low", "format": {"type": "json_schema", "schema": schema}}


async def test_citations_and_the_caller_of_a_tool_go_back():
    source = {"type": "web_search_result_location", "encrypted_index": "e", "cited_text": "Sun"}
    caller = {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}
    use = {"type": "tool_use", "id": "t1", "name": "weather", "input": {}, "caller": caller}
    body = stream(text("Sunny."), use, reason="tool_use").body
    cited = typed(
        "content_block_delta", index=0, delta={"type": "citations_delta", "citation": source}
    )
    at = body.index(b"event: message_delta")
    with AnthropicProvider([Raw(body[:at] + cited + body[at:]), "OK"]) as provider:
        await ask(provider.model(), *turn(await ask(provider.model())))
    said = provider.requests[1]["messages"][1]["content"]
    assert said == [text("Sunny.") | {"citations": [source]}, use]


async def test_a_reply_that_ran_out_of_context_still_counts():
    with pytest.raises(ModelError) as caught:
        await answer(Say("Half", finish="model_context_window_exceeded"))
    assert (caught.value.usage.input_tokens, caught.value.usage.output_tokens) == (10, 5)
