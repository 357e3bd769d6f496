"""A leader that delegates to members."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Unpack, overload

from retinue.agents.llm import LlmAgent, prompts
from retinue.agents.llm.agent import LlmOptions, T
from retinue.agents.llm.toolbox import list_agents
from retinue.kernel import (
    BadCall,
    BaseAgent,
    BaseTool,
    InvocationContext,
    Output,
    ToolSpec,
    UsageError,
    agents_in,
    choices,
)
from retinue.tools.agent import required, texts, with_files
from retinue.tools.chosen import as_tools


class TeamAgent(LlmAgent[Output]):
    """A leader that calls `delegate_to_member(member_name, task)` until it can answer.

    A member, which may be any agent, sees only its task. `tools` are the leader's own. The leader
    is an `LlmAgent`, and takes its other options.
    """

    @overload
    def __init__(
        self: TeamAgent[T],
        name: str,
        *,
        members: Iterable[BaseAgent],
        output_schema: type[T],
        **options: Unpack[LlmOptions],
    ) -> None: ...

    @overload
    def __init__(
        self: TeamAgent[Any],
        name: str,
        *,
        members: Iterable[BaseAgent],
        sub_agents: Iterable[BaseAgent] = (),
        output_schema: Any = None,
        **options: Unpack[LlmOptions],
    ) -> None: ...

    def __init__(self, name: str, *, members: Iterable[BaseAgent], **options: Any) -> None:
        self.members = agents_in(members, f"members of {name!r}")
        if not self.members:
            raise UsageError(f"The TeamAgent {name!r} needs at least one member.")
        tools = [DelegateTool(self.members), *as_tools(options.pop("tools", ()))]
        super().__init__(name, tools=tools, **options)

    def _guidance(self) -> list[str]:
        return [prompts.TEAM.format(agents=list_agents(self.members))]


class DelegateTool(BaseTool):
    reentrant = is_control_flow = True

    def __init__(self, members: tuple[BaseAgent, ...]) -> None:
        super().__init__("delegate_to_member")
        self.agents = members
        self.members = {member.name: member for member in members}
        self.read_only = all(member.read_only for member in members)

    @cached_property
    def spec(self) -> ToolSpec:
        name, task = {"type": "string", "enum": list(self.members)}, {"type": "string"}
        return ToolSpec(self.name, prompts.TEAM_TOOL, required(member_name=name, task=task))

    def only_reads(self, arguments: dict[str, Any]) -> bool:
        member = self.members.get(str(arguments.get("member_name")))
        return member is None or member.read_only

    def validate(self, arguments: dict[str, Any]) -> tuple[BaseAgent, str]:
        name, task = texts(arguments, "member_name", "task")
        if name not in self.members:
            text = f"There is no member {name!r}. {choices(name, self.members)}"
            raise BadCall(text, unknown_agent=name)
        return self.members[name], task

    async def run(self, ctx: InvocationContext, arguments: tuple[BaseAgent, str]) -> Any:
        reply = await ctx.call(*arguments)
        return with_files(reply.output, reply)
