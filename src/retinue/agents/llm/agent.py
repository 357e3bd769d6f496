"""The agent that a model drives."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from retinue.agents.llm import prompts
from retinue.agents.llm.caller import CONTEXT, caller_tools, lent_to
from retinue.agents.llm.fitting import ReadResultTool
from retinue.agents.llm.history import History, check_history
from retinue.agents.llm.loop import Instruction, ToolLoop, check_choice
from retinue.agents.llm.offer import Offer
from retinue.agents.llm.toolbox import OutputTool, Toolbox, TransferTool, list_agents
from retinue.kernel import (
    AgentOptions,
    BadCall,
    BaseAgent,
    BaseTool,
    Caller,
    InvocationContext,
    ModelChoice,
    Output,
    Reply,
    UsageError,
    as_text,
    check_model,
    identifier,
    system,
)
from retinue.tools.chosen import Tools, as_tools
from retinue.tools.permission import Permission, check_permission
from retinue.tools.schema import Schema
from retinue.tools.toolset import OpenToolsets, Toolset

T = TypeVar("T")
BUILT_IN = ("transfer_to_agent", OutputTool.NAME)  # Whether it has these depends on its place.


class LlmOptions(AgentOptions, total=False):
    """The options of an `LlmAgent` that have no bearing on the type of its output."""

    model: ModelChoice | None
    instruction: Instruction
    tools: Tools
    tool_choice: str | None
    input_schema: Any
    include_previous_history: bool
    history: History | None
    parallel_tool_calls: bool
    disallow_transfer_to_parent: bool
    disallow_transfer_to_peers: bool
    default_transfer_message: str | None
    next_turn: Literal["head", "last_agent"]
    permission: Permission | None
    allow_cutoff: bool
    allow_silence: bool


class LlmAgent(BaseAgent[Output]):
    """Asks its model, and runs the tools that it calls, until it answers in text.

    In a response with several calls, the ordinary ones run first, and the first transfer wins. An
    agent that has called a tool may end with no text, which leaves its `output_key` as it was. A
    tool call written as text is malformed, unless it is in inline code or the agent has no tools.

    Args:
        model: A model, its string, or a function of the context. By default its caller's, then the
            runner's, then `RETINUE_MODEL`.
        instruction: Text in which `{key}` takes a state value, or a function of the context.
        tools: Functions, tools and MCP servers, or a function of the context that returns them.
            A resume calls that function again, so give it the same `deps=`. If a call had begun
            and its tool is no longer offered, the run fails until the tool is back.
        tool_choice: "required", "none" or a tool's name. Each time the agent starts, text is asked
            again until the model has made one valid call. Under "none", no call is run.
        sub_agents: The agents to which it may transfer the conversation.
        output_schema: The type of its reply's `output`.
        input_schema: The type of its arguments when it is an `AgentTool`.
        include_previous_history: If false, it reads only the message and its own calls since.
        history: A `Window`, a `Summary`, or a function that picks the messages that it reads. That
            may be async, and may take the context second. A call always keeps its result.
        parallel_tool_calls: Run all the calls of a reply at once, not only read-only ones.
        default_transfer_message: Replaces the guidance on transfers that follows the instruction.
        next_turn: "last_agent" starts the user's next turn with whoever ended this one.
        permission: What tools it and its descendants may use.
        allow_cutoff: Keep text that reached the token limit, and do not fail. Never typed output.
        allow_silence: Take an empty reply as its answer, even if it has called no tool.
    """

    @overload
    def __init__(
        self: LlmAgent[T], name: str, *, output_schema: type[T], **options: Unpack[LlmOptions]
    ) -> None: ...

    @overload  # After a transfer another agent replies, so the output may be anything.
    def __init__(
        self: LlmAgent[Any],
        name: str,
        *,
        sub_agents: Iterable[BaseAgent] = (),
        output_schema: Any = None,
        **options: Unpack[LlmOptions],
    ) -> None: ...

    def __init__(
        self,
        name: str,
        *,
        model: ModelChoice | None = None,
        instruction: Instruction = "",
        tools: Tools = (),
        tool_choice: str | None = None,
        sub_agents: Iterable[BaseAgent] = (),
        output_schema: Any = None,
        input_schema: Any = None,
        include_previous_history: bool = True,
        history: History | None = None,
        parallel_tool_calls: bool = False,
        disallow_transfer_to_parent: bool = False,
        disallow_transfer_to_peers: bool = False,
        default_transfer_message: str | None = None,
        next_turn: Literal["head", "last_agent"] = "head",
        permission: Permission | None = None,
        allow_cutoff: bool = False,
        allow_silence: bool = False,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        check_model(model)
        check_permission(permission)
        self.filters += (permission,) if permission else ()
        if not (isinstance(instruction, str) or callable(instruction)):
            raise UsageError(f"The instruction of {name!r} must be text, or a function of ctx.")
        if next_turn not in ("head", "last_agent"):
            raise UsageError(f"next_turn is {next_turn!r}. Give 'head' or 'last_agent'.")
        self.model = model
        self.instruction = instruction
        self.tools, self.toolsets = _separate(name, as_tools(tools))
        self.tool_choice = _as_choice(tool_choice)
        self.output_schema = output_schema
        self.input_schema = input_schema
        self.include_previous_history = include_previous_history
        self.history = check_history(history)
        self.parallel_tool_calls = parallel_tool_calls
        self.disallow_transfer_to_parent = disallow_transfer_to_parent
        self.disallow_transfer_to_peers = disallow_transfer_to_peers
        self.default_transfer_message = default_transfer_message
        self.next_turn = next_turn
        self.allow_cutoff = allow_cutoff
        self.allow_silence = allow_silence
        self._schema = output_schema and Schema(output_schema, f"The output_schema of {name!r}")
        self._offers: dict[tuple[tuple[str, str], ...], Offer] = {}
        Toolbox(name, self.tools)  # These two refuse tools or agents that share a name.
        system([self])
        if not (self.toolsets or self.tool_choice in BUILT_IN):
            check_choice(self, [tool.name for tool in self.tools])

    async def run(self, ctx: InvocationContext) -> Reply | str:
        targets = self.sub_agents
        if ctx.parent is not None:
            to_parent = not self.disallow_transfer_to_parent
            targets = transfer_targets(ctx, to_parent, not self.disallow_transfer_to_peers)
        caller = lent_to(ctx) if ctx.run_log.start.caller else None
        if self.toolsets:
            return await self._run_with_toolsets(ctx, targets, caller)
        offer = self._make_offer(targets, caller=caller) if caller else self._offer_for(targets)
        return await ToolLoop(self, ctx, offer).run()

    async def _run_with_toolsets(
        self, ctx: InvocationContext, targets: Sequence[BaseAgent], caller: Caller | None
    ) -> Reply | str:
        """Such tools may differ from request to request, so no offer is cached."""

        async def renew() -> Offer:
            return self._make_offer(targets, *await toolsets.current(ctx), caller=caller)

        with ExitStack() as stack:
            toolsets = OpenToolsets(self.toolsets, stack)
            return await ToolLoop(self, ctx, await renew(), renew).run()

    def with_tools(self, tools: Tools) -> Self:
        """A copy that has `tools` as well."""
        other = copy.copy(self)
        both: tuple[BaseTool | Toolset, ...] = (*self.tools, *self.toolsets, *as_tools(tools))
        other.tools, other.toolsets = _separate(self.name, both)
        other._offers = {}
        vars(other).pop("read_only", None)
        Toolbox(self.name, other.tools)
        return other

    def uses(self) -> Sequence[BaseAgent]:
        return [*self.sub_agents, *(agent for tool in self.tools for agent in tool.agents)]

    @cached_property
    def read_only(self) -> bool:
        if self.toolsets:  # A server's tools are not known yet.
            return False
        return all(t.read_only for t in self.tools) and all(a.read_only for a in self.sub_agents)

    def parse_output(self, data: Any) -> Any:
        try:
            return self._schema.parse(data) if self._schema else data
        except BadCall as error:
            raise UsageError(f"The output of {self.name!r} is not valid. {error}") from None

    def _guidance(self) -> list[str]:
        """What follows the instruction, apart from the words on transfers and output."""
        return []

    def _offer_for(self, targets: Sequence[BaseAgent]) -> Offer:
        # Descriptions are in the key because a remote agent learns its own late.
        key = tuple([(agent.name, agent.description) for agent in targets]) if targets else ()
        if (offer := self._offers.get(key)) is None:
            if len(self._offers) >= 64:  # Parents that are made per request must not pile up.
                self._offers = {}
            offer = self._offers[key] = self._make_offer(targets)
        return offer

    def _make_offer(
        self,
        targets: Sequence[BaseAgent],
        listed: Sequence[BaseTool] = (),
        notes: Sequence[str] = (),
        *,
        caller: Caller | None = None,
    ) -> Offer:
        tools = [*self.tools, *listed]
        if caller:
            tools += caller_tools(
                caller, {*BUILT_IN, ReadResultTool.NAME, *(t.name for t in tools)}
            )
        guidance, schema, on_output = [*self._guidance(), *notes], self._schema, ""
        if (tools or targets) and (tokens := getattr(self.history, "tokens", None)):
            tools.append(ReadResultTool(tokens))
        if targets:
            tools.append(TransferTool(targets))
            default = prompts.TRANSFER.format(name=self.name, agents=list_agents(targets))
            custom = self.default_transfer_message
            guidance.append(default if custom is None else custom)
        if schema and tools:
            tools.append(OutputTool(schema))
            on_output = prompts.OUTPUT_BY_TOOL.format(tool=tools[-1].name)
        elif schema:
            on_output = prompts.OUTPUT_AS_TEXT.format(schema=as_text(schema.json))
        context = CONTEXT.format(context=caller.context) if caller and caller.context else ""
        return Offer(
            toolbox=Toolbox(self.name, tools, [agent.name for agent in targets]),
            needs_call=self.tool_choice not in (None, "none"),
            schema=schema,
            guidance="\n\n".join(filter(None, [*guidance, on_output, context])),
            output_guidance=on_output,
        )


def _as_choice(choice: object) -> str | None:
    if choice is None or choice == "auto":
        return None
    if not (isinstance(choice, str) and choice):
        raise UsageError(
            f"tool_choice is {choice!r:.80}. Give 'required', 'none' or a tool's name."
        )
    return identifier(choice)


def _separate(
    owner: str, tools: Sequence[BaseTool | Toolset]
) -> tuple[tuple[BaseTool, ...], tuple[Toolset, ...]]:
    toolsets: dict[str, Toolset] = {}
    for tool in tools:
        if isinstance(tool, Toolset) and toolsets.setdefault(tool.name, tool) is not tool:
            raise UsageError(
                f"The agent {owner!r} has two servers named {tool.name!r}. Rename one."
            )
    return tuple(t for t in tools if isinstance(t, BaseTool)), tuple(toolsets.values())


def transfer_targets(
    ctx: InvocationContext, to_parent: bool = True, to_peers: bool = True
) -> tuple[BaseAgent, ...]:
    """An agent's children, and under an `LlmAgent` its parent and peers."""
    agent, parent = ctx.agent, ctx.parent
    if not isinstance(parent, LlmAgent):
        return agent.sub_agents
    peers = [peer for peer in parent.sub_agents if to_peers and peer is not agent]
    return tuple(dict.fromkeys([*agent.sub_agents, *[parent] * to_parent, *peers]))
