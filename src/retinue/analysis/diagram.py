"""A system drawn as a tree, as Mermaid or as DOT."""

from __future__ import annotations

import re
from collections.abc import Iterator

from retinue.agents import CycleAgent, RoomAgent
from retinue.agents.graph.shape import END, START
from retinue.analysis.messages import inert
from retinue.analysis.outline import Link, Part, outline, reach
from retinue.kernel import BaseAgent, Value
from retinue.pool import AgentPool

# Edges that code always takes are solid. Edges that a model or a router chooses are dashed.
FIXED = ("step", "branch", "edge", "calls")


class Node(Value, frozen=True, omit_defaults=False):
    """An agent, or the end of a graph. `details` are short facts about it."""

    id: str
    name: str
    kind: str
    details: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()


class Edge(Value, frozen=True, omit_defaults=False):
    """How `source` leads to `target`. An "edge" or a "route" joins the nodes of a graph."""

    source: str
    target: str
    kind: str
    label: str = ""


class Diagram:
    """The system of `agent`, each agent once. `nodes` start with the root."""

    def __init__(self, agent: BaseAgent | AgentPool) -> None:
        parts = outline(agent)
        self._nodes = {
            part: Node(f"n{number}", part.name, _kind(part), tuple(_details(part)), _tools(part))
            for number, part in enumerate(parts)
        }
        self._root = parts[0]
        self.nodes = list(self._nodes.values())
        self.edges = list(dict.fromkeys(edge for part in parts for edge in self._edges(part)))
        ends = {edge.target: None for edge in self.edges if edge.target.endswith("_end")}
        self.nodes += [Node(end, "END", "end") for end in ends]

    def tree(self) -> str:
        """Lines for a terminal. What an agent runs is listed only where it first stands."""
        lines, drawn = [], set()
        stack = [("", "", "", self._root, "")]
        while stack:
            lead, indent, role, part, onward = stack.pop()
            node, again = self._nodes[part], part in drawn
            facts = ["see above"] if again else [node.kind, *node.details]
            lines.append(inert(f"{lead}{role}{node.name} ({'; '.join(facts)}){onward}"))
            drawn.add(part)
            for number, link in enumerate(() if again else reversed(part.links)):
                fork, rail = ("├─ ", "│  ") if number else ("└─ ", "   ")
                entry = _role(link), link.part, _onward(part, link.label)
                stack.append((indent + fork, indent + rail, *entry))
        return "\n".join(lines)

    def mermaid(self) -> str:
        lines = ["flowchart TD"]
        for node in self.nodes:
            text = "<br>".join(map(_mermaid, _caption(node)))
            lines.append(
                f'  {node.id}(["{text}"])' if node.kind == "end" else f'  {node.id}["{text}"]'
            )
        for edge in self.edges:
            arrow = "-->" if edge.kind in FIXED else "-.->"
            label = f'|"{_mermaid(edge.label)}"|' if edge.label.strip() else ""
            lines.append(f"  {edge.source} {arrow}{label} {edge.target}")
        return "\n".join(lines)

    def dot(self) -> str:
        lines = ["digraph {", "  node [shape=box];"]
        for node in self.nodes:
            text = r"\n".join(map(_dot, _caption(node)))
            lines.append(f'  {node.id} [label="{text}"{", shape=oval" * (node.kind == "end")}];')
        for edge in self.edges:
            style = "" if edge.kind in FIXED else ", style=dashed"
            lines.append(f'  {edge.source} -> {edge.target} [label="{_dot(edge.label)}"{style}];')
        return "\n".join([*lines, "}"])

    def _edges(self, part: Part) -> Iterator[Edge]:
        own = self._nodes[part].id
        ids = {name: self._nodes[node].id for name, node in part.nodes.items()}
        entered = set(reach([START], part.after))
        for how, child, label in part.links:
            if how != "node" or label not in entered:
                yield Edge(own, self._nodes[child].id, how, f"{how} {label}".strip())
        ids |= {START: own, END: f"{own}_end"}
        for source, target, when in part.routes:
            for end in [*part.nodes, END] if target is None else [target]:
                yield Edge(ids[source], ids[end], "edge" if when is None else "route", when or "")


def _kind(part: Part) -> str:
    return type(part.agent).__name__ if part.kind == "custom" else part.kind


def _tools(part: Part) -> tuple[str, ...]:
    return tuple(tool.name for tool in part.tools if not tool.agents)


def _details(part: Part) -> Iterator[str]:
    agent = part.agent
    if isinstance(agent, CycleAgent) and agent.max_iterations:
        yield f"at most {agent.max_iterations} times"
    if isinstance(agent, RoomAgent):
        yield f"speaker: {'a function' if callable(agent.speaker) else agent.speaker}"
        if agent.max_turns:
            yield f"at most {agent.max_turns} turns"
    if part.nodes:
        yield f"starts at {_targets(part, START)}"
    if tools := _tools(part):
        yield f"tools: {', '.join(tools)}"
    for toolset in part.toolsets:
        names = "all" if toolset.tool_names is None else ", ".join(toolset.tool_names) or "none"
        yield f"tools from {toolset.name}: {names}"
    if agent.output_key:
        yield f"writes {agent.output_key}"


def _role(link: Link) -> str:
    if link.how == "template" and link.label:
        return f"{link.label}: "
    if link.how == "node":
        return "" if link.label == link.part.name else f"{link.label}: "
    return f"{link.label}. " if link.how == "step" else f"{link.how}: "


def _onward(graph: Part, node: str) -> str:
    return f" -> {_targets(graph, node)}" if node in graph.nodes else ""


def _targets(graph: Part, node: str) -> str:
    names = {None: "any node", END: "END"}
    return ", ".join(
        f"{names.get(target, target)}{'' if when in (None, target) else f' [{when}]'}"
        for source, target, when in graph.routes
        if source == node
    )


def _caption(node: Node) -> list[str]:
    return [node.name] if node.kind == "end" else [node.name, node.kind, *node.details]


def _mermaid(text: str) -> str:
    # Even in quotes, Mermaid reads HTML, Markdown, icons, maths and the words "direction TB".
    active = r"[^\w ]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) "
    return re.sub(active, lambda match: f"#{ord(match[0])};", inert(text))


def _dot(text: str) -> str:
    return inert(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
