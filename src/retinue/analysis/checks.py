"""Finding mistakes in a system without running it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import combinations
from typing import Literal

from retinue.agents import CycleAgent, LlmAgent, RemoteA2aAgent, RoomAgent, TransferAgent
from retinue.agents.graph.shape import START
from retinue.analysis.keys import (
    ANY,
    always_writes,
    branches,
    output_keys,
    template_keys,
    written,
    written_before,
)
from retinue.analysis.outline import DELEGATIONS, Part, outline, reach
from retinue.kernel import BaseAgent, UsageError, Value, agents_in
from retinue.pool import AgentPool
from retinue.runner.settings import check_rules
from retinue.tools.control import exit_loop


class Finding(Value, frozen=True):
    """One likely mistake. `path` names the agents from the root to the one at fault.

    `rule` is one of these:

    - "misspelt-key", "unwritten-key", "early-read": an instruction's `{key}` is one typo from a
      written key, is never written, or is written only after or beside its reader.
    - "parallel-write": two branches have one `output_key` and no reducer.
    - "endless-cycle": a cycle or room has no cap, no `until` and no escalation that reaches it.
    - "tool-clash", "unusable-tool": two tools have one name, or a tool has no JSON Schema.
    - "unknown-tool": a `Permission` names a tool that the system lacks.
    - "unreachable": nothing runs an agent, or hands off to it.
    - "no-description": a model must choose a transfer's target by its name alone.
    """

    severity: Literal["error", "warning"]
    rule: str
    path: tuple[str, ...]
    message: str
    fix: str

    def __str__(self) -> str:
        place = " > ".join(self.path)
        return f"{self.severity}: {place}: {self.message} [{self.rule}]\n  fix: {self.fix}"


def check(
    agent: BaseAgent | AgentPool, *, state: Iterable[str] = (), defined: Iterable[BaseAgent] = ()
) -> list[Finding]:
    """The likely mistakes in the system of `agent`, errors first. No model or tool is called.

    `state` names the keys that the caller gives. `defined` are agents that were meant to be part
    of the system, such as all those in its file.

    Code that uses the state and spells a key counts as writing it, and an agent that code refers
    to counts as called. Not seen are a runner's filters, the keys that an instruction function
    reads, and an MCP server's tools beyond its `only=`.
    """
    parts = outline(agent)
    findings = [
        *_missing_keys(parts, {state} if isinstance(state, str) else set(state)),
        *_parallel_writes(parts),
        *_endless_cycles(parts),
        *_tool_clashes(parts),
        *_unusable_tools(parts),
        *_permissions(parts),
        *_never_handed_to(parts),
        *_left_out(parts, agents_in(defined, "defined agents")),
        *_undescribed(parts),
    ]
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity)


def unlisted(agent: BaseAgent) -> list[str]:
    """The names of the system's toolsets whose tools only a run can list, and `check` cannot."""
    toolsets = (toolset for part in outline(agent) for toolset in part.toolsets)
    return list(dict.fromkeys(toolset.name for toolset in toolsets if toolset.tool_names is None))


def _missing_keys(parts: list[Part], given: Collection[str]) -> Iterator[Finding]:
    """Template fields that will find nothing. The caller writes the keys in `given`."""
    before, anywhere = written_before(parts), written(parts)
    for part in parts:
        fields = template_keys(part, anywhere.union(given))
        there = before[part].union(given)
        for key, optional in fields.items():
            if key in there or key == part.agent.output_key:  # An agent may read its last answer.
                continue
            if key not in anywhere:
                yield from _unwritten_key(part, key, optional, there - set(fields), anywhere)
            elif not optional and ANY not in there:
                yield _early_read(part, key, parts)


def _parallel_writes(parts: list[Part]) -> Iterator[Finding]:
    """Keys that are the `output_key` of two branches, with no reducer."""
    for part in parts:
        groups = branches(part)
        above = [other for other in parts if part in other.below] if groups else []
        # An enclosing reducer applies too, and code may pass one to `ctx.parallel`.
        if any(other.code.mentions("reducers") for other in above):
            continue
        reduced = {key for other in above for key in getattr(other.agent, "reducers", None) or ()}
        reported: set[str] = set()
        for group in groups:
            outputs = [(name, branch, output_keys(branch.below)) for name, branch in group]
            for (one, first, ours), (other, second, theirs) in combinations(outputs, 2):
                for key in sorted((ours & theirs) - reduced - reported):
                    reported.add(key)
                    sure = always_writes(first, key) and always_writes(second, key)
                    yield Finding(
                        "error" if sure else "warning",
                        "parallel-write",
                        part.path,
                        f"The branches {one!r} and {other!r} {'' if sure else 'may '}both write "
                        f"{key!r}, and only the later one's value is kept.",
                        f"Give each its own output_key, or add reducers={{{key!r}: ...}}.",
                    )


def _unwritten_key(
    part: Part, key: str, optional: bool, there: set[str], anywhere: set[str]
) -> Iterator[Finding]:
    declare = f"If the caller gives it, check with --state {key}."
    fact = f"The instruction reads {{{key}{'?' * optional}}}, which no agent is seen to write."
    # An agent may read {notes} and write `note`, or read both, with no slip.
    others = sorted(anywhere - {part.agent.output_key, *template_keys(part, anywhere)})
    if meant := next((real for real in [*sorted(there), *others] if _is_slip(key, real)), None):
        sure, fix = not optional and ANY not in there, f"Did you mean {{{meant}}}? {declare}"
        yield Finding("error" if sure else "warning", "misspelt-key", part.path, fact, fix)
    elif not optional:
        near = get_close_matches(key, sorted(anywhere | there), n=1)
        fix = f"Did you mean {{{near[0]}}}? " if near else ""
        fix += (
            "A missing key fails the agent. Make it an earlier agent's output_key, or write "
            f"{{{key}?}} if it may be missing, or {{{{{key}}}}} for the text itself. {declare}"
        )
        yield Finding("warning", "unwritten-key", part.path, fact, fix)


def _early_read(part: Part, key: str, parts: list[Part]) -> Finding:
    # Code that spells the key may only read it, so only an agent is named as the writer.
    writer = next((repr(other.name) for other in parts if other.agent.output_key == key), None)
    return Finding(
        "warning",
        "early-read",
        part.path,
        f"The instruction reads {{{key}}} before {writer or 'any code'} has written it, so on the "
        f"first turn {'it is empty' if writer else 'the agent fails'}.",
        f"Run {writer or 'that code'} before {part.name!r}, not after or beside it. If an earlier "
        f"turn or the caller gives it, write {{{key}?}}.",
    )


def _is_slip(typed: str, real: str) -> bool:
    """Whether the two differ only in case and separators, or by one slip of the finger."""
    one, other = (re.sub(r"[_-]", "", key).casefold() for key in (typed, real))
    if one == other:
        return True
    if min(len(one), len(other)) < 3 or max(len(one), len(other)) < 4:
        return False
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    if any(map(str.isdigit, one + other)):  # `draft2` beside `draft1` is a series.
        return False
    return max(len(one), len(other)) == 1 or (len(one) == 2 and one == other[::-1])


def _endless_cycles(parts: list[Part]) -> Iterator[Finding]:
    def heard(part: Part) -> Iterator[Part]:
        """The children of `part` whose escalation goes on upwards."""
        for how, child, _ in part.links:
            if how not in DELEGATIONS and not child.agent.catches_escalation:
                yield child

    def escalates(part: Part) -> bool:
        exits = any(getattr(tool, "fn", None) is exit_loop.fn for tool in part.tools)
        return exits or part.code.mentions("escalate", "escalated", "exit_loop")

    for part in parts:
        loop = part.agent
        if part.kind not in ("cycle", "room") or not isinstance(loop, CycleAgent | RoomAgent):
            continue
        cap = "max_turns" if isinstance(loop, RoomAgent) else "max_iterations"
        inside = reach([part], heard)
        may_end = loop.until or callable(getattr(loop, "speaker", None))
        if getattr(loop, cap) or may_end or any(map(escalates, inside)):
            continue
        message = f"The {part.kind} has no {cap} and no until, and nothing in it is seen to "
        message += "escalate, so it runs until the run's limits stop it."
        if lost := next(filter(escalates, part.below), None):
            message += f" {lost.name!r} can, but a delegation or an inner cycle keeps that in."
        yield Finding(
            "warning" if any(other.sources for other in inside) else "error",
            "endless-cycle",
            part.path,
            message,
            f"Set {cap}, and give one of its own agents tools=[exit_loop] or set until.",
        )


def _tool_clashes(parts: list[Part]) -> Iterator[Finding]:
    # Under another LlmAgent, an LlmAgent may transfer to its parent and its peers.
    transferring = {part for part in parts if part.agent.sub_agents}
    for parent in parts:
        for how, child, _ in parent.links if isinstance(parent.agent, LlmAgent) else ():
            if how == "transfer" and isinstance(agent := child.agent, LlmAgent):
                peers = len(parent.agent.sub_agents) > 1 and not agent.disallow_transfer_to_peers
                if peers or not agent.disallow_transfer_to_parent:
                    transferring.add(child)
    for part in parts:
        names = Counter(tool.name for tool in dict.fromkeys(part.tools))
        names.update(name for toolset in part.toolsets for name in toolset.tool_names or ())
        added = {}
        if isinstance(part.agent, LlmAgent):
            if part in transferring:
                added["transfer_to_agent"] = ", since Retinue adds one for transfers"
            if part.agent.output_schema is not None:
                added["final_answer"] = ", since Retinue adds one for the output_schema"
        for name, count in names.items():
            if count > 1 or name in added:
                message = f"Two of its tools are named {name!r}{added.get(name, '')}."
                fix = "Rename yours: FunctionTool(fn, name=...)"
                fix += ", or McpServer(..., prefix=...)." if part.toolsets else "."
                yield Finding("error", "tool-clash", part.path, message, fix)


def _unusable_tools(parts: list[Part]) -> Iterator[Finding]:
    for part in parts:
        for tool in part.tools:
            try:
                _ = tool.spec
            except UsageError as error:
                message = f"The tool {tool.name!r} cannot be described to a model."
                yield Finding("error", "unusable-tool", part.path, message, error.message)


def _permissions(parts: list[Part]) -> Iterator[Finding]:
    try:
        check_rules([part.agent for part in parts], ())
    except UsageError as error:
        message = "A permission names a tool that the system does not have."
        yield Finding("error", "unknown-tool", parts[0].path, message, error.message)


def _never_handed_to(parts: list[Part]) -> Iterator[Finding]:
    for graph in parts:
        reached = set(reach([START], graph.after))
        for name, node in graph.nodes.items():
            if name not in reached:
                yield Finding(
                    "warning",
                    "unreachable",
                    (*graph.path, node.name),
                    "No agent that can be reached hands off to it.",
                    f"Add handoff({name!r}) to the tools of one, or take it out of the graph.",
                )


def _left_out(parts: list[Part], defined: tuple[BaseAgent, ...]) -> Iterator[Finding]:
    used = {id(part.agent.identity) for part in parts}
    outside = [outline(agent) for agent in defined if id(agent.identity) not in used]
    # An agent that runs others, or that another runs, belongs to a second system.
    used.update(id(part.agent.identity) for other in outside if other[1:] for part in other)
    for part, *_ in outside:
        if id(part.agent.identity) not in used:
            yield Finding(
                "warning",
                "unreachable",
                part.path,
                f"It is defined, but nothing in {parts[0].name!r} is seen to run it.",
                "List it among an agent's sub_agents, members or tools, or delete it.",
            )


def _undescribed(parts: list[Part]) -> Iterator[Finding]:
    for part in parts:
        custom = getattr(part.agent, "default_transfer_message", None) is not None
        for how, child, _ in part.links:
            agent = child.agent
            # A remote agent takes the description on its card.
            remote = agent.agent if isinstance(agent, TransferAgent) else agent
            is_picked = how == "speaker" and getattr(part.agent, "speaker", "") == "model"
            if not (how == "transfer" or is_picked) or custom or isinstance(remote, RemoteA2aAgent):
                continue
            if not agent.description.strip():
                yield Finding(
                    "warning",
                    "no-description",
                    (*part.path, agent.name),
                    f"It has no description, so {part.name!r} has only its name to choose it by.",
                    "Give it description=, saying which requests it should get.",
                )
