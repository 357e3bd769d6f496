"""A function's parameters, as the arguments that a model must give."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from types import GenericAlias, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from retinue.kernel import InvocationContext, UsageError
from retinue.tools.schema import Schema, unusable


class Signature:
    """`name` is the tool's, and by default the function's."""

    def __init__(self, fn: Callable[..., Any], name: str | None) -> None:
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
        self.name: str = name or getattr(self.source, "__name__", type(fn).__name__)
        self.contexts = [p.name for p in self.parameters if self._is_context(p)]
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

        owner = f"A parameter of the tool {self.name}"
        try:
            # Fields go by alias, since pydantic reserves names such as `schema` and `_id`.
            fields: dict[str, Any] = {
                f"f{number}": (
                    Annotated[_eager(self._type(p)), Field(alias=p.name)],
                    ... if p.default is p.empty else p.default,
                )
                for number, p in enumerate(self.fields)
            }
            config = ConfigDict(extra="allow" if self.open else "forbid")
            return Schema(create_model("Arguments", __config__=config, **fields), owner)
        except (PydanticUserError, NameError) as error:
            raise unusable(owner, error) from None

    def document(self) -> tuple[str, dict[str, Any]]:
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
        self, fn: Callable[..., Any], arguments: dict[str, Any], ctx: InvocationContext
    ) -> Callable[[], Any]:
        kwargs = arguments | dict.fromkeys(self.contexts, ctx)
        args = [kwargs.pop(name) for name in self._positional]
        return partial(fn, *args, **kwargs)

    def _type(self, parameter: Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        # One at a time, since the context's and the result's types need not be importable.
        module = sys.modules.get(getattr(self.source, "__module__", ""))
        names = getattr(self.source, "__globals__", None) or getattr(module, "__dict__", {})
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        return get_type_hints(holder, names, include_extras=True)["it"]

    def _is_context(self, parameter: Parameter) -> bool:
        annotation = parameter.annotation
        with suppress(Exception):  # A name that only a type checker imports counts as written.
            annotation = self._type(parameter)
        text = f"{parameter.annotation} {getattr(annotation, '__value__', annotation)}"
        return parameter.name == "tool_context" or bool(re.search(r"\bInvocationContext\b", text))


def _eager(annotation: Any) -> Any:
    """`Iterable[T]` as `list[T]`, whose items pydantic validates before the tool runs."""
    if Iterable not in (annotation, get_origin(annotation)):
        return annotation
    return GenericAlias(list, get_args(annotation) or Any)
