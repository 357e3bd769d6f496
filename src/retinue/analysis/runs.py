"""Two runs, compared step by step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import msgspec

from retinue.analysis.changes import changes, common_start
from retinue.analysis.messages import calls_to, starts_and_ends
from retinue.kernel import (
    Message,
    ModelRequest,
    RunInContext,
    SessionError,
    StepLog,
    Value,
    as_text,
    choices,
    digest,
    thaw,
    visible,
)
from retinue.sessions import export

Facts = dict[str, Any]
Said = Callable[[str, Sequence[Message]], list[Facts]]  # The facts of an agent's request.


class Step(Value, frozen=True, omit_defaults=False):
    """One thing that happened in a run: `what` happened, with these `facts`.

    `turn` counts the session's runs from 1, and `key` is the position in the call tree.
    """

    turn: int
    key: str
    path: tuple[str, ...]
    what: str
    facts: dict[str, Any]


class Difference(Value, frozen=True):
    """After `shared` equal steps, one run did `a` and the other `b`. None: it has no more.

    If both are the same step, `path` is the first of its facts that differs: "said[0].text".
    """

    shared: int
    a: Step | None
    b: Step | None
    path: str = ""


def diff(
    a: str | bytes, b: str | bytes, *, run_a: str | None = None, run_b: str | None = None
) -> Difference | None:
    """The first step at which two exported sessions part, or None if they never do.

    `run_a` and `run_b` each pick one run by its id. Steps go in declared order, so timing is no
    difference. Nor are ids, usage, the model's name, or a crash that was resumed.
    """
    said = MessageFacts()
    steps = _steps(a, run_a, partial(said.of, "a")), _steps(b, run_b, partial(said.of, "b"))
    for shared, (one, other) in enumerate(zip_longest(*steps)):
        if one is None or other is None or (one.key, one.what) != (other.key, other.what):
            return Difference(shared, one, other)
        if change := next(changes(one.facts, other.facts), None):
            return Difference(shared, one, other, change.path)
    return None


class MessageFacts:
    """The facts of a request's messages, of which most were in its agent's last request.

    Two sessions that ask the same in turn get one list, so that they compare at a glance.
    """

    def __init__(self) -> None:
        # Each message's facts, by the `id` of the facts before them and by their own `repr`. So
        # two lists that end in the same object are equal throughout.
        self._known: dict[tuple[int, str], Facts] = {}
        self._last: dict[tuple[str, str], tuple[Sequence[Message], list[Facts]]] = {}
        self._latest: list[Facts] = []

    def of(self, session: str, agent: str, messages: Sequence[Message]) -> list[Facts]:
        before, facts = self._last.get((session, agent), ([], []))
        facts = facts[: common_start(before, messages)]
        for new in map(_message, messages[len(facts) :]):
            facts.append(self._known.setdefault((id(facts[-1]) if facts else 0, repr(new)), new))
        if not (facts and self._latest and facts[-1] is self._latest[-1]):
            self._latest = facts
        self._last[session, agent] = messages, self._latest
        return self._latest


def _steps(exported: str | bytes, run_id: str | None, said: Said) -> Iterator[Step]:
    log = export.read(exported)
    ids = log.run_ids()
    if run_id is not None and run_id not in ids:
        raise SessionError(f"The session has no run {run_id!r}. {choices(run_id, ids)}")
    runs = (run for run in enumerate(log.in_context(), 1) if run_id in (None, run[1].run.id))
    return (step for turn, context in runs for step in _run(turn, context, said))


def _run(turn: int, context: RunInContext, said: Said) -> Iterator[Step]:
    run, steps = context.run, context.whole_steps()
    media = [digest(msgspec.to_builtins(item)) for item in run.start.media]
    start = _some(message=run.start.message, state=visible(context.state), media=media)
    yield Step(turn, "", (), "the run starts", start)
    for step, has_ended in starts_and_ends(steps):
        path = tuple(call.name for call in calls_to(steps, step.key))
        if not has_ended:
            for what, facts in _start(step, context.requests.get(step.key, []), said):
                yield Step(turn, step.key, path, what, facts)
        elif step.key in run.done:
            yield Step(turn, step.key, path, _ending(step), _result(step))
    end = _some(status=run.status, error=run.stop and run.stop.error)
    yield Step(turn, "", (), "the run stops", end)


def _start(step: StepLog, requests: list[ModelRequest], said: Said) -> Iterator[tuple[str, Facts]]:
    if step.kind == "call":
        yield f"{step.name} is called", _some(message=step.message)
    if requests:  # A crash or a failure that was resumed leaves an earlier request too.
        request = requests[-1]
        yield "the model is asked", _request(request, said(step.path[-1], request.messages))
    for pending, _ in step.asked:
        arguments = step.call and step.call.arguments  # A default may differ each time.
        yield "a person is asked", _some(prompt=pending.prompt, arguments=arguments)


def _ending(step: StepLog) -> str:
    endings = {
        "model": "the model answers",
        "ask": "a person answers",
        "call": f"{step.name} replies",
    }
    return endings.get(step.kind, f"the {step.kind} {step.name} ends")


def _request(request: ModelRequest, messages: list[Facts]) -> Facts:
    return _some(
        instruction=request.instruction,
        messages=messages,
        tools=msgspec.to_builtins(list(request.tools)),
        output_schema=request.output_schema,
        tool_choice=request.tool_choice,
    )


def _result(step: StepLog) -> Facts:
    result, failure = step.result, step.failure
    if result and step.kind == "model":
        result = None if result.finish == "stop" else result.finish
    elif result and step.kind == "tool":  # The tool's message has the rest, unless it was cut.
        is_reply = result.actions and result.actions.skip_summarization
        output = result.output if is_reply or as_text(result.output) != result.text else None
        result = result.replace(text="", output=output, details={})
    return _some(
        said=[_message(message) for message in step.messages],
        result=msgspec.to_builtins(result) if isinstance(result, Value) else thaw(result),
        writes=[[key, thaw(value), how] for key, value, how in step.writes],
        error=failure and f"{failure.type_name}: {failure.message}",
    )


def _message(message: Message) -> Facts:
    return _some(
        role=message.role,
        text=message.text,
        calls=[{"name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        is_error=message.is_error or None,
        transfer=message.transfer,
    )


def _some(**facts: Any) -> Facts:
    return {name: value for name, value in facts.items() if value not in (None, "", [], {})}
