"""Finding who a text mentions."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterable
from itertools import product

CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
MAX_MARKS = 4  # Of emphasis, on each side.
SIGN = re.compile(rf"_{{0,{MAX_MARKS}}}@(?P<emphasis>[*_~]{{0,{MAX_MARKS}}})")
ESCAPE = re.compile(r"\\{1,2}(?=[^\w\s]|_)")
WORD = re.compile(r"[^\W\d][\w-]{0,63}")
DOMAIN = re.compile(r"[\w-]{1,63}\.[^\W\d]")
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def fold(name: str) -> str:
    """What two spellings of one name have in common."""
    return unicodedata.normalize("NFKC", name).casefold()


def mentions(text: str, names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The `names` that follow an @, each once and in order, and the other words that do.

    The longest name wins, and Markdown's emphasis and escapes are read through. An @ in code, in
    an e-mail address or in a URL mentions nobody.
    """
    folded = sorted(((_plain(fold(name)), name) for name in names), key=lambda pair: -len(pair[0]))
    reach = max((len(key) for key, _ in folded), default=0) + 2 * MAX_MARKS
    text = _plain(CODE.sub(" ", unicodedata.normalize("NFKC", text)))
    known: dict[str, None] = {}
    unknown: dict[str, None] = {}
    end = 0
    for sign in SIGN.finditer(text):
        before = text[sign.start() - 1 : sign.start()]
        in_address = before.isalnum() and DOMAIN.match(text, sign.end())
        joined = _spaced_word(before) and sign.start() > end  # But "@a@b" mentions both.
        if in_address or joined or before == "/":
            continue
        # A name may itself begin with a mark, so emphasis after the @ is skipped only if need be.
        starts = dict.fromkeys((sign.start("emphasis"), sign.end()))
        for start, (key, name) in product(starts, folded):
            rest = text[start : start + reach].casefold()
            if rest.startswith(key) and _ends(key[-1], rest[len(key) :]):
                known[name], end = None, start + len(key)
                break
        else:
            if word := WORD.match(text, sign.end()):
                unknown[word[0].rstrip("-_")] = None
    return list(known), list(unknown)


def _plain(text: str) -> str:
    """`text` without Markdown's escapes, and with one space for each run of white space."""
    return " ".join(ESCAPE.sub("", html.unescape(text)).split())


def _ends(last: str, rest: str) -> bool:
    """Whether a name that ends in `last` is whole when `rest` follows it.

    Underscores close an emphasis, unless the word goes on after them.
    """
    if _unspaced(last) and not rest.startswith("_"):
        return True
    return not _spaced_word(rest.lstrip("_").removeprefix("-")[:1])


def _spaced_word(character: str) -> bool:
    """Whether it is part of a word, in a script that puts spaces between words."""
    if not character or _unspaced(character):
        return False
    return character.isalnum() or character == "_" or unicodedata.category(character)[0] == "M"


def _unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(UNSPACED)
