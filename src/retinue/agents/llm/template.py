"""An instruction with `{key}` for state values, and `{key.part}` for parts of them."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from retinue.kernel import InvocationContext, UsageError, as_text

_FIELD = r" {0,8}(?:[\w.:-]|\[-?\d{1,9}\]){1,256}\?? {0,8}"
FIELD = re.compile(rf"\{{(\{{{_FIELD}\}})\}}|\{{({_FIELD})\}}")
KEY = re.compile(r"(?:(?:user|app|temp):)?[^\W\d][\w-]*")
PART = re.compile(r"\.([\w-]+)|\[(-?\d+)\]")
# What is surely meant as a field. `{3}` and `{a:b}` are text unless the state has such a key.
PATH = re.compile(rf"{KEY.pattern}(?:{PART.pattern})*")


class Field(NamedTuple):
    path: str
    optional: bool
    written: str  # With its braces.


def fill(template: str, ctx: InvocationContext) -> str:
    """Replace each field, once: a value that has braces in it stays as it is."""
    text, fields = _parse(template)
    for field, following in fields:
        try:
            text += as_text(ctx.state[field.path]) + following
        except KeyError:
            text += _part_or_default(field, ctx) + following
    return text


@lru_cache(4096)
def _parse(template: str) -> tuple[str, list[tuple[Field, str]]]:
    """The text before the first field, and each field with the text that follows it."""
    texts, fields, end = [""], [], 0
    for match in FIELD.finditer(template):
        texts[-1] += template[end : match.start()] + (match[1] or "")
        if field := (match[2] or "").strip():
            fields.append(Field(field.removesuffix("?"), field.endswith("?"), match[0]))
            texts.append("")
        end = match.end()
    texts[-1] += template[end:]
    return texts[0], list(zip(fields, texts[1:], strict=True))


def keys_in(template: str, known: Container[str] = ()) -> dict[str, bool]:
    """The state keys that `template` reads, and whether each is optional wherever it stands.

    `{a.b}` reads the key "a", unless "a.b" is `known`.
    """
    keys: dict[str, bool] = {}
    for (path, optional, _), _ in _parse(template)[1]:
        if PATH.fullmatch(path):
            key = _key_of(path, known)
            keys[key] = optional and keys.get(key, True)
    return keys


def _key_of(path: str, known: Container[str]) -> str:
    """The longest start of `path` that is a known key, or else its first name."""
    if path in known or path.isidentifier() or not PATH.fullmatch(path):
        return path
    starts = [*(path[: part.start()] for part in PART.finditer(path)), path]
    return next((start for start in reversed(starts) if start in known), starts[0])


def _part_or_default(field: Field, ctx: InvocationContext) -> str:
    """The text for a field whose path is not itself a key of the state."""
    path, optional, state = field.path, field.optional, ctx.state
    key = _key_of(path, state)
    if key not in state:
        if _key_of(path, ctx.output_keys) in ctx.output_keys:
            return ""
        if not PATH.fullmatch(path):
            return field.written
        if optional:
            return ""
        known = {*state, *ctx.output_keys}
        raise _missing(path, f"{key!r} is not in the state", key, known)
    value = state[key]
    for part in PART.finditer(path, len(key)):
        parts, name, above = _parts_of(value), part[1] or part[2], path[: part.start()]
        if name not in parts:
            if optional:
                return ""
            near = {f"{above}.{other}" for other in parts if isinstance(value, Mapping)}
            raise _missing(path, f"{above} has no part {name!r}", path[: part.end()], near)
        value = parts[name]
    return as_text(value)


def _parts_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {as_text(name): part for name, part in value.items()}
    if isinstance(value, list):
        return {str(index): value[index] for index in range(-len(value), len(value))}
    return {}


def _missing(path: str, fact: str, wrong: str, known: set[str]) -> UsageError:
    from difflib import get_close_matches

    near = get_close_matches(wrong, sorted(known), n=1)
    return UsageError(
        f"The instruction has {{{path}}}, but {fact}. "
        + (f"Did you mean {{{near[0]}{path.removeprefix(wrong)}}}? " if near else "")
        + f"Write {{{path}?}} if it may be missing, or {{{{{path}}}}} for the text itself."
    )
