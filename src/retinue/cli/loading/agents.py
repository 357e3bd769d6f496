"""From AGENT on the command line to the agents that it names."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from retinue.cli.loading.modules import MOVE_SCRIPT, import_source, is_file, set_aside_namesakes
from retinue.cli.render import output
from retinue.kernel import BaseAgent, UsageError, choices, system
from retinue.pool import AgentPool
from retinue.pool.serving import PoolOutline

SKIPPED = ("_", ".", "test_", "conftest.", "setup.")
Agents = dict[str, BaseAgent]  # By how the command line would name each: "file.py:variable".


def split(spec: str) -> tuple[str, str]:
    """The file, module or folder in `spec`, and the variable, which may be empty."""
    source, colon, name = spec.rpartition(":")
    # The colon of a drive is part of the path.
    return (source, name) if colon and not (is_file(spec) or os.path.isdir(spec)) else (spec, "")


def load(spec: str, *, functions: bool = False) -> BaseAgent | Callable[..., Any]:
    """The agent that `spec` names, or with `functions` the agent or function."""
    source, name = split(spec)
    module = import_source(source)
    if not name:
        return _only_root(source, _agents_in(module, source))
    valid = [
        key
        for key, value in vars(module).items()
        if isinstance(value, BaseAgent)
        or (functions and callable(value) and getattr(value, "__module__", "") == module.__name__)
    ]
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{source} has no variable {name!r}. {choices(name, valid)}")
        found = getattr(found, part)
    if isinstance(found, BaseAgent) or (functions and callable(found)):
        return found  # type: ignore[no-any-return]
    wanted = "an agent or a function" if functions else "an agent"
    raise UsageError(f"{spec} is a {type(found).__name__}, not {wanted}. {choices('', valid)}")


def find_pool(spec: str) -> AgentPool | None:
    """The pool that `spec` names, or the one in a file that has no agent outside the pool."""
    source, name = split(spec)
    if os.path.isdir(source):
        return None
    module = import_source(source)
    pools = {key: value for key, value in vars(module).items() if isinstance(value, AgentPool)}
    if name or not pools:
        return pools.get(name)
    inside = {a.identity for pool in pools.values() for a in system([PoolOutline(pool)]).values()}
    if any(agent.identity not in inside for agent in _agents_in(module, source).values()):
        return None
    if len({id(pool) for pool in pools.values()}) > 1:
        places = ", ".join(f"{source}:{key}" for key in pools)
        raise UsageError(f"{source} has several pools. Name one: {places}")
    return next(iter(pools.values()))


def load_system(spec: str) -> BaseAgent:
    """The agent that `spec` names, or a root above the templates of its pool."""
    return PoolOutline(pool) if (pool := find_pool(spec)) else load_agent(spec)


def load_agent(spec: str) -> BaseAgent:
    agent = load(spec)
    assert isinstance(agent, BaseAgent)
    return agent


def discover(specs: Sequence[str]) -> Agents:
    """The agents that `specs` name, the roots in the rest, and then the agents that those use.

    An agent below a filter is left out unless it is named, since alone it would run without that.
    """
    found: Agents = {}
    for spec in specs:
        source, name = split(spec)
        if name:
            here = {spec: load_agent(spec)}
        elif os.path.isdir(source):
            here = _agents_in_folder(Path(source))
        else:
            here = _agents_in(import_source(source), source)
        if not here:
            raise _no_agent(spec)
        found |= here
    roots, places = _roots(found), dict[str, str]()
    for place, agent in found.items():
        if place in specs or place in roots:
            first = places.setdefault(agent.name, place)
            if found[first] is not agent:
                raise UsageError(
                    f"{first} and {place} are both named {agent.name!r}. Clients choose an "
                    "agent by name, so rename one, or list the files to serve."
                )
    filtered = {agent.identity for root in roots.values() for agent in _below_filters(root)}
    for place, agent in found.items():
        if agent.identity not in filtered:
            places.setdefault(agent.name, place)  # Two systems may each have a helper of one name.
    return {place: found[place] for place in places.values()}


@contextmanager
def offline(spec: str) -> Iterator[None]:
    """While `spec` is imported, a run that it starts reaches no live model or remote agent."""
    from retinue.testing.system import watch

    with watch.offline() as misses:
        try:
            yield
        except UsageError:
            if not misses:
                raise
    if misses:
        raise UsageError(
            f"Cannot load {spec}: it asks a live model when it is imported. {MOVE_SCRIPT}"
        )


def _agents_in(module: ModuleType, source: str) -> Agents:
    members = vars(module).items()
    return {f"{source}:{key}": value for key, value in members if isinstance(value, BaseAgent)}


def _agents_in_folder(folder: Path) -> Agents:
    """A file that cannot be loaded is left out, with a warning."""
    sys.path.insert(0, str(folder.resolve()))
    found: Agents = {}
    for path in _python_files(folder):
        set_aside_namesakes(path.parent, folder)
        try:
            with offline(str(path)):  # A script among the agents must not spend anything.
                module = import_source(str(path))
        except UsageError as error:
            output.tell(f"Warning: {error}")
        else:
            found |= _agents_in(module, str(path))
    return found


def _python_files(folder: Path) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}. Check its rights.") from error
    for entry in entries:
        if entry.name != "__init__.py" and entry.name.startswith(SKIPPED):
            continue
        inside = [entry / "__init__.py", entry / "agent.py"] if entry.name != "tests" else []
        yield from (p for p in (entry, *inside) if p.suffix == ".py" and os.path.isfile(p))


def _roots(found: Agents) -> Agents:
    """The agents that no other uses. Those that use each other are all roots, or none is."""
    uses = {a.identity: {b.identity for b in system(a.uses()).values()} for a in found.values()}
    used = {b for a in uses for b in uses[a] if a not in uses.get(b, ())}
    return {place: agent for place, agent in found.items() if agent.identity not in used}


def _below_filters(root: BaseAgent) -> Iterable[BaseAgent]:
    """The agents to which a filter, guard or permission of another agent or of a tool applies."""
    first: list[BaseAgent] = []
    for agent in system([root]).values():
        first += agent.uses() if agent.filters else ()
        first += [used for tool in agent.tools if tool.filters for used in tool.agents]
    return system(first).values()


def _only_root(source: str, found: Agents) -> BaseAgent:
    if not found:
        raise _no_agent(source)
    for place in f"{source}:agent", f"{source}:root_agent":
        if place in found:
            return found[place]
    places = {id(agent): place for place, agent in _roots(found).items()}  # One for each alias.
    if len(places) > 1:
        raise UsageError(
            f"{source} has several agents that could be the root. "
            f"Name one: {', '.join(places.values())}"
        )
    return found[places.popitem()[1]]


def _no_agent(source: str) -> UsageError:
    return UsageError(
        f"No agent was found in {source}. Define one at the top level of a file, outside any "
        "function: agent = LlmAgent(name=...)."
    )
