"""A recording: what models, tools and people answered, by what they were asked."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import msgspec

from retinue.analysis.messages import last_said, tool_calls, topic_of
from retinue.analysis.runs import records_in
from retinue.kernel import (
    Actions,
    Answer,
    Decision,
    Deny,
    Done,
    Failure,
    Journal,
    Media,
    Message,
    ModelRequest,
    ModelResponse,
    Pending,
    Requested,
    RunLog,
    RunStart,
    StoreError,
    ToolResult,
    Usage,
    UsageError,
    Value,
    Write,
    digest,
    to_jsonable,
    visible,
)
from retinue.testing.files import File, parse_json, read_text

CALL_MODEL = "call_model"  # The tool that stands for a plain function's model call.
INNER = "inner:"  # Starts the id of a run that the orchestrator began itself.


class Question(NamedTuple):
    """What was asked of the model of the agent `name`, or of the tool or remote agent `name`."""

    kind: Literal["model", "tool", "agent", "person"]
    name: str
    content: Any

    @property
    def key(self) -> str:
        return digest([self.kind, self.name, _whole_numbers(self.content)], size=16)


class ToolAnswer(Value, frozen=True):
    output: Any
    is_error: bool = False
    writes: tuple[Write, ...] = ()
    actions: Actions | None = None
    media: tuple[Media, ...] = ()


class Opening(NamedTuple):
    """How a turn began."""

    message: str
    state: dict[str, Any]
    media: tuple[Media, ...] = ()


def model_question(agent: str, request: ModelRequest) -> Question:
    # Call ids come from a call's place in its session, and say nothing of the request.
    messages = [
        message.replace(
            call_id="",
            opaque=None,
            tool_calls=tuple(call.replace(id="") for call in message.tool_calls),
        )
        for message in request.messages
    ]
    whole = request.replace(messages=messages, tools=list(request.tools))
    return Question("model", agent, to_jsonable(whole))


def person_question(pending: Pending) -> Question:
    # An approval's prompt may hold a caution that is true of one machine only.
    subject = pending.tool if pending.kind == "approval" else pending.prompt
    return Question("person", pending.agent, [pending.kind, subject, pending.arguments])


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Recording:
    """It never changes once read, so any number of tests may share it."""

    def __init__(self) -> None:
        self.questions: dict[str, Question] = {}
        self.answers: dict[str, list[Any]] = defaultdict(list)  # By key, in order.
        self.listings: dict[str, str] = {}  # By toolset.
        self.openings: list[Opening] = []
        # A failed model call leaves no request, so it goes by its turn's message, key and agent.
        self.failures: dict[tuple[str, str, str], Failure] = {}

    def add(self, question: Question, answer: Any) -> None:
        key = question.key
        self.questions[key] = question
        self.answers[key].append(answer)


def load_recording(source: Recording | File | None) -> Recording:
    """Read an exported session, or a recording of steps in schema 1.0.0."""
    if source is None or isinstance(source, Recording):
        return source or Recording()
    text = read_text(source, "recording")
    try:
        if re.match(r'\s*\{(?=.*"checksum").*"retinue"', text):
            return _from_export(text)
        return _from_steps(parse_json(text))
    except (UsageError, StoreError, ValueError, LookupError, TypeError) as error:
        fix = " Or record it again." if isinstance(error, StoreError) else ""
        raise UsageError(f"Cannot use the recording {os.fspath(source)!r}. {error}{fix}") from None


def _from_export(text: str) -> Recording:
    recording, journal = Recording(), Journal()
    turns: list[tuple[RunLog, dict[str, tuple[Question, Usage]]]] = []
    for record in records_in(text):
        journal.add(record)
        if isinstance(record, RunStart) and journal.turn:
            turns.append((journal.turn, {}))
            if not record.run_id.startswith(INNER):
                given = {write.key: write.value for write in record.writes if write.how == "set"}
                state = given if recording.openings else visible(journal.values)
                recording.openings.append(Opening(record.message, state, record.media))
        elif isinstance(record, Requested):
            # If a filter asked twice, the first request is the one that a replay will meet.
            question = model_question(record.agent, journal.requests.rebuild(record))
            turns[-1][1].setdefault(record.key, (question, record.usage))
    for turn, requests in turns:
        _add_turn(recording, turn, requests)
    return recording


def _add_turn(
    recording: Recording, turn: RunLog, requests: dict[str, tuple[Question, Usage]]
) -> None:
    calls, not_run = tool_calls(turn), set()
    for pending_id, asked in turn.asked.items():
        decision: Decision | None = turn.decisions.get(pending_id)
        if decision is not None:
            recording.add(person_question(asked.pending), decision)
        if isinstance(decision, Answer | Deny):
            not_run.add(asked.key)
    # In the order in which they began, where that is known, as that is how a replay asks.
    for key in [*requests, *(key for key in turn.seen if key not in requests)]:
        done = turn.done.get(key)
        failure = done.failure if done and done.what == "model" else None
        if failure and failure.type_name in ("ModelError", "ContextOverflow"):
            recording.failures[turn.start.message, key, failure.path[-1]] = failure
        if done is None or done.failure:
            continue
        said = last_said(done)
        if done.what.startswith("step list tools"):
            recording.listings |= done.result
        elif key in turn.called:
            question = Question("agent", turn.called[key].name, topic_of(turn, key))
            recording.add(question, done.result.get("text", ""))
        elif said and key in requests:
            question, usage = requests[key]
            finish: Any = done.result or "stop"
            response = ModelResponse(said.text, said.tool_calls, usage, finish, said.opaque)
            recording.add(question, response)
        elif said and said.call_id in calls and key not in not_run:
            call, result = calls[said.call_id], msgspec.convert(done.result, ToolResult)
            if not result.malformed:
                question = Question("tool", call.name, call.arguments)
                recording.add(question, _tool_answer(done, said, result))


def _tool_answer(done: Done, said: Message, result: ToolResult) -> ToolAnswer:
    direct = result.actions and result.actions.skip_summarization
    writes = tuple(effect for effect in done.effects if isinstance(effect, Write))
    output = result.output if direct else said.text
    return ToolAnswer(output, said.is_error, writes, result.actions, said.media)


class _Payload(msgspec.Struct):
    type: Literal["tool_call", "model_call", "decision"]
    tool: str = ""
    provider: str = ""
    model: str = ""
    request: Any = {}
    response: Any = None


class _Step(msgspec.Struct):
    payload: _Payload


class _Steps(msgspec.Struct, forbid_unknown_fields=True):
    recording_schema_version: Literal["1.0.0"] = "1.0.0"
    steps: list[_Step] = []
    run_id: Any = None
    created_at: Any = None
    redaction_applied: Any = None
    agent_meta: Any = None
    final_output: Any = None
    env_snapshot: Any = None
    tool_specs: Any = None


def _from_steps(data: Any) -> Recording:
    try:
        steps = msgspec.convert(data, _Steps).steps
    except msgspec.ValidationError as error:
        raise UsageError(
            f"It is neither an exported session nor a list of steps in schema 1.0.0: {error}."
        ) from None
    recording = Recording()
    for call in (step.payload for step in steps):
        if call.type == "tool_call":
            recording.add(Question("tool", call.tool, call.request), ToolAnswer(call.response))
        elif call.type == "model_call":
            asked = {"provider": call.provider, "model": call.model, "request": call.request}
            recording.add(Question("tool", CALL_MODEL, asked), ToolAnswer(call.response))
    return recording
