"""From AGENT on the command line to the agents that it names."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from retinue.cli.loading.modules import MOVE_SCRIPT, import_source, is_file, set_aside_namesakes
from retinue.cli.render import output
from retinue.kernel import BaseAgent, UsageError, choices, hooks_of, system
from retinue.pool import AgentPool
from retinue.pool.serving import PoolOutline
from retinue.runner import Runner
from retinue.runner.derived import agent_of

if TYPE_CHECKING:
    from retinue.server.service import RunService

SERVER = "retinue.server.app"  # An extra. A process that has not imported it holds no app.
SKIPPED = ("_", ".", "test_", "conftest.", "setup.")
Agents = dict[str, BaseAgent]  # By how the command line would name each: "file.py:variable".
Runners = dict[str, Runner]


def split(spec: str) -> tuple[str, str]:
    """The file, module or folder in `spec`, and the variable, which may be empty."""
    source, colon, name = spec.rpartition(":")
    # The colon of a drive is part of the path.
    return (source, name) if colon and not (is_file(spec) or os.path.isdir(spec)) else (spec, "")


def load(spec: str, *, functions: bool = False) -> BaseAgent | Runner | Callable[..., Any]:
    """The agent that `spec` names, in its runner if it has one, or with `functions` a function."""
    found = _named(spec, functions=functions)
    return _in_runner(found, _runners()) if isinstance(found, BaseAgent) else found


def _named(spec: str, *, functions: bool = False) -> Any:
    source, name = split(spec)
    module = import_source(source)
    if not name:
        if not (offered := _offered_in(module, source)) and find_pool(source):
            raise _only_pool(source)
        return _only_root(source, offered)
    valid = [
        key
        for key, value in vars(module).items()
        if isinstance(value, BaseAgent | Runner)
        or (functions and callable(value) and getattr(value, "__module__", "") == module.__name__)
    ]
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{source} has no variable {name!r}. {choices(name, valid)}")
        found = getattr(found, part)
    if service := _service_of(found):
        roots = service.roots
        found = roots.dispatchers.get(roots.default or "")
        if not isinstance(found, Runner):
            raise UsageError(f"{spec} is an app with no single root agent. {choices('', valid)}")
    if isinstance(found, AgentPool):
        raise _only_pool(spec)
    if isinstance(found, BaseAgent | Runner) or (functions and callable(found)):
        return found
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


def load_system(spec: str) -> BaseAgent | Runner:
    """The agent that `spec` names, or a root above the templates of its pool."""
    return PoolOutline(pool) if (pool := find_pool(spec)) else load_agent(spec)


def load_agent(spec: str) -> BaseAgent | Runner:
    agent = load(spec)
    assert isinstance(agent, BaseAgent | Runner)
    return agent


def as_agent(root: BaseAgent | Runner) -> BaseAgent:
    """Where no runner can go, a copy of its agent takes its filters and its model."""
    if not isinstance(root, Runner):
        return root
    agent = copy(root.agent)
    agent.filters = (*root.filters, *agent.filters)
    agent.hooks = hooks_of(agent.filters)
    agent.model = root.settings.model if agent.model is None else agent.model
    return agent


def discover(specs: Sequence[str]) -> dict[str, BaseAgent | Runner]:
    """The agents that `specs` name, the roots in the rest, and then the agents that those use.

    An agent below a filter is left out unless it is named, since alone it would run without that.
    """
    found, runners, named = Agents(), Runners(), Runners()
    for spec in specs:
        source, name = split(spec)
        if name:
            here = {spec: agent_of(given := _named(spec))}
            named |= {spec: given} if isinstance(given, Runner) else {}
        elif os.path.isdir(source):
            here = _agents_in_folder(Path(source))
        else:
            here = _offered_in(import_source(source), source)
        if not here:
            raise _no_agent(spec)
        found |= here
        runners |= _runners()
    roots, places = _roots(found), dict[str, str]()
    for place, agent in found.items():
        if place in specs or place in roots:
            first = places.setdefault(agent.name, place)
            if found[first] is not agent:
                raise UsageError(
                    f"{first} and {place} are both named {agent.name!r}. Clients choose an "
                    "agent by name, so rename one, or list the files to serve."
                )
    filtered = {agent.identity for agent in _below_filters(roots.values(), runners.values())}
    for place, agent in found.items():
        if agent.identity not in filtered:
            places.setdefault(agent.name, place)  # Two systems may each have a helper of one name.
    return {place: _in_runner(found[place], named, runners) for place in places.values()}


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


def _offered_in(module: ModuleType, source: str) -> Agents:
    """Also an agent that only a runner holds, unless it is apart from the module's other agents."""
    found = _agents_in(module, source)
    own = {agent.identity for agent in found.values()}
    for key, value in vars(module).items():
        if not isinstance(value, Runner) or value.agent.identity in own:
            continue
        if not own or any(each.identity in own for each in value.settings.agents.values()):
            found[f"{source}:{key}"] = value.agent
    return found


def apps() -> dict[str, RunService]:
    """What is behind each top-level app of `create_app`."""
    return _services_among(_top_level())


def names_app(spec: str) -> bool:
    source, name = split(spec)
    return bool(name and _service_of(getattr(import_source(source), name, None)))


def _service_of(value: object) -> RunService | None:
    server = sys.modules.get(SERVER)
    return server.service_of(value) if server else None


def _services_among(values: dict[str, Any]) -> dict[str, RunService]:
    return {place: service for place, value in values.items() if (service := _service_of(value))}


def _runners() -> Runners:
    """The top-level runners, and those of the top-level apps."""
    values = _top_level()
    found = {place: value for place, value in values.items() if isinstance(value, Runner)}
    for place, service in _services_among(values).items():
        for runner in service.roots.runners:
            name = runner.agent.name
            found[place if name == service.roots.default else f"{place} ({name})"] = runner
    return found


def _top_level() -> dict[str, Any]:
    """The runners and apps of any module, since a file may import an agent without those."""
    kinds = (Runner, server.App) if (server := sys.modules.get(SERVER)) else Runner
    return {
        f"{_source_of(name, module)}:{key}": value
        for name, module in sys.modules.copy().items()
        for key, value in getattr(module, "__dict__", {}).copy().items()
        if issubclass(type(value), kinds)  # `isinstance` would wake a library's lazy proxies.
    }


def _source_of(name: str, module: ModuleType) -> str:
    file = getattr(module, "__file__", None)
    return str(file).removeprefix(os.path.join(os.getcwd(), "")) if file else name


def _in_runner(agent: BaseAgent, *groups: Runners) -> BaseAgent | Runner:
    """The runner of `agent` in the first group that has one, or else `agent`."""
    for group in groups:
        ours = {place: runner for place, runner in group.items() if runner.agent is agent}
        kinds = [
            (r.filters, r.settings.limits, r.settings.model, r.deps_factory) for r in ours.values()
        ]
        if any(kind != kinds[0] for kind in kinds):
            raise UsageError(
                f"The runners of {agent.name!r} differ in filters, limits, model or deps_factory. "
                f"Name one: {', '.join(ours)}"
            )
        if ours:
            return ours.popitem()[1]
    return agent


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
            found |= _offered_in(module, str(path))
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


def _below_filters(roots: Iterable[BaseAgent], runners: Iterable[Runner]) -> Iterator[BaseAgent]:
    """The agents below a filter, guard or permission of another agent, a tool or a runner."""
    first = [used for runner in runners if runner.filters for used in runner.agent.uses()]
    for agent in (each for root in roots for each in system([root]).values()):
        first += agent.uses() if agent.filters else ()
        first += [used for tool in agent.tools if tool.filters for used in tool.agents]
    return (each for agent in first for each in system([agent]).values())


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


def _only_pool(spec: str) -> UsageError:
    return UsageError(
        f"{spec} holds a pool, and this command takes an agent. Talk to a pool's agents and "
        f"decide their pauses with `retinue serve {spec}`, or from Python."
    )
