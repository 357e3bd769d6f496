"""The agent behind every turn. The commands that the table starts load this file too."""

import os
import zlib
from functools import cache
from itertools import count

from benchmarks import conversations
from retinue import FunctionTool, InvocationContext, LlmAgent, Model, ModelResponse, ToolCall, Usage

SOURCE = "BENCHMARK_CONVERSATIONS"  # The variable that names the file, so that children see it.
USAGE = Usage(1, 1000, 100)
numbers = count()


@cache
def texts(role):
    path = os.environ.get(SOURCE)
    found = conversations.read(path) if path else conversations.make_up(20)
    said = (conversations.text_of(m) for each in found for m in each if m["role"] == role)
    return [text for text in said if text.strip()] or texts("assistant")


def text(role, number):
    """The number keeps texts apart, since a session stores a repeated one only once."""
    return f"{texts(role)[number % len(texts(role))]} ({number})"


def said(tool="look_up"):
    """A new message of the user, at which the model calls `tool`."""
    return f"{tool}: {text('user', next(numbers))}"


async def look_up(number: int) -> str:
    """Look up a booking."""
    return text("tool", number)


async def await_parcel(number: int, ctx: InvocationContext) -> str:
    """Wait until the parcel has come."""
    return await ctx.wait_for("delivered")


async def await_morning(number: int, ctx: InvocationContext) -> str:
    """Wait until the office opens."""
    await ctx.sleep(3600)
    return text("tool", number)


TOOLS = [
    FunctionTool(look_up, read_only=True),
    FunctionTool(look_up, name="book"),
    FunctionTool(look_up, name="refund", requires_approval=True),
    FunctionTool(look_up, name="survey", background=True),
    FunctionTool(await_parcel, reentrant=True),
    FunctionTool(await_morning, reentrant=True),
]
NAMES = {tool.name for tool in TOOLS}


class Clerk(Model):
    """Calls the tool that the user names, then streams a reply. It reads only the last message."""

    async def generate(self, request, ctx):
        last = request.messages[-1]
        number, tool = zlib.crc32(last.text.encode()), last.text.partition(":")[0]
        if last.role == "user" and tool in NAMES:
            return ModelResponse("", [ToolCall(tool, {"number": number})], USAGE)
        ctx.emit(reply := text("assistant", number))
        return ModelResponse(reply, (), USAGE)


desk = LlmAgent(name="desk", tools=TOOLS, model=Clerk())
