"""The people who decide what is pending. Asked the same thing, they always say the same."""

from contextlib import suppress
from random import Random
from typing import Any
from urllib.request import ProxyHandler, build_opener

from retinue import Allow, Answer, Denied, Deny, InvocationContext, Pending, Retry
from tests.systems.world import World, token

TRY_AGAIN = "Try again:"
UNSEEN = ("pay_and_raise", "pay_and_hang", "hang ")  # These are in doubt in an undisturbed run.
WAYS = ["ask", "signal", "signal", "timeout", "nap", "sleep"]


def approve(tag: str) -> Allow | Answer | Deny:
    return Random(tag).choice([Allow(), Allow(), Answer(f"Done by hand: {tag}"), Deny("No.")])


def reply(question: str) -> Answer | Deny:
    return Random(question).choice([Answer(f"Yes to {question}"), Answer([1, None]), Deny("No.")])


def receipt(tag: str) -> str:
    return f"Paid {tag}"


def _tag(pending: Pending) -> str:
    """A tool has its tag as an argument, and a step has it in its name."""
    return pending.arguments["tag"] if pending.arguments else pending.tool.split()[-1]


def look_into(doubt: Pending, world: World) -> bool:
    """Whether the effect happened. The world notes that, for a doubt that a crash caused."""
    if doubt.tool.startswith("send to"):  # Let the remote get through what it was sent.
        build_opener(ProxyHandler({})).open(world.remote).close()
    happened = _tag(doubt) in world.notes("effect")
    if not doubt.tool.startswith(UNSEEN):
        world.note("doubt", happened)
    return happened


def decide(pending: Pending, world: World) -> Allow | Answer | Deny | Retry:
    if pending.kind == "question":
        return reply(pending.prompt)
    tag = _tag(pending)
    if pending.kind == "approval":
        return approve(tag)
    happened = look_into(pending, world)
    if happened and pending.tool.startswith("lose "):  # Undisturbed, this step ends in an error.
        return Deny("Its answer was lost.")
    return Answer(receipt(tag)) if happened else Retry()


async def ask(ctx: InvocationContext, question: str) -> Any:
    if ctx.deps.pauses:
        how = Random(question).choice(WAYS) if ctx.deps.waits else "ask"
        if how == "ask":
            return await ctx.ask(question)
        await _wait(ctx, how, token(ctx.run_id, ctx.key, question))
        return outcome(ctx, reply(question))

    async def on_the_spot() -> Any:
        return outcome(ctx, reply(question))

    return await ctx.step("ask", on_the_spot, idempotent=True)


async def _wait(ctx: InvocationContext, how: str, name: str) -> None:
    if how == "signal":
        assert await ctx.wait_for(name) == name
    elif how == "timeout":
        with suppress(TimeoutError):
            await ctx.wait_for(name, timeout=Random(name).choice([3, 3600]))
            raise AssertionError("Nobody sends this signal.")
    else:
        await ctx.sleep(8 if how == "nap" else 86_400)


def outcome(ctx: InvocationContext, decision: Answer | Deny) -> Any:
    if isinstance(decision, Deny):
        raise Denied(decision.note, path=ctx.path)
    return decision.value
