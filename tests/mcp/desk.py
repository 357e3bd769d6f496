"""The agent that `retinue mcp` serves in the tests. It is as noisy as it can be."""

import asyncio
import os
import sys

from retinue import FunctionTool, LlmAgent, Media, ModelResponse
from retinue.testing import FunctionModel, call

print("Loading")


def refund(euros: int) -> str:
    return "Paid"


def export():
    return [Media.from_bytes(b"\x89PNG\r\n\x1a\n"), Media.from_bytes(b"a,b", "my stock.csv")]


async def dawdle():
    try:
        print("Dawdling", flush=True)
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.05)
        print("Tidied up", flush=True)


def answer(request):
    print("Thinking", end="")
    os.write(1, b"{")
    assert sys.stdin.read() == ""
    text = request.messages[-1].text
    if text == "Dawdle":
        return dawdle()
    if text == "Ramble":
        return ModelResponse("Half a", finish="length")
    if text == "Export":
        return call("export")
    if text == "Break":
        raise ValueError("It broke")
    return call("refund", euros=80) if text == "Refund" else f"{len(request.messages)}: {text}"


agent = LlmAgent(
    "front desk",
    description="Handles refunds.",
    allow_cutoff=True,
    model=FunctionModel(answer),
    tools=[FunctionTool(refund, requires_approval=True), export],
)
