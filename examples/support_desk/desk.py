"""A support desk for an outdoor shop.

Triage transfers the customer to a specialist. The specialist looks up the order and the policy
in parallel, then a writer drafts the reply and a critic checks it against what they found.

    retinue run examples/support_desk/desk.py "Where is order 1043?"
"""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from retinue import (
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    InvocationContext,
    LlmAgent,
    ParallelAgent,
)

SHOP = json.loads(Path(__file__).with_name("shop.json").read_text(encoding="utf-8"))


def find_order(number: str) -> str:
    """Look up an order by the number that the customer gave."""
    number = "".join(filter(str.isdigit, number))
    if not number:
        return "The customer gave no order number."
    if number not in SHOP["orders"]:
        return f"There is no order {number}. The number may be mistyped."
    return "Order {} is a {item}. {payment} {delivery}".format(number, **SHOP["orders"][number])


class Review(BaseModel):
    verdict: Literal["agrees", "contradicts"]
    reason: str


orders = LlmAgent(
    name="orders",
    instruction="Always call find_order. If the customer gave no order number, pass an empty one.",
    tools=[FunctionTool(find_order, read_only=True, return_direct=True)],
    include_previous_history=False,
    output_key="order",
)
writer = LlmAgent(
    name="writer",
    instruction="You are a shop's customer service. Reply to the customer in two short, "
    "friendly sentences, with no greeting or signature. Tell them the facts that answer their "
    "message, and stop there. You cannot change an order, so tell them what they can do.",
)
critic = LlmAgent(
    name="critic",
    instruction="Say whether the reply agrees with the facts or contradicts them. "
    "Give your reason in ten words or fewer.",
    output_schema=Review,
)


async def refine(ctx: InvocationContext) -> str:
    facts = f"Facts: {ctx.state['order']} {ctx.state['policy']}"
    task = f"{ctx.message}\n\n{facts}"
    draft = await ctx.call(writer, task)
    review: Review = (await ctx.call(critic, f"{facts}\n\nReply: {draft}")).output
    if review.verdict == "contradicts":
        draft = await ctx.call(writer, f"{task}\n\nA reviewer notes: {review.reason}")
    return draft.text


reply = FunctionAgent(refine, sub_agents=[writer, critic])


def specialist(name: str, description: str) -> ChainAgent:
    policies: dict[str, str] = SHOP["policies"][name]

    def read_policy(topic: Literal[*policies]) -> str:  # type: ignore[valid-type]
        """Read the shop's policy on a topic."""
        return policies[topic]

    policy = LlmAgent(
        name=f"{name}_policy",
        instruction="Always call read_policy, with the topic closest to the customer's message.",
        tools=[FunctionTool(read_policy, read_only=True, return_direct=True)],
        include_previous_history=False,
        output_key="policy",
    )
    look_up = ParallelAgent(name=f"{name}_look_up", sub_agents=[orders, policy])
    return ChainAgent(name=name, description=description, sub_agents=[look_up, reply])


agent = LlmAgent(
    name="triage",
    instruction="You are a shop's front desk. You cannot solve anything yourself, so transfer "
    "every question and every complaint, however small.",
    sub_agents=[
        specialist("billing", "Charges, payments, cards and invoices"),
        specialist("shipping", "Where an order is, late or missing parcels, addresses, delivery"),
        specialist("returns", "Sending an item back, exchanges, broken items, cancelling"),
    ],
)
