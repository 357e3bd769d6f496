"""The conversation that a client shows, set beside the one that its session has."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

import msgspec
from ag_ui import core as ui

from retinue.kernel import Journal, Message, RunStart
from retinue.server.agui.inputs import content, parse_messages, refusing_malformed
from retinue.server.conversations import as_history
from retinue.server.users import UserView

NOTHING_SHOWN = sha256().hexdigest()[:24]
# A client may resend text that a guard has masked. The secret is never stored, so that nobody can
# test guesses at such text against a stored digest.
_SECRET = os.urandom(32)


class MessageHead(msgspec.Struct, gc=False):
    id: Any = None
    role: Any = None


class ClientHistory:
    """A request's messages, of which only the `recent` ones are parsed and compared.

    Each run stores a digest of the messages that came before its own. While a client sends those
    same bytes, the session agrees with it up to that run. Only the process that made a digest can
    match it, and any other compares all the messages.
    """

    def __init__(self, sent: msgspec.Raw, journal: Journal) -> None:
        with refusing_malformed():
            self._raw = raw = msgspec.json.decode(sent, type=list[msgspec.Raw])
            heads = msgspec.json.decode(sent, type=list[MessageHead])
        self._stored, self._starts = journal.outcome()[1], journal.starts.copy()
        self._skipped = self._agreed = 0  # How many of the client's messages, and the session's.
        self._digest = sha256(_SECRET)
        self._skip_agreed([head.id for head in heads])
        self.is_corrected = False  # Whether the client shows a text that a guard has replaced.
        self.recent = parse_messages(raw, range(self._skipped, len(raw)))
        self._correct(self.recent[:-1])
        rules = [at for at, head in enumerate(heads) if head.role in ("system", "developer")]
        self.rules = [str(message.content) for message in parse_messages(raw, rules)]

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:24] if self._raw[1:] else NOTHING_SHOWN

    def whole(self) -> list[ui.Message]:
        self._correct(earlier := parse_messages(self._raw, range(self._skipped)))
        return earlier + self.recent

    def correct_last(self) -> None:
        """Take the last message for one that the session has had."""
        self._correct(self.recent[-1:])

    def align(
        self, view: UserView, shown: Sequence[Message]
    ) -> tuple[int | None, tuple[Message, ...]]:
        """The `keep` and `history` that leave the session with the `recent` messages, as `shown`.

        The last is the new message. Turns on which both agree stay as the session has them, with
        all that the client never saw. So do turns that came by another protocol.
        """
        *earlier, asked = as_history(shown)
        if not earlier:
            return self._agreed if self._skipped else self._asked_again(asked), ()
        theirs, ours = _turns(earlier, 0), _turns(self._stored, self._agreed)
        if not self._skipped:  # A client may show only the end of the conversation.
            agreeing = (n for n, (_, turn) in enumerate(ours) if _agrees(view, turn, theirs[0][1]))
            del ours[: next(agreeing, 0)]
        keep, matched, checked = None, 0, self._checked_turns()
        for at, turn in ours:
            places = (n for n in (matched, checked.get(at, -1)) if matched <= n < len(theirs))
            if same := [n for n in places if _agrees(view, turn, theirs[n][1])]:
                matched = same[0] + 1
                continue
            is_from_elsewhere = at in self._starts and not _shown_with(self._starts[at])
            is_changed = matched < len(theirs) and _same_question(turn[0], theirs[matched][1][0])
            if is_changed or not is_from_elsewhere:
                keep = at
                break
        return keep, tuple(message for _, turn in theirs[matched:] for message in turn)

    def _checked_turns(self) -> dict[int, int]:
        """The client's number for each turn that an input guard checked, by its place in ours.

        The history that came with such a turn is stored inside its message, and not as turns.
        """
        said = [m for m in self.recent[:-1] if m.role in ("user", "assistant", "tool")]
        firsts = said[:1] + [message for message in said[1:] if message.role == "user"]
        numbers = {message.id: number for number, message in enumerate(firsts)}
        return {at: numbers.get(_id_of(s), -1) for at, s in self._starts.items() if s.held}

    def _skip_agreed(self, ids: list[Any]) -> None:
        """Skip to the latest run whose message the client shows, if all before it is unchanged."""
        places = {id: place for place, id in enumerate(ids) if place and type(id) is str}
        count = 0
        for at, start in reversed(self._starts.items()) if places else ():
            if _shown_with(start) and _id_of(start) in places:
                count = places[_id_of(start)]
                self._digest.update(b"".join(self._raw[:count]))
                if self.digest == _shown_with(start):
                    self._skipped, self._agreed = count, at
                break
        self._digest.update(b"".join(self._raw[count:-1]))

    def _asked_again(self, asked: Message) -> int | None:
        """The place of the turn that a lone message repeats or edits, if it does.

        A client that sends no history may give all messages one id, so it only repeats its last.
        """
        later = ""  # What the client showed with the message after the one at hand.
        for at, start in reversed(self._starts.items()):
            if start.caller and (shown := start.caller.shown):
                is_first = shown == NOTHING_SHOWN and start.caller.message_id == self.recent[-1].id
                if (
                    is_first
                    and later != NOTHING_SHOWN
                    and (later or _same_question(self._stored[at], asked))
                ):
                    return at
                later = shown
        return None

    def _correct(self, messages: Sequence[ui.Message]) -> None:
        """Give each message that a guard has checked the text that the guard let through."""
        checked: dict[str, list[str]] = {}
        for at in [at for at, start in self._starts.items() if start.held] if messages else ():
            checked.setdefault(_id_of(self._starts[at]), []).append(self._stored[at].text)
        for message in messages:
            texts = checked.get(message.id)
            if texts and message.role == "user" and not is_admitted(content(message)[0], texts):
                message.content, self.is_corrected = texts[-1], True


def is_admitted(text: str, stored: Iterable[str]) -> bool:
    """Whether `text` is among `stored`. Under an input guard, history and context precede it."""
    return any(each == text or each.endswith(f"\n\n{text}") for each in stored)


def _shown_with(start: RunStart) -> str:
    return start.caller.shown if start.caller else ""


def _id_of(start: RunStart) -> str:
    return start.caller.message_id if start.caller else ""


def _turns(messages: Sequence[Message], first: int) -> list[tuple[int, list[Message]]]:
    """Each message of the user's with what follows it, and its index, from `first` on."""
    turns: list[tuple[int, list[Message]]] = []
    for at, message in enumerate(messages[first:], first):
        if not turns or (message.role == "user" and not (message.agent or message.steers)):
            turns.append((at, []))
        turns[-1][1].append(message)
    return turns


def _same_question(ours: Message, theirs: Message) -> bool:
    return ours.role == theirs.role and is_admitted(theirs.text, [ours.text])


def _agrees(view: UserView, ours: list[Message], theirs: list[Message]) -> bool:
    if not _same_question(ours[0], theirs[0]):
        return False
    if {m.call_id for m in theirs if m.call_id} - {m.call_id for m in ours}:
        return False
    said = [m.text for m in view.messages(ours) if m.role == "assistant" and m.text]
    heard = [m.text for m in theirs if m.role == "assistant" and m.text]
    if said and not heard:
        return False
    if ours[-1].role != "assistant":  # A run that failed may have streamed text and not stored it.
        del heard[len(said) : len(said) + 1]
    return all(any(text.startswith(part) for text in said) for part in heard)
