"""Asks a model directly, with no runner, to see exactly what it returns and emits."""

from retinue.kernel.messages import Message, ModelRequest
from tests.provider import Provider

HELLO = Message("user", "Hello")


class Recorder(list):
    """As much of a context as a model uses."""

    emit = list.append

    def texts(self, kind):
        return [event.text for event in self if event.kind == kind]


async def ask(model, *messages, events=None, **fields):
    request = ModelRequest(messages=messages or (HELLO,), **fields)
    return await model.generate(request, Recorder() if events is None else events)


async def answer(*script, events=None, **options):
    """The response that a model makes of these replies."""
    with Provider(script) as provider:
        return await ask(provider.model(**options), events=events)
