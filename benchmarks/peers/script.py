"""What every framework must say and do, taken from recorded conversations."""

import inspect
import json
import keyword
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from benchmarks.conversations import text_of

WARM_UP = 3  # The first conversations are played once more beforehand, untimed.
owed = ContextVar("owed")  # The calls that the current turn has still to make.


@dataclass
class Call:
    name: str
    arguments: dict
    result: str


@dataclass
class Reply:
    text: str
    calls: list[Call]


@dataclass
class Turn:
    message: str
    replies: list[Reply]


def given(arguments):
    """Frameworks differ on whether an optional argument is null or absent."""
    return {name: value for name, value in arguments.items() if value is not None}


def whole_turns(messages):
    """The turns before the first one that lacks a tool's result or a last reply."""
    left = iter([m for m in messages if m["role"] not in ("system", "developer")])
    for message in left:
        if message["role"] != "user":
            continue
        turn = Turn(text_of(message), [])
        while not turn.replies or turn.replies[-1].calls:
            answer = next(left, {})
            asked = [call["function"] for call in answer.get("tool_calls") or ()]
            results = [next(left, {}) for _ in asked]
            roles = [each.get("role") for each in (answer, *results)]
            if roles != ["assistant", *["tool"] * len(asked)] or not (asked or text_of(answer)):
                return
            calls = [
                Call(call["name"], given(json.loads(call["arguments"] or "{}")), text_of(result))
                for call, result in zip(asked, results, strict=True)
            ]
            turn.replies.append(Reply(text_of(answer), calls))
        yield turn


class Script:
    """One agent plays all the conversations, with the first one's system message."""

    def __init__(self, recorded):
        first = recorded[0][0]
        self.instruction = text_of(first) if first["role"] == "system" else "Help the user."
        self.conversations = [turns for each in recorded if (turns := [*whole_turns(each)])]
        if not self.conversations:
            raise SystemExit("No conversation begins with a whole turn: a message and its reply.")
        for number, turns in enumerate(self.conversations):
            turns[0].message = f"{number}. {turns[0].message}"  # The model finds its lines by this.
        uses = defaultdict(list)
        for call in (call for reply in replies(self.conversations) for call in reply.calls):
            uses[call.name].append(call.arguments)
        self.tools = [make_tool(name, arguments) for name, arguments in uses.items()]


def replies(conversations):
    return [reply for turns in conversations for turn in turns for reply in turn.replies]


def make_tool(name, uses):
    """A typed function that accepts each of the recorded calls, and gives its result."""

    async def tool(**arguments):
        for call in owed.get():
            if (call.name, call.arguments) == (name, given(arguments)):
                owed.get().remove(call)
                return call.result
        raise LookupError(f"This turn has no call of {name} with {arguments}.")

    parameters = [parameter(key, uses) for key in dict.fromkeys(k for use in uses for k in use)]
    tool.__name__ = tool.__qualname__ = name
    tool.__doc__ = f"{name.replace('_', ' ').capitalize()}."
    tool.__signature__ = inspect.Signature(parameters, return_annotation=str)
    tool.__annotations__ = {each.name: each.annotation for each in parameters} | {"return": str}
    return tool


def parameter(name, uses):
    if not name.isidentifier() or keyword.iskeyword(name):
        raise SystemExit(f"A Python function cannot have the argument {name!r}. Rename it.")
    kinds = {type(use[name]) for use in uses if name in use}
    kind, default = kinds.pop() if len(kinds) == 1 else Any, inspect.Parameter.empty
    if not all(name in use for use in uses):
        kind, default = kind | None, None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default)
