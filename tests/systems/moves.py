"""What an agent that is written as code may do. Each move takes a tag of its own."""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from retinue import AgentError, BaseAgent, Denied, InvocationContext, RemoteA2aAgent
from tests.systems import people, tools
from tests.systems.world import token

Move = Callable[[InvocationContext, str], Awaitable[Any]]
REDUCERS = {"notes": operator.add}


async def perform(moves: Sequence[Move], ctx: InvocationContext) -> str:
    visit = _visit(ctx)
    results = []
    for number, move in enumerate(moves):
        results.append(await move(ctx, f"{visit}.{number}"))
        ctx.state[f"{ctx.agent.name}_progress"] = number
    return f"The code made {token(repr(results), tools.glance(ctx))}."


def think(ctx: InvocationContext) -> dict[str, str]:
    """An agent that runs in a thread, and replies with data."""
    return {"visit": _visit(ctx), "saw": tools.glance(ctx)}


def _visit(ctx: InvocationContext) -> str:
    key = f"{ctx.agent.name}_visits"
    ctx.state.add(key, 1)
    return token(ctx.path, ctx.message, ctx.state[key])


async def pay(ctx: InvocationContext, tag: str) -> str:
    return await ctx.step(f"pay {tag}", Random(tag).choice([tools.pay, tools.pay_sync]), tag, ctx)


async def pay_and_raise(ctx: InvocationContext, tag: str) -> None:
    with suppress(AgentError):
        await ctx.step(f"lose {tag}", tools.pay_and_raise, tag, ctx)


async def pay_and_hang(ctx: InvocationContext, tag: str) -> None:
    async def hang() -> None:
        timeout.reschedule(0)  # Only once the effect is under way, so that replay never waits.
        await tools.pay_and_hang(tag, ctx)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await ctx.step(f"hang {tag}", hang)


async def pay_remotely(ctx: InvocationContext, tag: str) -> str:
    world = ctx.deps
    if world.remote is None:
        return await pay(ctx, tag)
    # The agent is named for its tag, by which a message that is in doubt is found in the ledger.
    # A bare tag would look like a key, and be masked for as long as this agent lives.
    headers = {"x-log": str(world.log), "x-tag": f"for {tag}"}
    agent = RemoteA2aAgent(f"cashier {tag}", agent_base_url=world.remote, headers=headers)
    return await Random(tag).choice([join, delegate])(agent, ctx, tag)


async def remember(ctx: InvocationContext, tag: str) -> None:
    async def work() -> None:
        await tools.remember(tag, ctx)
        ctx.say(f"I noted {tag}.")

    await ctx.step("remember", work, idempotent=True)


async def ask(ctx: InvocationContext, tag: str) -> Any:
    try:
        return await people.ask(ctx, tag)
    except Denied as denial:
        return denial.message


async def escalate(ctx: InvocationContext, tag: str) -> None:
    async def work() -> None:
        ctx.actions.escalate = Random(tag).random() < 0.5

    await ctx.step("escalate", work, idempotent=True)


async def stumble(ctx: InvocationContext, tag: str) -> None:
    await ctx.step(f"stumble {tag}", tools.stumble, tag, ctx)


async def give_up(ctx: InvocationContext, tag: str) -> None:
    if Random(tag).random() < 0.6:
        raise RuntimeError(f"I give up on {tag}.")


async def join(agent: BaseAgent, ctx: InvocationContext, tag: str) -> Any:
    return (await ctx.call(agent)).output


async def delegate(agent: BaseAgent, ctx: InvocationContext, tag: str) -> Any:
    return (await ctx.call(agent, f"Please do {tag}.")).output


async def survive(move: Move, ctx: InvocationContext, tag: str) -> Any:
    try:
        return await move(ctx, tag)
    except AgentError as error:
        return error.type_name, error.message, error.path


async def fan_out(moves: Sequence[Move], ctx: InvocationContext, tag: str) -> list[Any]:
    random = Random(tag)
    replies = await ctx.parallel(
        [partial(move, tag=f"{tag}.{number}") for number, move in enumerate(moves)],
        max_concurrency=random.choice([None, None, 1, 2]),
        reducers=random.choice([None, REDUCERS]),
    )
    return [reply.output for reply in replies]


SIMPLE: list[Move] = [
    *(pay, pay, pay_and_raise, pay_and_hang),
    *(remember, remember, ask, escalate, partial(survive, stumble)),
]
