"""Rows of format 1, read as today's records. No other file knows how that format differs.

Its rows can be decoded only in order. "@n" is the nth fact to be completed in the session, and
[key, added, 0] is a write that adds to the list or dict last written under that key.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from retinue.kernel.journal.projection import EventProjector
from retinue.kernel.journal.records import (
    Asked,
    Attempt,
    Done,
    Invoked,
    Operation,
    Record,
    RunStart,
)
from retinue.kernel.types import errors
from retinue.kernel.types.jsonable import digest
from retinue.kernel.types.messages import Message, ToolCall

MIN_SHARED = 24
# Format 1 kept an error's class name and its text, and no code.
CODES = {
    name: getattr(errors, name).code
    for name in ("Denied", "ModelError", "ContextOverflow", "ToolError", "UsageError", "StateError")
}
SHUTDOWN = "The server shut down. It resumes this run when it starts again."
FAILED = re.compile(r"([^:]+?) failed with (\w+)(?:: (.*))?", re.DOTALL)
UNKNOWN = re.compile(
    r"(?:There is no (tool|agent|sub-agent|member|template)|You cannot transfer to)"
    r""" ('(?:[^'\\]|\\['\\])*'|"[^"\\]*").*(?:Choose from: |There are none to choose from)"""
)
LIMIT = re.compile(r"The run reached its limit of (\w+)=")


class Format1Decoder:
    """`rows` are those of the session, if it may be asked for one out of order."""

    def __init__(self, rows: Sequence[bytes]) -> None:
        self._rows = rows
        self._decoded: list[list[Record]] = []
        self._facts: list[Any] = []
        self._written: dict[str, Any] = {}
        self._models: dict[str, str] = {}  # By agent.
        self._calls: dict[Operation, ToolCall] = {}  # The latest that models made in this run.
        self._calls_by_id: dict[str, ToolCall] = {}
        self._invoked: set[str] = set()
        self._time = self._seconds = 0.0  # When the run last began or stopped, and its seconds.
        self._projector = EventProjector()

    def decode(self, row: bytes, number: int) -> list[Record]:
        while len(self._decoded) <= number:
            ahead = len(self._decoded)
            self._decoded.append(self._next(row if ahead == number else self._rows[ahead]))
        return self._decoded[number]

    def _next(self, row: bytes) -> list[Record]:
        data = dict(self._unpack(msgspec.json.decode(row)))
        for field in ("shared", "writes", "effects"):
            data[field] = [*map(self._whole_write, data.get(field, ()))]
        data["changes"] = data.pop("effects")
        self._upgrade(data)
        record = msgspec.convert(data, Record)
        if isinstance(record, RunStart):
            self._projector.close()
            record = record.replace(seq=self._projector.seq)
            self._calls, self._calls_by_id, self._invoked = {}, {}, set()
        records = [*self._implied(record), self._as_attempt(record)]
        for each in records:
            self._projector.add(each)
        return records

    def _unpack(self, value: Any) -> Any:
        if type(value) is dict:
            value = {key: self._unpack(item) for key, item in value.items()}
        elif type(value) is list:
            value = [self._unpack(item) for item in value]
        elif type(value) is str and value[:1] == "@":
            value = value[1:]
            if value[:1] != "@":
                return self._facts[int(value)]
        is_text = type(value) is str and len(value) >= MIN_SHARED
        if is_text or (type(value) is dict and "role" in value):
            self._facts.append(value)
        return value

    def _whole_write(self, change: Any) -> Any:
        if not (isinstance(change, list) and change[2] in ("set", 0)):
            return change
        key, value, how = change
        if how == 0:
            old = self._written[key]
            value = old + value if isinstance(old, list) else old | value
        self._written[key] = value
        return [key, value, "set"]

    def _upgrade(self, data: dict[str, Any]) -> None:
        """Add the fields that format 1 left to be worked out."""
        if "what" in data:
            data["operation"] = _operation(data.pop("what"), data.get("private", False))
        kind = data.get("operation", [""])[0]
        if failure := data.get("failure"):
            data["failure"] = failure | _code(failure["type_name"]) | _unknown(failure["message"])
        elif kind == "tool" and data.get("result", {}).get("is_error"):
            answer = [change for change in data["changes"] if isinstance(change, dict)][-1]
            data["result"] = data["result"] | _unknown(answer.get("text", ""))
        elif kind == "branch" and data.get("result", {}).get("error"):
            reason = data["result"]["text"]
            data["changes"] = [
                each | {"is_error": True}
                if type(each) is dict and each.get("text") == reason
                else each
                for each in data["changes"]
            ]
        match data["is"]:
            case "run":
                self._time, self._seconds = data["time"], 0.0
            case "resume":
                self._time = data["time"]
            case "stop":
                self._time += data["seconds"] - self._seconds
                self._seconds, data["time"] = data["seconds"], round(self._time, 3)
                data["failure"] = _stop_failure(data["status"], data.get("error", ""))
            case "request":
                model = data.get("model") or self._models.get(data["agent"], "")
                data["model"] = self._models[data["agent"]] = model
            case "attempt":
                data["time"] = self._time
            case "ask":
                asked = data["pending"]
                warning = asked["prompt"].partition("? ")[2] if asked["kind"] == "approval" else ""
                data["pending"] = asked | {"created_at": self._time, "warning": warning}
                data["as_given"] = True

    def _implied(self, record: Record) -> list[Record]:
        """The start of a tool call, which had no record of its own."""
        if not isinstance(record, Attempt | Asked | Done):
            return []
        changes = record.changes if isinstance(record, Done) else ()
        messages = [change for change in changes if isinstance(change, Message)]
        for made in (call for message in messages for call in message.tool_calls):
            self._calls[Operation("tool", made.name, digest(made.arguments))] = made
            self._calls_by_id[made.id] = made
        if record.operation.kind != "tool" or record.key in self._invoked:
            return []
        call = self._calls_by_id.get(messages[-1].call_id) if messages else None
        call = call or self._calls.get(record.operation) or ToolCall(record.operation.name)
        self._invoked.add(record.key)
        return [Invoked(record.key, record.operation, call)]

    def _as_attempt(self, record: Record) -> Record:
        """A doubt about a filter's second pass was a question, and is an inherited attempt."""
        if not (isinstance(record, Asked) and record.pending.kind == "in_doubt"):
            return record
        asked = record.pending
        return Attempt(
            record.key,
            record.operation,
            asked.path,
            asked.tool or "",
            asked.arguments,
            time=self._time,
            inherited=True,
        )


def _operation(what: str, private: bool) -> list[str]:
    kind, _, name = what.partition(" ")
    if kind in ("model", "timeout"):
        return [kind]
    if kind == "branch" or (kind == "call" and not private):
        return [kind, name]
    name, _, arguments = f" {name}".rpartition(" #")
    return [kind, name[1:], arguments]


def _code(type_name: str) -> dict[str, str]:
    return {"code": CODES[type_name]} if type_name in CODES else {}


def _unknown(error: str) -> dict[str, Any]:
    """The details of an error which says that no agent or tool has some name."""
    if not (found := UNKNOWN.match(error)):
        return {}
    detail = "unknown_tool" if found[1] == "tool" else "unknown_agent"
    return {"details": {detail: ast.literal_eval(found[2])}}


def _stop_failure(status: str, text: str) -> dict[str, Any] | None:
    if status in ("ok", "paused"):
        return None
    if status == "failed" and (found := FAILED.fullmatch(text)):
        path, type_name, message = found.groups("")
        return {"type_name": type_name, "message": message, "path": path.split(" > ")} | _code(
            type_name
        )
    kind: type[errors.RetinueError] = errors.RunCancelled
    code, details = "shutdown" if text == SHUTDOWN else status, {}
    if status == "failed":
        found = LIMIT.search(text)
        kind = errors.LimitExceeded if found else errors.RetinueError
        code, details = kind.code, {"limit": found[1]} if found else {}
    facts = {"code": code, "details": details, "aborted": True}
    return {"type_name": kind.__name__, "message": text} | facts
