"""Finding mistakes in a system without running it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from retinue.agents import CycleAgent, LlmAgent, RemoteA2aAgent, TransferAgent
from retinue.agents.graph.shape import START
from retinue.analysis.finding import Finding
from retinue.analysis.keys import read_keys, shared_keys
from retinue.analysis.outline import DELEGATIONS, Part, outline, reach
from retinue.kernel import BaseAgent, UsageError, agents_in, check_rules
from retinue.tools.control import exit_loop


def check(
    agent: BaseAgent, *, state: Iterable[str] = (), defined: Iterable[BaseAgent] = ()
) -> list[Finding]:
    """The likely mistakes in the system of `agent`, errors first. No model or tool is called.

    `state` names the keys that the caller gives. `defined` are agents that were meant to be part
    of the system, such as all those in its file.
    """
    parts = outline(agent)
    findings = [
        *read_keys(parts, {state} if isinstance(state, str) else set(state)),
        *shared_keys(parts),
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


def _endless_cycles(parts: list[Part]) -> Iterator[Finding]:
    def heard(part: Part) -> Iterator[Part]:
        """Those of its children whose escalation goes on upwards."""
        for how, child, _ in part.links:
            if how not in DELEGATIONS and not child.agent.catches_escalation:
                yield child

    def escalates(part: Part) -> bool:
        exits = any(getattr(tool, "fn", None) is exit_loop.fn for tool in part.tools)
        return exits or part.code.mentions("escalate", "escalated", "exit_loop")

    for part in parts:
        cycle = part.agent
        if part.kind != "cycle" or not isinstance(cycle, CycleAgent):
            continue
        inside = reach([part], heard)
        if cycle.max_iterations or cycle.until or any(map(escalates, inside)):
            continue
        message = "The cycle has no max_iterations and no until, and nothing in it is seen to "
        message += "escalate, so it runs until the run's limits stop it."
        if lost := next(filter(escalates, part.below), None):
            message += f" {lost.name!r} can, but a delegation or an inner cycle keeps that in."
        yield Finding(
            "warning" if any(other.sources for other in inside) else "error",
            "endless-cycle",
            part.path,
            message,
            "Set max_iterations, and give one of its own agents tools=[exit_loop] or set until.",
        )


def _tool_clashes(parts: list[Part]) -> Iterator[Finding]:
    # Under another LlmAgent, one may transfer to its parent and its peers.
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
    # One that runs others, or that another runs, belongs to a second system.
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
            if how != "transfer" or custom or isinstance(remote, RemoteA2aAgent):
                continue
            if not agent.description.strip():
                yield Finding(
                    "warning",
                    "no-description",
                    (*part.path, agent.name),
                    f"It has no description, so {part.name!r} has only its name to choose it by.",
                    "Give it description=, saying which requests it should get.",
                )
