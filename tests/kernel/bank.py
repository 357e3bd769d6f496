"""A payment that can go wrong after it has been made."""

import asyncio

from retinue import FunctionTool
from retinue.testing import call

PAY = call("pay", euros=80)


class Bank:
    """Notes the key of each payment, and then does the next of `mishaps`, if one is left."""

    def __init__(self, *mishaps):
        self.keys, self.mishaps, self.entered = [], list(mishaps), asyncio.Event()

    async def pay(self, euros: float, tool_context, currency: str = "EUR") -> str:
        self.keys.append(tool_context.idempotency_key)
        self.entered.set()
        mishap = self.mishaps.pop(0) if self.mishaps else None
        if mishap == "hang":
            await asyncio.Event().wait()
        if mishap:
            raise mishap
        return "Paid"

    def tool(self, **options):
        return FunctionTool(self.pay, **options)

    async def step(self, ctx, **options):
        return await ctx.step("pay", self.pay, 80, ctx, **options)
