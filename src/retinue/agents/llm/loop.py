"""The loop of an LlmAgent: ask the model, answer its calls, and again, until it has replied."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from retinue.agents.llm import prompts
from retinue.agents.llm.toolbox import Answered, Toolbox
from retinue.kernel import (
    BadCall,
    InvocationContext,
    Message,
    ModelError,
    ModelResponse,
    Reply,
    as_text,
)
from retinue.tools.schema import Schema

MAX_RETRIES = 3  # How many malformed replies in a row are asked again.
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)

Check = Callable[[ModelResponse], None]
Generate = Callable[[Check | None], Awaitable[ModelResponse]]


@dataclass(frozen=True, kw_only=True)
class ToolLoop:
    """What an agent offers its model in one place in a system. Runs share it, so it has no state."""

    toolbox: Toolbox
    all_at_once: bool
    schema: Schema | None
    guidance: str  # Follows the agent's instruction.
    output_guidance: str  # The part of `guidance` that is repeated when output does not fit.

    async def run(self, ctx: InvocationContext, generate: Generate) -> Reply | str:
        retries = 0
        while retries <= MAX_RETRIES:
            # The last try fails inside its step, so that a resume asks the model again.
            response = await generate(self._check_last_try if retries == MAX_RETRIES else None)
            try:
                if not response.tool_calls:
                    return self._text_reply(response)
                answered = await self.toolbox.answer(ctx, response.tool_calls, self.all_at_once)
                if (reply := self._tool_reply(response, answered)) is not None:
                    return reply
                retries = retries + 1 if any(result.malformed for _, result in answered) else 0
            except BadCall as fault:
                ctx.say(Message("user", fault.message, ctx.agent.name))
                retries += 1
        raise gave_up("its arguments or a direct result did not fit.")

    def _text_reply(self, response: ModelResponse) -> Reply | str:
        """The reply in a response that has no calls, or a `BadCall` that says what is wrong."""
        text = response.text
        if response.finish == "malformed":
            raise BadCall(f"{prompts.BAD_REPLY} {text[:500]}".strip())
        if response.finish == "length" and not text.strip():
            raise BadCall(prompts.CUT_REPLY)
        if self.schema is None:
            return text if text.strip() else ""
        fenced = FENCED.fullmatch(text.strip())
        return self._typed_reply(self.schema, text, fenced[1] if fenced else text)

    def _tool_reply(self, response: ModelResponse, answered: Answered) -> Reply | None:
        """The reply, if one of the calls has ended the agent's turn."""
        acted = [(tool, r.actions, r.output) for tool, r in answered if r.actions]
        if not acted:
            return None
        escalated = any(actions.escalate for _, actions, _ in acted)
        transfer = next((a.transfer_to_agent for _, a, _ in acted if a.transfer_to_agent), None)
        direct = [
            output for tool, a, output in acted if a.skip_summarization and not tool.transfers
        ]
        if not direct:  # A remark beside the call is no typed output.
            reply = Reply(response.text if response.text.strip() and not self.schema else "")
        elif self.schema:
            json = msgspec.json.encode(direct[0])
            reply = self._typed_reply(self.schema, as_text(direct[0]), json)
        else:
            reply = Reply("" if direct[0] is None else as_text(direct[0]), direct[0])
        return reply.replace(escalated=escalated, transfer=transfer)

    def _typed_reply(self, schema: Schema, text: str, json: str | bytes) -> Reply:
        try:
            return Reply(text, schema.parse_json(json))
        except BadCall as error:
            feedback = prompts.BAD_OUTPUT.format(reason=error, guidance=self.output_guidance)
            raise BadCall(feedback) from None

    def _check_last_try(self, response: ModelResponse) -> None:
        if fault := self.toolbox.fault(response.tool_calls):
            raise gave_up(fault)
        try:
            if not response.tool_calls:
                self._text_reply(response)
        except BadCall as error:
            raise gave_up(error.message.partition("\n")[0]) from None


def gave_up(fault: str) -> ModelError:
    return ModelError(
        f"The model gave {MAX_RETRIES + 1} malformed replies in a row. It may be too small for "
        f"these tools or this schema: try another model, or simplify them. Its last fault: {fault}"
    )
