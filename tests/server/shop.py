"""An agent for the protocols' tests. The user's message names what it does."""

import asyncio
import threading

from retinue import (
    AgentTool,
    FunctionTool,
    LlmAgent,
    Model,
    ModelResponse,
    ToolCall,
)
from retinue.kernel import ModelRetry, ReasoningDelta
from retinue.testing import FunctionModel


class Shop:
    """`refunded` lists the refunds made. A reply to "hold" stops halfway until `go` is set."""

    def __init__(self, name="shop"):
        self.refunded = []
        self.go = threading.Event()

        def refund(order: int):
            """Refund an order."""
            self.refunded.append(order)
            return f"refunded {order}"

        async def ask(tool_context):
            """Ask the user."""
            return await tool_context.ask("Which city?")

        expert = LlmAgent("expert", model=FunctionModel(lambda request: "an aside"))
        tools = [
            FunctionTool(refund, requires_approval=True, read_only=True),
            FunctionTool(ask, reentrant=True),
            AgentTool(expert),
        ]
        self.agent = LlmAgent(name, description="Sells things", model=Clerk(self.go), tools=tools)


class Clerk(Model):
    name = "clerk"

    def __init__(self, go):
        self._go = go

    async def generate(self, request, ctx):
        last = request.messages[-1]
        # An unanswered message is joined to the next.
        word, *rest = last.text.rpartition("\n\n")[2].split() or [""]
        if last.role == "tool":
            return await self._say(ctx, f"Result: {last.text}")
        if word == "refund":
            calls = [ToolCall("refund", {"order": int(order)}) for order in rest]
            return await self._say(ctx, "One moment.", calls)
        if word in ("ask", "paint"):  # The second is a tool that a client may bring.
            return ModelResponse(tool_calls=[ToolCall(word)])
        if word == "consult":
            return ModelResponse(tool_calls=[ToolCall("expert", {"request": "Well?"})])
        if word == "fail":
            raise ValueError("the till is jammed")
        if word == "stumble":
            ctx.emit(ReasoningDelta("Hmm."))
            ctx.emit("A false start")
            ctx.emit(ModelRetry("overloaded"))
        turns = sum(message.role == "user" for message in request.messages)
        files = "".join(f" [{media.mime_type}]" for media in last.media)
        return await self._say(ctx, f"Turn {turns}: {last.text}{files}", hold=word == "hold")

    async def _say(self, ctx, text, calls=(), *, hold=False):
        ctx.emit(text[:4])
        while hold and not self._go.is_set():
            await asyncio.sleep(0.01)
        ctx.emit(text[4:])
        return ModelResponse(text, calls)


agent = Shop().agent
