"""The outcome of a system test, and assertions on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import msgspec

from retinue.analysis.messages import AgentMessage, as_lines, as_mermaid, inert, shown
from retinue.kernel import as_text


class SystemReport(msgspec.Struct, kw_only=True):
    """A system is "broken" by an `error`, an unknown agent or a `missed` marker, else "healthy".

    `reached` holds the agents, real or simulated, that got a message, and `unreached` the
    counterparties that got none. `misses` are the calls that the recording lacked. `notes` point
    out what looks wrong, and change no verdict. `root` is the name of the orchestrator's agent.

    An assertion that fails shows the whole report. Each returns the report, so they chain.
    """

    orchestrator: str
    verdict: str
    counterparties: list[str]
    reached: list[str]
    unreached: list[str]
    unknown_agents: list[str]
    delegations: int
    messages: list[AgentMessage]
    final_output: Any
    goal_met: bool
    error: str | None
    traceback: str | None
    missed: list[str]
    misses: list[str]
    notes: list[str]
    state: dict[str, Any]
    root: str

    @property
    def healthy(self) -> bool:
        return self.verdict == "healthy"

    def __str__(self) -> str:
        verdict = self.verdict.upper()
        lines = [f"orchestrator {self.orchestrator} -> {verdict}"]
        lines += as_lines(self.messages, self.root)
        if self.unreached:
            lines.append(f"unreached sub-agent(s): {', '.join(map(shown, self.unreached))}")
        if self.unknown_agents:
            lines.append(f"unknown agent(s): {', '.join(map(shown, self.unknown_agents))}")
        if self.error is not None:
            lines += map(inert, f"orchestrator errored - {self.error}".splitlines())
        if self.missed:
            lines.append(f"missed expectation(s): {', '.join(map(repr, self.missed))}")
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
        count = sum(
            m.to == name and by in (None, m.frm) and containing.casefold() in m.message.casefold()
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
        rest = (m.to for m in self.messages if not m.unknown)
        wanted = " -> ".join(names)
        return self._check(all(name in rest for name in names), f"Expected the order {wanted}.")

    def _check(self, holds: bool, complaint: str) -> Self:
        __tracebackhide__ = True
        if not holds:
            raise AssertionError("\n".join([*map(inert, complaint.splitlines()), str(self)]))
        return self


def missing(markers: Sequence[str], output: Any) -> list[str]:
    """The markers that no value in `output` contains, in any case. Keys do not count."""
    texts = [text.casefold() for text in _values(output)]
    return [marker for marker in markers if not any(marker.casefold() in text for text in texts)]


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(msgspec.DecodeError, RecursionError):  # Data that was said as JSON.
            value = msgspec.json.decode(value)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif value is not None:
        yield as_text(value)


def summary(
    name: str, baseline: SystemReport, findings: list[str], notes: list[str], tally: str
) -> str:
    """The text of a report on many runs. It shows the undisturbed run only if that is broken."""
    lines = [*findings, *(line for note in notes for line in f"note: {note}".splitlines()), tally]
    text = "\n".join(f"{name}: {inert(line)}" for line in lines)
    return text if baseline.healthy else f"{baseline}\n{text}"
