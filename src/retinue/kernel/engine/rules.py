"""Filters that bind a whole subtree, and judge each tool call after every other filter."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from retinue.kernel.filters import BaseFilter

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.engine.frame import Frame
    from retinue.kernel.engine.tool import BaseTool


class Rule(BaseFilter):
    """It holds for its runner, agent or tool, and for all their descendants."""

    relaxes = False  # Whether it lifts the need for approval that rules further out set.

    def needs_approval(self, tool: BaseTool) -> bool:
        """Judge a call. To deny it, raise `ToolError`."""
        return False

    def check(self, tool_names: Collection[str]) -> None:
        """Raise `UsageError` if this rule names a tool that its system does not have."""


def rules_in(filters: Iterable[BaseFilter]) -> list[Rule]:
    return [found for found in filters if isinstance(found, Rule)]


def check_rules(agents: Collection[BaseAgent], filters: Iterable[BaseFilter]) -> None:
    """Check `filters`, and those of `agents` and their tools, against the names of those tools."""
    tools = [tool for agent in agents for tool in agent.tools or () if hasattr(tool, "hooks")]
    names = {tool.name for tool in tools}
    for toolset in (found for agent in agents for found in getattr(agent, "toolsets", ())):
        if toolset.tool_names is None:
            return  # Any name may be one of its tools, which only a run can list.
        names.update(toolset.tool_names)
    owners: list[BaseAgent | BaseTool] = [*agents, *tools]
    for rule in rules_in([*filters, *(found for owner in owners for found in owner.filters)]):
        rule.check(names)


def binding(frame: Frame) -> list[Rule]:
    """The rules over `frame`, outermost first. The list is not the caller's to change."""
    run, rules = frame.run, []
    if not (frame.place.filtered or run.tool_rules):
        return run.setup.rules
    while (parent := frame.parent) is not frame:
        if frame.key in run.tool_rules:
            rules += run.tool_rules[frame.key][::-1]
        if frame.place is not parent.place:
            for agent in frame.place.lineage[::-1]:
                if agent.filters:
                    rules += rules_in(agent.filters)[::-1]
        frame = parent
    return run.setup.rules + rules[::-1]


def judge(frame: Frame, tool: BaseTool) -> bool:
    """Whether the call in `frame` needs approval. A denial by any rule raises."""
    needed = False
    for rule in binding(frame):
        needed = rule.needs_approval(tool) or (needed and not rule.relaxes)
    return needed
