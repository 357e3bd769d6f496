"""An instruction with `{key}` for state values."""

from __future__ import annotations

import re
from difflib import get_close_matches

from retinue.kernel.context import InvocationContext
from retinue.kernel.data import as_text, plain
from retinue.kernel.events import Warned

_FIELD = r" {0,8}[\w.:-]{1,256}\?? {0,8}"
FIELD = re.compile(rf"\{{(\{{{_FIELD}\}})\}}|\{{({_FIELD})\}}")
# What is surely meant as a key, and so worth a warning. `{3}` and `{a:b}` may well be text.
KEY = re.compile(r"(?:(?:user|app|temp):)?[^\W\d][\w-]*")


def fill(template: str, ctx: InvocationContext) -> str:
    """Replace each field, once: a value that has braces in it stays as it is."""

    def replace(match: re.Match[str]) -> str:
        if escaped := match[1]:
            return escaped
        field = match[2].strip()
        key = field.removesuffix("?")
        if key in ctx.state:
            return as_text(plain(ctx.state[key]))
        if key in ctx.output_keys or (key != field and KEY.fullmatch(key)):
            return ""
        if KEY.fullmatch(key):
            near = get_close_matches(key, sorted({*ctx.state, *ctx.output_keys}), n=1)
            text = (
                f"The instruction has {{{key}}}, which is not in the state, so it stays as typed. "
                + (f"Did you mean {{{near[0]}}}? " if near else "")
                + f"Write {{{key}?}} if it may be missing, or {{{{{key}}}}} for the text itself."
            )
            ctx.emit(Warned(text))
        return match[0]

    return FIELD.sub(replace, template) if "{" in template else template
