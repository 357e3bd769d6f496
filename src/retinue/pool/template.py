"""The definitions that pooled agents and their children are made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from retinue._util.checks import check_count
from retinue.agents.llm.history import History, check_history
from retinue.kernel import BaseFilter, BaseTool, ModelChoice, UsageError, Value, check_model
from retinue.tools.permission import Permission, check_permission
from retinue.tools.toolset import Toolset


class Subagents(Value, frozen=True, kw_only=True):
    """To whom an agent may delegate with `task_run`.

    Args:
        depth: 1 allows children and no grandchildren. No descendant's own setting raises it.
        templates: The ids that it may use. None is all of them.
        models: Models at other providers that a model may name for a task, as "vendor:name".
        background: Whether its model may ask for a task to run in the background.
        inherit_config: Whether its children delegate under these settings, or under their own.
        permission: Binds its children. What they need approval for is then up to this, and not to
            the permissions above; what those deny stays denied.
    """

    depth: int = 1
    templates: Sequence[str] | None = None
    models: Sequence[str] = ()
    background: bool = False
    inherit_config: bool = True
    permission: Permission | None = None

    def __post_init__(self) -> None:
        check_count("The depth of Subagents", self.depth, least=0)
        if isinstance(self.templates, str):
            raise UsageError(f"Subagents takes a list of ids: templates=[{self.templates!r}].")
        if isinstance(self.models, str) or not all(type(name) is str for name in self.models):
            raise UsageError("Subagents takes a list of strings: models=['openai:NAME'].")
        if not isinstance(self.background, bool):
            raise UsageError(f"background is {self.background!r:.80}. Give True or False.")
        check_permission(self.permission)

    def _for_child(self, own: Subagents | None) -> Subagents:
        """The settings of a child whose template has `own`."""
        if self.inherit_config or own is None:
            # The parent's permission binds the whole subtree, and the child's may only add to it.
            stricter = own and own.permission and own.permission.for_children(may_relax=False)
            return self.replace(depth=self.depth - 1, permission=stricter or None)
        return own.replace(depth=min(own.depth, self.depth - 1))


class AgentTemplate(Value, frozen=True, kw_only=True):
    """A kind of agent. Those made from it are named `id`.

    Args:
        system_prompt: Its instruction. `{key}` takes a value from its metadata or state.
        when_to_use: What a parent's model reads when it picks a template.
        model: For its agents that are given none. A child with neither uses its parent's.
        tools: Functions, tools, and the names of built-in ones, such as "task_run" and "fs_read".
        history: As for an `LlmAgent`, as are `filters` and `output_schema`.
    """

    id: str
    system_prompt: str = ""
    when_to_use: str = ""
    tools: Sequence[str | BaseTool | Toolset | Callable[..., Any]] = ()
    model: ModelChoice | None = None
    permission: Permission | None = None
    subagents: Subagents | None = None
    history: History | None = None
    filters: Sequence[BaseFilter] | None = ()
    output_schema: Any = None

    def __post_init__(self) -> None:
        check_history(self.history)
        if isinstance(self.tools, str):
            raise UsageError(f"The tools of the template {self.id!r} must be a list.")
        check_model(self.model)
        check_permission(self.permission)
