"""What an LlmAgent offers its model, and how it reads the model's responses."""

from __future__ import annotations

import re
from dataclasses import dataclass

import msgspec

from retinue.agents.llm import prompts
from retinue.agents.llm.malformed import ARGUMENT_KEYS, feedback_on, gave_up, has_written_call
from retinue.agents.llm.toolbox import Answered, OutputTool, Toolbox
from retinue.kernel import BadCall, ModelResponse, Reply, as_text
from retinue.tools.schema import Schema

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What an agent offers its model in one place in a system. Many runs may share one."""

    toolbox: Toolbox
    needs_call: bool
    schema: Schema | None
    guidance: str  # Follows the agent's instruction.
    output_guidance: str  # The part of `guidance` that is repeated when output does not fit.

    def text_reply(self, response: ModelResponse) -> Reply | str:
        """The reply in a response that has no calls, or a `BadCall` that says what is wrong."""
        text = response.text
        if response.finish == "malformed":
            raise BadCall(feedback_on(text, self.toolbox.tools, self.needs_call))
        if response.finish == "length" and not text.strip():  # Only format 1 stored such a reply.
            raise BadCall(prompts.CUT_REPLY)
        if self.schema is None:
            return text if text.strip() else ""
        return self._typed_reply(self.schema, text, _unfenced(text))

    def tool_reply(self, response: ModelResponse, answered: Answered) -> Reply | None:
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

    def is_answer(self, text: str, allow_silence: bool) -> bool:
        """Whether a response with this `text` and no calls is well formed."""
        tools = self.toolbox.tools
        if not (tools and has_written_call(text, tools)):
            return bool(text.strip() or allow_silence or self.schema)
        if self.schema is None:
            return False
        # Typed output may look like a call, and is one if the schema would drop its arguments.
        try:
            data = msgspec.json.decode(_unfenced(text))
        except msgspec.DecodeError:
            return False
        if not isinstance(data, dict):
            return True
        dropped = data.keys() - self.schema.json.get("properties", data)
        return dropped.isdisjoint(ARGUMENT_KEYS) and data.get("name") != OutputTool.NAME

    def check_last_try(self, response: ModelResponse) -> None:
        if fault := self.toolbox.fault(response.tool_calls):
            raise gave_up(fault)
        try:
            if not response.tool_calls:
                self.text_reply(response)
        except BadCall as error:
            raise gave_up(error.message.partition("\n")[0]) from None


def _unfenced(text: str) -> str:
    fenced = FENCED.fullmatch(text.strip())
    return fenced[1] if fenced else text
