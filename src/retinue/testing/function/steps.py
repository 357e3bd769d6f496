"""A recording of a plain function's steps, as JSON in schema 1.0.0."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from retinue.analysis.messages import delegation
from retinue.kernel import ToolResult, UsageError
from retinue.testing.replay.recording import CALL_MODEL, MadeCall, Question, Recording, ToolAnswer


class _Payload(msgspec.Struct):
    type: Literal["tool_call", "model_call", "decision"]
    tool: str = ""
    provider: str = ""
    model: str = ""
    request: Any = {}
    response: Any = None


class _RecordedStep(msgspec.Struct):
    payload: _Payload


class _RecordedSteps(msgspec.Struct, forbid_unknown_fields=True):
    recording_schema_version: Literal["1.0.0"] = "1.0.0"
    steps: list[_RecordedStep] = []
    run_id: Any = None
    created_at: Any = None
    redaction_applied: Any = None
    agent_meta: Any = None
    final_output: Any = None
    env_snapshot: Any = None
    tool_specs: Any = None


def recording_of_steps(data: Any) -> Recording:
    try:
        steps = msgspec.convert(data, _RecordedSteps).steps
    except msgspec.ValidationError as error:
        raise UsageError(
            f"It is neither an exported session nor a list of steps in schema 1.0.0: {error}."
        ) from None
    recording = Recording()
    for call in (step.payload for step in steps):
        answer = ToolAnswer(ToolResult(output=call.response))
        if call.type == "tool_call":
            recording.add(Question("tool", call.tool, call.request), answer)
            if not (isinstance(call.request, dict) and delegation(call.tool, call.request)):
                recording.calls.append(MadeCall("tool", call.tool, (call.tool,)))
        elif call.type == "model_call":
            asked = {"provider": call.provider, "model": call.model, "request": call.request}
            recording.add(Question("tool", CALL_MODEL, asked), answer)
            recording.calls.append(MadeCall("tool", CALL_MODEL, ()))
    return recording
