"""Taking a text that a filter replaced or blocked out of records, messages and state."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from retinue.kernel.journal.records import Amended, Called, Done, RunStart, Write, ancestors
from retinue.kernel.journal.results import stored_reply
from retinue.kernel.journal.run_log import WITHHELD, RunLog
from retinue.kernel.types.jsonable import as_text, fix_surrogates, to_jsonable
from retinue.kernel.types.messages import Message, Reply

V = TypeVar("V")

MIN_QUOTED = 12  # Characters. A shorter text inside another is likely to be there by chance.
# The fields that hold what was said. The others name things, and must stay as they are.
CONTENT = {
    *("arguments", "call", "changes", "failure", "instruction", "message", "messages", "output"),
    *("pending", "prompt", "result", "text", "tool_calls", "writes"),
}


class Retraction(Struct, kw_only=True):
    """`texts` maps what was said, by a user or else by agents, to what stands in its place.

    `drafts` are messages and replies that go altogether. A text that is `erased` also leaves
    state, tool calls, results and stored requests. With `everything`, every message is a draft.
    """

    texts: dict[str, str]
    by_user: bool = False
    drafts: Collection[str] = ()
    output_keys: Collection[str] = ()
    erased: bool = True
    everything: bool = False
    drops_media: bool = False

    def apply(self, value: V) -> V:
        """`value` without the texts, or `value` itself if it has none of them."""
        found: V = self._without(value)
        return found

    def in_state(self, key: str, value: Any) -> Any:
        if type(value) is str and key in self.output_keys and not self.by_user:
            return self._whole(value)
        return self._without(value)

    def _without(self, value: Any) -> Any:
        if type(value) is Write:
            kept = self.in_state(value.key, value.value)
            return value if kept is value.value else value._replace(value=kept)
        if isinstance(value, Struct):
            return self._in_fields(value)
        if not self.erased and not isinstance(value, tuple):
            return value
        if isinstance(value, str):
            return self._in_text(value)
        if isinstance(value, dict):
            kept = self._in_items(values := list(value.values()))
            return self._as_output(value) if kept is values else dict(zip(value, kept, strict=True))
        if isinstance(value, list | tuple):
            kept = self._in_items(value)
            return self._as_output(value) if kept is value and isinstance(value, list) else kept
        return value

    def _in_items(self, items: Any) -> Any:
        kept = [self._without(item) for item in items]
        if all(new is old for new, old in zip(kept, items, strict=True)):
            return items
        return tuple(kept) if isinstance(items, tuple) else kept

    def _in_fields(self, value: Struct) -> Struct:
        names = CONTENT.intersection(value.__struct_fields__)
        fields = {name: self._without(getattr(value, name)) for name in names}
        if isinstance(value, Message):
            fields |= self._in_message(value, fields["text"])
        elif isinstance(value, Reply) and (text := self._said(value.text)) != value.text:
            fields |= {"text": text, "output": None}
        elif isinstance(value, RunStart | Called) and value.message is not None:
            if self.everything or (self.by_user and value.message in self.texts):
                fields["message"] = self.texts.get(value.message, "")
                if self.drops_media and isinstance(value, RunStart):
                    fields["media"] = ()
        elif isinstance(value, Done) and fields["result"] is not value.result:
            fields["types"] = None
        changed = {name: new for name, new in fields.items() if new is not getattr(value, name)}
        return structs.replace(value, **changed) if changed else value

    def _in_message(self, message: Message, text: str) -> dict[str, Any]:
        if message.role == "assistant":
            text = self._said(message.text)
        elif self.everything:
            text = ""
        elif message.role == "user" and message.text in self.texts:
            if not self.by_user:  # An agent may repeat the user, whose words are not in question.
                return {"text": message.text}
            text = self.texts[message.text]
            return {"text": text, "media": ()} if self.drops_media else {"text": text}
        # A provider's own data, such as reasoning, may repeat the text.
        return {"text": text, "opaque": None} if text != message.text else {}

    def _said(self, text: str) -> str:
        if self.everything or text in self.drafts:
            return ""
        return self._without(text) if self.by_user else self._whole(text)

    def _whole(self, text: str) -> str:
        return self.texts[text] if text in self.texts else self._without(text)

    def _in_text(self, text: str) -> str:
        for old, new in self.texts.items():
            if len(old) >= MIN_QUOTED and old not in new:
                for quoted, kept in (old, new), (_in_json(old), _in_json(new)):
                    if quoted in text:
                        text = text.replace(quoted, kept)
        return text

    def _as_output(self, data: Any) -> Any:
        """Data whose JSON is one of the texts, as a typed output's is, goes with that text."""
        if not any(old[:1] in "[{" for old in self.texts):
            return data
        if (new := self.texts.get(as_text(to_jsonable(data)))) is None:
            return data
        kind: type[Any] = dict if isinstance(data, dict) else list
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(new, type=kind)
        return kind()


def amendments(
    log: RunLog, retraction: Retraction, under: str, checks_under: str | None
) -> Iterator[Amended]:
    """The amendments that apply `retraction` to the records below `under`.

    A guard's judge below `checks_under` may have quoted any part, so it loses all that it said.
    """
    checks = {key for key in log.checks if retraction.erased and checks_under in ancestors(key)}
    thorough = structs.replace(retraction, everything=True)
    reworded: set[str] = set()  # The calls whose message has changed.
    for index in range(len(log.records)):
        record = log.amended.get(index, log.records[index])
        key = getattr(record, "key", "") or getattr(record, "before", "")
        above = ancestors(key or getattr(record, "first", ""))
        if type(record) is Amended or (under and under not in above):
            continue
        if type(record) is Done and not record.failure:
            if record.operation.kind in ("call", "branch"):
                record = record.replace(result=stored_reply(record))
            elif key in log.checks and record.result in [*retraction.texts]:
                kept = record.replace(result=retraction.texts[record.result])
                yield Amended(index, kept, retraction.erased)
                continue
        amended = (retraction if checks.isdisjoint(above) else thorough).apply(record)
        if type(record) is Called and amended != record:
            reworded.add(key)
        if key in reworded or not checks.isdisjoint(above):
            amended = _without_digest(log, amended) if retraction.erased else amended
        if amended != record and (retraction.erased or type(record) is Done):
            yield Amended(index, amended, retraction.erased)


def _without_digest(log: RunLog, record: Any) -> Any:
    """A digest of erased arguments would let anyone test guesses. `Frame.child` does without it."""
    operation = getattr(record, "operation", None)
    if operation and log.checks and (record.key in log.done or record.key in log.called):
        return record.replace(operation=operation.replace(digest=""))
    return record


def unjudged(log: RunLog) -> Iterator[Amended]:
    """For a run that is being closed: erase what was said under a guard that gave no verdict."""
    if not log.admitted and log.start.message != WITHHELD:
        message = Retraction(texts={log.start.message: WITHHELD}, by_user=True, drops_media=True)
        yield from amendments(log, message, "", "0")
    for guarded, called in log.called.items():
        if not called.guarded or log.is_closed(guarded):
            continue
        below = [done for key, done in log.done.items() if guarded in ancestors(key)]
        said = {text for done in below if _is_heard(log, done, guarded) for text in _said_in(done)}
        if said := said - {""}:
            texts = dict.fromkeys(sorted(said, key=len, reverse=True), "")
            # A tool or step may have written a short text that an agent said only by chance.
            calls = (done for done in below if done.operation.kind == "call")
            written = {c.key for done in calls for c in done.changes if type(c) is Write}
            retraction = Retraction(texts=texts, drafts=said, output_keys=written)
            yield from amendments(log, retraction, guarded, guarded)


def _is_heard(log: RunLog, done: Done, listener: str) -> bool:
    """Whether `done` spoke in the conversation of the agent at `listener`, which is above it."""
    above = ancestors(done.key)
    between = [log.called.get(key) for key in above[: above.index(listener)]]
    is_private = done.private or any(called and called.private for called in between)
    return not (is_private or done.failure or log.is_checking(done.key))


def _said_in(done: Done) -> list[str]:
    messages = [change for change in done.changes if type(change) is Message]
    texts = [message.text for message in messages if message.role == "assistant"]
    return texts + forms_of(stored_reply(done)) if done.operation.kind == "call" else texts


def forms_of(reply: Reply) -> list[str]:
    """The texts that stand for `reply`. A typed output's JSON may differ from the model's own."""
    if type(reply.output) is str or reply.output is None:
        return [fix_surrogates(reply.text)]
    return [as_text(to_jsonable(reply.output, lenient=True)), fix_surrogates(reply.text)]


def survives(old: str, new: str) -> bool:
    """Whether `new` only adds to `old` or changes its case, so that nothing is hidden."""
    return old.strip().casefold() in new.casefold()


def drafts_of(said: Iterable[str], olds: Iterable[str], new: str) -> set[str]:
    """Those of the texts `said` that have a word which was taken out of `olds` to make `new`."""
    removed = set().union(*map(_words, olds)) - _words(new)
    return {text for text in said if text != new and not removed.isdisjoint(_words(text))}


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.casefold()))


def _in_json(text: str) -> str:
    return msgspec.json.encode(text).decode()[1:-1]
