"""Damaged streams give a reply or a clear failure, and the same one wherever they are cut.

A case is a function of its number alone. `make fuzz` goes on counting for ten minutes.
"""

import json
import os
import random
import time
from itertools import count

import msgspec
import pytest

from retinue.kernel import ModelRequest, ModelResponse
from retinue.models import AnthropicModel, ChatCompletionsModel, GeminiModel, OpenAIResponsesModel
from retinue.models.failure import AttemptFailed
from retinue.models.sse import EventParser
from tests.models.harness import parse, split, turn
from tests.models.test_recorded import WIRE
from tests.support.protocols import PROVIDERS
from tests.support.provider import Say, call, event

SECONDS = float(os.environ.get("RETINUE_FUZZ_SECONDS", 0))
CLASSES = (ChatCompletionsModel, AnthropicModel, OpenAIResponsesModel, GeminiModel)
REPLIES = [
    Say("Two wörds", [call("a", x=[1, "🙂"]), call("b")], "Let me think"),
    Say("Cut", [call("a")], finish="length"),
    Say("No", finish="content_filter"),
]
VALUES = [None, True, -1, 0, 10**400, 1e308, "", "x", "error", [], [[]], [{}], {}, {"type": {}}]
BYTES = [
    b"\n",
    b"\r",
    b"\n\n",
    b"data:",
    b"error:",
    b"[DONE]",
    b"\xff",
    b"\xef\xbb\xbf",
    b'"',
    b"\0",
]
BYTES += [b"\\ud800", b"1e999", b"[" * 2000, b'{"a":' * 2000, b"9" * 5000]


def samples(protocol):
    server = PROVIDERS[protocol]()
    made = [server.render(reply) for reply in REPLIES]
    found = [path.read_bytes() for path in sorted(WIRE.glob(f"{protocol}/*.sse"))]
    # Signatures and ids are random, and a case must be the same in every run.
    for number, signature in enumerate(getattr(server, "signed", ())):
        made = [body.replace(signature.encode(), b"%016d" % number) for body in made]
    streams = [parse([body]) for body in made + found]
    # The middle of a long stream only repeats itself.
    streams = [each if len(each) < 24 else each[:12] + each[-12:] for each in streams]
    return [[payload for payload in each if payload != b"[DONE]"] for each in streams]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damage(rng, streams):
    events = [json.loads(payload) for payload in rng.choice(streams)]
    donors = list(places(json.loads(rng.choice(rng.choice(streams)))))
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        donor, name = rng.choice(donors)
        value = json.loads(json.dumps(rng.choice([donor[name], rng.choice(VALUES)])))
        holder, key = rng.choice(list(places([rng.choice(events)])))
        match rng.randrange(5):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[rng.choice([str(name), "error", "cost", "text", "index"])] = value
            case 2:
                events.insert(rng.randrange(len(events)), rng.choice(events))
            case 3 if len(events) > 1:
                events.pop(rng.randrange(len(events)))
            case _:
                holder[key] = value
    body = b"".join(map(event, events))
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        at = rng.randrange(len(body) + 1)
        body = body[:at] + rng.choice(BYTES) + body[at + rng.choice([0, 1, 40, 10**6]) :]
    return body


def read(model, pieces):
    """What the transport does with a body, less the network."""
    parser, reader = EventParser(), model._read(id)
    try:
        if not any(reader.feed(parser.feed(piece)) for piece in pieces):
            reader.feed(parser.close())
        return reader.response()
    except AttemptFailed as failure:
        return failure.fact


@pytest.mark.parametrize(("protocol", "kind"), list(zip(PROVIDERS, CLASSES, strict=True)))
def test_a_damaged_stream_is_read_or_refused(protocol, kind):
    model, streams = kind("test-model", api_key="unused"), samples(protocol)
    end, replies = time.monotonic() + SECONDS / len(CLASSES), 0
    for case in count():
        if case >= 300 and time.monotonic() > end:
            break
        rng = random.Random(case)
        body = damage(rng, streams)
        try:
            whole = read(model, [body])
            cuts = {rng.randrange(1, len(body)) for _ in range(8)} if len(body) > 1 else ()
            assert read(model, split(body, cuts)) == whole
            if isinstance(whole, ModelResponse):
                replies += 1
                stored = msgspec.json.decode(msgspec.json.encode(whole), type=ModelResponse)
                assert msgspec.json.encode(model._payload(ModelRequest(messages=turn(stored))))
        except Exception as fault:
            fault.add_note(f"In case {case}: {body[:3000]!r}")
            raise
    print(f"{protocol}: {case} streams, of which {replies} gave a reply")
    assert 0.1 < replies / case < 0.9, "The damage is too light or too heavy to find anything."
