"""From what a test saw to its report."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from retinue.agents import LlmAgent
from retinue.analysis.messages import AgentMessage, messages_in, repeats, shown, stalls
from retinue.kernel import (
    AgentError,
    BaseAgent,
    RetinueError,
    UsageError,
    choices,
    fix_surrogates,
    system,
)
from retinue.pool.messaging import said_by
from retinue.pool.root import IN_ROOM, SAID, Root
from retinue.testing.foreign.crew import ForeignCrew
from retinue.testing.foreign.routes import UNNAMED, Routes
from retinue.testing.replay.filter import Replay
from retinue.testing.replay.recording import CALL_MODEL, calls_in, crashes_in, is_foreign
from retinue.testing.system.driver import SessionDriver
from retinue.testing.system.matching import missing, near_miss
from retinue.testing.system.personas import Persona, Personas
from retinue.testing.system.report import SystemReport, ToolUse, tool_use
from retinue.testing.system.watch import WatchedRun

_PLUMBING = ("retinue.", "asyncio.", "concurrent.")
_UNUSED = {
    "model": "of the model of",
    "tool": "of the tool",
    "step": "of the step",
    "wait": "for the signal",
    "agent": "of the agent",
    "approval": "for approval of",
    "question": "for an answer to",
    "block": "to block the run with",
}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one try of a test saw."""

    orchestrator: str
    root: str
    crew: Mapping[str, object]
    expect: Sequence[str]
    runs: Sequence[WatchedRun]
    driver: SessionDriver
    replay: Replay
    personas: Personas
    records: bool
    has_input: bool
    has_signals: bool  # Whether the test gave its own, in place of the recording's.
    foreign: ForeignCrew | None  # Each plain function has one.
    outputs: list[Any]
    failure: BaseException | None

    @cached_property
    def routes(self) -> Routes | None:
        return self.foreign.routes() if self.foreign else None

    @cached_property
    def members(self) -> list[BaseAgent]:
        roots = {id(run.root): run.root for run in self.runs}.values()
        return [agent for root in roots for agent in system([root]).values()]

    def judge(self) -> SystemReport:
        messages, misses = self._messages(), self.replay.playback.misses
        # A miss counts even where the system went on, as a room does when one member fails.
        failure = misses[0] if misses else self.failure
        missed = [] if failure else missing(self.expect, self.outputs[-1])
        reached = sorted({m.to for m in messages if not m.unknown})
        unknown = sorted({m.to for m in messages if m.unknown})
        unreached = sorted({*self.crew}.difference(reached))
        agents, tools = self._names()
        # Code may call an agent that nothing declares, and then only its persona names it.
        declared = [agent.name for agent in self.members if isinstance(agent, LlmAgent)]
        undeclared = [name for name in self.crew if not near_miss(name, declared, agents)]
        problems = [] if failure else list(dict.fromkeys(self._problems(messages, agents, tools)))
        return SystemReport(
            orchestrator=self.orchestrator,
            verdict="broken" if failure or unknown or missed or problems else "healthy",
            counterparties=list(self.crew),
            reached=reached,
            unreached=unreached,
            unknown_agents=unknown,
            delegations=len(messages),
            messages=messages,
            tool_calls=(uses := list(self._tool_calls())),
            final_output=None if failure else self.outputs[-1],
            outputs=self.outputs,
            goal_met=not (failure or missed),
            error=None if failure is None else _reason(failure),
            traceback=_traceback(failure),
            missed=missed,
            misses=[miss.message for miss in misses],
            problems=problems,
            notes=list(dict.fromkeys([*stalls(messages), *self._notes(unreached, agents)])),
            state=self.driver.result.state if self.driver.result else {},
            root=self.root,
            agents=sorted({*agents, *reached, *undeclared}),
            tools=sorted(tools),
            parameters=self._parameters(uses),
        )

    def unused(self) -> Counter[tuple[str, str]]:
        """The recorded calls and decisions that were not made again, by kind and name."""
        replaced = self.personas.replaced | self.replay.remote
        recorded = self.replay.playback.recording.calls
        recorded = recorded + (self.foreign.recorded_calls if self.foreign else [])
        made = (call for run in self.runs for call in calls_in(run.log, finished=False))
        expected = Counter(call[:2] for call in recorded if replaced.isdisjoint(call.path))
        return expected - Counter(call[:2] for call in made)

    def _names(self) -> tuple[set[str], set[str]]:
        """The names of the system's agents and of its tools, as far as they can be known."""
        agents, tools = set[str](), set[str]()
        if self.foreign:
            tools.update(self.foreign.parameters, self.foreign.functions)
        for run in self.runs:
            used = (s for key, s in run.log.steps().items() if key not in run.log.checks)
            tools.update(step.name for step in used if step.kind in ("tool", "step"))
        for agent in self.members:
            agents.update([agent.name, *getattr(agent, "nodes", ())])
            tools.update(tool.name for tool in agent.tools)
        return agents, tools

    def _parameters(self, uses: list[ToolUse]) -> dict[str, dict[str, dict[str, Any]]]:
        """Those that tools and steps declare, and those that they were called with."""
        declared = [*self.foreign.parameters.items()] if self.foreign else []
        tools = [tool for agent in self.members for tool in agent.tools]
        for tool in *tools, *self.replay.effects.called.values():
            with suppress(UsageError):  # The tool has no schema, so no model was offered it.
                declared.append((tool.name, tool.spec.parameters.get("properties", {})))
        found: dict[str, dict[str, dict[str, Any]]] = {}
        for name, fields in [
            *((use.name, dict.fromkeys(use.arguments)) for use in uses),
            *declared,
        ]:
            known = found.setdefault(name, {})
            for key, schema in fields.items():
                has_default = isinstance(schema, dict) and "default" in schema
                known[key] = {"default": schema["default"]} if has_default else {}
        return found

    def _problems(
        self, messages: list[AgentMessage], agents: set[str], tools: set[str]
    ) -> Iterator[str]:
        """What breaks a system that ended well."""
        playback, effects = self.replay.playback, self.replay.effects
        crashes = [crash for run in self.runs for crash in crashes_in(run.log)]
        for crash in *crashes, *self.replay.crashes:
            if crash not in playback.recording.crashes:
                yield f"the {crash.kind} {shown(crash.name)} crashed with {crash.reason}"
        if not (self.records or playback.went_live) and (unused := self.unused()):
            listed = (f"{n} {_UNUSED[kind]} {shown(name)}" for (kind, name), n in unused.items())
            yield (
                f"the recording has calls that were not made: {', '.join(listed)}. "
                "If that is meant, record it again."
            )
        for name in self.driver.unsent if self.has_signals else ():
            yield f"the signal {name!r} was not sent, since nothing waited for it"
        if self.foreign and not messages and all(len(run.log.steps()) < 2 for run in self.runs):
            yield (
                "nothing passed through the test: no message, model call, tool call or step. "
                "If the system makes any, it makes them where the test cannot see."
            )
        reached = {m.to for m in messages}
        for name in self.crew:
            if name not in reached and (meant := near_miss(name, self.personas.real, agents)):
                yield f"the persona {name!r} was not used, and {meant!r} ran for real. Rename it."
        yield from self._ignored_personas(reached)
        for name in self.foreign.bypassed(self.routes) if self.foreign and self.routes else ():
            yield (
                f"the crew answered a call of {name!r} without calling the function that --tool "
                "names, so another may have run for real. Name the one that the tool calls."
            )
        for name in effects.stand_ins:
            if meant := near_miss(name, effects.ran, tools):
                yield f"the stand-in {name!r} was not used, and {meant!r} ran for real. Rename it."

    def _ignored_personas(self, reached: set[str]) -> Iterator[str]:
        """Personas whose agents, in a crew of another framework, may have run for real."""
        if not (self.routes and any(visit.name == UNNAMED for visit in self.routes.visits)):
            return
        handed = {visit.name for visit in self.routes.visits}
        delegates = any(run.log.called.keys() - {"0"} for run in self.runs if not run.inner)
        for name, persona in self.crew.items():
            if not (isinstance(persona, Persona) and persona.plays) or name in reached:
                continue
            if persona.prompt_has and name in handed:
                yield (
                    f"{name!r} was handed work, but no system prompt had {persona.prompt_has!r}, "
                    "so its persona was not used. Correct its prompt_has."
                )
            elif not persona.prompt_has and (name in handed or not delegates):
                yield (
                    f"the persona {name!r} was not used, since no request can be known as its "
                    "agent's. Give it a part of that agent's system prompt as prompt_has."
                )

    def _tool_calls(self) -> Iterator[ToolUse]:
        made = {effect.call: effect for effect in self.replay.effects.made}
        for run in self.runs:
            for step in run.log.steps().values():
                effect = made.get((run.session_id, run.log.id, step.key))
                if not step.task_id and (effect or (step.call and step.name != CALL_MODEL)):
                    arguments = effect.arguments if effect else {}
                    yield tool_use(step, effect=effect is not None, arguments=arguments)
        if self.foreign and self.routes:
            yield from self.foreign.own_tool_calls(self.routes)

    def _messages(self) -> list[AgentMessage]:
        placed: list[tuple[float, AgentMessage]] = []
        calls = 0
        foreign = list(self.routes.messages(self.root)) if self.routes else []
        for run in self.runs:
            if is_foreign(run.log.id):  # They all go where the first began.
                placed += [(run.calls_before + 0.5, message) for message in foreign]
                foreign = []
                continue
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

    def _notes(self, unreached: list[str], agents: set[str]) -> Iterator[str]:
        for run in self.runs:
            yield from repeats(run.log)
            yield from run.log.warnings if run.inner else ()  # An inner run's events are not kept.
        for event in self.driver.cycle_ends:
            if event.reason == "max_iterations":
                cycle, count = shown(event.agent), event.iterations
                yield f"at its cap: the cycle {cycle} ended only because it had run {count} time(s)"
        for name in unreached:
            if part := self.foreign and self.foreign.prompts.get(name):
                yield f"no system prompt had {part!r}, the prompt_has of {name!r}"
            if name not in agents:
                near = choices(name, sorted(agents))
                yield f"the persona {name!r} stands in for no agent of this system. {near}"
        if isinstance(self.failure, RetinueError) and self.failure.path[1:]:
            yield f"the error arose in {' > '.join(self.failure.path)}"
        playback = self.replay.playback
        if self.foreign and self.failure and not self.has_input:
            for turn in playback.recording.turns[:1]:
                if turn.message:
                    yield (
                        f"the function got no input, but was recorded with {turn.message!r:.80}. "
                        "Give that again as input= (--input)"
                    )
        if self.replay.repeats_verdicts:
            yield "the recording lacks the text that a guard removed, so its verdict was repeated"
        if playback.went_live and playback.recording.answers:
            yield f"went live at the first call that is not recorded. {playback.went_live}"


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
