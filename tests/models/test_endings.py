"""How a reply ends, and what a refused request is reported as."""

import pytest

from retinue import ContextOverflow, LlmAgent, ModelError, Runner
from retinue.kernel import Message, ReplyCutOff
from tests.models.harness import IMAGE, answer, ask
from tests.support.protocols import PROVIDERS, typed
from tests.support.provider import DONE, Provider, Raw, Say, call, delta, error, event

pytestmark = pytest.mark.usefixtures("clean_environment", "no_backoff")

HALF = delta(content="Half")


@pytest.mark.parametrize(
    "reason", ["stop", "STOP", "eos", "eos_token", "stop_sequence", "end_turn"]
)
async def test_the_normal_ends_of_chat_servers(reason):
    assert (await answer(Say("Hi", finish=reason))).finish == "stop"


@pytest.mark.parametrize(
    ("protocol", "reason"),
    [
        *((protocol, "never_seen") for protocol in PROVIDERS),
        ("chat", "repetition"),
        ("anthropic", "compaction"),
        ("responses", "max_messages"),
        ("gemini", "TOO_MANY_TOOL_CALLS"),
    ],
)
async def test_any_other_end_fails_at_once_and_gives_no_call(protocol, reason):
    reply = Say("Half", [call("pay")], finish=reason)
    with pytest.raises(ReplyCutOff, match=reason) as caught:
        await answer(reply, "Whole", server=PROVIDERS[protocol])
    assert (caught.value.usage.input_tokens, caught.value.usage.output_tokens) == (10, 5)


@pytest.mark.parametrize(
    ("protocol", "reason"),
    [
        ("chat", "abort"),
        ("chat", "insufficient_system_resource"),
        ("anthropic", "server_timeout"),
        ("gemini", "OTHER"),
    ],
)
async def test_an_abort_is_tried_again_and_its_tokens_count(protocol, reason):
    aborted, server = Say("Half", finish=reason), PROVIDERS[protocol]
    response = await answer(aborted, "Whole", server=server)
    assert (response.text, response.usage.requests, response.usage.input_tokens) == ("Whole", 1, 20)
    with pytest.raises(ReplyCutOff, match="tried 2 times"):
        await answer(aborted, aborted, server=server, retries=1)


NO_REASON = Raw(HALF + DONE)


async def test_a_server_that_never_gives_a_reason_is_trusted_at_its_end_mark():
    with Provider([NO_REASON, NO_REASON]) as provider:
        model = provider.model()
        assert [(await ask(model)).text for _ in range(2)] == ["Half", "Half"]


@pytest.mark.parametrize(
    ("protocol", "cut"),
    [
        ("chat", NO_REASON),
        ("chat", Raw(delta(tool_calls=[{"function": {"name": "pay"}}]) + DONE)),
        ("anthropic", Raw(typed("message_stop"))),
    ],
)
async def test_no_reason_from_a_server_that_gives_them_is_a_cut(protocol, cut):
    with PROVIDERS[protocol](["First", cut, "Whole", cut, cut]) as provider:
        model = provider.model(retries=1)
        assert [(await ask(model)).text for _ in range(2)] == ["First", "Whole"]
        with pytest.raises(ReplyCutOff, match="no finish reason"):
            await ask(model)


async def test_a_whole_call_needs_no_reason():
    whole = delta(tool_calls=[{"function": {"name": "pay", "arguments": '{"sum": 5}'}}])
    with Provider(["First", Raw(whole + DONE)]) as provider:
        model = provider.model(retries=0)
        await ask(model)
        assert (await ask(model)).tool_calls == (call("pay", sum=5),)


@pytest.mark.parametrize(
    ("first", "tokens", "estimated"),
    [(Raw(delta(content="word" * 50)), (110, 55), True), (error(500), (10, 5), False)],
)
async def test_an_attempt_that_broke_off_unreported_is_estimated(first, tokens, estimated):
    with Provider([first, "Whole"]) as provider:
        response = await ask(provider.model(), Message("user", "word" * 100))
    usage = response.usage
    assert ((usage.input_tokens, usage.output_tokens), usage.estimated) == (tokens, estimated)
    assert response.details.get("prompt_tokens", usage.input_tokens) == 10


def native(reason):
    return event({"choices": [{"finish_reason": "stop", "native_finish_reason": reason}]})


@pytest.mark.parametrize(
    ("ending", "finish"),
    [
        (delta("length") + delta("stop"), "length"),
        (delta("stop") + delta("length"), "length"),
        (delta("tool_calls") + delta("stop"), "malformed"),
        (delta("function_call"), "malformed"),
        (delta("null") + delta("stop"), "stop"),
        (native("MAX_TOKENS"), "length"),
        (native("completed"), "stop"),
    ],
)
async def test_a_plain_stop_hides_no_other_reason(ending, finish):
    assert (await answer(Raw(HALF + ending + DONE))).finish == finish


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", HALF + delta("null")),
        ("chat", HALF + delta("abort") + delta("stop") + DONE),
        ("gemini", event({"candidates": [{"content": {"parts": [{"text": "Half"}]}}]}) + DONE),
        ("responses", typed("response.output_text.delta", delta="Half") + DONE),
        ("responses", typed("response.incomplete")),
        (
            "responses",
            typed(
                "response.completed",
                response={"output": [{"type": "message", "status": "incomplete"}]},
            ),
        ),
    ],
)
async def test_a_stream_that_does_not_end_well_is_cut_off(protocol, body):
    with pytest.raises(ReplyCutOff):
        await answer(Raw(body), server=PROVIDERS[protocol], retries=0)


@pytest.mark.parametrize(
    ("protocol", "reason"), [("chat", "tool_calls"), ("anthropic", "tool_use")]
)
async def test_calls_that_are_announced_and_missing_are_asked_for_again(protocol, reason):
    with PROVIDERS[protocol]([Say("I will pay.", finish=reason), "Sorry."]) as provider:
        result = await Runner(LlmAgent(name="a", model=provider.model())).run("Pay")
    assert (result.text, provider.refused) == ("Sorry.", [])


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", delta("stop", content="Hi")),
        ("anthropic", typed("message_stop")),
        ("responses", typed("response.completed")),
        ("gemini", event({"candidates": [{"finishReason": "STOP"}]})),
    ],
)
async def test_no_usage_is_read_as_zeros_at_an_unknown_cost(protocol, body):
    usage = (await answer(Raw(body), server=PROVIDERS[protocol])).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost) == (0, 0, None)


def in_stream(**fault):
    return Raw(event({"error": {"message": "No", **fault}}))


@pytest.mark.parametrize("protocol", PROVIDERS)
@pytest.mark.parametrize(
    ("reply", "kind", "status"),
    [
        (in_stream(type="invalid_request_error"), ModelError, 400),
        (in_stream(code="image_parse_error"), ModelError, 400),
        (in_stream(code="422"), ModelError, 422),
        (in_stream(code="context_length_exceeded"), ContextOverflow, 400),
        (in_stream(code=413), ContextOverflow, 413),
        (Raw(b"<h1>Request Entity Too Large</h1>", 413), ContextOverflow, 413),
        (error(415), ModelError, 400),
        (error(500, "image input is not supported"), ModelError, 400),
        # Nothing in the request is at fault in these.
        (in_stream(type="invalid_request_error", code="invalid_api_key"), ModelError, 401),
        (in_stream(type="permission_error"), ModelError, 403),
        (error(400, "API key not valid."), ModelError, 401),
        (error(400, "Your credit balance is too low."), ModelError, 402),
    ],
)
async def test_the_status_says_whether_the_request_was_refused(protocol, reply, kind, status):
    with pytest.raises(ModelError) as caught:
        await answer(reply, "Not reached", server=PROVIDERS[protocol])
    assert (type(caught.value), caught.value.status) == (kind, status)


@pytest.mark.parametrize("protocol", PROVIDERS)
@pytest.mark.parametrize(
    ("reply", "sent_again"),
    [(in_stream(code="invalid_image"), False), (error(400, "API key not valid."), True)],
)
async def test_only_an_image_that_was_refused_is_left_out_later(protocol, reply, sent_again):
    with PROVIDERS[protocol]([reply, "OK"]) as provider:
        runner = Runner(LlmAgent(name="a", model=provider.model()))
        with pytest.raises(ModelError):
            await runner.run("Look", session_id="s", media=[IMAGE])
        await runner.run("Hello", session_id="s")
    assert (IMAGE.data in str(provider.requests[1])) == sent_again


def ollama_reads(tokens, cached=0):
    usage = {"prompt_tokens": tokens, "prompt_tokens_details": {"cached_tokens": cached}}
    return Raw(delta("stop", content="OK") + event({"usage": usage}) + DONE)


@pytest.mark.parametrize(
    "text",
    ["word " * 6000, "слово " * 6000, "天气很好" * 6000, "12,345\n" * 3000, '{"a": [1]}, ' * 1000],
    ids=range(5),
)
async def test_a_prompt_that_ollama_cut_is_an_overflow(text):
    with (
        Provider([ollama_reads(4096, cached=4000)]) as provider,
        pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH"),
    ):
        await ask(provider.model(vendor="ollama"), Message("user", text))


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("word " * 6000, ollama_reads(6010, cached=6000)),
        ("word " * 6000, ollama_reads(10, cached=6000)),
        ("word " * 6000, ollama_reads(0)),
        (("=" * 79 + "\n") * 1000, ollama_reads(2000)),
        (("name" + " " * 200 + "\n") * 1500, ollama_reads(4500)),
        ("internationalization " * 3000, ollama_reads(6000)),
        ("नमस्ते दुनिया " * 1500, ollama_reads(3000)),
    ],
    ids=range(7),
)
async def test_a_cached_prompt_or_one_of_few_tokens_is_not_taken_for_cut(text, reply):
    with Provider([reply]) as provider:
        assert (await ask(provider.model(vendor="ollama"), Message("user", text))).text == "OK"


async def test_an_agent_shortens_a_history_that_ollama_cut():
    with Provider([ollama_reads(3000), ollama_reads(3010), ollama_reads(50), "Three"]) as provider:
        runner = Runner(LlmAgent(name="a", model=provider.model(vendor="ollama"), history=20))
        for text in ("word " * 3000, "Second", "Third"):
            result = await runner.run(text, session_id="s")
    assert result.text == "Three"
    assert "word" not in str(provider.requests[-1])
