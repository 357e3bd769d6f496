"""What holds on all four protocols alike."""

import json
import re

import pytest
from pydantic import BaseModel, Field

from retinue import (
    AgentTool,
    BaseFilter,
    ContextOverflow,
    FunctionAgent,
    LlmAgent,
    ModelError,
    RetinueError,
    Runner,
)
from retinue.kernel import Message, ToolCall, UsageError
from retinue.models.vendors import VENDORS
from tests.models import sdk_types
from tests.models.harness import HELLO, IMAGE, PDF, SCHEMA, WEATHER, Recorder, answer, ask, turn
from tests.support.protocols import PROVIDERS, typed
from tests.support.provider import KEY, Raw, Say, call, delta, error, event

pytestmark = pytest.mark.usefixtures("no_backoff")

THOUGHTFUL = Say("Let me see.", [call("weather", city="Oslo"), call("weather", city="Rome")], "Hm")


@pytest.fixture(params=PROVIDERS)
def protocol(request):
    return request.param


@pytest.fixture
def server(protocol):
    return PROVIDERS[protocol]


def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


def is_signed(provider, body):
    text = json.dumps(body)
    return any(each in text for each in getattr(provider, "signed", ["reasoning_content"]))


async def test_a_tool_loop_streams_and_counts(server):
    with server([THOUGHTFUL, "Both sunny."], key=KEY) as provider:
        agent = LlmAgent(name="guide", model=provider.model(), tools=[weather])
        async with Runner(agent).stream("Oslo or Rome?") as run:
            events = Recorder([each async for each in run])
    assert "".join(events.texts("text_delta")) == "Let me see.Both sunny."
    assert events.texts("reasoning_delta") == ["Hm"]
    assert events.texts("tool_executed") == ["Sunny in Oslo", "Sunny in Rome"]
    usage = run.result.usage
    assert (usage.requests, usage.input_tokens, usage.output_tokens) == (2, 20, 10)
    assert not provider.refused


async def test_reasoning_outlives_a_restart_and_goes_to_no_other_model(server, tmp_path):
    with server([THOUGHTFUL, error(400), "Both sunny.", "OK"]) as provider:

        def runner(name):
            agent = LlmAgent(name="guide", model=provider.model(name), tools=[weather])
            return Runner(agent, session_service=str(tmp_path / "chat.db"))

        async with runner("first") as before:
            with pytest.raises(RetinueError, match="HTTP 400"):
                await before.run("Oslo or Rome?", session_id="s")
        async with runner("first") as after:
            assert (await after.resume("s")).text == "Both sunny."
        async with runner("second") as other:
            await other.run("Thanks", session_id="s")
    assert provider.requests[1] == provider.requests[2]
    assert [is_signed(provider, body) for body in provider.requests[2:]] == [True, False]
    assert not provider.refused


@pytest.mark.parametrize("protocol", ["anthropic", "responses", "gemini"])
async def test_reasoning_that_is_refused_is_left_out_from_then_on(server):
    with server([THOUGHTFUL, "Sunny.", Say("Yes.", reasoning="Well"), "OK"]) as provider:
        runner = Runner(LlmAgent(name="guide", model=provider.model(), tools=[weather]))
        await runner.run("Oslo or Rome?", session_id="s")
        provider.signed.clear()
        result = await runner.run("Sure?", session_id="s")
        await runner.run("Thanks", session_id="s")
    [retry] = [each for each in result.events if each.kind == "model_retry"]
    assert "earlier reasoning" in retry.reason
    assert (result.text, len(provider.refused)) == ("Yes.", 1)
    assert is_signed(provider, provider.requests[-1])


@pytest.mark.parametrize("changes", [{"text": "Hidden"}, {"text": ""}, {"tool_calls": ()}])
async def test_what_a_filter_takes_out_of_a_reply_does_not_go_back(server, changes):
    class Edit(BaseFilter):
        async def model(self, ctx, request, call_next):
            return (await call_next(request)).replace(**changes)

    with server([THOUGHTFUL, "OK", "OK"]) as provider:
        agent = LlmAgent(
            name="guide",
            model=provider.model(),
            tools=[weather],
            filters=[Edit()],
            allow_silence=True,
        )
        runner = Runner(agent)
        for _ in range(2):
            await runner.run("Well?", session_id="s")
    assert ("Let me see" if "text" in changes else "Rome") not in json.dumps(provider.requests[-1])


class Place(BaseModel):
    city: str = Field(min_length=2)
    near: list[str] | None = None


async def test_typed_output_is_asked_for_and_still_validated(protocol, server):
    with server(['{"city": "O"}', '{"city": "Oslo"}']) as provider:
        model = provider.model(native_schema=True)
        result = await Runner(LlmAgent(name="guide", model=model, output_schema=Place)).run(
            "Where?"
        )
    assert result.output == Place(city="Oslo")
    body = provider.requests[0]
    sdk_types.check(protocol, body)
    [field] = body.keys() & {"response_format", "output_config", "text", "generationConfig"}
    assert "near" in json.dumps(body[field])


async def test_a_schema_is_left_out_beside_tools_if_unwanted_and_if_refused(server):
    schema = {"type": "object", "properties": {"wanted": {"type": "string"}}}
    with server(["{}", "{}", error(400, "Schema is too complex"), "{}"]) as provider:
        await ask(provider.model(native_schema=True), output_schema=schema, tools=[WEATHER])
        await ask(provider.model(native_schema=False), output_schema=schema)
        await ask(provider.model(native_schema=True), output_schema=schema)
    assert ["wanted" in str(body) for body in provider.requests] == [False, False, True, False]


async def test_settings_and_media_are_in_the_vendors_types(protocol, server):
    settings = {"max_tokens": 77, "reasoning_effort": "low"}
    if protocol != "responses":
        settings["stop"] = "END"
    if protocol != "anthropic":  # Its newest models, and so its SDK, have neither.
        settings |= {"temperature": 0.25, "top_p": 0.75}
    with server([THOUGHTFUL, "OK"]) as provider:
        model = provider.model(**settings)
        results = Message("tool", media=(IMAGE, PDF)), Message("tool", is_error=True)
        _, *rest = turn(await ask(model, output_schema=SCHEMA), *results)
        shown = HELLO.replace(media=(PDF, IMAGE))
        await ask(model, shown, *rest, HELLO, instruction="Be brief.", tools=[WEATHER])
    for body in provider.requests:
        sdk_types.check(protocol, body)
    sent = json.dumps(provider.requests[1])
    assert all(json.dumps(value) in sent for value in settings.values())
    assert (sent.count(IMAGE.data), sent.count(PDF.data)) == (2, 2)


async def test_the_check_against_the_vendors_types_can_fail(protocol, server):
    with server() as provider:
        await ask(provider.model())
    for wrong in ('"role": 7', '"role": "user", "unheard": 1'):
        body = json.loads(json.dumps(provider.requests[0]).replace('"role": "user"', wrong))
        with pytest.raises((AssertionError, ValueError)):
            sdk_types.check(protocol, body)


async def test_with_name_keeps_the_class_the_key_and_the_settings(server):
    with server(key=KEY) as provider:
        model = provider.model("first", max_tokens=77, headers={"X-Tenant": "7"})
        other = model.with_name("second")
        await ask(other)
    assert (type(other), other.name, other.vendor) == (type(model), "second", model.vendor)
    assert other.vendor in VENDORS
    [request] = provider.received
    assert "second" in request.target + str(request.body) and "77" in str(request.body)
    assert request.headers["X-Tenant"] == "7"


@pytest.mark.parametrize("protocol", ["anthropic", "responses"])
def test_a_setting_that_the_protocol_lacks_is_refused(server):
    with pytest.raises(UsageError, match="has no seed="):
        server.model_class("test-model", seed=1)


@pytest.mark.parametrize(
    ("reason", "finish"), [("length", "length"), ("content_filter", "refusal")]
)
async def test_a_cut_or_withheld_reply_says_so(server, reason, finish):
    assert (await answer(Say("Half", finish=reason), server=server)).finish == finish


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "responses"])
@pytest.mark.parametrize("raw", ["", '{"city": "Os'])
async def test_a_call_cut_at_the_token_limit_is_not_run(server, raw):
    cut = ToolCall("weather", raw=raw)
    assert (await answer(Say(calls=[cut], finish="length"), server=server)).tool_calls == (cut,)


async def test_a_stream_that_ends_early_is_tried_again_and_is_never_a_reply(protocol, server):
    whole = server().render(THOUGHTFUL)
    events = whole.replace(b"\r", b"").split(b"\n\n")[: -3 if protocol == "chat" else -1]
    script = [Raw(b"\n\n".join(events[:count])) for count in range(len(events))]
    seen = Recorder()
    response = await answer(*script, "Whole", server=server, retries=len(script), events=seen)
    assert response.text == "Whole"
    assert sum(each.kind == "model_retry" for each in seen) == len(script)


def failing(protocol, **fault):
    if protocol == "responses":
        return Raw(typed("response.failed", response={"instructions": "per day", "error": fault}))
    return Raw(typed("error", error=fault) if protocol == "anthropic" else event({"error": fault}))


async def test_a_passing_fault_in_a_stream_is_tried_again(protocol, server):
    first = failing(protocol, type="overloaded_error", message="Overloaded")
    assert (await answer(first, "Whole", server=server)).text == "Whole"


OVERFLOWS = {
    "anthropic": [
        error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        error(400, "input length and `max_tokens` exceed context limit: 199000 + 8000 > 200000"),
        error(413, "Request exceeds the maximum size", type="request_too_large"),
        Say("Half", finish="model_context_window_exceeded"),
    ],
    "responses": [
        error(400, "Your input exceeds the context window of this model."),
        failing("responses", code="context_length_exceeded", message="Too long."),
        Raw(typed("error", code="context_length_exceeded", message="Too long.")),
    ],
    "gemini": [
        error(400, "The input token count (1200000) exceeds the maximum number of tokens allowed"),
    ],
    "chat": [
        error(400, "This model's maximum context length is 8192 tokens."),
        error(400, "Range of input length should be [1, 30720]"),
        error(500, type="exceed_context_size_error"),
    ],
}


async def test_an_overflow_has_its_own_error(protocol, server):
    for reply in OVERFLOWS[protocol]:
        with pytest.raises(ContextOverflow, match=r"does not fit the model's context window\.$"):
            await answer(reply, server=server)


async def test_an_agent_shortens_its_history_on_an_overflow(protocol, server):
    with server(["One", "Two", OVERFLOWS[protocol][0], "Three"]) as provider:
        runner = Runner(LlmAgent(name="guide", model=provider.model(), history=20))
        for text in ("First", "Second", "Third"):
            result = await runner.run(text, session_id="s")
    assert result.text == "Three"
    assert ["First" in str(body) for body in provider.requests[2:]] == [True, False]


QUOTAS = {
    "anthropic": error(400, "Your credit balance is too low to access the API."),
    "responses": failing("responses", code="insufficient_quota", message="Out of quota."),
    "gemini": error(429, details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]),
    "chat": error(429, code="insufficient_quota"),
}


async def test_a_quota_error_is_not_tried_again(protocol, server):
    with server([QUOTAS[protocol]]) as provider, pytest.raises(ModelError, match="its billing"):
        await ask(provider.model())
    assert len(provider.requests) == 1


async def test_a_rate_limit_that_speaks_of_tokens_is_no_overflow(server):
    limited = error(429, "Input tokens exceed your limit per minute: check your plan and billing.")
    assert (await answer(limited, "Whole", server=server)).text == "Whole"


async def test_an_error_names_the_agent_the_model_and_the_fix_but_not_the_key(server):
    with server(key=KEY) as provider:
        agent = LlmAgent(name="guide", model=provider.model(api_key="sk-not-the-right-one"))
        with pytest.raises(RetinueError, match=r"guide.*test-model.*Incorrect.*api_key=") as caught:
            await Runner(agent).run("Oslo?")
    assert "sk-not" not in str(caught.value) + repr(caught.value.result.events)


async def test_pings_do_not_hide_a_stall(server):
    reply = Raw([event({}), *[0.01, typed("ping"), typed("keepalive")] * 3000])
    with pytest.raises(ModelError, match=r"stalled for 0\.05 s"):
        await answer(reply, server=server, stall_timeout=0.05, retries=0)


async def test_tools_whose_names_no_provider_takes_are_still_reached(server):
    names = ["7 days", "7.days", "天气", "x" * 70]
    tools = [AgentTool(FunctionAgent(lambda ctx, n=n: n, name=n)) for n in names]

    def call_each(body):
        offered = re.findall(r'"name": "([^"]+)"', json.dumps(body["tools"]))
        return "Done." if provider.requests[1:] else [call(name, request="Go") for name in offered]

    with server(call_each) as provider:
        result = await Runner(LlmAgent(name="a", model=provider.model(), tools=tools)).run("Go")
    assert Recorder(result.events).texts("tool_executed") == names


EMPTY_DELTAS = {
    "chat": [delta(content="", tool_calls=[{"index": 0, "function": {"arguments": ""}}])] * 2,
    "responses": [typed("response.output_text.delta", delta="")] * 2,
    "anthropic": [
        typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        typed("content_block_delta", index=0, delta={"type": "text_delta", "text": ""}),
    ],
    "gemini": [event({"candidates": [{"content": {"parts": [{"text": ""}]}}]})] * 2,
}


async def test_empty_deltas_do_not_hide_a_stall(protocol, server):
    first, empty = EMPTY_DELTAS[protocol]
    with pytest.raises(ModelError, match=r"stalled for 0\.05 s"):
        reply = Raw([first, *[0.005, empty] * 3000])
        await answer(reply, server=server, stall_timeout=0.05, retries=0)
