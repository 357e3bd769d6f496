"""Mistakes with state keys: who reads them, who writes them, and in what order.

Every doubt counts for the system: a key that may be written, on any path, is taken as written.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import combinations

from retinue.agents import LlmAgent, TransferAgent
from retinue.agents.graph.shape import START
from retinue.agents.llm.template import FIELD, KEY
from retinue.analysis.finding import Finding
from retinue.analysis.outline import Part, reach
from retinue.tools.control import Handoff

ANY = "*"  # Stands among keys for those that code computes.


def read_keys(parts: list[Part], given: Collection[str]) -> Iterator[Finding]:
    """Template fields that will find nothing. The caller writes the keys in `given`."""
    before, anywhere = _written_before(parts), _written(parts)
    for part in parts:
        fields = _fields(part)
        there = before[part].union(given)
        for key, optional in fields.items():
            if key in there or key == part.agent.output_key:  # Its own is last turn's answer.
                continue
            if key not in anywhere:
                yield from _unwritten(part, key, optional, there - set(fields), anywhere)
            elif not optional and ANY not in there:
                yield from _early(part, key, parts)


def shared_keys(parts: list[Part]) -> Iterator[Finding]:
    """Keys that are the `output_key` of two branches, with no reducer."""
    for part in parts:
        groups = _branches(part)
        above = [other for other in parts if part in other.below] if groups else []
        # An enclosing reducer applies too, and code may pass one to `ctx.parallel`.
        if any(other.code.mentions("reducers") for other in above):
            continue
        reduced = {key for other in above for key in getattr(other.agent, "reducers", None) or ()}
        reported: set[str] = set()
        for group in groups:
            outputs = [(name, branch, _outputs(branch.below)) for name, branch in group]
            for (one, first, ours), (other, second, theirs) in combinations(outputs, 2):
                for key in sorted((ours & theirs) - reduced - reported):
                    reported.add(key)
                    sure = _always_writes(first, key) and _always_writes(second, key)
                    yield Finding(
                        "error" if sure else "warning",
                        "parallel-write",
                        part.path,
                        f"The branches {one!r} and {other!r} {'' if sure else 'may '}both write "
                        f"{key!r}, and only the later one's value is kept.",
                        f"Give each its own output_key, or add reducers={{{key!r}: ...}}.",
                    )


def _fields(part: Part) -> dict[str, bool]:
    """The keys in its template, and whether each is optional wherever it stands."""
    agent, template = part.agent, ""
    if isinstance(agent, LlmAgent) and isinstance(agent.instruction, str):
        template = agent.instruction
    elif isinstance(agent, TransferAgent) and agent.sub_agents:
        template = agent.transfer_instruction
    fields: dict[str, bool] = {}
    for match in FIELD.finditer(template):
        field = (match[2] or "").strip()
        if KEY.fullmatch(key := field.removesuffix("?")):
            fields[key] = key != field and fields.get(key, True)
    return fields


def _unwritten(
    part: Part, key: str, optional: bool, there: set[str], anywhere: set[str]
) -> Iterator[Finding]:
    declare = f"If the caller gives it, check with --state {key}."
    fact = f"The instruction reads {{{key}{'?' * optional}}}, which no agent is seen to write."
    # It may read {notes} and write `note`, or read both.
    others = sorted(anywhere - {part.agent.output_key, *_fields(part)})
    if meant := next((real for real in [*sorted(there), *others] if _is_slip(key, real)), None):
        sure, fix = not optional and ANY not in there, f"Did you mean {{{meant}}}? {declare}"
        yield Finding("error" if sure else "warning", "misspelt-key", part.path, fact, fix)
    elif not optional:
        near = get_close_matches(key, sorted(anywhere | there), n=1)
        fix = f"Did you mean {{{near[0]}}}? " if near else ""
        fix += f"Make it an earlier agent's output_key, or write {{{key}?}}. {declare}"
        yield Finding("warning", "unwritten-key", part.path, fact, fix)


def _early(part: Part, key: str, parts: list[Part]) -> Iterator[Finding]:
    # Code that spells the key may only read it, so it is not named as the writer.
    if writer := next((other for other in parts if other.agent.output_key == key), None):
        yield Finding(
            "warning",
            "early-read",
            part.path,
            f"The instruction reads {{{key}}} before {writer.name!r} has written it, so on the "
            "first turn it is empty.",
            f"Run {writer.name!r} before {part.name!r}, not after or beside it. If an earlier "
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


def _outputs(parts: Iterable[Part]) -> set[str]:
    return {part.agent.output_key for part in parts if part.agent.output_key}


def _by_code(part: Part) -> set[str]:
    keys = {tool.state_key for tool in part.tools if isinstance(tool, Handoff)}
    if part.uses_state:
        keys.update(filter(KEY.fullmatch, part.code.texts), [ANY] * part.code.computes_keys)
    return keys


def _written(parts: Collection[Part]) -> set[str]:
    return _outputs(parts).union(*map(_by_code, parts))


def _written_before(parts: list[Part]) -> dict[Part, set[str]]:
    """For each agent, the keys that may be written when it reads, in any place where it stands."""
    writes = {part: _written(part.below) for part in parts}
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


def _branches(part: Part) -> list[list[tuple[str, Part]]]:
    if part.kind == "parallel":
        return [[(link.part.name, link.part) for link in part.links if link.how == "branch"]]
    rounds = _rounds(part) if part.kind == "graph" else []
    return [[(name, part.nodes[name]) for name in group] for group in rounds]


def _always_writes(branch: Part, key: str) -> bool:
    """Whether a model's reply goes to `key` on every path. Code may well reply with nothing."""
    sure = reach([branch], lambda p: (k.part for k in p.links if k.how in ("step", "branch")))
    return any(part.agent.output_key == key and part.kind != "function" for part in sure)
