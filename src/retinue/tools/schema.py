"""Users' types as JSON Schema and as validators. pydantic is loaded only when one is used."""

from __future__ import annotations

import cmath
import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec

from retinue.kernel import BadCall, BaseTool, UsageError

MAX_PROBLEMS = 10

_ALWAYS_FINITE = frozenset({str, int, bool, type(None)})
_MAYBE_INFINITE = (float, complex, Decimal)


class Schema:
    """Any type that pydantic validates. `owner` says whose it is, for errors."""

    def __init__(self, type: Any, owner: str) -> None:
        if isinstance(type, dict | str):
            raise UsageError(f"{owner} must be a type, such as a pydantic model or a dataclass.")
        self.type = type
        self.owner = owner

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            adapter: Any = TypeAdapter(self.type)
            adapter.json_schema()
        except (PydanticUserError, NameError) as error:
            raise unusable(self.owner, error) from None
        return adapter

    @cached_property
    def json(self) -> dict[str, Any]:
        schema: dict[str, Any] = _untitled(self._adapter.json_schema())
        if "$ref" in schema:  # A recursive type. Providers want the object itself at the top.
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        return schema

    @cached_property
    def wrapped(self) -> bool:
        """Whether, as a tool's arguments, it must sit under the key "value"."""
        return "properties" not in self.json

    @cached_property
    def parameters(self) -> dict[str, Any]:
        if not self.wrapped:
            return self.json
        inner = dict(self.json)
        defs = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
        return {"type": "object", "properties": {"value": inner}, "required": ["value"], **defs}

    def unwrap(self, arguments: dict[str, Any]) -> Any:
        if self.wrapped and "value" not in arguments:
            raise BadCall("The arguments do not fit. value: Field required")
        return arguments["value"] if self.wrapped else arguments

    def parse(self, data: Any) -> Any:
        refuse_non_finite(data)  # As JSON it would turn into null.
        return self.parse_json(msgspec.json.encode(data))

    def parse_json(self, text: str | bytes) -> Any:
        """The instance, or a `BadCall` that tells a model what to mend."""
        adapter = self._adapter
        try:
            parsed = adapter.validate_json(text)
        except ValueError as error:
            problems = [
                problem_at(problem["loc"], problem["msg"])
                for problem in error.errors()[:MAX_PROBLEMS]  # type: ignore[attr-defined]
            ]
            raise misfit(problems) from None
        refuse_non_finite(parsed)
        return parsed


def titled(tool: BaseTool, description: str) -> str:
    """`description`, after the tool's real name if the model gets only one derived from that."""
    real = tool.given_name
    if real in (tool.name, "<lambda>") or real in description:
        return description
    return f"{real}: {description}" if description else real


def misfit(problems: Iterable[str]) -> BadCall:
    return BadCall(f"It does not fit the schema. {'; '.join(problems)}")


def problem_at(path: Iterable[object], message: str) -> str:
    return f"{'.'.join(map(str, path)) or 'the value'}: {message}"


def refuse_non_finite(value: Any, path: tuple[object, ...] = ()) -> None:
    """Raise `BadCall` for NaN or infinity at any depth: NaN passes a check like `amount > 100`."""
    if type(value) in _ALWAYS_FINITE:
        return
    if isinstance(value, _MAYBE_INFINITE):
        if not (value.is_finite() if isinstance(value, Decimal) else cmath.isfinite(value)):
            raise misfit([problem_at(path, "Input should be a finite number")])
        return
    for name, part in _given_parts(value):
        refuse_non_finite(name, path)
        refuse_non_finite(part, (*path, name))


def _given_parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """The parts of `value` by name, without defaults: an author may well choose infinity."""
    if type(value) is dict:
        return value.items()
    if given := getattr(value, "__pydantic_fields_set__", None):
        known = type(value).__pydantic_fields__
        values = vars(value) | (value.__pydantic_extra__ or {})
        return [(getattr(known.get(name), "alias", None) or name, values[name]) for name in given]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_field_defaults"):
        defaults, parts = value._field_defaults, value._asdict()  # type: ignore[attr-defined]
        return [(name, part) for name, part in parts.items() if part is not defaults.get(name)]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        fields = [(field, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        return [(field.name, part) for field, part in fields if part is not field.default]
    return ()


def unusable(owner: str, error: Exception) -> UsageError:
    reason = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
    return UsageError(
        f"{owner} has no JSON Schema ({reason}). Use types that a model can write as JSON, "
        "defined at module level, and pass live objects through tool_context.deps."
    )


def _untitled(schema: Any) -> Any:
    """`schema` without pydantic's titles, which cost tokens and repeat the names."""
    if isinstance(schema, list):
        return [_untitled(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: (
            {name: _untitled(inner) for name, inner in value.items()}
            if key in ("properties", "$defs")
            else value
            if key in ("default", "const", "enum", "examples")
            else _untitled(value)
        )
        for key, value in schema.items()
        if key != "title"
    }
