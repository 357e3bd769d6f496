"""What each dialect of Chat Completions is read as."""

import json

import pytest

from retinue.kernel import ModelError, ToolCall, Usage
from tests.models.harness import Recorder, answer, parse, split
from tests.support.provider import DONE, Raw, Say, call, delta, error, event

pytestmark = pytest.mark.usefixtures("clean_environment")


def stream(*events):
    return Raw(b"".join([*events, DONE]))


def piece(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_wherever_the_bytes_are_cut(newline):
    odd = "é\u2028\u2029\x85🙂".encode()
    lines = [b"\xef\xbb\xbfdata: 1", b"", b": ping", b"", b"event: x", b"id: 7", b"data:" + odd]
    lines += [b"", b"data: [", b"data:]", b"", b"data:", b"", b"data: last"]
    body = newline.join(lines)
    for first in range(1, len(body)):
        for second in range(first + 1, len(body)):
            assert parse(split(body, [first, second])) == [b"1", odd, b"[\n]", b"last"]


A, B = call("a", x=1), call("b", y=2)
CALLS = {
    "interleaved": (
        [
            piece("a", '{"x"', index=0, id="1"),
            piece("b", '{"y"', index=1, id="2"),
            piece(None, ":1}", index=0),
            piece(None, ":2}", index=1),
        ],
        [A, B],
    ),
    "no index": (
        [piece("a", '{"x"', id="1"), piece("b", '{"y":2}', id="2"), piece(None, ":1}", id="1")],
        [A, B],
    ),
    "always index 0": (
        [piece("a", '{"x":1}', index=0, id="1"), piece("b", '{"y":2}', index=0, id="2")],
        [A, B],
    ),
    "always one id": (
        [piece("a", '{"x":1}', index=0, id="0"), piece("b", '{"y":2}', index=1, id="0")],
        [A, B],
    ),
    "no id and no index": ([piece("a", '{"x":1}'), piece("a", '{"x":1}')], [A, A]),
    "blank id and name": ([piece("a", '{"x"', index=0, id="1"), piece("", ":1}", id="")], [A]),
    "late id": ([piece("a", '{"x"', index=0), piece(None, ":1}", index=0, id="1")], [A]),
    "repeated name": ([piece("a", part, id="1") for part in ('{"x"', ":1}", "")], [A]),
    "name in pieces": ([piece("lo", index=0), piece("ok", "{}", index=0)], [call("look")]),
    "object arguments": ([piece("a", {"x": 1})], [A]),
    "no arguments": (
        [piece("a", each, index=index) for index, each in enumerate([None, "", "null"])],
        [call("a")] * 3,
    ),
    "broken arguments": ([piece("a", '{"x":')], [ToolCall("a", raw='{"x":')]),
    "list arguments": ([piece("a", "[1]")], [ToolCall("a", raw="[1]")]),
    "fused arguments": ([piece("a", "{}{}")], [ToolCall("a", raw="{}{}")]),
    "cut before arguments": ([piece("a", ""), delta("length")], [ToolCall("a", raw="")]),
    "empty": ([delta(tool_calls=[]), delta(tool_calls=[{"index": 0}])], []),
}


@pytest.mark.parametrize("case", CALLS)
async def test_tool_calls_are_put_together(case):
    events, expected = CALLS[case]
    assert list((await answer(stream(*events))).tool_calls) == expected


async def test_reasoning_is_emitted_apart_from_the_text():
    events = Recorder()
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "c"}]}, {"text": "Yes"}]
    reply = stream(delta(reasoning_content="a"), delta(reasoning="b"), delta(content=parts))
    assert (await answer(reply, events=events)).text == "Yes"
    assert events.texts("reasoning_delta") == ["a", "b", "c"]


async def test_the_last_usage_counts_and_empty_chunks_are_passed_over():
    usage = {
        "prompt_tokens": 30,
        "completion_tokens": 12,
        "total_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 20},
        "completion_tokens_details": {"reasoning_tokens": 58},
        "cost": 0.25,
    }
    reply = stream(
        event({"choices": [], "usage": {"prompt_tokens": 99}}),
        delta("stop", content="Hi"),
        event({"choices": None, "usage": usage}),
        event({"choices": [{"index": 0}], "usage": None}),
    )
    assert (await answer(reply)).usage == Usage(1, 30, 70, 20, 58, 0.25)


async def test_an_absurd_cost_is_passed_over():
    reply = stream(delta("stop", content="Hi"), event({"usage": {"cost": 10**400}}))
    assert not (await answer(reply)).usage.cost


@pytest.mark.parametrize(
    ("reply", "finish"),
    [
        (Say("Hi"), "stop"),
        (Say(), "stop"),
        (Say("Hi", finish="length"), "length"),
        (Say(finish="content_filter"), "refusal"),
        (Say(finish="content_filter: RECITATION"), "refusal"),
        (stream(delta("stop", refusal="No.")), "refusal"),
        (Say(finish="MALFORMED_FUNCTION_CALL"), "malformed"),
        (error(400, "Bad call", code="tool_use_failed"), "malformed"),
        (Raw(delta("stop", content="No end mark")), "stop"),
    ],
)
async def test_how_a_reply_finished(reply, finish):
    assert (await answer(reply)).finish == finish


async def test_a_server_that_does_not_stream_is_understood():
    calls = [{"id": "", "function": {"name": "a", "arguments": ""}}] * 2
    body = {"choices": [{"message": {"content": "Hi", "tool_calls": calls}}]}
    response = await answer(Raw(json.dumps(body, indent=2).encode()))
    assert (response.text, response.tool_calls) == ("Hi", (call("a"), call("a")))


HALF = delta(content="Half")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (HALF, "in the middle of the reply"),
        (HALF + HALF[:30], "broken event"),
        (HALF + delta("error") + DONE, "gave up"),
        (delta("stop") + event({"error": {"message": "Too late"}}) + DONE, "Too late"),
        (HALF + event({"choices": [{"error": {"message": "Upstream"}}]}), "Upstream"),
        (HALF + b'error: {"code": 500, "message": "No slot"}\n\n' + DONE, "No slot"),
        (HALF + b"error: plain words\n\n", "plain words"),
        (HALF + b'{"error": "From a proxy"}', "From a proxy"),
        (event({"error_type": "x", "error_message": "Bad input"}) + DONE, "Bad input"),
        (event({"object": "error", "message": "Old style"}) + DONE, "Old style"),
        (event({"unheard": "of"}) + DONE, 'sent no reply: {"unheard": "of"}'),
        (b"", "sent no reply"),
        (b"<html>\n<h1>Sign in</h1>", "<h1>Sign in</h1>. Check that base_url="),
        (event({"choices": "none"}), "something other than a reply"),
        (b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', "broken event"),
    ],
)
async def test_a_failure_inside_a_200_is_never_a_reply(body, words):
    with pytest.raises(ModelError) as caught:
        await answer(Raw(body), retries=0)
    assert words in str(caught.value)
