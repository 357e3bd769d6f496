"""Checks a request against the types in its vendor's own SDK, and allows no field beyond them."""

import json
from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


def check(protocol, body):
    """Raise an AssertionError or a ValueError that names the field at fault."""
    if protocol == "gemini":
        return _check_gemini(body)
    if protocol == "anthropic":
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as params
    elif protocol == "responses":
        from openai.types.responses.response_create_params import (
            ResponseCreateParamsStreaming as params,
        )
    else:
        from openai.types.chat.completion_create_params import (
            CompletionCreateParamsStreaming as params,
        )

        # Other hosts need a result's `name`, and only a server that sent reasoning gets it back.
        beyond = {"tool": "name", "assistant": "reasoning_content"}
        turns = [
            {k: v for k, v in t.items() if k != beyond.get(t["role"])} for t in body["messages"]
        ]
        body = body | {"messages": turns}
    fault = _fault(body, params, "request")
    assert not fault, fault


def _check_gemini(body):
    from google.genai import types

    known = {
        "systemInstruction": types.Content,
        "contents": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "generationConfig": types.GenerationConfig,
    }
    assert body.keys() <= known.keys(), f"unknown fields among {list(body)}"
    for key, value in body.items():
        for each in value if isinstance(value, list) else [value]:
            known[key].model_validate_json(json.dumps(each))


@cache
def _fields(kind):
    hints = get_type_hints(kind, include_extras=True)
    required = {name for name, hint in hints.items() if get_origin(hint) is Required}
    return get_type_hints(kind), required


def _fault(value, kind, where):
    """What is wrong with `value`, or "". pydantic would check these lists only as they are read."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    if kind in (Any, object):
        return ""
    if origin in (Union, UnionType):
        faults = []
        for option in args:
            if not (fault := _fault(value, option, where)):
                return ""
            faults.append(fault)
        return max(faults, key=lambda fault: fault.count("."))
    if is_typeddict(kind) and isinstance(value, dict):
        fields, required = _fields(kind)
        if odd := (value.keys() - fields.keys()) | (required - value.keys()):
            return f"{where} lacks, or may not have, {sorted(odd)}"
        faults = (_fault(value[key], fields[key], f"{where}.{key}") for key in value)
        return next(filter(None, faults), "")
    if origin is Literal:
        fits = value in args
    elif origin in (str, int, float, bool, dict, NoneType):
        fits = type(value) is origin or (origin, type(value)) == (float, int)
    elif isinstance(value, list) and (origin in (list, Iterable) or "Sequence" in str(origin)):
        faults = (_fault(each, args[0], f"{where}.{at}") for at, each in enumerate(value))
        return next(filter(None, faults), "")
    else:
        fits = False
    return "" if fits else f"{where} has the wrong type or value"
