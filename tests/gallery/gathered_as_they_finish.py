"""Chapters are appended to a list as their branches finish, and not taken in the order given."""

from functools import partial

from retinue import FunctionAgent, LlmAgent

CREW = {"author": {"facts": {"start": "Once,", "middle": "then,", "end": "at last."}}}

author = LlmAgent("author")


async def chapter(part, finished, ctx):
    reply = await ctx.call(author, f"Write the {part}")
    finished.append(reply.text)
    return reply


def build(gather):
    async def book(ctx):
        finished = []
        chapters = [partial(chapter, part, finished) for part in ("start", "middle", "end")]
        return " ".join(gather(await ctx.parallel(chapters), finished))

    return FunctionAgent(book)


broken = build(lambda replies, finished: finished)
mended = build(lambda replies, finished: [reply.text for reply in replies])
