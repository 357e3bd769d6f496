"""A support desk for an outdoor shop.

Triage transfers the customer to a specialist, whose clerk picks the topic. A double charge is
refunded once a person approves. Models only choose: code writes the reply from the shop's records
and the ledger, so the reply cannot claim a payment that was not made.
"""

import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import create_model

from retinue import (
    BaseFilter,
    FunctionAgent,
    FunctionTool,
    InvocationContext,
    LlmAgent,
    Message,
    ModelRequest,
    ModelResponse,
    ToolCall,
)
from retinue.demo import ledger

SHOP = json.loads(Path(__file__).with_name("shop.json").read_text(encoding="utf-8"))
ORDERS = SHOP["orders"]
OFFER = "I can help with payments, deliveries and returns. Tell me the order and what you need."


def refund(order: str, dollars: int) -> str:
    """Pay money back to the customer's card."""
    ledger.pay(order, dollars)
    return "The refund is in the ledger."


refund_tool = FunctionTool(refund, requires_approval=True, idempotent=True)


@FunctionAgent
async def cashier(ctx: InvocationContext) -> str:
    """Asks to pay back what was overpaid on the order whose number is the message."""
    arguments = {"order": ctx.message, "dollars": ORDERS[ctx.message]["overpaid"]}
    call = ToolCall("refund", arguments, id="refund")
    ctx.say(Message("assistant", agent="cashier", tool_calls=(call,)))
    return (await ctx.call_tool(refund_tool, call)).text


async def read_ledger(ctx: InvocationContext) -> dict[str, int]:
    paid: dict[str, int] = await ctx.step("read_ledger", ledger.payments, idempotent=True)
    return paid


async def settle(ctx: InvocationContext, number: str) -> str:
    """Refund a double charge if there was one, and say what the ledger holds afterwards."""
    if "overpaid" not in ORDERS[number]:
        return "It was not charged twice, so no refund was made."
    if number in (paid := await read_ledger(ctx)):
        return f"We have already refunded ${paid[number]}."
    await ctx.call(cashier, number)
    if number in (paid := await read_ledger(ctx)):
        return f"We have refunded ${paid[number]} to your card."
    return "No refund was made."


def specialist(name: str, description: str) -> FunctionAgent:
    policies: dict[str, str] = {**SHOP["policies"][name], "something else": OFFER}
    topics: Any = Literal[*policies]
    clerk: LlmAgent[Any] = LlmAgent(
        name=f"{name}_clerk",
        instruction="Pick the topic closest to the customer's message.",
        output_schema=create_model("Topic", topic=topics),
    )

    async def answer(ctx: InvocationContext) -> str:
        topic = (await ctx.call(clerk, ctx.message)).output.topic
        numbers = dict.fromkeys(re.findall(r"\d+", ctx.message))
        known = [number for number in numbers if number in ORDERS]
        sentences = []
        for number in known:
            facts = "Order {} is a {item}. {payment} {delivery}"
            sentences.append(facts.format(number, **ORDERS[number]))
            if topic == "double charge":
                sentences.append(await settle(ctx, number))
        if not known:
            sentences.append("Your message names no order that I can find.")
        if not known or topic != "double charge":
            sentences.append(policies[topic])
        return " ".join(sentences)

    helpers = [clerk, cashier] if "double charge" in policies else [clerk]
    return FunctionAgent(answer, name=name, description=description, sub_agents=helpers)


class OnlyTransfers(BaseFilter):
    """Keeps the words of triage's model from the customer, since they could promise anything."""

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        response = await call_next(request)
        return response.replace(text="" if response.tool_calls else OFFER)


agent = LlmAgent(
    name="triage",
    instruction="You are a shop's front desk. You cannot solve anything yourself, so transfer "
    "every question and every complaint, however small.",
    sub_agents=[
        specialist("billing", "Charges, payments, cards and invoices"),
        specialist("shipping", "Where an order is, late or missing parcels, addresses, delivery"),
        specialist("returns", "Sending an item back, exchanges, broken items, cancelling"),
    ],
    filters=[OnlyTransfers()],
)
