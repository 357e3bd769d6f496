"""Transfers for an agent that cannot make them itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Unpack

from retinue.agents.llm import prompts, template
from retinue.agents.llm.agent import transfer_targets
from retinue.agents.llm.malformed import MAX_RETRIES, feedback_on, gave_up, has_written_call
from retinue.agents.llm.toolbox import Toolbox, TransferTool, list_agents
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    InvocationContext,
    Message,
    ModelChoice,
    ModelRequest,
    ModelResponse,
    Reply,
    UsageError,
    agents_in,
    check_model,
    system,
)


class TransferAgent(BaseAgent):
    """Runs `agent`. If it has `sub_agents`, its model then picks who goes on, or nobody.

    The model may pick a sub-agent, or under an `LlmAgent` the parent or a peer, by
    `transfer_instruction` or by default rules. Its deliberation stays out of the conversation.

    Its name is `transfer_<agent>`.
    """

    def __init__(
        self,
        agent: BaseAgent,
        *,
        model: ModelChoice | None = None,
        sub_agents: Iterable[BaseAgent] | None = None,
        transfer_instruction: str | None = "",
        **options: Unpack[AgentOptions],
    ) -> None:
        (self.agent,) = agents_in([agent], "things that a TransferAgent wraps")
        listed = agents_in(sub_agents or (), "sub_agents of a TransferAgent")
        others = [sub for sub in listed if sub is not agent]
        super().__init__(f"transfer_{agent.name}", sub_agents=others, **options)
        check_model(model)
        if not isinstance(transfer_instruction, str | None):
            raise UsageError(
                f"The transfer_instruction of {self.name!r} must be text, not "
                f"{type(transfer_instruction).__name__}. In it, {{key}} takes a state value."
            )
        self.model = model
        self.transfer_instruction = transfer_instruction or ""
        system([self])

    @property
    def description(self) -> str:
        # Read late, since a remote target learns its own from its card.
        return self._description or self.agent.description

    @description.setter
    def description(self, text: str) -> None:
        self._description = text

    def uses(self) -> Sequence[BaseAgent]:
        return [self.agent, *self.sub_agents]

    async def run(self, ctx: InvocationContext) -> Reply:
        reply = await ctx.call(self.agent)
        if reply.escalated or not self.sub_agents:
            return reply
        return reply.replace(transfer=await self._choose(ctx))

    async def _choose(self, ctx: InvocationContext) -> str | None:
        targets = transfer_targets(ctx)
        toolbox = Toolbox(self.name, [TransferTool(targets)])
        notes: list[Message] = []

        async def build(ctx: InvocationContext) -> ModelRequest:
            instruction = prompts.ROUTE.format(
                target=self.agent.name,
                agents=list_agents(targets),
                rules=template.fill(self.transfer_instruction, ctx) or prompts.ROUTE_RULES,
            )
            messages = ctx.messages + notes
            return ModelRequest(instruction=instruction, messages=messages, tools=toolbox.specs)

        def fault(response: ModelResponse) -> str | None:
            if not response.tool_calls and response.finish != "stop":
                return feedback_on(response.text, toolbox.tools)
            return toolbox.fault(response.tool_calls[:1])

        def check(response: ModelResponse) -> ModelResponse:
            is_answer = response.text.strip() and not has_written_call(response.text, toolbox.tools)
            if not (response.tool_calls or is_answer):
                response = response.replace(finish="malformed")
            if len(notes) == MAX_RETRIES and (last := fault(response)):
                raise gave_up(last)
            return response

        while True:
            response = await ctx.generate(build, private=True, check=check)
            if reason := fault(response):
                notes.append(Message("user", prompts.BAD_OUTPUT.format(reason=reason, guidance="")))
            else:
                return next((call.arguments["agent_name"] for call in response.tool_calls), None)
