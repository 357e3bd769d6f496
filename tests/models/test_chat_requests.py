"""What is sent to a Chat Completions server."""

import pytest

from retinue.kernel import Message, ModelError, ToolCall, UsageError
from retinue.models import ChatCompletionsModel
from tests.models.harness import HELLO, IMAGE, PDF, SCHEMA, WEATHER, ask
from tests.support.provider import DONE, KEY, Provider, Raw, delta, error

pytestmark = pytest.mark.usefixtures("clean_environment")

ID = "abc123XYZ"


def exchange(made, opaque=None):
    return (
        HELLO,
        Message("assistant", tool_calls=(made,), opaque=opaque),
        Message("tool", "Sunny", call_id=made.id),
    )


def posing_as(host, provider, name="test-model", **options):
    """A model of that host, whose requests all go to the provider, as its proxy."""
    return provider.model(name, base_url=f"http://{host}", proxy=provider.address, **options)


async def test_a_plain_request_holds_nothing_unused():
    with Provider() as provider:
        await ask(provider.model(), instruction="Be brief.")
    assert provider.requests == [
        {
            "model": "test-model",
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Hello"},
            ],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


async def test_tools_calls_and_results():
    with Provider() as provider:
        made = ToolCall("weather", {"city": "Oslo"}, ID)
        await ask(provider.model(), *exchange(made), tools=[WEATHER])
    [body] = provider.requests
    function = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert body["messages"][1:] == [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": ID, "type": "function", "function": function}],
        },
        {"role": "tool", "content": "Sunny", "tool_call_id": ID, "name": "weather"},
    ]
    described = {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}
    assert body["tools"] == [{"type": "function", "function": described}]


@pytest.mark.parametrize("name", ["", "9 lives", "-x", "functions.get/天气", "x" * 200])
async def test_a_made_up_call_does_not_spoil_later_requests(name):
    with Provider() as provider:
        await ask(provider.model(), *exchange(ToolCall(name, id=ID, raw='{"city": "Os')))
    assert provider.requests[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ((HELLO, HELLO), "two user turns"),
        ((HELLO, Message("assistant", "Hi")), "the last turn"),
        ((*exchange(ToolCall("a", id=ID))[:2], HELLO), "no result"),
        ((HELLO, Message("tool", "Sunny", call_id=ID)), "no open call"),
        (exchange(ToolCall("a", id="call:1")), "bad call id"),
    ],
)
async def test_the_loopback_provider_refuses_a_bad_conversation(messages, reason):
    with Provider() as provider, pytest.raises(ModelError, match=reason):
        await ask(provider.model(), *messages)
    assert len(provider.refused) == 1


async def test_settings_headers_and_extra_fields():
    extra = {"enable_thinking": False, "stream_options": None, "tool_choice": "auto"}
    with Provider() as provider:
        model = provider.model(temperature=0, max_tokens=9, extra_body=extra, headers={"X-A": "b"})
        await ask(model)
        await ask(model, tools=[WEATHER])
    plain, with_tools = provider.requests
    del plain["model"], plain["messages"]
    assert plain == {"stream": True, "temperature": 0, "max_tokens": 9, "enable_thinking": False}
    assert with_tools["tool_choice"] == "auto"
    headers = provider.received[0].headers
    assert (headers["Authorization"], headers["X-A"]) == (f"Bearer {KEY}", "b")


async def test_openai_gets_its_own_name_for_the_token_limit():
    with Provider() as provider:
        await ask(posing_as("api.openai.com", provider, max_tokens=9))
    assert provider.requests[0]["max_completion_tokens"] == 9


async def test_a_schema_is_sent_only_where_it_is_known_to_work():
    with Provider() as provider:
        await ask(posing_as("api.openai.com", provider, "gpt-5"), output_schema=SCHEMA)
        await ask(provider.model(native_schema=True), output_schema=SCHEMA)
        await ask(provider.model(native_schema=True), output_schema=SCHEMA, tools=[WEATHER])
        await ask(provider.model(native_schema=True), output_schema={"type": "array"})
        await ask(posing_as("api.openai.com", provider, "gpt-4-turbo"), output_schema=SCHEMA)
        await ask(provider.model(), output_schema=SCHEMA)
    assert ["response_format" in body for body in provider.requests] == [True] * 2 + [False] * 4
    assert provider.requests[0]["response_format"]["json_schema"]["schema"] == SCHEMA


BLOCK = {"type": "reasoning.text", "index": 0}
SIGNATURE = {"google": {"thought_signature": "c2ln"}}


@pytest.mark.parametrize(
    ("events", "returned"),
    [
        ([delta(reasoning_content="H"), delta(reasoning_content="m")], {"reasoning_content": "Hm"}),
        ([delta(reasoning="Hm")], {"reasoning": "Hm"}),
        ([delta(extra_content=SIGNATURE)], {"extra_content": SIGNATURE}),
        (
            [
                delta(reasoning="H", reasoning_details=[{**BLOCK, "text": "H", "signature": ""}]),
                delta(reasoning="m", reasoning_details=[{**BLOCK, "text": "m"}]),
                delta(reasoning_details=[{**BLOCK, "signature": "c2ln"}]),
            ],
            {"reasoning_details": [{**BLOCK, "text": "Hm", "signature": "c2ln"}]},
        ),
    ],
)
async def test_reasoning_goes_back_to_its_origin_alone(events, returned):
    first = Raw(b"".join([*events, delta("stop", content="Hi"), DONE]))
    with Provider([first, "OK", "OK"]) as provider, Provider() as other:
        response = await ask(provider.model())
        history = (HELLO, Message("assistant", "Hi", opaque=response.opaque), HELLO)
        for model in (provider.model(), provider.model("another"), other.model()):
            await ask(model, *history)
    plain = {"role": "assistant", "content": "Hi"}
    sent = [body["messages"][1] for body in provider.requests[1:] + other.requests]
    assert sent == [{**plain, **returned}, plain, plain]


async def test_a_signature_goes_back_on_its_call():
    opening = delta(tool_calls=[{"id": "1", "function": {"name": "weather", "arguments": "{}"}}])
    first = Raw(opening + delta(tool_calls=[{"extra_content": SIGNATURE}]) + DONE)
    with Provider([first, "OK", "OK"]) as provider:
        response = await ask(provider.model())
        for _ in range(2):
            await ask(provider.model(), *exchange(ToolCall("weather", id=ID), response.opaque))
            turn = provider.requests[-1]["messages"][1]
            assert turn["tool_calls"][0]["extra_content"] == SIGNATURE
            assert "calls" not in turn


async def test_deepseek_gets_blank_reasoning_on_the_turns_of_other_models():
    with Provider() as provider:
        await ask(provider.model(vendor="deepseek"), *exchange(ToolCall("weather", id=ID)))
    assert provider.requests[0]["messages"][1]["reasoning_content"] == ""


async def test_geminis_compatible_endpoint_gets_a_stand_in_for_a_missing_signature():
    with Provider() as provider:
        model = posing_as("generativelanguage.googleapis.com/v1beta/openai", provider)
        await ask(model, *exchange(ToolCall("weather", id=ID)))
    [made] = provider.requests[0]["messages"][1]["tool_calls"]
    assert made["extra_content"]["google"]["thought_signature"].startswith("skip_")


async def test_the_media_of_a_result_follows_it_in_a_user_turn():
    hello, said, result = exchange(ToolCall("weather", id=ID))
    with Provider() as provider:
        await ask(
            provider.model(), hello.replace(media=(PDF,)), said, result.replace(media=(IMAGE,))
        )
    first, _, answered, last = provider.requests[0]["messages"]
    file = {"filename": "file.pdf", "file_data": f"data:application/pdf;base64,{PDF.data}"}
    assert first["content"] == [{"type": "text", "text": "Hello"}, {"type": "file", "file": file}]
    assert (answered["content"], last["role"]) == ("Sunny", "user")
    note, image = last["content"]
    assert "map.png" in note["text"]
    assert image["image_url"] == {"url": f"data:image/png;base64,{IMAGE.data}"}


@pytest.mark.parametrize(
    "reply", [error(400, "unknown variant `image_url`"), error(500, "image input is not supported")]
)
async def test_a_model_that_takes_no_media_gets_its_label(reply):
    with Provider([reply, "OK"]) as provider:
        await ask(provider.model(), HELLO.replace(media=(IMAGE,)))
    assert IMAGE.label in provider.requests[1]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_url": "localhost:8000"}, "base_url= is not an HTTP URL"),
        ({"base_url": "http://localhost:port"}, "base_url= is not an HTTP URL"),
        ({"vendor": "deepsek"}, "Did you mean 'deepseek'?"),
        ({"api_key": b"bytes"}, "api_key= takes text"),
        ({"api_key": "two\nlines"}, "not one line of ASCII"),
        ({"retries": -1}, "retries is -1"),
        ({"stall_timeout": 0}, "stall_timeout is 0"),
        ({"extra_body": {"x": object()}}, "must be JSON"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises(UsageError) as caught:
        ChatCompletionsModel("test-model", **options)
    assert words in str(caught.value)
