"""A function's parameters, as the arguments that a model must give."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

from retinue.kernel import InvocationContext, UsageError
from retinue.tools.schema import Schema, unusable


class Signature:
    def __init__(self, fn: Callable[..., Any], owner: str) -> None:
        self.owner = owner
        try:
            self.parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:
            raise UsageError(
                f"{fn!r} has no signature. Call it from a function of yours."
            ) from None
        bound: set[str] = set()  # What a partial has fixed is not the model's to change.
        while isinstance(fn, partial):
            bound.update(fn.keywords)
            fn = fn.func
        self.source = inspect.unwrap(fn)
        self.contexts = [p.name for p in self.parameters if _is_context(p)]
        self.reserved = bound.union(self.contexts)
        self.open = any(p.kind is p.VAR_KEYWORD for p in self.parameters)
        self.fields = [
            p
            for p in self.parameters
            if p.name not in self.reserved and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self._names = {f"f{number}": p.name for number, p in enumerate(self.fields)}
        self._positional = [p.name for p in self.parameters if p.kind is p.POSITIONAL_ONLY]

    @cached_property
    def schema(self) -> Schema:
        from pydantic import ConfigDict, Field, PydanticUserError, create_model

        try:
            # Fields go by alias, since pydantic reserves names such as `schema` and `_id`.
            fields: dict[str, Any] = {
                f"f{number}": (
                    Annotated[self._type(p), Field(alias=p.name)],
                    ... if p.default is p.empty else p.default,
                )
                for number, p in enumerate(self.fields)
            }
            config = ConfigDict(extra="allow" if self.open else "forbid")
            return Schema(create_model("Arguments", __config__=config, **fields), self.owner)
        except (PydanticUserError, NameError) as error:
            raise unusable(self.owner, error) from None

    def describe(self) -> tuple[str, dict[str, Any]]:
        """The description and the schema of the arguments, with the docstring's words in both."""
        import docstring_parser

        doc = docstring_parser.parse(inspect.getdoc(self.source) or "")
        notes = {param.arg_name: param.description for param in doc.params if param.description}
        schema = self.schema.json
        properties = {
            name: {"description": notes[name], **field} if name in notes else field
            for name, field in schema["properties"].items()
        }
        return (doc.description or "").strip(), {**schema, "properties": properties}

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parsed = self.schema.parse(arguments)
        named = {name: getattr(parsed, field) for field, name in self._names.items()}
        if self.open:
            named |= {k: v for k, v in parsed.model_extra.items() if k not in self.reserved}
        return named

    def bind(
        self, arguments: dict[str, Any], ctx: InvocationContext
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        kwargs = arguments | dict.fromkeys(self.contexts, ctx)
        return self._positional and [*map(kwargs.pop, self._positional)], kwargs

    def _type(self, parameter: Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        # One at a time, since the context's and the result's types need not be importable.
        module = sys.modules.get(getattr(self.source, "__module__", ""))
        names = getattr(self.source, "__globals__", None) or getattr(module, "__dict__", {})
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        return get_type_hints(holder, names, include_extras=True)["it"]


def _is_context(parameter: Parameter) -> bool:
    return parameter.name == "tool_context" or "InvocationContext" in str(parameter.annotation)
