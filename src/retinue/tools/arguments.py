"""A call's arguments, held against a JSON Schema that a server or a library gave for its tool."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from retinue.tools.schema import MAX_PROBLEMS, misfit, problem_at, refuse_non_finite

JsonSchema = dict[str, Any]


def check(schema: JsonSchema, arguments: dict[str, Any]) -> None:
    """Raise `BadCall` unless `arguments` fit."""
    refuse_non_finite(arguments)
    problems = []
    with suppress(Exception):  # Where a schema cannot be applied here, the server judges.
        from jsonschema.validators import validator_for  # type: ignore[import-untyped]
        from referencing import Registry

        # With an empty registry, a $ref to a URL is never fetched.
        errors = validator_for(schema)(schema, registry=Registry()).iter_errors(arguments)
        problems = [
            problem_at(e.absolute_path, e.message[:300]) for e in islice(errors, MAX_PROBLEMS)
        ]
    if problems:
        raise misfit(problems)
    refuse_non_finite(as_read(schema, arguments, defaults=False))


def as_read(schema: JsonSchema, arguments: dict[str, Any], *, defaults: bool) -> dict[str, Any]:
    """`arguments` as the server reads them: with defaults, and "NaN" as a number if it may be."""

    def read(value: Any, schemas: list[Any]) -> Any:
        options = [option for each in schemas for option in _options(each, schema, set())]
        if isinstance(value, str) and any("number" in str(o.get("type")) for o in options):
            with suppress(ValueError):
                return value if math.isfinite(number := float(value)) else number
        if isinstance(value, list):
            return [read(item, [_item(o, n) for o in options]) for n, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        given = {name: read(v, [_field(o, name) for o in options]) for name, v in value.items()}
        shapes = [o["properties"] for o in options if isinstance(o.get("properties"), dict)]
        if not defaults or len(shapes) != 1:  # Of several shapes, the server chooses one.
            return given
        return given | {
            name: option["default"]
            for name, field in shapes[0].items()
            for option in reversed([*_options(field, schema, set())])
            if name not in given and "default" in option
        }

    result: dict[str, Any] = read(arguments, [schema])
    return result


def _options(schema: Any, root: JsonSchema, seen: set[int]) -> Iterator[JsonSchema]:
    """`schema`, and the schemas that it refers to or combines."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    inner = []
    with suppress(LookupError, TypeError, AttributeError):
        for keyword in "anyOf", "oneOf", "allOf":
            inner += schema.get(keyword, [])
        inner.append(reduce(getitem, schema["$ref"].split("/")[1:], root))
    for each in inner:
        yield from _options(each, root, seen)


def _item(schema: JsonSchema, number: int) -> Any:
    with suppress(LookupError, TypeError):
        return schema["prefixItems"][number]
    return schema.get("items")


def _field(schema: JsonSchema, name: str) -> Any:
    with suppress(LookupError, TypeError):
        return schema["properties"][name]
    return schema.get("additionalProperties")
