"""A function's parameters, as the arguments that a model must give."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from types import GenericAlias, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from retinue.kernel import InvocationContext, UsageError
from retinue.tools.schema import Schema, unusable

PLAIN_TYPES = "string integer float boolean list dictionary any optional of or none"
EMPTY_SECTION = re.compile(
    r"(?m)^(?:Args|Arguments|Params|Parameters)(?::|\n-+)[ \t]*(?:\s*\Z|\n\n(?=\S))"
)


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
        types = {p.name: str(p.annotation) for p in self.parameters}
        schema, description = self.schema.json, _docstring(self.source)
        description, notes = _take_notes(
            description, types, {*schema["properties"], *self.reserved}
        )
        properties = dict(schema["properties"])
        for parameter in self.fields:
            if (field := properties.get(parameter.name)) is not None:
                words = [field.get("description"), *_words(self._type(parameter))]
                if text := "\n".join(
                    dict.fromkeys(filter(None, [*words, notes.get(parameter.name)]))
                ):
                    properties[parameter.name] = {**field, "description": text}
        return description, {**schema, "properties": properties}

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


def _docstring(source: Any) -> str:
    """A function's docstring, or those of a callable object and of its `__call__`."""
    docs = [inspect.getdoc(source)]
    if not isinstance(source, type) and inspect.isfunction(call := type(source).__call__):
        docs.append(inspect.cleandoc(call.__doc__ or ""))
    return "\n\n".join(dict.fromkeys(filter(None, docs)))


def _take_notes(doc: str, types: dict[str, str], names: set[str]) -> tuple[str, dict[str, str]]:
    """`doc` without its entries for the parameters `names`, and those entries' words by name.

    Only what is found word for word is taken out, so a docstring in no known style stays whole.
    """
    import docstring_parser

    notes = {}
    # The parsers drop the indent of all lines but the first, which may be the heading.
    for entry in docstring_parser.parse(f"\n{doc}").params:
        if entry.arg_name not in names or not entry.description:
            continue
        name, words = re.escape(entry.arg_name), map(re.escape, entry.description.split())
        head = rf"[:@]param\s[^:\n]*\b{name}:|{name}(?: *\(.*\))? *:|{name}(?: *:.*)?\n"
        body = r"\s+".join(words)
        doc, found = re.subn(rf"(?m)^[ \t]*(?:{head})\s*{body}[ \t]*$\n?", "", doc, count=1)
        if found:
            kind = entry.type_name or ""  # It may say more than the annotation, as "cents" does.
            known = f"{types.get(entry.arg_name)} {PLAIN_TYPES}".lower()
            says_more = any(word not in known for word in re.findall(r"\w+", kind.lower()))
            notes[entry.arg_name] = f"({kind}) " * says_more + entry.description
    return re.sub(r"\n{3,}", "\n\n", EMPTY_SECTION.sub("", doc) if notes else doc).strip(), notes


def _words(annotation: Any) -> Iterator[str]:
    """The texts in `Annotated[T, "text"]`, at any depth of `annotation`."""
    for extra in getattr(annotation, "__metadata__", ()):
        if isinstance(text := getattr(extra, "documentation", extra), str):
            yield text
    for inner in get_args(annotation):
        yield from _words(inner)


def _eager(annotation: Any) -> Any:
    """`Iterable[T]` as `list[T]`, whose items pydantic validates before the tool runs."""
    if Iterable not in (annotation, get_origin(annotation)):
        return annotation
    return GenericAlias(list, get_args(annotation) or Any)
