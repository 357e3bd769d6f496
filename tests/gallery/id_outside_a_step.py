"""A ticket's id is drawn between verbs, so a resume draws another and no longer fits."""

from uuid import uuid4

from retinue import FunctionAgent, LlmAgent

CREW = {"clerk": {"default": "It is filed."}}

clerk = LlmAgent("clerk")


async def file_loosely(ctx):
    return await ctx.call(clerk, f"File ticket {uuid4()}")


async def file(ctx):
    return await ctx.call(clerk, f"File ticket {await ctx.step('id', uuid4, idempotent=True)}")


broken, mended = FunctionAgent(file_loosely), FunctionAgent(file)
