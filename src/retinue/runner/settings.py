"""What a runner works out once, for all its runs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import cache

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
    hooks_of,
    system,
)
from retinue.models import prices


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
            found.check(names)
