"""The drawing of a system, laid out by Graphviz, with the way that a run took lit up."""

from __future__ import annotations

import threading
import unicodedata
from collections import Counter, defaultdict
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import msgspec

from retinue import analysis
from retinue.kernel import BaseAgent, Called, Done, ancestors
from retinue.server.reading import StoredRun

MAX_DRAWN = 400  # Agents and arrows. Graphviz takes seconds over more, so they get the tree.
MAX_PEERS = 3  # More peers that all lead to each other get no arrows but those that were taken.
COLUMN = 12  # Agents in one column of a fan.
HEIGHT = 34  # Of an agent's box, in pixels. Graphviz takes inches, of 72 each.
STYLES = {"transfer": "handoff", "route": "handoff", "peer": "peer"}
STYLES |= dict.fromkeys(["tool", "member", "task", "code"], "delegation")

Pair = tuple[str, str]
_graphviz = threading.Lock()  # The library keeps global state.


class Trail:
    """Where a run has been and is, by the names of its agents."""

    def __init__(self, run: StoredRun | None) -> None:
        self.states: dict[str, str] = {}
        self.handoffs: set[Pair] = set()
        self.calls: set[Pair] = set()
        self.follows: set[Pair] = set()  # Under one caller, the second began next.
        self.later: set[Pair] = set()  # Under one caller, the second began at any later time.
        self.lasts: set[Pair] = set()  # A caller, and an agent that it ended on.
        if run is not None:
            self._read(run)

    def _read(self, run: StoredRun) -> None:
        steps, called = run.log.steps(), run.log.called
        self.handoffs = {(s.path[-1], s.transfer) for s in steps.values() if s.transfer and s.path}
        ended: dict[str, set[str]] = defaultdict(set)  # These three are by the caller's key.
        latest: dict[str, set[str]] = defaultdict(set)
        begun: set[str] = set()
        for record in run.log.records:
            if not (isinstance(record, Called | Done) and record.key in called):
                continue
            step = steps[record.key]
            above = next((key for key in ancestors(step.key) if key in called), "")
            if isinstance(record, Done):
                self.lasts |= {(step.name, last) for last in latest[step.key] if not step.failure}
                latest[above] = {step.name} | (set() if above in begun else latest[above])
                ended[above].add(step.name)
                begun.discard(above)
                continue
            begun.add(above)
            follows = {(before, step.name) for before in latest[above]}
            self.follows |= follows
            self.later |= {(before, step.name) for before in ended[above]}
            if above and not follows & self.handoffs:
                self.calls.add((steps[above].name, (*record.above, step.name)[0]))
                if not follows:
                    self.follows.add((steps[above].name, step.name))
            self.states[step.name] = step.status or run.status
        busy = [key for key in called if steps[key].status is None and run.status == "running"]
        waiting = {above for key in busy for above in ancestors(key)}
        self.states |= {steps[key].name: "active" for key in busy if key not in waiting}

    def took(self, kind: str, pair: Pair, starts: bool) -> bool:
        """Whether the run went along an edge. One that `starts` a graph leaves the graph itself."""
        if kind == "transfer":
            return pair in self.handoffs
        if kind == "route" or (kind == "edge" and starts):
            return pair in self.follows
        return pair in (self.later if kind == "edge" else self.calls)


def drawing(agent: BaseAgent, run: StoredRun | None) -> dict[str, Any]:
    """Boxes and arrows with their places, or else the system as a `tree` of text."""
    diagram, trail = analysis.Diagram(agent), Trail(run)
    edges = _edges(diagram, trail)
    if not find_spec("pygraphviz"):
        return {"tree": diagram.tree(), "hint": "For a drawing, pip install 'retinue[studio]'."}
    if len(diagram.nodes) + len(edges) > MAX_DRAWN:
        return {"tree": diagram.tree(), "hint": "This system is too large to draw."}
    linked, entered = {e["target"] for e in edges}, {e["target"] for e in edges if e["lit"]}
    nodes: list[dict[str, Any]] = []
    for node in diagram.nodes:
        tools = f"{len(node.tools)} tool{'s' * (len(node.tools) > 1)}" if node.tools else ""
        caption = " · ".join(filter(None, [node.kind[:20], tools]))
        state = trail.states.get(node.name)
        if node.kind == "end":
            caption, state = "", "ok" if node.id in entered else None
        if node.kind != "end" or node.id in linked:
            state = state or ("unused" if trail.states else "idle")
            width = max(_width(node.name), _width(caption) * 0.75) + 20
            shown = {"caption": caption, "details": node.details, "state": state, "width": width}
            nodes.append({"id": node.id, "name": node.name, "height": HEIGHT, **shown})
    places, curves, size = _layout(
        tuple((node["id"], node["width"]) for node in nodes),
        tuple((e["source"], e["target"], len(e["label"]), e["ranks"]) for e in edges),
    )
    return {
        "nodes": [node | places[node["id"]] for node in nodes],
        "edges": [edge | curve for edge, curve in zip(edges, curves, strict=True)],
        **size,
    }


def _edges(diagram: analysis.Diagram, trail: Trail) -> list[dict[str, Any]]:
    names = {node.id: node.name for node in diagram.nodes}
    graphs = {node.id for node in diagram.nodes if node.kind == "graph"}
    found: dict[tuple[str, str, str], dict[str, Any]] = {}

    def add(source: str, target: str, kind: str, label: str, lit: bool, ranks: int = 1) -> None:
        style = STYLES.get(kind, "fixed")
        edge = found.setdefault((source, target, style), {"label": "", "ranks": ranks})
        edge |= {"source": source, "target": target, "names": [names[source], names[target]]}
        edge |= {"style": style, "lit": lit or edge.get("lit", False)}
        edge["label"] = ", ".join(filter(None, [edge["label"], label]))[:40]

    routes = {(e.source, e.target) for e in diagram.edges if e.kind == "route"}
    mutual = Counter(a for a, b in routes if a != b and (b, a) in routes)
    peers = {id for id, count in mutual.items() if count >= MAX_PEERS}
    for edge in diagram.edges:
        source, target, kind = edge.source, edge.target, edge.kind
        pair = names[source], names[target]
        lit = trail.took(kind, pair, source in graphs)
        if target.endswith("_end"):
            lit = (names[target.removesuffix("_end")], pair[0]) in trail.lasts
        label = edge.label.removeprefix("step ") if kind in ("step", "route") else ""
        label = "" if label in ("handoff", "router", pair[1]) else label
        if not (kind == "route" and source in peers and (target in peers or "_end" in target)):
            add(source, target, kind, label, lit)
        elif lit:
            add(source, target, kind, label, True, int(target not in peers))
    for graph in sorted(graphs):
        entries = {b for a, b in routes if a == graph} & peers
        for peer in (n.id for n in diagram.nodes if n.id in peers - entries):
            if any((entry, peer) in routes for entry in entries):
                add(graph, peer, "peer", "", False)
    for node in diagram.nodes:
        if node.kind == "cycle":
            steps = (name for caller, name in trail.calls if caller == node.name)
            add(node.id, node.id, "step", "repeats", any((n, n) in trail.later for n in steps))
    # A handoff to a peer, or back to a parent, has no edge of its own until it is taken.
    ids = {name: id for id, name in reversed(names.items())}
    for source, target in sorted(trail.handoffs):
        if source in ids and target in ids and (ids[source], ids[target], "handoff") not in found:
            add(ids[source], ids[target], "transfer", "", True, 0)
    _stagger([*found.values()])
    return [*found.values()]


def _stagger(edges: list[dict[str, Any]]) -> None:
    """Spread a wide fan of agents that lead nowhere over columns, as one would be too tall."""
    fans: dict[str, list[dict[str, Any]]] = defaultdict(list)
    sources = {edge["source"] for edge in edges if edge["ranks"]}
    for edge in edges:
        if edge["ranks"] and edge["target"] not in sources:
            fans[edge["source"]].append(edge)
    for fan in fans.values():
        for number, edge in enumerate(fan):
            edge["ranks"] = 1 + number % (1 + len(fan) // COLUMN)


def _width(text: str) -> float:
    return sum(12 if unicodedata.east_asian_width(each) in "WF" else 7.6 for each in text)


@lru_cache(maxsize=32)
def _layout(
    nodes: tuple[tuple[str, float], ...], edges: tuple[tuple[str, str, int, int], ...]
) -> tuple[dict[str, Any], list[dict[str, Any]], dict[str, float]]:
    """Graphviz gets only sizes, and so none of the user's text."""
    import pygraphviz

    with _graphviz:
        graph = pygraphviz.AGraph(directed=True, strict=False, rankdir="LR", ordering="out")
        graph.graph_attr.update(nodesep=0.1, ranksep=0.4 + min(len(nodes), 30) / 40)
        for id, width in nodes:
            size = {"width": width / 72, "height": HEIGHT / 72, "fixedsize": True}
            graph.add_node(id, label="", shape="box", **size)
        for number, (source, target, letters, ranks) in enumerate(edges):
            # With no port, a fan of arrows would end on the tops and bottoms of the boxes.
            ends = {"headport": "w"} if ranks and source != target else {}
            look: dict[str, Any] = {
                "label": "n" * letters,
                "fontsize": 11,
                "arrowsize": 0.6,
                **ends,
            }
            look["minlen"] = max(ranks, 1)
            graph.add_edge(source, target, id=number, constraint=bool(ranks), **look)
        laid = msgspec.json.decode(graph.draw(format="json0", prog="dot"))
        graph.close()
    *_, width, height = map(float, laid["bb"].split(","))

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(",")[-2:])
        return round(x + 12, 1), round(height - y + 12, 1)

    curves = []
    for edge in sorted(laid.get("edges", []), key=lambda edge: int(edge["id"])):
        tip, start, *rest = ("{} {}".format(*point(each)) for each in edge["pos"].split())
        at = point(edge["lp"]) if "lp" in edge else None
        curves.append({"path": f"M{start}C{' '.join(rest)}L{tip}", "at": at})
    places = {node["name"]: {"at": point(node["pos"])} for node in laid["objects"]}
    return places, curves, {"width": width + 24, "height": height + 24}
