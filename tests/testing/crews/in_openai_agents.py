"""A handoff, streamed over the Responses API."""

import shop
from agents import Agent, Runner, function_tool

billing = Agent(name="billing", instructions="You are billing.", tools=[function_tool(shop.refund)])
triage = Agent(name="triage", instructions="You are triage.", handoffs=[billing])


async def run(message):
    result = Runner.run_streamed(triage, message)
    async for _ in result.stream_events():
        pass
    return result.final_output
