"""JSON Schemas in the forms that providers accept. The agent validates against the original."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from retinue.kernel import ToolSpec

Json = dict[str, Any]

# The keywords whose value is a schema or a list of them, and those that map names to schemas.
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "const", "$ref")
_SHAPE = ("type", "enum", "const", "required", "description", "$ref")
_OPENAI_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "minItems", "maxItems"),
)


def portable_tools(tools: Sequence[ToolSpec]) -> Sequence[ToolSpec]:
    """`tools`, with parameters that no provider refuses. One bad schema fails a whole request."""
    return _portable_tools(msgspec.json.encode(tools))


def output_format(schema: Json | None) -> Json | None:
    """`schema` for OpenAI's protocols, which want an object and enforce only a strict one."""
    if not schema or (schema := portable(_follow(schema, schema))).get("type") != "object":
        return None
    try:
        strict = closed(schema, _OPENAI_BOUNDS, all_required=True)
    except ValueError:
        return {"name": "output", "schema": schema, "strict": False}
    return {"name": "output", "schema": strict, "strict": True}


def portable(schema: Any) -> Any:
    """`schema` with `items` on every array, which OpenAI and Gemini require even of a tuple."""
    if isinstance(schema, list):
        return [portable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = schema | {key: portable(schema[key]) for key in _NESTED if key in schema}
    for key in _NAMED:
        if isinstance(schema.get(key), dict):
            result[key] = {name: portable(inner) for name, inner in schema[key].items()}
    if isinstance(result.get("items"), list):  # How drafts before 2020 write a tuple.
        result["prefixItems"] = result.pop("items")
    kind = result.get("type")
    is_array = "array" in kind if isinstance(kind, list) else kind == "array"
    if is_array and not isinstance(result.get("items"), dict):
        result["items"] = _any_of(result.get("prefixItems") or [{}])
    return result


def closed(schema: Any, bounds: Collection[str] = (), *, all_required: bool = False) -> Json:
    """`schema` in the subset that a provider enforces. `ValueError` if that changes its shape.

    Objects must be closed, which would leave a mapping no keys, and a tuple would lose its order.
    Keywords beyond `bounds` are dropped.
    """
    if (
        not isinstance(schema, dict)
        or schema.get("additionalProperties")
        or "prefixItems" in schema
    ):
        raise ValueError
    if "$ref" in schema and "$defs" not in schema:
        return {"$ref": schema["$ref"]}  # OpenAI refuses any keyword beside a reference.
    result = {key: schema[key] for key in (*_SHAPE, *bounds) if key in schema}

    def inner(each: Any) -> Json:
        return closed(each, bounds, all_required=all_required)

    for key in ("properties", "$defs"):
        if key in schema:
            result[key] = {name: inner(each) for name, each in schema[key].items()}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        result["anyOf"] = [inner(option) for option in options]
    if schema.get("type") == "array":
        result["items"] = inner(schema.get("items"))
    if schema.get("type") == "object":
        optional = schema.get("properties", {}).keys() - schema.get("required", ())
        if "properties" not in schema or (all_required and optional):
            raise ValueError
        result["additionalProperties"] = False
    if not result.keys() & {"type", "enum", "const", "anyOf", "$ref"}:
        raise ValueError
    return result


@lru_cache(128)
def _portable_tools(text: bytes) -> Sequence[ToolSpec]:
    tools = (ToolSpec(**fields) for fields in msgspec.json.decode(text))
    return [t.replace(parameters=portable(_flattened(t.parameters, t.parameters))) for t in tools]


def _flattened(schema: Any, root: Json, depth: int = 0) -> Json:
    """One object that allows whatever `schema` does, since Anthropic and OpenAI take no other."""
    # References may go round in a circle.
    schema = _follow(schema, root) if isinstance(schema, dict) and depth < 4 else {}
    flat = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_ROOT}
    parts = [_flattened(part, root, depth + 1) for part in schema.get("allOf") or ()]
    options = [*(schema.get("oneOf") or ()), *(schema.get("anyOf") or ())]
    options = [_flattened(option, root, depth + 1) for option in options]
    variants: dict[str, list[Any]] = {}
    for each in (schema, *parts, *options):
        for name, inner in (each.get("properties") or {}).items():
            variants.setdefault(name, []).append(inner)
    flat |= {"type": "object", "properties": {name: _any_of(variants[name]) for name in variants}}
    needs = [option.get("required") or [] for option in options]
    required = [name for each in (schema, *parts) for name in each.get("required") or ()]
    required += [name for names in needs for name in names if all(name in n for n in needs)]
    if required:
        flat["required"] = list(dict.fromkeys(required))
    if any(set(names) - set(required) for names in needs):
        sets = " or ".join(f"({', '.join(names)})" for names in needs)
        flat["description"] = f"{flat.get('description', '')} Give at least {sets}.".lstrip()
    return flat


def _follow(schema: Json, root: Json) -> Json:
    """`schema` with the definition that it refers to in place of the reference."""
    group, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    if group not in _NAMED or not isinstance(target := root.get(group, {}).get(name), dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def _any_of(options: list[Any]) -> Any:
    distinct = [option for at, option in enumerate(options) if option not in options[:at]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
