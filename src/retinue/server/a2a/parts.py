"""What a message's parts mean: a new turn, or decisions on a task that waits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from a2a.types import Message
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict

from retinue.agents.remote.progress import whole
from retinue.kernel import Answer, Decision, Media, Pending, UsageError, as_text
from retinue.server.plain_answers import decision_in


def read_content(message: Message) -> tuple[str, list[Media]]:
    """The message as text, with its files."""
    texts, media = [], []
    for part in message.parts:
        kind = part.WhichOneof("content")
        if kind == "text":
            texts.append(part.text)
        elif kind == "data":
            texts.append(as_text(whole(MessageToDict(part.data))))
        elif kind == "raw" and part.media_type.startswith(("text/", "application/json")):
            texts.append(part.raw.decode(errors="replace"))
        elif kind == "raw":
            try:
                media.append(Media.from_bytes(part.raw, part.filename, part.media_type))
            except UsageError as error:
                raise ContentTypeNotSupportedError(error.message) from None
        elif kind == "url":
            raise ContentTypeNotSupportedError("This agent fetches no URL. Send the file's bytes.")
        else:
            raise InvalidParamsError("A part is empty. Give it text, data or raw.")
    return "\n".join(texts), media


def read_decisions(message: Message, pending: Sequence[Pending]) -> dict[str, Decision]:
    """What the message decides. If that is not plain it decides nothing, and is asked again."""
    text, media = read_content(message)
    if media:
        raise ContentTypeNotSupportedError("An answer takes no file. Send text or data.")
    data: list[Any] = [whole(MessageToDict(p.data)) for p in message.parts if p.HasField("data")]
    if named := [item["decisions"] for item in data if type(item) is dict and "decisions" in item]:
        try:
            found = msgspec.convert(named, list[dict[str, Decision]])
        except msgspec.ValidationError as error:
            raise InvalidParamsError(
                f'The decisions do not fit: {error}. Give {{PENDING_ID: {{"type": "allow"}}}}.'
            ) from None
        return {id: decision for each in found for id, decision in each.items()}
    first = pending[0]
    if first.kind == "question" and data and len(message.parts) == 1:
        return {first.id: Answer(data[0])}
    decision = decision_in(text, first)
    return {} if decision is None else {first.id: decision}
