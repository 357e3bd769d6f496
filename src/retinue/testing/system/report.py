"""The outcome of a system test, and assertions on it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec

from retinue.analysis.messages import AgentMessage, as_lines, as_mermaid, delegation, inert, shown
from retinue.kernel import StepLog, ToolCall, UsageError, choices, to_jsonable
from retinue.testing.system.matching import folded, has_arguments, near_miss


class ToolUse(msgspec.Struct, kw_only=True):
    """A call of a tool, or a step, by `agent`. It has a `result`, or else an `error`.

    `effect` says that it made an effect, or would have outside a test: it is not `read_only`, and
    was neither refused nor ended by a `ToolError`.
    """

    agent: str
    name: str
    arguments: dict[str, Any]
    result: Any
    error: str | None
    effect: bool


def tool_use(step: StepLog, *, effect: bool, arguments: Mapping[str, Any]) -> ToolUse:
    """The use that a tool's call was, or a step with these `arguments`."""
    output, error = step.result, step.failure.message if step.failure else None
    if step.call and step.result:
        output, error = step.result.output, step.result.text if step.result.is_error else None
    elif error is None and step.status != "ok":
        error = "It did not finish."
    return ToolUse(
        agent=step.path[-1],
        name=step.name,
        arguments=to_jsonable(step.call.arguments if step.call else arguments),
        result=to_jsonable(output) if error is None else None,
        error=error,
        effect=effect,
    )


class SystemReport(msgspec.Struct, kw_only=True):
    """A system is "broken" by an `error`, an unknown agent, a `missed` marker or its `problems`.

    The `problems` are: a crash that the system hid, other than a `ToolError` or one that was
    recorded too; recorded calls left unused; a signal that nothing waited for; an unused persona or
    stand-in with nearly the name of what ran for real; a function that made no call at all.

    `reached` holds the agents, real or simulated, that got a message, and `unreached` the
    counterparties that got none. `misses` are the calls that the recording lacked. `notes` point
    out what looks wrong, and change no verdict. `root` is the name of the orchestrator's agent.
    `agents` and `tools` name all that the system is known to have, and `parameters` those of each
    tool, as `{"default": value}` or `{}`. `outputs` has the output of each turn.

    An assertion that fails shows the whole report. Each returns the report, so they chain. One
    that names an agent or a parameter which the system lacks raises `UsageError`.
    """

    orchestrator: str
    verdict: str
    counterparties: list[str]
    reached: list[str]
    unreached: list[str]
    unknown_agents: list[str]
    delegations: int
    messages: list[AgentMessage]
    tool_calls: list[ToolUse]
    final_output: Any
    outputs: list[Any]
    goal_met: bool
    error: str | None
    traceback: str | None
    missed: list[str]
    misses: list[str]
    problems: list[str]
    notes: list[str]
    state: dict[str, Any]
    root: str
    agents: list[str]
    tools: list[str]
    parameters: dict[str, dict[str, dict[str, Any]]]

    @property
    def healthy(self) -> bool:
        return self.verdict == "healthy"

    def __str__(self) -> str:
        verdict = self.verdict.upper()
        lines = [f"orchestrator {self.orchestrator} -> {verdict}"]
        lines += as_lines(self.messages, self.root)
        for use in self.tool_calls:
            if use.name not in self.agents and not delegation(use.name, use.arguments):
                outcome = f"{use.result!r:.60}" if use.error is None else f"error {use.error!r:.60}"
                call = spelled([use])
                lines.append(inert(f"{'effect' if use.effect else 'tool'} {call} => {outcome}"))
        if self.unreached:
            lines.append(f"unreached sub-agent(s): {', '.join(map(shown, self.unreached))}")
        if self.unknown_agents:
            lines.append(f"unknown agent(s): {', '.join(map(shown, self.unknown_agents))}")
        if self.error is not None:
            lines += map(inert, f"orchestrator errored - {self.error}".splitlines())
        if self.missed:
            lines.append(f"missed expectation(s): {', '.join(map(repr, self.missed))}")
        lines += [inert(line) for text in self.problems for line in f"broken: {text}".splitlines()]
        lines += [inert(line) for note in self.notes for line in f"note: {note}".splitlines()]
        lines.append(f"{self.delegations} delegation(s), goal_met={self.goal_met} -> {verdict}")
        return "\n".join(f"multiagent: {line}" for line in lines)

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()

    def to_mermaid(self) -> str:
        """The message graph as a sequence diagram."""
        return as_mermaid(self.messages)

    def assert_healthy(self) -> Self:
        __tracebackhide__ = True
        return self._check(self.healthy, f"The system is broken.\n{self.traceback or ''}".strip())

    def assert_reached(
        self, name: str, *, times: int | None = None, by: str | None = None, containing: str = ""
    ) -> Self:
        """`name` got a message `containing` that text in any case, `by` that sender, so often."""
        __tracebackhide__ = True
        self._check_agents(name, *([] if by in (None, "user") else [str(by)]))
        count = sum(
            m.to == name and by in (None, m.frm) and folded(containing) in folded(m.message)
            for m in self.messages
            if not m.unknown
        )
        wanted = "at least once" if times is None else f"{times} time(s)"
        wanted += f" by {by!r}" if by is not None else ""
        wanted += f" with {containing!r}" if containing else ""
        return self._check(
            count > 0 if times is None else count == times,
            f"Expected {name!r} to be reached {wanted}, and that happened {count} time(s).",
        )

    def assert_not_reached(self, name: str) -> Self:
        __tracebackhide__ = True
        return self.assert_reached(name, times=0)

    def assert_order(self, *names: str) -> Self:
        """These were reached in this order, perhaps with others between them."""
        __tracebackhide__ = True
        self._check_agents(*names)
        rest = (m.to for m in self.messages if not m.unknown)
        wanted = " -> ".join(names)
        return self._check(all(name in rest for name in names), f"Expected the order {wanted}.")

    def assert_called(self, name: str, /, **arguments: Any) -> Self:
        """The tool or step `name` was called with these arguments, or has them as defaults."""
        __tracebackhide__ = True
        call = ToolCall(name, arguments)
        found = any(self._has(use, call) for use in self.tool_calls)
        return self._check(found, f"Expected the call {spelled([call])}.")

    def assert_not_called(self, name: str, /, **arguments: Any) -> Self:
        """No call of `name` had these arguments, not even one that was refused."""
        __tracebackhide__ = True
        if near_miss(name, self.tools, self.tools):  # A step that never ran is in no list.
            raise UsageError(f"The system has no tool {name!r}. {choices(name, self.tools)}")
        known = self.parameters.get(name, arguments)  # Nothing is known of a step that never ran.
        for key in arguments.keys() - known.keys():
            raise UsageError(f"{name!r} is not seen to take {key!r}. {choices(key, known)}")
        call = ToolCall(name, arguments)
        found = any(self._has(use, call) for use in self.tool_calls)
        return self._check(not found, f"Expected no call {spelled([call])}.")

    def assert_effects(self, effects: Iterable[ToolCall | str]) -> Self:
        """These effects were made in this order, and no others. Each is a name or a `call(...)`."""
        __tracebackhide__ = True
        wanted = as_calls(effects)
        made = [use for use in self.tool_calls if use.effect]
        same = len(made) == len(wanted) and all(map(self._has, made, wanted))
        complaint = f"Expected the effects [{spelled(wanted)}], and {len(made)} were made."
        return self._check(same, complaint)

    def _has(self, use: ToolUse, call: ToolCall) -> bool:
        """Whether `use` has the name and the arguments of `call`, given or by default."""
        known = self.parameters.get(call.name, {})
        defaults = {key: each["default"] for key, each in known.items() if each}
        return use.name == call.name and has_arguments(defaults | use.arguments, call.arguments)

    def _check_agents(self, *names: str) -> None:
        __tracebackhide__ = True
        for name in names:
            if name not in self.agents:
                raise UsageError(f"The system has no agent {name!r}. {choices(name, self.agents)}")

    def _check(self, holds: bool, complaint: str) -> Self:
        __tracebackhide__ = True
        if not holds:
            raise AssertionError("\n".join([*map(inert, complaint.splitlines()), str(self)]))
        return self


def as_calls(effects: Iterable[ToolCall | str] | ToolCall | str) -> list[ToolCall]:
    given = [effects] if isinstance(effects, ToolCall | str) else list(effects)
    if not all(isinstance(one, ToolCall | str) for one in given):
        raise UsageError("Give each effect as its name, or as call('refund', order=7).")
    return [ToolCall(one) if isinstance(one, str) else one for one in given]


def spelled(calls: Iterable[ToolCall | ToolUse]) -> str:
    def arguments(call: ToolCall | ToolUse) -> str:
        return ", ".join(f"{key}={value!r:.60}" for key, value in call.arguments.items())

    return ", ".join(f"{shown(call.name)}({arguments(call)})" for call in calls)


def summary(
    name: str, baseline: SystemReport, findings: list[str], notes: list[str], tally: str
) -> str:
    """The text of a report on many runs. It shows the undisturbed run only if that is broken."""
    lines = [*findings, *(line for note in notes for line in f"note: {note}".splitlines()), tally]
    text = "\n".join(f"{name}: {inert(line)}" for line in lines)
    return text if baseline.healthy else f"{baseline}\n{text}"
