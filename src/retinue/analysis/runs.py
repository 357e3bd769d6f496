"""Two runs, compared step by step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from math import inf
from typing import Any

import msgspec

from retinue.kernel import (
    Codec,
    Done,
    Journal,
    Message,
    ModelRequest,
    Record,
    Requested,
    RunLog,
    SessionError,
    StoreError,
    Value,
    Write,
    choices,
    digest,
    key_order,
    visible,
)
from retinue.sessions import export


class Step(Value, frozen=True, omit_defaults=False):
    """One thing that happened in a run: `what` happened, with these `facts`.

    `turn` counts the session's runs from 1, and `key` is the place in the call tree.
    """

    turn: int
    key: str
    path: tuple[str, ...]
    what: str
    facts: dict[str, Any]


class Difference(Value, frozen=True):
    """After `shared` equal steps, one run did `a` and the other `b`. None: it has no more."""

    shared: int
    a: Step | None
    b: Step | None


def diff(
    a: str | bytes, b: str | bytes, *, run_a: str | None = None, run_b: str | None = None
) -> Difference | None:
    """The first step at which two exported sessions part, or None if they never do.

    `run_a` and `run_b` each pick one run by its id. Steps go in declared order, so timing is no
    difference. Nor are ids, usage, the model's name, or a crash that was resumed.
    """
    pairs = zip_longest(steps(records_in(a), run_a), steps(records_in(b), run_b))
    for shared, (one, other) in enumerate(pairs):
        if one is None or other is None or _content(one) != _content(other):
            return Difference(shared, one, other)
    return None


def steps(records: Iterable[Record], run_id: str | None = None) -> list[Step]:
    """What a journal's runs did, or the one run `run_id`."""
    journal = Journal()
    runs: dict[str, tuple[RunLog, dict[str, Any], dict[str, ModelRequest]]] = {}
    for record in records:
        journal.add(record)
        if (turn := journal.turn) is None:
            continue
        if turn.start.run_id not in runs:
            runs[turn.start.run_id] = turn, visible(journal.values), {}
        if isinstance(record, Requested):
            runs[turn.start.run_id][2][record.key] = journal.requests.rebuild(record)
    if run_id is not None and run_id not in runs:
        raise SessionError(f"The session has no run {run_id!r}. {choices(run_id, runs)}")
    return [
        step
        for number, (id, run) in enumerate(runs.items(), 1)
        if run_id in (None, id)
        for step in _run(number, *run)
    ]


def records_in(exported: str | bytes) -> Iterator[Record]:
    """The journal of an exported session."""
    cover, rows = export.parse(exported)
    try:
        yield from map(Codec().decode, rows)
    except (ValueError, LookupError, TypeError) as error:
        raise StoreError(f"The export of {cover.id!r} is damaged ({error}).") from error


def _content(step: Step) -> tuple[object, ...]:
    return step.key, step.what, digest(step.facts, 16)  # A digest tells 1 from True.


def _run(
    number: int, turn: RunLog, state: dict[str, Any], requests: dict[str, ModelRequest]
) -> Iterator[Step]:
    media = [digest(msgspec.to_builtins(item)) for item in turn.start.media]
    start = _some(message=turn.start.message, state=state, media=media)
    yield Step(number, "", (), "the run starts", start)
    found: list[tuple[list[float], str, str, dict[str, Any]]] = []
    for key, called in turn.called.items():
        what = f"{called.name} is called"
        found.append(([*key_order(key)], key, what, _some(message=called.message)))
    for key, request in requests.items():
        found.append(([*key_order(key)], key, "the model is asked", _request(request)))
    for asked in turn.asked.values():
        facts = _some(prompt=asked.pending.prompt, arguments=asked.pending.arguments)
        found.append(([*key_order(asked.key)], asked.key, "a person is asked", facts))
    for key, done in turn.done.items():
        # Its end comes after all that happened inside it.
        found.append(([*key_order(key), inf], key, _ending(done), _result(done)))
    for _, key, what, facts in sorted(found, key=lambda item: item[0]):
        yield Step(number, key, _path(turn, key), what, facts)
    end = _some(status=turn.status, error=turn.stop.error if turn.stop else "")
    yield Step(number, "", (), "the run stops", end)


def name_in(what: str) -> str:
    """The name of the agent, tool or step in a record's `what`."""
    name = what.partition(" ")[2]
    return name[:-14] if name[-14:-12] == " #" else name  # The digest of its arguments follows.


def _ending(done: Done) -> str:
    verb = done.what.partition(" ")[0]
    if verb in ("model", "ask"):
        return "the model answers" if verb == "model" else "a person answers"
    name = name_in(done.what)
    return f"{name} replies" if verb == "call" else f"the {verb} {name} ends"


def _path(turn: RunLog, key: str) -> tuple[str, ...]:
    numbers = key.split(".")
    above = (".".join(numbers[: end + 1]) for end in range(len(numbers)))
    return tuple(turn.called[place].name for place in above if place in turn.called)


def _request(request: ModelRequest) -> dict[str, Any]:
    return _some(
        instruction=request.instruction,
        messages=[_message(message) for message in request.messages],
        tools=msgspec.to_builtins(list(request.tools)),
        output_schema=request.output_schema,
    )


def _result(done: Done) -> dict[str, Any]:
    failure = done.failure
    return _some(
        said=[_message(effect) for effect in done.effects if isinstance(effect, Message)],
        result=msgspec.json.decode(msgspec.json.encode(done.result)),
        writes=[list(effect) for effect in done.effects if isinstance(effect, Write)],
        error=failure and f"{failure.type_name}: {failure.message}",
    )


def _message(message: Message) -> dict[str, Any]:
    return _some(
        role=message.role,
        text=message.text,
        calls=[{"name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        is_error=message.is_error or None,
        transfer=message.transfer,
    )


def _some(**facts: Any) -> dict[str, Any]:
    return {name: value for name, value in facts.items() if value not in (None, "", [], {})}
