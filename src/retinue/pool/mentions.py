"""Finding who a text mentions."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
WORD = re.compile(r"[^\W\d][\w-]{0,63}")
DOMAIN = re.compile(r"[\w-]{1,63}\.[^\W\d]")
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def fold(name: str) -> str:
    """What two spellings of one name have in common."""
    return unicodedata.normalize("NFKC", name).casefold()


def mentions(text: str, names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The `names` that follow an @, each once, and the other words that do.

    An @ in code, in an e-mail address or in a URL mentions nobody.
    """
    folded = sorted(((fold(name), name) for name in names), key=lambda pair: -len(pair[0]))
    reach = max((len(key) for key, _ in folded), default=0) + 2
    text = CODE.sub(" ", unicodedata.normalize("NFKC", text))
    known: dict[str, None] = {}
    unknown: dict[str, None] = {}
    end = 0
    for sign in re.finditer("@", text):
        start, before = sign.end(), text[sign.start() - 1 : sign.start()]
        in_address = before.isalnum() and DOMAIN.match(text, start)
        joined = _spaced_word(before) and sign.start() != end  # But "@a@b" mentions both.
        if in_address or joined or before == "/":
            continue
        rest = text[start : start + reach].casefold()
        for key, name in folded:
            if rest.startswith(key) and _ends(key[-1], rest[len(key) :]):
                known[name], end = None, start + len(key)
                break
        else:
            if word := WORD.match(text, start):
                unknown[word[0].rstrip("-")] = None
    return list(known), list(unknown)


def _ends(last: str, rest: str) -> bool:
    """Whether a name that ends in `last` is whole when `rest` follows it."""
    return _unspaced(last) or not _spaced_word(rest.removeprefix("-")[:1])


def _spaced_word(character: str) -> bool:
    """Whether it is part of a word, in a script that puts spaces between words."""
    if not character or _unspaced(character):
        return False
    return character.isalnum() or character == "_" or unicodedata.category(character)[0] == "M"


def _unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(UNSPACED)
