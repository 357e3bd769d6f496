"""A set of templates, checked once, and the agents that are made from them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, TypeVar

from retinue.agents import LlmAgent
from retinue.agents.llm.agent import as_tools
from retinue.kernel import BaseFilter, BaseTool, UsageError, choices
from retinue.pool.tasks import TASK_RUN, TaskTool
from retinue.pool.template import AgentTemplate, Subagents
from retinue.runner.settings import check_rules
from retinue.tools.workspace import Workspace

Folder = Workspace | str | os.PathLike[str] | None
A = TypeVar("A", bound=LlmAgent)


class Catalog:
    def __init__(self, templates: Iterable[AgentTemplate], workspace: Folder) -> None:
        self.templates: dict[str, AgentTemplate] = {}
        for template in templates if isinstance(templates, Iterable) else [templates]:
            if not isinstance(template, AgentTemplate):
                raise UsageError(f"{template!r} is no template. Give AgentTemplate(id=...).")
            if template.id in self.templates:
                raise UsageError(f"Two templates have the id {template.id!r}. Rename one.")
            self.templates[template.id] = template
        if not self.templates:
            raise UsageError("There are no templates. Give at least one AgentTemplate.")
        if workspace is not None and not isinstance(workspace, Workspace):
            workspace = Workspace(workspace)
        self._workspace = workspace
        self._tools = {id: self._own_tools(template) for id, template in self.templates.items()}
        # Each template as it stands. What runs is a variant of one of these.
        self.agents: dict[str, LlmAgent] = {}
        for template in self.templates.values():
            self.agents[template.id] = self.build(LlmAgent, template, template.subagents)

    def check(self, filters: Iterable[BaseFilter | None]) -> None:
        """Refuse a permission, here or in `filters`, that names a tool which no template has."""
        below = [t.subagents.permission for t in self.templates.values() if t.subagents]
        check_rules(self.agents.values(), filter(None, [*filters, *below]))

    def find(self, template_id: str) -> AgentTemplate:
        if not isinstance(template_id, str) or template_id not in self.templates:
            raise UsageError(
                f"There is no template {template_id!r}. {choices(template_id, self.templates)}"
            )
        return self.templates[template_id]

    def build(
        self, kind: type[A], template: AgentTemplate, subagents: Subagents | None, **options: Any
    ) -> A:
        tools = self._tools[template.id]
        task_tool = TaskTool(self, subagents or Subagents())
        if TASK_RUN in template.tools and task_tool.subagents.depth and task_tool.allowed:
            tools += (task_tool,)
        agent = kind(
            template.id,
            description=template.when_to_use,
            instruction=template.system_prompt,
            permission=template.permission,
            **options,
        )
        agent.identity = self.agents.get(template.id, agent).identity
        return agent.with_tools(tools)

    def _own_tools(self, template: AgentTemplate) -> tuple[BaseTool, ...]:
        tools: list[Any] = []
        for tool in template.tools:
            if not isinstance(tool, str):
                tools.append(tool)
            elif tool not in (built_in := (*Workspace.NAMES, TASK_RUN)):
                raise UsageError(
                    f"The template {template.id!r} lists {tool!r}, which is no built-in tool. "
                    f"{choices(tool, built_in)} For your own, list the function."
                )
            elif tool != TASK_RUN:
                if self._workspace is None:
                    raise UsageError(
                        f"The template {template.id!r} lists {tool}, which needs a folder to work "
                        "in. Give workspace='FOLDER'."
                    )
                tools += self._workspace.tools(tool)
        return as_tools(tools)


def task_run(
    templates: Iterable[AgentTemplate],
    *,
    subagents: Subagents | None = None,
    workspace: Folder = None,
) -> BaseTool:
    """The tool `task_run`, for any `LlmAgent`: it delegates a task to one of `templates`."""
    if not isinstance(subagents, Subagents | None):
        raise UsageError("Give subagents as Subagents(depth=1, ...).")
    catalog, subagents = Catalog(templates, workspace), subagents or Subagents()
    catalog.check([subagents.permission])
    return TaskTool(catalog, subagents)
