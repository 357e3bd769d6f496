"""One activation of an LlmAgent: ask the model, answer its calls, and again."""

from __future__ import annotations

import inspect
import re
from typing import TYPE_CHECKING, Any

import msgspec

from retinue.agents.llm import history, prompts, template
from retinue.agents.llm.toolbox import Answered, Toolbox
from retinue.kernel import (
    AgentError,
    BadCall,
    ContextOverflow,
    InvocationContext,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Reply,
    ToolSpec,
    UsageError,
    as_text,
    fix_surrogates,
    model_step,
)
from retinue.tools.schema import Schema

if TYPE_CHECKING:
    from retinue.agents.llm.agent import LlmAgent

FORGIVEN = 3  # Malformed replies in a row.
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Offer(msgspec.Struct):
    """What an agent offers its model in one place in a system."""

    toolbox: Toolbox
    specs: tuple[ToolSpec, ...]
    guidance: str
    schema: Schema | None
    text_schema: dict[str, Any] | None  # What a reply in text must fit, unless a tool takes it.
    on_output: str
    final: bool  # Whether any answer in text ends the agent, with no user's code run after it.


class Activation(msgspec.Struct):
    agent: LlmAgent
    offer: Offer
    ctx: InvocationContext
    start: int  # How long the conversation was when it began.
    halvings: int = 0  # How often a request has been too long for the model.
    can_halve: bool = True

    async def run(self) -> Reply | str:
        ctx, strikes, final = self.ctx, 0, self.agent if self.offer.final else None
        while True:
            # The last chance fails inside its step, so that a resume asks the model again.
            check = self._last_chance if strikes >= FORGIVEN else None
            try:
                response = await model_step(ctx, self._request, check=check, final=final)
            except AgentError as error:
                self._shorten(error)
                continue
            try:
                if not response.tool_calls:
                    return self._reply(response)
                answered = await self.offer.toolbox.answer(
                    ctx, response.tool_calls, self.agent.parallel_tool_calls
                )
                if (ending := self._ending(response, answered)) is not None:
                    return ending
                strikes = strikes + 1 if any(result.malformed for _, result in answered) else 0
            except BadCall as fault:
                ctx.say(Message("user", fault.message, self.agent.name))
                strikes += 1
            if strikes > FORGIVEN:
                raise gave_up("its arguments or a direct result did not fit.")

    def _shorten(self, error: AgentError) -> None:
        """Halve the history if `error` is an overflow and there is more to cut. Else fail."""
        if error.type_name != "ContextOverflow":
            raise error
        if self.agent.history is None or not self.can_halve:
            fix = "Shorten the message, the instruction or the tools' results (max_result=)"
            if self.agent.history is None:
                fix = "Give the agent history=Summary() or Window(20)"
            raise ContextOverflow(
                f"{error.message} {fix}, or use a model with a larger context window."
            ) from error.__cause__
        self.halvings += 1

    async def _request(self, ctx: InvocationContext) -> ModelRequest:
        agent, offer = self.agent, self.offer
        if isinstance(agent.instruction, str):
            instruction = template.fill(agent.instruction, ctx)
        else:
            made = agent.instruction(ctx)
            instruction = await made if inspect.isawaitable(made) else made
            if not isinstance(instruction, str):
                raise UsageError(f"An instruction function must return text, not {instruction!r}.")
        if agent.include_previous_history:
            messages = ctx._frame.messages.copy()
        else:
            messages = [ctx._frame.message]
            if len(said := ctx._frame.messages) > self.start:
                messages += _own(said[self.start :], agent.name)
        if agent.history is not None:
            messages, self.can_halve = await history.look(
                agent.history, ctx, messages, self.halvings
            )
        if guidance := offer.guidance:
            instruction = f"{instruction}\n\n{guidance}" if instruction else guidance
        return ModelRequest(
            instruction=instruction if instruction.isascii() else fix_surrogates(instruction),
            messages=messages,
            tools=offer.specs,
            output_schema=offer.text_schema,
        )

    def _reply(self, response: ModelResponse) -> Reply | str:
        """The reply in a response that has no calls, or a `BadCall` that says what is wrong."""
        text, schema = response.text, self.offer.schema
        if response.finish == "malformed":
            raise BadCall(f"{prompts.BAD_REPLY} {text[:500]}".strip())
        if response.finish == "length" and not text.strip():
            raise BadCall(prompts.CUT_REPLY)
        if schema is None:
            return text if text.strip() else ""
        fenced = FENCED.fullmatch(text.strip())
        return self._typed(schema, text, fenced[1] if fenced else text)

    def _typed(self, schema: Schema, text: str, json: str | bytes) -> Reply:
        try:
            return Reply(text, schema.parse_json(json))
        except BadCall as error:
            guidance = self.offer.on_output
            raise BadCall(prompts.BAD_OUTPUT.format(reason=error, guidance=guidance)) from None

    def _ending(self, response: ModelResponse, answered: Answered) -> Reply | None:
        """The reply, if one of the calls has ended this agent's turn."""
        acted = [(tool, r.actions, r.output) for tool, r in answered if r.actions]
        if not acted:
            return None
        escalated = any(actions.escalate for _, actions, _ in acted)
        transfer = next((a.transfer_to_agent for _, a, _ in acted if a.transfer_to_agent), None)
        direct: list[Any] = [o for t, a, o in acted if a.skip_summarization and not t.transfers]
        schema = self.offer.schema
        if not direct:  # A remark beside the call is no typed output.
            reply = Reply(response.text if response.text.strip() and not schema else "")
        elif schema:
            reply = self._typed(schema, as_text(direct[0]), msgspec.json.encode(direct[0]))
        else:
            reply = Reply("" if direct[0] is None else as_text(direct[0]), direct[0])
        return reply.replace(escalated=escalated, transfer=transfer)

    def _last_chance(self, response: ModelResponse) -> None:
        if fault := self.offer.toolbox.fault(response.tool_calls):
            raise gave_up(fault)
        try:
            if not response.tool_calls:
                self._reply(response)
        except BadCall as error:
            raise gave_up(error.message.partition("\n")[0]) from None


def _own(messages: list[Message], name: str) -> list[Message]:
    return [message for message in messages if message.agent == name]


def gave_up(fault: str) -> ModelError:
    return ModelError(
        f"The model gave {FORGIVEN + 1} malformed replies in a row. It may be too small for these "
        f"tools or this schema: try another model, or simplify them. Its last fault: {fault}"
    )
