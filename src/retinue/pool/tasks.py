"""Agents made from templates, and `task_run`, by which a model or code gives one a task."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from retinue.agents import BaseAgent, LlmAgent
from retinue.kernel import (
    BadCall,
    BaseFilter,
    BaseTool,
    InvocationContext,
    ModelChoice,
    Reply,
    ToolSpec,
    UsageError,
    Value,
    choices,
    chosen_model,
    collect,
    resolve_model,
)
from retinue.models.vendors import VENDORS
from retinue.models.wrappers import Wrapper
from retinue.pool.template import AgentTemplate, Subagents
from retinue.runner.settings import check_rules
from retinue.tools.chosen import as_tools
from retinue.tools.todo import todo_write
from retinue.tools.workspace import Workspace

Folder = Workspace | str | os.PathLike[str] | None
A = TypeVar("A", bound=LlmAgent)

TASK_RUN = "task_run"
BUILT_IN = (*Workspace.NAMES, *Workspace.EXTRAS, todo_write.name, TASK_RUN)
FIELDS = {
    "description": "The task in three to five words.",
    "prompt": "The whole task. The agent sees nothing of this conversation.",
    "agent_template_id": "Which kind of agent does it.",
    "context": "Anything else that it needs to know.",
    "model": "Another model's name. Leave this out unless you were told to use one.",
}
BACKGROUND = "True to go on at once, and get its answer in a later message."
REQUIRED = ("description", "prompt", "agent_template_id")


class Catalog:
    """A set of templates, checked once. Templates name `pool_tools` as they do built-in ones."""

    def __init__(
        self,
        templates: Iterable[AgentTemplate],
        workspace: Folder,
        pool_tools: Iterable[BaseTool] = (),
    ) -> None:
        self._pool_tools = {tool.name: tool for tool in pool_tools}
        self.templates: dict[str, AgentTemplate] = {}
        for template in templates:
            if template.id in self.templates:
                raise UsageError(f"Two templates have the id {template.id!r}. Rename one.")
            self.templates[template.id] = template
        if not self.templates:
            raise UsageError("There are no templates. Give at least one AgentTemplate.")
        if workspace is not None and not isinstance(workspace, Workspace):
            workspace = Workspace(workspace)
        self._workspace = workspace
        self._tools = {id: self._own_tools(template) for id, template in self.templates.items()}
        # One agent for each template. An agent that runs shares the identity of one of these.
        self.agents: dict[str, LlmAgent] = {}
        for template in self.templates.values():
            self.agents[template.id] = self.build(LlmAgent, template, template.subagents)

    def check(self, filters: Iterable[BaseFilter | None]) -> None:
        """Refuse a permission, here or in `filters`, that names a tool which no template has."""
        below = [t.subagents.permission for t in self.templates.values() if t.subagents]
        check_rules(self.agents.values(), filter(None, [*filters, *below]))

    def find(self, template_id: str) -> AgentTemplate:
        if template_id not in self.templates:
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
        options["filters"] = [*options.get("filters", ()), *collect(template.filters)]
        agent = kind(
            template.id,
            description=template.when_to_use,
            instruction=template.system_prompt,
            permission=template.permission,
            history=template.history,
            output_schema=template.output_schema,
            **options,
        )
        agent.identity = self.agents.get(template.id, agent).identity
        return agent.with_tools(tools)

    def _own_tools(self, template: AgentTemplate) -> tuple[BaseTool, ...]:
        tools: list[Any] = []
        for tool in template.tools:
            if not isinstance(tool, str):
                tools.append(tool)
            elif tool in self._pool_tools:
                tools.append(self._pool_tools[tool])
            elif tool == todo_write.name:
                tools.append(todo_write)
            elif tool not in (built_in := (*BUILT_IN, *self._pool_tools)):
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


class Task(Value, frozen=True):
    template_id: str
    message: str
    model: str | None = None


class TaskTool(BaseTool):
    reentrant = delegates = True

    def __init__(self, catalog: Catalog, subagents: Subagents) -> None:
        permission = subagents.permission
        super().__init__(TASK_RUN)
        self.catalog = catalog
        self.subagents = subagents
        self.background = subagents.background
        self.rules = [permission.for_children()] if permission else []
        listed = catalog.templates if subagents.templates is None else subagents.templates
        self.allowed = {template_id: catalog.find(template_id) for template_id in listed}

    @property
    def agents(self) -> Sequence[BaseAgent]:  # type: ignore[override]
        return list(self.catalog.agents.values())

    @cached_property
    def spec(self) -> ToolSpec:
        kinds = "\n".join(f"- {t.id}: {t.when_to_use}".rstrip(": ") for t in self.allowed.values())
        fields: dict[str, dict[str, Any]] = {
            name: {"type": "string", "description": text} for name, text in FIELDS.items()
        }
        fields["agent_template_id"]["enum"] = list(self.allowed)
        if self.background:
            fields["background"] = {"type": "boolean", "description": BACKGROUND}
        return ToolSpec(
            self.name,
            f"Have a new agent do one task, and get its answer. The kinds of agent:\n{kinds}",
            {"type": "object", "properties": fields, "required": list(REQUIRED)},
        )

    def only_reads(self, arguments: dict[str, Any]) -> bool:
        named = arguments.get("agent_template_id", arguments.get("agentTemplateId"))
        agent = self.catalog.agents.get(str(named))
        return agent is None or agent.read_only

    def in_background(self, arguments: dict[str, Any]) -> bool:
        return arguments.get("background") is True

    def made_agent(self, name: str) -> BaseAgent | None:
        if (template := self.allowed.get(name)) is None:
            return None
        # A model's bare name means something only beside the parent's model, in a run.
        is_bare = isinstance(template.model, str) and ":" not in template.model
        return self._child(template, None if is_bare else template.model)

    def validate(self, arguments: dict[str, Any]) -> Task:
        background = arguments.get("background")
        if not isinstance(background, bool | None):
            raise BadCall("Give `background` as true or false, or leave it out.")
        if background and not self.background:
            raise BadCall("You may not run a task in the background. Leave `background` out.")
        try:
            return self.task(arguments | {"background": None})
        except UsageError as error:
            raise BadCall(error.message, **error.details) from None

    async def run(self, ctx: InvocationContext, arguments: Task) -> dict[str, Any]:
        if arguments.model and arguments.model not in self.subagents.models:
            await self._check_at_own_provider(ctx, arguments.model)
        reply = await self.delegate(ctx, arguments)
        result = {"status": "ok", "template": arguments.template_id, "text": reply.text}
        return {**result, "files": reply.media} if reply.media else result

    async def _check_at_own_provider(self, ctx: InvocationContext, model: str) -> None:
        """A task holds the user's data, so only code may send it to another provider."""
        named, own = model.partition(":")[0], await _provider(ctx)
        others = "".join(f" or give {name!r}" for name in self.subagents.models)
        # A name at the provider "local" is a file to load or a download.
        if "local" in (named, own):
            raise BadCall(f"You may not choose a local model. Leave `model` out{others}.")
        if named in VENDORS and named != own:
            raise BadCall(f"You may not choose another provider. Leave `model` out{others}.")

    def task(self, arguments: Mapping[str, Any]) -> Task:
        """The task that `arguments` describe, if these settings allow it."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if "agent_template_id" not in given and "agentTemplateId" in given:
            given["agent_template_id"] = given.pop("agentTemplateId")
        if isinstance(model := given.get("model"), Mapping) and set(model) == {"provider", "model"}:
            if model["provider"] not in (providers := [*VENDORS, "local"]):
                named = model["provider"]
                raise UsageError(f"There is no provider {named!r}. {choices(named, providers)}")
            given["model"] = f"{model['provider']}:{model['model']}"
        all_text = all(type(value) is str for value in given.values())
        if not (all_text and set(REQUIRED) <= set(given) <= set(FIELDS)):
            raise UsageError(
                f"A task takes {', '.join(REQUIRED)}, and may take context and model, each as text."
            )
        if not self.subagents.depth:
            raise UsageError("This agent may not delegate: its Subagents depth is 0.")
        if (named := given["agent_template_id"]) not in self.allowed:
            text = f"There is no template {named!r} here. {choices(named, self.allowed)}"
            raise UsageError(text, unknown_agent=named)
        parts = [f"# Task: {given['description']}", given["prompt"]]
        if given.get("context"):
            parts.append(f"# Additional Context\n{given['context']}")
        return Task(named, "\n\n".join(parts), given.get("model") or None)

    async def delegate(
        self, ctx: InvocationContext, task: Task, model: ModelChoice | None = None
    ) -> Reply:
        template = self.catalog.find(task.template_id)
        choices_of_model = (model, task.model, template.model)
        choice = next((choice for choice in choices_of_model if choice is not None), None)
        chosen = await _beside_parent(ctx, choice) if isinstance(choice, str) else choice
        return await ctx.call(self._child(template, chosen), task.message)

    def _child(self, template: AgentTemplate, model: ModelChoice | None) -> LlmAgent:
        subagents = self.subagents._for_child(template.subagents)
        return self.catalog.build(LlmAgent, template, subagents, model=model, filters=self.rules)


async def _beside_parent(ctx: InvocationContext, spec: str) -> ModelChoice:
    """The model `spec`, with the parent's key and URL unless it names another provider."""
    provider, _, name = spec.partition(":")
    if provider == "local":
        return spec
    parent = resolve_model(ctx, await chosen_model(ctx))
    if provider not in VENDORS:
        return f"local:{spec}" if await _provider(ctx) == "local" else parent.with_name(spec)
    return parent.with_name(name) if name and provider == await _provider(ctx) else spec


async def _provider(ctx: InvocationContext) -> str | None:
    """The vendor of the parent's model, whatever wraps it."""
    model = resolve_model(ctx, await chosen_model(ctx))
    while isinstance(model, Wrapper):
        model = resolve_model(ctx, model.model)
    return model.vendor


def task_run(
    templates: Iterable[AgentTemplate],
    *,
    subagents: Subagents | None = None,
    workspace: Folder = None,
) -> BaseTool:
    """The tool `task_run`, for any `LlmAgent`: it delegates a task to one of `templates`.

    A model gives `description`, `prompt`, `agent_template_id`, and optionally `context` and
    `model`. It gets `status`, `template` and `text`. It may name only its own provider's models and
    those in `subagents.models`, so that no task leaks to another vendor.
    """
    catalog, subagents = Catalog(templates, workspace), subagents or Subagents()
    catalog.check([subagents.permission])
    return TaskTool(catalog, subagents)
