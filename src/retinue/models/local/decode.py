"""One reply, in two steps: the model picks an action, then writes its arguments or its text."""

from __future__ import annotations

import json
from typing import Any

from retinue.kernel import (
    ContextOverflow,
    ModelRequest,
    ModelResponse,
    TextDelta,
    ToolCall,
    ToolSpec,
    Usage,
    Warned,
)
from retinue.models.local import grammar, prompt
from retinue.models.local.engine import Completion, Engine
from retinue.models.local.task import BlockingTask

# A bias in logits: a small model leans towards answering, even when told to pass the work on.
RELUCTANCE_TO_REPLY = 1.75
# An agent with tools and an output schema must answer through this tool.
ANSWER_TOOL = "final_answer"
# Tokens that a prompt must leave free, or no reply is worth starting.
LEAST_ROOM = 64


class ReplyWriter:
    """Answers one request."""

    def __init__(
        self, engine: Engine, request: ModelRequest, settings: dict[str, Any], task: BlockingTask
    ) -> None:
        self.engine = engine
        self.request = request
        self.settings = settings
        self.task = task
        self.prompt = prompt.encode(request, engine)
        self.steps: list[Completion] = []

    def respond(self) -> ModelResponse:
        if len(self.prompt) + LEAST_ROOM > self.engine.context:
            raise ContextOverflow(
                f"The conversation has {len(self.prompt)} tokens, and the local model's context "
                f"holds {self.engine.context}, the reply included. "
                "LocalModel(context=) sets that.",
                status=400,
            )
        if tool := self.choose():
            call = self.write_call(tool)
            if call is None:
                return ModelResponse(usage=self.usage(), finish="length")
            if self.request.tool_choice or not self.is_stuck_on(call):
                return ModelResponse(tool_calls=(call,), usage=self.usage())
        reply = self.write_text()
        return ModelResponse(
            reply.text, usage=self.usage(), finish="length" if reply.cut_short else "stop"
        )

    def choose(self) -> ToolSpec | None:
        tools = {tool.name: tool for tool in self.request.tools}
        choice, reply = self.request.tool_choice, prompt.reply_name(self.request)
        if not tools or choice == "none":
            return None
        if choice not in (None, "required"):
            return tools[choice]
        actions = [*tools] if choice else [*tools, reply]
        # The character after the name is there so that "get" does not hide "get_all".
        endings = {prompt.as_json(name)[1:] + end: name for name in actions for end in ",}"}
        settings = {
            "grammar": grammar.one_of(endings),
            "logit_bias": [[self.engine.tokenize(reply)[0], -RELUCTANCE_TO_REPLY]],
            "temperature": 0,
            "n_predict": max(len(ending.encode()) for ending in endings) + 1,
        }
        chosen = endings.get(self.complete(prompt.ACTION, settings).text, actions[-1])
        return tools.get(ANSWER_TOOL if chosen == reply else chosen)

    def write_call(self, tool: ToolSpec) -> ToolCall | None:
        """The call, unless the tokens ran out."""
        schema = {"type": "object", **tool.parameters}
        if schema.get("properties") == {} and not schema.get("additionalProperties"):
            return ToolCall(tool.name)
        start = prompt.before_arguments(tool.name)
        rule = grammar.fitting(self.enforceable(schema, start, tool.name), prefix=" ")
        arguments = self.complete(start, {**self.settings, "grammar": rule})
        return None if arguments.cut_short else ToolCall(tool.name, json.loads(arguments.text))

    def write_text(self) -> Completion:
        start, settings = prompt.before_text(self.request), dict(self.settings)
        if (schema := self.request.output_schema) is not None:
            settings["grammar"] = grammar.fitting(self.enforceable(schema, start, "the output"))
        elif self.request.tools:
            settings["grammar"] = grammar.PROSE
        return self.complete(start, settings, stream=True)

    def enforceable(self, schema: dict[str, Any], start: str, owner: str) -> dict[str, Any]:
        """`schema`, or only its type if llama.cpp cannot compile it.

        llama.cpp does not report that: it drops the grammar. So this asks for one character
        that no model would write there unless it had to.
        """
        rule = grammar.fitting(schema, prefix="\a")
        if rule not in self.engine.compiles:
            probe = self.complete(start, {"grammar": rule, "n_predict": 1, "temperature": 0})
            self.engine.compiles[rule] = probe.text == "\a"
            if not self.engine.compiles[rule]:
                text = f"The local model cannot be held to the schema of {owner}, only to JSON."
                self.task.emit(Warned(text=text))
        if self.engine.compiles[rule]:
            return schema
        return {"type": schema["type"]} if "type" in schema else {}

    def is_stuck_on(self, call: ToolCall) -> bool:
        """Whether the last two rounds were this very call, with one result.

        A greedy model that has come so far would repeat itself until the run's limit.
        """
        recent = self.request.messages[-4:]
        calls = [(c.name, c.arguments) for message in recent for c in message.tool_calls]
        results = [message.text for message in recent if message.role == "tool"]
        return calls == [(call.name, call.arguments)] * 2 and results == results[:1] * 2

    def complete(self, start: str, settings: dict[str, Any], *, stream: bool = False) -> Completion:
        """Let the model go on from `start`. Each step finds the prompt already read."""
        tokens = self.prompt + prompt.plain(start, self.engine)
        on_text = (lambda text: self.task.emit(TextDelta(text=text))) if stream else None
        self.steps.append(self.engine.complete(tokens, settings, self.task, on_text))
        return self.steps[-1]

    def usage(self) -> Usage:
        return Usage(
            requests=1,
            input_tokens=len(self.prompt),
            output_tokens=sum(step.output_tokens for step in self.steps),
            cached_tokens=min(self.steps[0].cached_tokens, len(self.prompt)) if self.steps else 0,
        )
