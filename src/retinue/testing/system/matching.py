"""When a text, a name or an argument in a test counts as the one that the system gave."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

import msgspec

from retinue.kernel import as_text, to_jsonable

NEAR = 0.7  # "billing" is that like "billing_agent", and "writer" is less like "editor".
_SPACES = re.compile(r"[^\S\n\r\t]")
# Scripts in which no space marks the start of a word, as their characters' names begin.
_UNSPACED = (
    *("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH", "IDEOGRAPHIC", "BOPOMOFO", "YI"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI", "JAVANESE", "BALINESE"),
)


def folded(text: str) -> str:
    """`text` in one case and one composition, with a plain space for every kind of space."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", text.casefold()))


def holds(text: str, expected: str) -> bool:
    """Whether `expected` is in `text` from the start of a word, with its numbers whole."""
    text, expected = folded(text), folded(expected)
    pattern = re.escape(expected)
    if expected[:1].isdecimal():
        pattern = rf"(?<!\d)(?<!\d[.,]){pattern}"
    if expected[-1:].isdecimal():
        pattern = rf"{pattern}(?!\d|,\d|\.\d*[1-9])" if "." not in expected else rf"{pattern}(?!\d)"
    starts_word = _is_letter(expected[:1])
    return any(
        not (starts_word and _is_letter(text[found.start() - 1 : found.start()]))
        for found in re.finditer(f"(?={pattern})", text)
    )


def _is_letter(char: str) -> bool:
    """Whether `char` is part of a word, in a script that puts spaces between words."""
    is_part = bool(char) and unicodedata.category(char)[0] in "LM"
    return is_part and not unicodedata.name(char, "").startswith((*_UNSPACED, "VARIATION"))


def missing(markers: Sequence[str], output: Any) -> list[str]:
    """The markers that no value in `output` holds. Keys do not count."""
    texts = list(_values(output))
    return [marker for marker in markers if not any(holds(text, marker) for text in texts)]


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(msgspec.DecodeError, RecursionError):  # Data that was said as JSON.
            value = msgspec.json.decode(value)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif value is not None:
        yield as_text(value)


def has_arguments(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether a call's arguments, in their JSON form, include the `wanted` ones."""
    return all(name in given and _is(given[name], value) for name, value in wanted.items())


def _is(given: Any, wanted: Any) -> bool:
    """A number counts by its value, since a decimal's JSON is text, and a model may quote one."""
    if type(wanted) in (int, float, Decimal) and type(given) in (int, float, str):
        with suppress(ArithmeticError):
            return Decimal(str(given)) == Decimal(str(wanted))
    if isinstance(wanted, list | tuple) and isinstance(given, list):
        return len(given) == len(wanted) and all(map(_is, given, wanted))
    if isinstance(wanted, dict) and isinstance(given, dict) and given.keys() == wanted.keys():
        return has_arguments(given, wanted)
    return bool(given == to_jsonable(wanted, lenient=True))


def near_miss(name: str, among: Collection[str], known: Collection[str]) -> str | None:
    """The one of `among` that `name` looks like a slip for, unless `name` is itself `known`."""
    by_folded = {folded(other): other for other in among}
    near = [] if name in known else get_close_matches(folded(name), by_folded, 1, NEAR)
    return by_folded[near[0]] if near else None
