"""Two delegations at once, over the Messages API."""

from pydantic_ai import Agent, RunContext
from shop import refund

MODEL = "anthropic:claude-sonnet-5-6"
triage = Agent(MODEL, instructions="You are triage.")
billing = Agent(MODEL, instructions="You are billing.", tools=[refund])
shipping = Agent(MODEL, instructions="You are shipping.")


@triage.tool
async def ask_billing(ctx: RunContext, request: str) -> str:
    return (await billing.run(request, usage=ctx.usage)).output


@triage.tool
async def ask_shipping(ctx: RunContext, request: str) -> str:
    return (await shipping.run(request, usage=ctx.usage)).output


def run(message):
    return triage.run_sync(message).output
