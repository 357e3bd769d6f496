"""Streams that real providers sent, read against what their own SDKs make of them."""

import json
import random
from pathlib import Path

import pytest

from retinue.kernel import ModelError, ToolCall, Usage
from tests.models import sdk_types
from tests.models.harness import Recorder, answer, ask, parse, split, turn
from tests.support.protocols import PROVIDERS
from tests.support.provider import Raw

WIRE = Path(__file__).parents[3] / "shared" / "wire"
EXPECTED = json.loads((WIRE / "expected.json").read_bytes()) if WIRE.exists() else {"absent": {}}

pytestmark = pytest.mark.skipif(not WIRE.exists(), reason="../shared is absent")


def server_of(name):
    return PROVIDERS[name.partition("/")[0]]


@pytest.mark.parametrize("name", EXPECTED)
async def test_a_recorded_stream_gives_its_expected_value(name):
    body, expected = (WIRE / name).read_bytes(), EXPECTED[name]
    assert parse(split(body, range(1, len(body)))) == parse([body])

    pieces = split(body, random.Random(name).sample(range(1, len(body)), 20))
    script = [Raw(body), Raw([part for each in pieces for part in (each, 0.001)])]
    with server_of(name)(script) as provider:
        for _ in script:
            events = Recorder()
            try:
                response = await ask(provider.model(), events=events)
            except ModelError as failure:
                assert expected["error"] in str(failure)
                continue
            if response.finish == "malformed":
                assert response.text.startswith(expected["error"])
                continue
            assert response.finish == "stop"
            assert response.text == "".join(events.texts("text_delta")) == expected["text"]
            assert response.tool_calls == tuple(ToolCall(**each) for each in expected["tool_calls"])
            for field, count in expected.get("usage", {}).items():
                assert getattr(response.usage, field) == count


@pytest.mark.parametrize(
    ("name", "usage"),
    [
        ("anthropic/server-tool-then-client-call.sse", Usage(1, 1591, 175)),
        ("gemini/text.sse", Usage(1, 79, 12)),
        ("gemini/signed-call.sse", Usage(1, 29, 212, reasoning_tokens=202)),
        ("responses/deepseek-one-call.sse", Usage(1, 366, 59, 256, 14)),
    ],
)
async def test_its_usage(name, usage):
    assert (await answer(Raw((WIRE / name).read_bytes()), server=server_of(name))).usage == usage


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.startswith("chat/")])
async def test_it_goes_back_in_the_vendors_types_with_every_signature(name):
    body = (WIRE / name).read_bytes()
    with server_of(name)([Raw(body), "OK"]) as provider:
        provider.check = lambda request: None  # The signatures are not this server's.
        await ask(provider.model(), *turn(await ask(provider.model())))
    sdk_types.check(name.partition("/")[0], provider.requests[1])

    def sealed(value):
        if isinstance(value, dict):
            keys = value.keys() & {"signature", "data", "thoughtSignature", "encrypted_content"}
            return [value[key] for key in keys if value[key]] + sealed(list(value.values()))
        return [found for each in value for found in sealed(each)] if type(value) is list else []

    events = [json.loads(payload) for payload in parse([body])]
    final = [e for e in events if e.get("type", "").endswith("item.done")] or events
    sent = [each for each in sealed(provider.requests[1]) if not each.startswith("skip_")]
    assert sent == sealed(final)
