"""A request as tokens, in a form that a small model follows and that no text can break out of."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from retinue.kernel import ModelRequest, ToolSpec
from retinue.models.local.engine import Engine

# Small models do not keep to the tool format of their own templates, and some templates have
# none. The rules come first, so that they are read once for all agents. Without the examples
# SmolLM3 answers nearly everything itself.
RULES = """\
Choose one action at a time, as JSON: {"action": <name>, "arguments": {...}}. Use a tool whenever \
one fits the request or your instructions call for it. Choose "reply" only when no tool fits, or \
when the results so far answer the request.

Examples, with other tools:
"Will my train be late?" -> {"action": "train_status", ...}
Result of train_status: on time -> {"action": "reply"}
"Hello", or "Who built the first train?" -> {"action": "reply"}
"My tooth hurts", or "What does a filling cost?", and there is a dentist agent -> \
{"action": "transfer_to_dentist"}
"Write a song", and you lead a team -> {"action": "delegate", ...}
"3+3=6", and you are told to call approve if it is right -> {"action": "approve"}"""

ACTION = '{"action": "'
INSIDE_A_TAG = re.compile(r"(?<=<)(?=/?\w+>)")
PLACE = re.compile(r"@@(\d+)@@")


def reply_name(request: ModelRequest) -> str:
    """The name of the action that answers in text, which no tool has."""
    name = "reply"
    while any(tool.name == name for tool in request.tools):
        name += "_in_text"
    return name


def before_arguments(name: str) -> str:
    return f'{{"action": {as_json(name)}, "arguments":'


def before_text(request: ModelRequest) -> str:
    return f'{ACTION}{reply_name(request)}"}}\n\nMy reply:\n' if request.tools else ""


def encode(request: ModelRequest, engine: Engine) -> list[int]:
    """The conversation, up to where the model speaks."""
    roles: list[str] = []
    texts: list[str] = []
    for role, text in turns(request):
        if roles[-1:] == [role]:
            texts[-1] += f"\n{text}"
        else:
            roles.append(role)
            texts.append(text)
    tokens: list[int] = []
    # The template is laid out around numbered places, so it never meets the text that fills them.
    for at, part in enumerate(PLACE.split(layout(roles, engine))):
        if at % 2:
            tokens += plain(texts[int(part)], engine)
        else:
            tokens += engine.tokenize(part, special=True, first=at == 0)
    return tokens


def plain(text: str, engine: Engine) -> list[int]:
    """`text` as text. llama.cpp knows tags like <think> even there, unless they are cut in two."""
    return [token for part in INSIDE_A_TAG.split(text) if part for token in engine.tokenize(part)]


def layout(roles: list[str], engine: Engine) -> str:
    if not engine.has_token("<|im_start|>"):
        messages = [{"role": role, "content": f"@@{at}@@"} for at, role in enumerate(roles)]
        return engine.apply_template(messages)
    # SmolLM3's template holds the date, which would make every day's replies differ.
    no_thinking = "<think>\n\n</think>\n" if engine.has_token("<think>") else ""
    opening = {role: f"<|im_start|>{role}\n" for role in ("system", "user", "assistant")}
    opening["assistant"] += no_thinking
    past = "".join(f"{opening[role]}@@{at}@@<|im_end|>\n" for at, role in enumerate(roles))
    return past + opening["assistant"]


def turns(request: ModelRequest) -> Iterator[tuple[str, str]]:
    if system := system_text(request):
        yield "system", system
    called: dict[str, str] = {}
    for message in request.messages:
        if message.role == "user":
            yield "user", message.text
        elif message.role == "tool":
            outcome = "Error from" if message.is_error else "Result of"
            yield "user", f"{outcome} {called.get(message.call_id, 'the tool')}: {message.text}"
        else:
            if message.text or not message.tool_calls:
                yield "assistant", before_text(request) + message.text
            for call in message.tool_calls:
                called[call.id] = call.name
                yield "assistant", f"{before_arguments(call.name)} {as_json(call.arguments)}}}"


def system_text(request: ModelRequest) -> str:
    if not request.tools:
        return request.instruction
    actions = [
        *map(describe, request.tools),
        f"- {reply_name(request)}: Write to the user yourself.",
    ]
    text = f"{RULES}\n\nActions:\n" + "\n".join(actions)
    return f"{text}\n\nInstructions:\n{request.instruction}" if request.instruction else text


def describe(tool: ToolSpec) -> str:
    """A signature, which takes a third of the tokens of its JSON Schema."""
    properties = tool.parameters.get("properties", {})
    required = tool.parameters.get("required", ())
    parameters = [
        f"{name}{'' if name in required else '?'}: {describe_type(schema)}"
        for name, schema in properties.items()
    ]
    line = f"- {tool.name}({', '.join(parameters)}): {tool.description}".removesuffix(": ")
    if definitions := tool.parameters.get("$defs"):
        line += f" $defs: {as_json(definitions)}"
    return line


def describe_type(schema: dict[str, Any] | bool) -> str:
    if isinstance(schema, bool):
        return "any"
    rest = {key: value for key, value in schema.items() if key not in ("description", "title")}
    if "enum" in rest:
        text = " | ".join(map(as_json, rest["enum"]))
    elif rest.keys() == {"type"}:
        text = str(rest["type"])
    else:
        text = as_json(rest)
    return f"{text} ({schema['description']})" if "description" in schema else text


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
