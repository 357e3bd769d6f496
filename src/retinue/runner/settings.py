"""What a runner works out once, for all its runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from types import CodeType
from typing import Any

from retinue import models
from retinue.kernel import (
    AgentNode,
    BaseAgent,
    BaseFilter,
    BaseTool,
    Limits,
    ModelChoice,
    Rule,
    RunSettings,
    UsageError,
    hooks_of,
    system,
)
from retinue.models import prices

DepsFactory = Callable[[str, str], Any]  # Of the user's id and the session's, sync or async.


def settings_for(
    agent: BaseAgent, model: ModelChoice | None, limits: Limits, filters: Sequence[BaseFilter]
) -> RunSettings:
    agents = system([agent])
    check_rules(agents.values(), filters)
    named = cache(models.resolve)
    return RunSettings(
        root=AgentNode(agent=agent),
        agents=agents,
        output_keys=frozenset(each.output_key for each in agents.values() if each.output_key),
        hooks=hooks_of(filters),
        rules=[found for found in filters if isinstance(found, Rule)],
        limits=limits,
        model=model,
        # pydantic-ai's models compare equal though their keys differ, so they are not cached.
        resolve=lambda spec: named(spec) if isinstance(spec, str | None) else models.resolve(spec),
        price=prices.price,
    )


def check_rules(agents: Collection[BaseAgent], filters: Iterable[BaseFilter]) -> None:
    """Check `filters`, and those of `agents` and their tools, against the names of those tools."""
    tools = [tool for agent in agents for tool in agent.tools or () if isinstance(tool, BaseTool)]
    names = {tool.name for tool in tools}
    for toolset in (found for agent in agents for found in getattr(agent, "toolsets", ())):
        if toolset.tool_names is None:
            return  # Any name may be one of that toolset's, which only a run can list.
        names.update(toolset.tool_names)
    owners: list[BaseAgent | BaseTool] = [*agents, *tools]
    for found in [*filters, *(found for owner in owners for found in owner.filters)]:
        if isinstance(found, Rule):
            found.check(names.union(*map(_step_names, agents)))


def _step_names(agent: BaseAgent) -> set[str]:
    """What the steps of `agent` may be called: the texts in the code that calls `step`."""
    if agent.acts_elsewhere:
        return {agent.name}
    names: set[str] = set()
    codes = [getattr(getattr(agent, "fn", agent.run), "__code__", None)]
    for code in codes:
        if isinstance(code, CodeType):
            codes += code.co_consts
            if "step" in code.co_names:
                names.update(text for text in code.co_consts if isinstance(text, str))
    return names


def check_deps_factory(factory: DepsFactory | None, deps: Any = None) -> DepsFactory | None:
    if not (factory is None or callable(factory)):
        raise UsageError(f"deps_factory is {factory!r:.80}. Give fn(user_id, session_id).")
    if factory and deps is not None:
        raise UsageError("Both deps and deps_factory are given. Give one of the two.")
    return factory
