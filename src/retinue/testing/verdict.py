"""From what a trial saw to its report."""

from __future__ import annotations

import re
import traceback
from typing import TYPE_CHECKING

from retinue.analysis.messages import AgentMessage, messages_in, repeats, shown, stalls
from retinue.kernel import AgentError, CycleEnd, RetinueError, choices, fix_surrogates, to_jsonable
from retinue.pool.root import SAID, Root
from retinue.testing.report import SystemReport, missing
from retinue.testing.watch import Seen

if TYPE_CHECKING:
    from retinue.testing.system import Trial

_PLUMBING = ("retinue.", "asyncio.", "concurrent.")


def judge(trial: Trial) -> SystemReport:
    test, result, messages = trial.test, trial.result, _messages(trial)
    # A miss counts even where the system went on, as a room does when one member fails.
    failure = trial.replay.misses[0] if trial.replay.misses else trial.failure
    output = None
    if failure is None and result is not None:
        output = trial.host.returned if trial.host else to_jsonable(result.output, lenient=True)
    missed = [] if failure else missing(test.expect, output)
    reached = sorted({m.to for m in messages if not m.unknown})
    unknown = sorted({m.to for m in messages if m.unknown})
    unreached = sorted(test.crew.keys() - reached)
    return SystemReport(
        orchestrator=test.name,
        verdict="broken" if failure or unknown or missed else "healthy",
        counterparties=list(test.crew),
        reached=reached,
        unreached=unreached,
        unknown_agents=unknown,
        delegations=len(messages),
        messages=messages,
        final_output=output,
        goal_met=not (failure or missed),
        error=None if failure is None else _reason(failure),
        traceback=_traceback(failure),
        missed=missed,
        misses=[miss.message for miss in trial.replay.misses],
        notes=_notes(trial, messages, unreached),
        state=result.state if result else {},
        root=trial.runner.agent.name,
    )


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
    place = cause.__traceback__
    while place and place.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        place = place.tb_next
    return (
        fix_surrogates("".join(traceback.format_exception(type(cause), cause, place)))
        if place
        else None
    )


def _messages(trial: Trial) -> list[AgentMessage]:
    root, runs = trial.runner.agent.name, list(trial.watch.runs.values())
    placed: list[tuple[float, AgentMessage]] = []
    calls = 0
    for seen in runs:
        run = seen.parts[-1]
        known = {*run.agents, *(n for a in run.agents.values() for n in getattr(a, "nodes", ()))}
        found = messages_in(run.turn, known)
        # The journal holds nothing of a refusal that its caller caught.
        noted = {(m.frm, m.to) for m in found if m.unknown}
        caught = {attempt for part in seen.parts for attempt in part.unknown} - noted
        found += [AgentMessage(frm, to, "", None, True) for frm, to in sorted(caught)]
        if seen.inner:
            placed += [(seen.position + 0.5, message) for message in _inner(trial, seen, found)]
            continue
        for message in found:
            # An unknown name starts no call, but one that ended the run comes after all else.
            calls += not message.unknown or (message is found[-1] and bool(trial.failure))
            if (message.frm, message.to) != ("user", root) or root in trial.test.crew:
                placed.append((calls, message))
    return [message for _, message in sorted(placed, key=lambda pair: pair[0])]


def _inner(trial: Trial, seen: Seen, found: list[AgentMessage]) -> list[AgentMessage]:
    """The messages of a run that the orchestrator began, under the names that it uses."""
    run = seen.parts[-1]
    if not found or any(write.key == SAID for write in run.turn.start.writes):
        return []
    first = found[0].replace(frm=trial.runner.agent.name, kind="delegation")
    if isinstance(run.agents.get(first.to), Root):
        pool_id, crew = run.writer.session_id, trial.test.crew
        name = first.to if first.to in crew and pool_id not in crew else pool_id
        found = [m.replace(frm=name) if m.frm == first.to else m for m in found]
        first = first.replace(to=name)
        if in_room := re.match(r"\[from:([^\]]+)\] ", first.message):
            first = first.replace(frm=in_room[1], message=first.message[in_room.end() :])
    return [first, *found[1:]]


def _notes(trial: Trial, messages: list[AgentMessage], unreached: list[str]) -> list[str]:
    notes, failure = stalls(messages), trial.failure
    for seen in list(trial.watch.runs.values()):
        notes += repeats(seen.parts[-1].turn)
        notes += [
            f"at its cap: the cycle {shown(event.agent)} ended only because it had run "
            f"{event.iterations} time(s)"
            for run in seen.parts
            for event in run.events
            if isinstance(event, CycleEnd) and event.reason == "max_iterations"
        ]
    if not trial.host:
        agents = trial.runner.setup.agents
        notes += [
            f"the persona {name!r} stands in for no agent of this system. {choices(name, agents)}"
            for name in unreached
            if name not in agents
        ]
    if isinstance(failure, RetinueError) and failure.path[1:]:
        notes.append(f"the error arose in {' > '.join(failure.path)}")
    if trial.replay.went_live and trial.test.recording.answers:
        change = trial.replay.went_live.message.partition("\n")[2]
        notes.append(f"went live at the first call that is not recorded. {change}")
    return list(dict.fromkeys(notes))
