"""A conversation in Chat Completions form, as the records of a session."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from retinue.kernel import (
    IMPORTED,
    Called,
    Done,
    Invoked,
    Media,
    Message,
    ModelRequest,
    Operation,
    Record,
    Reply,
    Requests,
    RunLog,
    RunStart,
    RunStop,
    StateError,
    ToolCall,
    Usage,
    UsageError,
    Value,
    as_text,
    count_events,
    digest,
    now,
    to_jsonable,
)


class ChatFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatCall(msgspec.Struct):
    function: ChatFunction
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: str
    content: Any = None
    refusal: str | None = None
    tool_calls: list[ChatCall] | None = None
    function_call: ChatFunction | None = None
    tool_call_id: str | None = None


class ChatLine(Value, frozen=True):
    """One line of a file of conversations. With no `id`, it goes by a digest of its messages."""

    messages: list[Any]
    id: str | int = ""


def conversations_in(text: str) -> list[ChatLine]:
    """The conversations in JSON lines, all checked. There are none if the text is an export."""
    found: dict[str, ChatLine] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if not found and '"messages"' not in (line if '"retinue"' in line else text):
            break
        try:
            data = json.loads(line)
            if not found and "retinue" in data and "checksum" in data:
                break
            read = msgspec.convert(data, ChatLine)
            records_of(read.messages, "")
            id = str(read.id) or digest(to_jsonable(read.messages))
            if id in found or not id.isprintable():
                raise ValueError(f"its id {id!r:.80} is an earlier line's, or is not printable")
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"Line {number} is no conversation: {str(error).rstrip('.')}. "
                'Each line must be {"id": ..., "messages": [...]}.'
            ) from None
        found[id] = read.replace(id=id)
    return list(found.values())


def records_of(messages: Sequence[Mapping[str, Any]], salt: str) -> list[Record]:
    """A finished run for each of the user's messages. `salt` makes the runs this session's own."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise UsageError(f"messages must be a list, not {type(messages).__name__}.")
    transcript = Transcript(salt)
    for number, message in enumerate(messages, 1):
        try:
            transcript.add(msgspec.convert(to_jsonable(message), ChatMessage))
        except (ValueError, StateError) as error:
            raise UsageError(
                f"Message {number} cannot be imported: {str(error).rstrip('.')}. "
                "Give messages as the Chat Completions API takes them."
            ) from None
    if not transcript.turns:
        raise UsageError("The conversation has no message of a user or an assistant to import.")
    return list(transcript.records())


class Transcript:
    """Messages by the turn, each with the instruction that held when it was said."""

    def __init__(self, salt: str) -> None:
        self.salt = salt
        self.turns: list[list[tuple[Message, str]]] = []
        self._instruction = ""
        self._calls = 0
        self._open: list[tuple[str | None, str]] = []  # Unanswered calls: their id, and ours.

    def add(self, given: ChatMessage) -> None:
        text, media = _content(given.content if given.content is not None else given.refusal)
        if given.role in ("system", "developer"):
            self._instruction = "\n\n".join(filter(None, [self._instruction, text]))
        elif given.role == "user":
            self.turns.append([(Message("user", text, media=media), "")])
        elif given.role == "assistant":
            self._add_answer(text, given)
        elif given.role in ("tool", "function"):
            # Providers reuse ids, so a result belongs to the latest answer that made calls.
            call = next((c for c in self._open if given.tool_call_id in (None, c[0])), None)
            if call is None:
                raise ValueError(f"no call awaits a result with the id {given.tool_call_id!r:.80}")
            self._open.remove(call)
            result = Message("tool", text, IMPORTED, call_id=call[1], media=media)
            next(t for t in reversed(self.turns) if t[1:]).append((result, ""))
        else:
            raise ValueError(f"{given.role!r:.40} is no role")

    def _add_answer(self, text: str, given: ChatMessage) -> None:
        if not self.turns:  # A greeting answers an empty message.
            self.turns.append([(Message("user"), "")])
        turn, calls = self.turns[-1], []
        if turn[-1][0].role == "assistant" and not turn[-1][0].tool_calls:
            text = "\n\n".join(filter(None, [turn.pop()[0].text, text]))
        single = [ChatCall(given.function_call)] if given.function_call else []
        self._open = []
        for call in given.tool_calls or single:
            self._calls += 1
            calls.append(_tool_call(call.function, f"i{self._calls:08}"))
            self._open.append((call.id, calls[-1].id))
        turn.append((Message("assistant", text, IMPORTED, tuple(calls)), self._instruction))

    def records(self) -> Iterator[Record]:
        history: list[Message] = []
        requests, events, time = Requests(), 0, now()
        agent = Operation("call", IMPORTED)
        for number, ((asked, _), *steps) in enumerate(self.turns, 1):
            start = RunStart(f"turn-{number}", asked.text, time, None, [], asked.media, IMPORTED)
            run = RunLog.of(start.replace(salt=self.salt, seq=events))
            run.add(Called("0", agent))
            history.append(asked)
            requests.by_call.clear()
            calls: dict[str, ToolCall] = {}
            for index, (message, instruction) in enumerate(steps):
                key = f"0.{index}"
                if message.role == "assistant":
                    request = ModelRequest(instruction=instruction, messages=history)
                    asking = requests.shorten(key, IMPORTED, "", request, Usage(), False)
                    requests.add(asking)
                    run.add(asking)
                    run.add(Done(key, Operation("model"), None, (message,)))
                    calls |= {call.id: call for call in message.tool_calls}
                else:
                    call = calls[message.call_id]
                    operation = Operation("tool", call.name, digest(call.arguments))
                    run.add(Invoked(key, operation, call))
                    run.add(Done(key, operation, {}, (message,)))
                history.append(message)
            last = history[-1]
            reply = Reply(last.text if last.role == "assistant" else "", agent=IMPORTED)
            run.add(Done("0", agent, reply, tuple(range(len(steps)))))
            run.add(RunStop("ok", 0, [0], time=time))
            events = count_events(run)
            yield from run.records


def _tool_call(function: ChatFunction, id: str) -> ToolCall:
    given = function.arguments or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(given) if isinstance(given, str) else given
        if isinstance(arguments, dict):
            return ToolCall(function.name, to_jsonable(arguments), id)
    return ToolCall(function.name, {}, id, raw=as_text(given))


def _content(content: Any) -> tuple[str, tuple[Media, ...]]:
    """The text and the files of a message. A file that is only linked to is never fetched."""
    if not (isinstance(content, list) and all(type(p) is dict and "type" in p for p in content)):
        return "" if content is None else as_text(content), ()
    texts, media = [], []
    for part in content:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}}:
                if url.startswith("data:"):
                    media.append(Media.from_bytes(base64.b64decode(url.partition(",")[2])))
                else:
                    texts.append(url)
            case _:
                raise ValueError(f"it has a part of type {part['type']!r:.40}, which is not read")
    return "\n".join(texts), tuple(media)
