"""Text from users, models and tools, in forms that a terminal shows and does not obey."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from retinue.kernel import Usage, to_jsonable

# Controls but tab and newline, marks that reorder or break lines, and halves of surrogate pairs.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Fillers, a blank pattern and variation selectors pass for printable, and leave no mark.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)


def safe(text: str) -> str:
    """`text` with each character that a terminal would act on spelled as its JSON escape."""
    return _ACTIVE.sub(lambda match: _escape(match[0]), text.replace("\r\n", "\n"))


def preview(text: str, most: int = 500) -> str:
    """The start of `text`, safe and on one line."""
    return " ".join(safe(text[:most]).split()) + ("…" if len(text) > most else "")


def literal(value: Any) -> str:
    """All of `value` as one line of JSON in which every character can be seen."""
    return "".join(
        char if char.isprintable() and not _BLANK.match(char) else _escape(char)
        for char in json.dumps(to_jsonable(value, lenient=True), ensure_ascii=False)
    )


def label(name: str) -> str:
    """A key as it is if it is a plain word, and else quoted, so that it cannot pose as more."""
    return name if re.fullmatch(r"[\w:.-]+", name, re.ASCII) else literal(name)


def signature(arguments: Mapping[str, Any]) -> str:
    """A tool's arguments as in a call, cut to a preview."""
    pairs = (f"{label(k)}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
    return f"({preview(', '.join(pairs))})"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float, digits: int = 1) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.{digits}f} s"


def tokens(usage: Usage) -> str:
    """The tokens in and out together, with a tilde if they are an estimate."""
    total = usage.input_tokens + usage.output_tokens
    return "~" * usage.estimated + count(total, "token") if total else ""


def as_flags(**options: Any) -> list[str]:
    """Options as the words of a command. None and False leave one out, and a list repeats it."""
    words = []
    for option, value in options.items():
        flag = f"--{option.replace('_', '-')}"
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False:
                words += [flag] if each is True else [flag, str(each)]
    return words


def command(*words: str) -> str:
    """A `retinue` command, quoted for this system's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["retinue", *words])


def _escape(char: str) -> str:
    return r"\u007f" if char == "\x7f" else json.dumps(char)[1:-1]
