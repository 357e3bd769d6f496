"""The card is charged in agent code, which a resume enters again."""

from retinue import FunctionAgent, LlmAgent

CREW = {"packer": {"default": "It is packed."}}

packer, charges = LlmAgent("packer"), []


async def sell_loosely(ctx):
    charges.append(30)
    return f"{await ctx.call(packer)} You paid {sum(charges)} euros."


async def sell(ctx):
    def charge():
        charges.append(30)
        return sum(charges)

    paid = await ctx.step("charge", charge)
    return f"{await ctx.call(packer)} You paid {paid} euros."


broken, mended = FunctionAgent(sell_loosely), FunctionAgent(sell)
