"""State keys: who reads them, who writes them, and in what order.

Every doubt counts for the system: a key that may be written, on any path, is taken as written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from retinue.agents import LlmAgent, TransferAgent
from retinue.agents.graph.shape import START
from retinue.agents.llm.template import KEY, keys_in
from retinue.analysis.outline import Part, reach
from retinue.tools.control import Handoff

ANY = "*"  # Stands among keys for those that code computes.


def template_keys(part: Part, known: Collection[str]) -> dict[str, bool]:
    """The keys that the agent's template reads, and whether each is optional wherever it stands."""
    agent = part.agent
    if isinstance(agent, LlmAgent) and isinstance(agent.instruction, str):
        return keys_in(agent.instruction, known)
    if isinstance(agent, TransferAgent) and agent.sub_agents:
        return keys_in(agent.transfer_instruction, known)
    return {}


def output_keys(parts: Iterable[Part]) -> set[str]:
    return {part.agent.output_key for part in parts if part.agent.output_key}


def _by_code(part: Part) -> set[str]:
    keys = {tool.state_key for tool in part.tools if isinstance(tool, Handoff)}
    if part.uses_state:
        keys.update(filter(KEY.fullmatch, part.code.texts), [ANY] * part.code.computes_keys)
    return keys


def written(parts: Collection[Part]) -> set[str]:
    return output_keys(parts).union(*map(_by_code, parts))


def written_before(parts: list[Part]) -> dict[Part, set[str]]:
    """For each agent, the keys that may be written when it reads, in any place where it stands."""
    writes = {part: written(part.below) for part in parts}
    inherited: dict[Part, set[str]] = {part: set() for part in parts}
    waiting = dict.fromkeys(reversed(parts))
    while waiting:
        part, _ = waiting.popitem()
        for child, earlier in _order(part):
            keys = inherited[part].union(_by_code(part), *(writes[other] for other in earlier))
            if not keys <= inherited[child]:
                inherited[child] |= keys
                waiting[child] = None
    # An agent asks its model again after its tools, and after those that it transferred to.
    return {
        part: keys.union(_by_code(part), *(writes[link.part] for link in part.links))
        for part, keys in inherited.items()
    }


def _order(part: Part) -> Iterator[tuple[Part, list[Part]]]:
    """Each child, with those that may have run before it."""
    children = [link.part for link in part.links]
    once = part.kind == "chain" or getattr(part.agent, "max_iterations", None) == 1
    for number, (how, child, label) in enumerate(part.links):
        if how == "branch":
            yield child, []
        elif how == "step":
            yield child, children[:number] if once else children
        elif how == "speaker":  # Any member may speak first, or after any other.
            yield child, children
        elif how == "node" and part.kind == "graph":
            yield child, [part.nodes[name] for name in _nodes_before(part, label)]
        else:
            yield child, [part]


def _nodes_before(graph: Part, node: str) -> list[str]:
    if node in reach(graph.after(node), graph.after):
        return list(graph.nodes)
    without = reach([START], lambda name: () if name == node else graph.after(name))
    beside = next((group for group in _rounds(graph) if node in group), [node])
    return [name for name in without if name in graph.nodes and name not in beside]


def _rounds(graph: Part) -> list[list[str]]:
    """Groups of nodes that surely run together: each has one way in, a plain edge from one node."""
    ways_in: dict[str | None, list[str | None]] = {}
    for source, target, when in graph.routes:
        ways_in.setdefault(target, []).append(source if when is None else None)
    groups: dict[str, list[str]] = {}
    for name in () if None in ways_in else graph.nodes:
        match ways_in.get(name):
            case [str(source)]:
                groups.setdefault(source, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def branches(part: Part) -> list[list[tuple[str, Part]]]:
    if part.kind == "parallel":
        return [[(link.part.name, link.part) for link in part.links if link.how == "branch"]]
    rounds = _rounds(part) if part.kind == "graph" else []
    return [[(name, part.nodes[name]) for name in group] for group in rounds]


def always_writes(branch: Part, key: str) -> bool:
    """Whether a model's reply goes to `key` on every path. Code may well reply with nothing."""
    sure = reach([branch], lambda p: (k.part for k in p.links if k.how in ("step", "branch")))
    return any(part.agent.output_key == key and part.kind != "function" for part in sure)
