"""The terms by which a conversation is found, in any script.

A term is a word with its case and accents removed. In a script that puts no spaces between words,
each character is a term, and so is each pair of neighbours. No term holds a space or an ASCII sign,
so a store can use terms as they are.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import add

from msgspec import Struct

from retinue.kernel import Message, UsageError

MAX_TERM = 64  # A longer word is known by its start.
MAX_TEXT = 100_000  # The characters of one message that are indexed.
MAX_QUERY = 500

_ASCII_SIGNS = bytes(code for code in range(128) if not chr(code).isalnum())
_SIGNS_TO_SPACES = bytes.maketrans(_ASCII_SIGNS, b" " * len(_ASCII_SIGNS))
# The next two patterns are compiled at first use, as they would slow every import.
# Accents, the vowel points of Hebrew and Arabic, tatweel, and variation selectors.
_OPTIONAL = (
    "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u065f\u0670\ufe00-\ufe0f]"
)
# Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Balinese, Javanese, kana, Han, Yi and Hangul.
_UNSPACED = (
    "([\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\u3005-\ua4cf"
    "\ua980-\uaadf\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff]+)"
)


def spoken(messages: Iterable[Message]) -> list[Message]:
    """What the user and the agents said to each other, all of which an end user may see."""
    return [message for message in messages if message.text and _is_spoken(message)]


def _is_spoken(message: Message) -> bool:
    if message.role == "user":  # A note for one agent and a task's result have this role too.
        return not (message.agent or message.task_id)
    return message.role == "assistant" and not message.is_error


def terms_in(messages: Iterable[Message]) -> set[str]:
    return _terms(" ".join([message.text[:MAX_TEXT] for message in spoken(messages)]))


class LazyTerms(Struct, gc=False):
    """The terms in `messages`, found when first needed. A memory store may never be searched."""

    messages: tuple[Message, ...]
    _found: set[str] | None = None

    def _terms(self) -> set[str]:
        if self._found is None:
            self._found = terms_in(self.messages)
        return self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms())

    def __len__(self) -> int:
        return len(self._terms())

    def __contains__(self, term: object) -> bool:
        return term in self._terms()


def query_terms(query: str) -> set[str]:
    if not isinstance(query, str) or len(query) > MAX_QUERY:
        raise UsageError(
            f"{query!r:.80} cannot be a query. Give some words, in at most {MAX_QUERY} characters."
        )
    return _terms(query)


def _terms(text: str) -> set[str]:
    if text.isascii():
        words = text.lower().encode().translate(_SIGNS_TO_SPACES).decode().split()
        return {word[:MAX_TERM] for word in words}
    found: set[str] = set()
    plain = unicodedata.normalize("NFC", "".join(map(_plain, text)))
    for number, part in enumerate(re.split(_UNSPACED, plain)):
        if number % 2:
            found.update(part, map(add, part, part[1:]))
        else:
            found.update(word[:MAX_TERM] for word in part.split())
    return found


@lru_cache(maxsize=16_384)
def _plain(character: str) -> str:
    """A character as it is compared: a space if it parts words, and an emoji as a word."""
    kind = unicodedata.category(character)
    if kind == "So":
        return f" {character} "
    if kind == "Cf" and character != "\N{ZERO WIDTH SPACE}":
        return ""
    if kind[0] not in "LMN":
        return " "
    folded = unicodedata.normalize("NFKD", character).casefold()
    folded = re.sub(_OPTIONAL, "", folded).replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
    return "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in folded)
