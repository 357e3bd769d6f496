"""Users' types as JSON Schema and as validators. pydantic is loaded only when one is used."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import msgspec

from retinue.kernel import BadCall, UsageError

MAX_PROBLEMS = 10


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
        return self.parse_json(msgspec.json.encode(data))

    def parse_json(self, text: str | bytes) -> Any:
        """The instance, or a `BadCall` that tells a model what to mend."""
        adapter = self._adapter
        try:
            return adapter.validate_json(text)
        except ValueError as error:
            problems = [
                f"{'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg']}"
                for problem in error.errors()[:MAX_PROBLEMS]  # type: ignore[attr-defined]
            ]
            raise BadCall(f"It does not fit the schema. {'; '.join(problems)}") from None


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
