"""A model whose answer is a pure function of its request, and carries that request's token."""

import json
from itertools import takewhile
from random import Random
from typing import Any

import msgspec

from retinue import InvocationContext, Model, ModelRequest, ModelResponse, ToolCall, Usage
from tests.systems.people import TRY_AGAIN
from tests.systems.validity import check_request
from tests.systems.world import TOKEN, token

FRAGILE = "Fail now and then."
SHELTERED = "_sheltered"  # Ends the name of an agent whose failure an ancestor handles.


class PureModel(Model):
    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        world = ctx.deps
        try:
            check_request(request, ctx)
        except AssertionError as fault:  # Raised here, it could pass for a failure to handle.
            world.note("invalid", f"{ctx.agent.name}: {fault}\n{request.messages}")
        world.note("read", " ".join(set(TOKEN.findall(msgspec.json.encode(request).decode()))))
        await world.delay()
        if not ctx.agent.name.endswith(SHELTERED):
            world.moment("model")
        response = answer(request)
        world.note("answered", request_token(request))
        return response


def request_token(request: ModelRequest) -> str:
    return token(request.instruction, request.messages, request.tools, request.output_schema)


def answer(request: ModelRequest) -> ModelResponse:
    word = request_token(request)
    random = Random(word)
    if FRAGILE in request.instruction and random.random() < 0.25:
        raise ConnectionError(f"No answer to request {word[1:]}.")
    usage = Usage(1, len(request.messages), random.randrange(1, 99))
    tools = {tool.name: tool.parameters for tool in request.tools}
    final, last = tools.pop("final_answer", None), request.messages[-1]
    results = takewhile(lambda message: message.role == "tool", reversed(request.messages))
    if again := [m.text.split()[-1] for m in results if m.text.startswith(TRY_AGAIN)]:
        return ModelResponse("", [ToolCall("pay_and_raise", {"tag": tag}) for tag in again], usage)
    if tools and random.random() < (0.3 if last.role == "tool" else 0.8):
        names = random.choices(list(tools), k=random.choice([1, 1, 2, 3]))
        calls = [ToolCall(n, _fill(tools[n], f"{word}.{i}", random)) for i, n in enumerate(names)]
        if last.role == "user" and random.random() < 0.1:
            calls.append(random.choice([ToolCall("no_such_tool"), ToolCall(names[0], raw="{")]))
        return ModelResponse(random.choice(["", f"Working on {word}."]), calls, usage)
    if final:
        return ModelResponse("", [ToolCall("final_answer", _fill(final, word, random))], usage)
    if request.output_schema:
        sloppy = "not accepted" not in last.text and random.random() < 0.2
        text = word if sloppy else json.dumps(_fill(request.output_schema, word, random))
        return ModelResponse(text, usage=usage)
    silent = last.role == "tool" and random.random() < 0.1
    return ModelResponse("" if silent else f"The answer is {word}.", usage=usage)


def _fill(schema: dict[str, Any], tag: str, random: Random) -> Any:
    if "enum" in schema:
        return random.choice(schema["enum"])
    if schema["type"] == "object":
        return {name: _fill(part, tag, random) for name, part in schema["properties"].items()}
    return tag if schema["type"] == "string" else random.randrange(10)
