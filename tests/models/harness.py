"""Asks a model directly, with no runner, to see exactly what it returns and emits."""

from itertools import pairwise

from retinue.kernel import Media, Message, ModelRequest, ToolSpec
from retinue.models.sse import EventParser
from tests.support.provider import Provider

HELLO = Message("user", "Hello")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = ToolSpec("weather", "Today's weather.", SCHEMA)
IMAGE = Media.from_bytes(b"\x89PNG\r\n\x1a\n a map", "map.png")
PDF = Media.from_bytes(b"%PDF-1.7 a forecast")


class Recorder(list):
    """As much of a context as a model uses."""

    emit = list.append

    def texts(self, kind):
        return [event.text for event in self if event.kind == kind]


async def ask(model, *messages, events=None, **fields):
    request = ModelRequest(messages=messages or (HELLO,), **fields)
    return await model.generate(request, Recorder() if events is None else events)


async def answer(*script, server=Provider, events=None, **options):
    """The response that a model makes of these replies."""
    with server(script) as provider:
        return await ask(provider.model(**options), events=events)


def turn(response, *results):
    """A conversation that goes on from `response`, with ids on its calls as the kernel gives."""
    calls = tuple(each.replace(id=f"ours{n:05}") for n, each in enumerate(response.tool_calls))
    said = Message("assistant", response.text, tool_calls=calls, opaque=response.opaque)
    results = results or [Message("tool", "Sunny")] * len(calls)
    answers = [each.replace(call_id=made.id) for each, made in zip(results, calls, strict=True)]
    return HELLO, said, *(answers or [HELLO])


def split(body, cuts):
    return [body[start:end] for start, end in pairwise([0, *sorted(cuts), len(body)])]


def parse(pieces):
    parser = EventParser()
    return [payload for piece in pieces for payload in parser.feed(piece)] + parser.close()
