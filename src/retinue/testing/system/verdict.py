"""From what a test saw to its report."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from retinue.analysis.messages import AgentMessage, messages_in, repeats, shown, stalls
from retinue.kernel import AgentError, CycleEnd, RetinueError, choices, fix_surrogates, system
from retinue.pool.room import said_by
from retinue.pool.root import IN_ROOM, SAID, Root
from retinue.runner import RunResult
from retinue.testing.replay.filter import Replay
from retinue.testing.system.report import SystemReport, missing
from retinue.testing.system.watch import WatchedRun

_PLUMBING = ("retinue.", "asyncio.", "concurrent.")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one try of a test saw. `results` are those of each of its runs and resumes."""

    orchestrator: str
    root: str
    agents: Collection[str]
    crew: Collection[str]
    expect: Sequence[str]
    runs: Sequence[WatchedRun]
    results: Sequence[RunResult]
    replay: Replay
    output: Any
    failure: BaseException | None

    def judge(self) -> SystemReport:
        messages, misses = self._messages(), self.replay.misses
        # A miss counts even where the system went on, as a room does when one member fails.
        failure = misses[0] if misses else self.failure
        missed = [] if failure else missing(self.expect, self.output)
        reached = sorted({m.to for m in messages if not m.unknown})
        unknown = sorted({m.to for m in messages if m.unknown})
        unreached = sorted({*self.crew}.difference(reached))
        return SystemReport(
            orchestrator=self.orchestrator,
            verdict="broken" if failure or unknown or missed else "healthy",
            counterparties=list(self.crew),
            reached=reached,
            unreached=unreached,
            unknown_agents=unknown,
            delegations=len(messages),
            messages=messages,
            final_output=None if failure else self.output,
            goal_met=not (failure or missed),
            error=None if failure is None else _reason(failure),
            traceback=_traceback(failure),
            missed=missed,
            misses=[miss.message for miss in misses],
            notes=list(dict.fromkeys([*stalls(messages), *self._notes(unreached)])),
            state=self.results[-1].state if self.results else {},
            root=self.root,
        )

    def _messages(self) -> list[AgentMessage]:
        placed: list[tuple[float, AgentMessage]] = []
        calls = 0
        for run in self.runs:
            agents = system([run.root])
            nodes = (name for agent in agents.values() for name in getattr(agent, "nodes", ()))
            found = messages_in(run.log, {*agents, *nodes})
            if run.inner:
                placed += [(run.calls_before + 0.5, message) for message in self._inner(run, found)]
                continue
            for message in found:
                # An unknown name starts no call, but one that ended the run comes after all else.
                calls += not message.unknown or (message is found[-1] and bool(self.failure))
                if (message.frm, message.to) != ("user", self.root) or self.root in self.crew:
                    placed.append((calls, message))
        return [message for _, message in sorted(placed, key=lambda pair: pair[0])]

    def _inner(self, run: WatchedRun, found: list[AgentMessage]) -> list[AgentMessage]:
        """The messages of a run that the orchestrator began, under the names that it uses."""
        given = {write.key: write.value for write in run.start.writes}
        if not found or SAID in given:
            return []
        first = found[0].replace(frm=self.root, kind="delegation")
        if isinstance(run.root, Root):
            by_template = first.to in self.crew and run.session_id not in self.crew
            name = first.to if by_template else run.session_id
            found = [m.replace(frm=name) if m.frm == first.to else m for m in found]
            first = first.replace(to=name)
        if speaker := given.get(IN_ROOM):
            first = first.replace(frm=speaker, message=first.message.removeprefix(said_by(speaker)))
        return [first, *found[1:]]

    def _notes(self, unreached: list[str]) -> Iterator[str]:
        for run in self.runs:
            yield from repeats(run.log)
            yield from run.log.warnings if run.inner else ()  # An inner run's events are not kept.
        for event in (event for result in self.results for event in result.events):
            if isinstance(event, CycleEnd) and event.reason == "max_iterations":
                cycle, count = shown(event.agent), event.iterations
                yield f"at its cap: the cycle {cycle} ended only because it had run {count} time(s)"
        for name in unreached:
            if name not in self.agents:
                near = choices(name, self.agents)
                yield f"the persona {name!r} stands in for no agent of this system. {near}"
        if isinstance(self.failure, RetinueError) and self.failure.path[1:]:
            yield f"the error arose in {' > '.join(self.failure.path)}"
        if self.replay.went_live and self.replay.recording.answers:
            yield f"went live at the first call that is not recorded. {self.replay.went_live}"


def _reason(failure: BaseException) -> str:
    if isinstance(failure, AgentError):
        return failure.reason
    text = failure.message if isinstance(failure, RetinueError) else fix_surrogates(str(failure))
    return f"{type(failure).__name__}: {text}"


def _traceback(failure: BaseException | None) -> str | None:
    """Where the system's own code failed. Retinue's refusals say all in their message."""
    cause = failure.__cause__ if isinstance(failure, AgentError) else failure
    if cause is None or isinstance(cause, RetinueError):
        return None
    entry = cause.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        entry = entry.tb_next
    return entry and fix_surrogates("".join(traceback.format_exception(type(cause), cause, entry)))
