"""What tools an agent and its descendants may use."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, Self

from retinue.kernel import BaseTool, Rule, ToolError, UsageError, choices
from retinue.tools.workspace import Workspace

Named = Iterable[str | BaseTool | Callable[..., Any]]
MODES = ("auto", "approval", "readonly")
BUILT_IN = (
    *Workspace.NAMES,
    *Workspace.EXTRAS,
    "task_run",
    "todo_write",
    "ask_user",
    "search_memory",
    "exit_loop",
    "transfer_to_agent",
)


class Permission(Rule):
    """Goes as `permission=` to an `LlmAgent`, or as a filter to any agent, tool or runner.

    A permission binds all their descendants, and judges after every other filter. It judges an
    agent's `ctx.step` as a tool of that name, unless the step is `idempotent`.

    A descendant can only be stricter, and a parent or peer that the agent transfers to is not
    bound. A name that no tool has is an error when the runner is made.

    Args:
        mode: "approval" asks for, and "readonly" denies, each tool that is not `read_only`.
            Tools that only steer the run or delegate are exempt.
        allow_tools: If given, every other tool is denied, save those that only steer the run.
        deny_tools: These are denied, whatever else is said.
        require_approval_tools: These are asked for, in any mode.
    """

    def __init__(
        self,
        mode: Literal["auto", "approval", "readonly"] | None = None,
        *,
        allow_tools: Named | None = None,
        deny_tools: Named = (),
        require_approval_tools: Named = (),
    ) -> None:
        if mode is not None and mode not in MODES:
            raise UsageError(f"There is no permission mode {mode!r}. {choices(mode, MODES)}")
        self.mode = mode or "auto"
        # A permission that only narrows the tools says nothing of approval, so it relaxes none.
        self._may_relax = bool(mode or (allow_tools is None and not deny_tools))
        self._unchecked: set[str] = set()
        self.allow_tools = None if allow_tools is None else self._names(allow_tools)
        self.deny_tools = self._names(deny_tools)
        self.require_approval_tools = self._names(require_approval_tools)

    def needs_approval(self, tool: BaseTool) -> bool:
        name, allowed = tool.name, self.allow_tools
        known_as = (name, getattr(tool, "fn", name))
        if _among(known_as, self.deny_tools) or not (
            allowed is None or tool.is_control_flow or _among(known_as, allowed)
        ):
            raise ToolError(f"Permission denied: you may not use {name}. Do not try it again.")
        acts = not (tool.read_only or tool.is_control_flow or tool.delegates)
        if acts and self.mode == "readonly":
            raise ToolError(f"Permission denied: you may only read, and {name} can change things.")
        return _among(known_as, self.require_approval_tools) or (acts and self.mode == "approval")

    def check(self, tool_names: Collection[str]) -> None:
        # A name that one system has is not mistyped, so the same permission may serve others.
        for name in sorted(self._unchecked.difference(tool_names, BUILT_IN)):
            raise UsageError(
                f"A Permission names the tool {name!r}, which no agent here has. "
                f"{choices(name, dict.fromkeys([*sorted(tool_names), *BUILT_IN]))} "
                "If it is meant, list the tool itself instead of its name."
            )
        self._unchecked.clear()

    def for_children(self, *, may_relax: bool = True) -> Self:
        """A copy that, if it `may_relax`, decides by itself what needs approval below it."""
        other = copy.copy(self)
        other.relaxes = other._may_relax = may_relax and self._may_relax
        return other

    def _names(self, tools: Named) -> tuple[Any, ...]:
        """Each tool's name. A function stays itself, since a tool made of it may have any name."""
        listed = (
            [tools] if isinstance(tools, str) or not isinstance(tools, Iterable) else list(tools)
        )
        for tool in listed:
            if isinstance(tool, str):
                self._unchecked.add(tool)
            elif not (isinstance(tool, BaseTool) or callable(tool)):
                raise UsageError(
                    f"A Permission lists tools or their names, and {tool!r} is neither."
                )
        return tuple(tool.name if isinstance(tool, BaseTool) else tool for tool in listed)


def _among(known_as: tuple[Any, ...], listed: tuple[Any, ...]) -> bool:
    return any(each in listed for each in known_as)


def check_permission(permission: object) -> None:
    if not isinstance(permission, Permission | None):
        raise UsageError(f"permission is {permission!r}. Give it as Permission(mode='approval').")
