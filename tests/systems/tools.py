"""A tool of every kind. Those that pay are not idempotent, and write the world's ledger."""

import asyncio
import time
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from retinue import (
    Allow,
    Answer,
    BaseFilter,
    FunctionTool,
    InvocationContext,
    Retry,
    ToolError,
    exit_loop,
)
from tests.systems import people
from tests.systems.world import World, token


def glance(ctx: InvocationContext) -> str:
    """A word for all that this context can see, so that any difference there spreads."""
    # Printing is no read, so the writes that follow still replace, and branches do not conflict.
    return token(repr(ctx.state), ctx.messages)


async def pay(tag: str, tool_context: InvocationContext) -> str:
    await tool_context.deps.delay()
    await tool_context.deps.before_payment()
    tool_context.deps.note("effect", tag)
    await tool_context.deps.delay()
    return people.receipt(tag)


def pay_sync(tag: str, tool_context: InvocationContext) -> str:
    time.sleep(tool_context.deps.random.choice([0, 0.001]))
    tool_context.deps.note("effect", tag)
    return people.receipt(tag)


async def look(tag: str, tool_context: InvocationContext) -> dict[str, str]:
    await tool_context.deps.delay()
    tool_context.deps.note("work", tag)
    saw, tool_context.state["last"] = glance(tool_context), tag
    return {"tag": tag, "saw": saw}


def look_sync(tag: str, tool_context: InvocationContext) -> str:
    tool_context.deps.note("work", tag)
    return f"{tag} saw {glance(tool_context)}"


async def remember(tag: str, tool_context: InvocationContext) -> None:
    await tool_context.deps.delay()
    state = tool_context.state
    state["notes"] = [tag]  # Under a reducer, this is an update.
    state["last"] = state["user:last"] = state["temp:last"] = tag
    state.setdefault("trail", []).append(tag)
    state["trail"] += [{"tag": tag, "done": False}]
    state["trail"][-1]["done"] = True
    state["user:trail"] = state.get("user:trail", "") + tag
    state.add("count", 1)
    state.add("app:count", 2)
    if "toggle" in list(state):
        del state["toggle"]
    else:
        state["toggle"] = tag
    tool_context.deps.note("work", tag)


async def stumble(tag: str, tool_context: InvocationContext) -> None:
    await tool_context.deps.delay()
    tool_context.state["last"] = tag
    raise LookupError(f"There is no {tag}.")


async def consult(tag: str, tool_context: InvocationContext) -> list[Any]:
    """A question and then an effect, inside one tool."""
    answer = await people.ask(tool_context, tag)
    return [answer, await tool_context.step(f"pay {tag}", pay, tag, tool_context)]


async def pay_and_raise(tag: str, tool_context: InvocationContext) -> None:
    await pay(tag, tool_context)
    raise ConnectionError("The bank took it, and its answer was lost.")


async def pay_and_hang(tag: str, tool_context: InvocationContext) -> None:
    tool_context.deps.note("effect", tag)
    tool_context.deps.note("key", [tool_context.idempotency_key, tag])
    await asyncio.Event().wait()


class LosesFirstAnswer(BaseFilter):
    """The model is told to try again, whether the first call raised or a person settled it."""

    async def tool(self, ctx, request, call_next):
        retry = f"{people.TRY_AGAIN} {request.arguments.get('tag')}"
        is_second = any(message.text == retry for message in ctx.messages)
        with suppress(ConnectionError):
            result = await call_next(request)
            if is_second:
                return result
        raise ToolError(retry)


class GivesTheWorld(BaseFilter):
    async def tool(self, ctx, request, call_next):
        WORLD.set(ctx.deps)
        return await call_next(request)


async def look_up(key: str) -> Answer | Retry:
    paid = dict(WORLD.get().notes("key"))
    return Answer(people.receipt(paid[key])) if key in paid else Retry()


WORLD: ContextVar[World] = ContextVar("world")
REFUND = FunctionTool(pay, name="refund")


class OnTheSpot(BaseFilter):
    """In a world with no pauses, it does what the approver would have decided."""

    async def tool(self, ctx, request, call_next):
        if ctx.deps.pauses or "tag" not in request.arguments:
            return await call_next(request)
        decision = people.approve(request.arguments["tag"])
        if decision == Allow():
            return await call_next(request.replace(tool=REFUND))
        return await call_next(request.replace(tool=REFUSED))


async def _decided(tag: str, tool_context: InvocationContext) -> Any:
    return people.outcome(tool_context, people.approve(tag))


REFUSED = FunctionTool(_decided, read_only=True)
EFFECTS = [
    FunctionTool(pay),
    FunctionTool(pay_sync),
    FunctionTool(pay, name="refund", requires_approval=True, filters=[OnTheSpot()]),
    FunctionTool(pay, name="pay_and_end", return_direct=True),
    FunctionTool(consult, reentrant=True),
    FunctionTool(pay_and_raise, filters=[LosesFirstAnswer()]),
    FunctionTool(pay_and_hang, timeout=0.001),
    FunctionTool(
        pay_and_hang,
        name="pay_and_check",
        timeout=0.001,
        reconcile=look_up,
        filters=[GivesTheWorld()],
    ),
]
READS = [FunctionTool(look, read_only=True), FunctionTool(look_sync, read_only=True)]
OTHERS = [FunctionTool(remember, idempotent=True), FunctionTool(stumble), exit_loop]
