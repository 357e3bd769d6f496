"""The result of a finished verb, read from its record."""

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import msgspec

from retinue.kernel.journal.records import Done, key_order
from retinue.kernel.types.jsonable import copy_json
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Actions, Message, Reply, ToolResult
from retinue.kernel.types.value import Value


class StoredToolResult(Value, frozen=True, gc=False):
    """What the tool's message does not say already.

    `output` is kept if that message has only a part of it, or if it is to be the agent's reply.
    Otherwise the message's text is the output, or with `is_json`, its JSON.
    """

    output: Any = None
    is_json: bool = False
    is_error: bool = False
    malformed: bool = False
    actions: Actions | None = None
    details: dict[str, Any] = {}


def stored_reply(done: Done) -> Reply:
    """The reply of an agent or a branch. Its `output` is None where that is just the text."""
    return done.result if type(done.result) is Reply else msgspec.convert(done.result, Reply)


def last_message(done: Done) -> Message:
    """The answer of a model, or of a tool."""
    for change in reversed(done.changes):
        if type(change) is Message:
            return change
    raise LookupError(f"{done.operation} has no answer")


def media_in(finished: Iterable[Done]) -> tuple[Media, ...]:
    """The files that these verbs made, each once, in declared order."""
    made = [
        (key_order(done.key), change.media)
        for done in finished
        for change in done.changes
        if type(change) is Message and change.media and change.role != "user"
    ]
    made.sort(key=itemgetter(0))
    return tuple(dict.fromkeys([file for _, files in made for file in files]))


def stored_result(done: Done) -> StoredToolResult:
    stored = done.result
    return stored if type(stored) is StoredToolResult else msgspec.convert(stored, StoredToolResult)


def tool_result(done: Done) -> ToolResult:
    stored, text = stored_result(done), last_message(done).text
    if stored.is_json:
        output = msgspec.json.decode(text)
    elif stored.output is not None or (stored.actions and stored.actions.skip_summarization):
        output = copy_json(stored.output)
    else:
        output = None if stored.is_error else text
    return ToolResult(
        text, output, stored.is_error, stored.malformed, stored.actions, stored.details
    )
