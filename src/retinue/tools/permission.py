"""What tools an agent and its descendants may use."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, Self

from retinue.kernel.errors import ToolError, UsageError, choices
from retinue.kernel.rules import Rule
from retinue.kernel.tool import BaseTool
from retinue.tools.function import FunctionTool
from retinue.tools.workspace import Workspace

Named = Iterable[str | BaseTool | Callable[..., Any]]
MODES = ("auto", "approval", "readonly")
BUILT_IN = (*Workspace.NAMES, "task_run", "ask_user", "exit_loop", "transfer_to_agent")


class Permission(Rule):
    """Give it as `permission=` to an `LlmAgent`, or as a filter to any agent, tool or runner.

    It binds all that they call or transfer to, and judges after every other filter.

    Args:
        mode: "approval" asks for, and "readonly" denies, each tool that is not `read_only`.
            Tools that only steer the run or delegate are exempt.
        allow_tools: If given, every other tool is denied, save those that only steer the run.
        deny_tools: These are denied, whatever else is said.
        require_approval_tools: These are asked for, in any mode.
    """

    def __init__(
        self,
        mode: Literal["auto", "approval", "readonly"] = "auto",
        *,
        allow_tools: Named | None = None,
        deny_tools: Named = (),
        require_approval_tools: Named = (),
    ) -> None:
        if mode not in MODES:
            raise UsageError(f"There is no permission mode {mode!r}. {choices(mode, MODES)}")
        self.mode = mode
        self._unchecked: set[str] = set()
        self.allow_tools = None if allow_tools is None else self._names(allow_tools)
        self.deny_tools = self._names(deny_tools)
        self.require_approval_tools = self._names(require_approval_tools)

    def needs_approval(self, tool: BaseTool) -> bool:
        name, allowed = tool.name, self.allow_tools
        if name in self.deny_tools or not (allowed is None or name in allowed or tool.steers):
            raise ToolError(f"Permission denied: you may not use {name}. Do not try it again.")
        acts = not (tool.read_only or tool.steers or tool.delegates)
        if acts and self.mode == "readonly":
            raise ToolError(f"Permission denied: you may only read, and {name} can change things.")
        return name in self.require_approval_tools or (acts and self.mode == "approval")

    def check(self, tool_names: Collection[str]) -> None:
        # A name that one system has is not mistyped, so the same permission may serve others.
        for name in sorted(self._unchecked.difference(tool_names, BUILT_IN)):
            raise UsageError(
                f"A Permission names the tool {name!r}, which no agent here has. "
                f"{choices(name, dict.fromkeys([*sorted(tool_names), *BUILT_IN]))} "
                "If it is meant, list the tool itself instead of its name."
            )
        self._unchecked.clear()

    def relaxing(self) -> Self:
        """A copy that decides by itself what needs approval below it."""
        other = copy.copy(self)
        other.relaxes = True
        return other

    def _names(self, tools: Named) -> frozenset[str]:
        listed = (
            [tools] if isinstance(tools, str) or not isinstance(tools, Iterable) else list(tools)
        )
        self._unchecked.update(tool for tool in listed if isinstance(tool, str))
        return frozenset(map(_name, listed))


def _name(tool: str | BaseTool | Callable[..., Any]) -> str:
    if isinstance(tool, str):
        return tool
    return (tool if isinstance(tool, BaseTool) else FunctionTool(tool)).name


def check_permission(permission: object) -> None:
    if not isinstance(permission, Permission | None):
        raise UsageError(f"permission is {permission!r}. Give it as Permission(mode='approval').")
