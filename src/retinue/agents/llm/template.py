"""An instruction with `{key}` for state values."""

from __future__ import annotations

import re
from functools import lru_cache

from retinue.kernel import InvocationContext, Warned, as_text

_FIELD = r" {0,8}[\w.:-]{1,256}\?? {0,8}"
FIELD = re.compile(rf"\{{(\{{{_FIELD}\}})\}}|\{{({_FIELD})\}}")
# What is surely meant as a key, and so worth a warning. `{3}` and `{a:b}` may well be text.
KEY = re.compile(r"(?:(?:user|app|temp):)?[^\W\d][\w-]*")
_MISSING = object()


def fill(template: str, ctx: InvocationContext) -> str:
    """Replace each field, once: a value that has braces in it stays as it is."""
    if "{" not in template:
        return template
    text, fields = _parsed(template)
    for key, typed, after in fields:
        value = ctx.state.get(key, _MISSING)
        if type(value) is not str:
            value = _missing(key, typed, ctx) if value is _MISSING else as_text(value)
        text += value + after
    return text


@lru_cache(4096)
def _parsed(template: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The text before the first field. Then each field's key, its spelling and the text after."""
    texts, fields, end = [""], [], 0
    for match in FIELD.finditer(template):
        texts[-1] += template[end : match.start()] + (match[1] or "")
        end = match.end()
        if match[2]:
            fields.append((match[2].strip().removesuffix("?"), match[0]))
            texts.append("")
    texts[-1] += template[end:]
    return texts[0], [(*field, after) for field, after in zip(fields, texts[1:], strict=True)]


def _missing(key: str, typed: str, ctx: InvocationContext) -> str:
    if key in ctx.output_keys or ("?" in typed and KEY.fullmatch(key)):
        return ""
    if KEY.fullmatch(key):
        from difflib import get_close_matches

        near = get_close_matches(key, sorted({*ctx.state, *ctx.output_keys}), n=1)
        text = (
            f"The instruction has {{{key}}}, which is not in the state, so it stays as typed. "
            + (f"Did you mean {{{near[0]}}}? " if near else "")
            + f"Write {{{key}?}} if it may be missing, or {{{{{key}}}}} for the text itself."
        )
        ctx.emit(Warned(text))
    return typed
