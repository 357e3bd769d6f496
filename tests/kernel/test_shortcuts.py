"""What the kernel does to save time changes nothing that a user can see."""

import asyncio
import random
from contextlib import suppress
from contextvars import ContextVar

import pytest

from retinue import BaseFilter, FunctionAgent, LlmAgent, Message, Runner, ToolCall
from retinue.kernel.history import Views, render
from retinue.sessions import MemoryStore
from retinue.testing import ScriptedModel
from tests.parts import run


async def test_a_branch_never_sees_a_context_variable_that_its_sibling_set():
    tenant = ContextVar("tenant", default="nobody")

    async def branch(ctx):
        before = tenant.get()
        tenant.set("somebody")
        return before

    async def root(ctx):
        return [reply.text for reply in await ctx.parallel([branch] * 5)]

    assert (await run(root)).output == ["nobody"] * 5


async def test_every_branch_starts_however_many_wait():
    everyone = asyncio.Barrier(100)

    async def root(ctx):
        return len(await ctx.parallel([lambda _: everyone.wait()] * 100))

    assert (await asyncio.wait_for(run(root), 30)).output == 100


@pytest.mark.parametrize("seed", range(20))
def test_a_conversation_reads_the_same_in_parts_as_whole(seed):
    rng, views, messages = random.Random(seed), Views(), []
    for n in range(120):
        author, unanswered = rng.choice("ab"), f"call{n - rng.randrange(1, 6)}"
        answered = any(message.call_id == unanswered for message in messages)
        messages += rng.choice(
            [
                [Message("user", rng.choice(["Hi", " "]), rng.choice(["", "", "a"]))],
                [Message("assistant", rng.choice(["Yes", "Yes", " "]), author)],
                [Message("assistant", "", author, (ToolCall("tool", {}, f"call{n}"),))],
                [] if answered else [Message("tool", "Result", author, call_id=unanswered)],
                [Message("assistant", agent=author, transfer="c")],
            ]
        )
        shown = messages[rng.randrange(3) :] if rng.random() < 0.1 else messages.copy()
        assert views.render(author, shown) == render(author, shown)


class Counting(MemoryStore):
    answers = 0

    async def append(self, lease, batch):
        self.answers += sum(getattr(row, "what", "") == "model" for row in batch.rows)
        await super().append(lease, batch)


@pytest.mark.parametrize("where", ["subclass", "filter", "caller"])
async def test_a_models_answer_is_stored_before_any_code_of_the_users_goes_on(where):
    store, stored = Counting(), []

    async def after(work):
        reply = await work
        stored.append(store.answers)
        return reply

    class Subclass(LlmAgent):
        async def run(self, ctx):
            return await after(super().run(ctx))

    class Filter(BaseFilter):
        async def agent(self, ctx, request, call_next):
            return await after(call_next(request))

    async def caller(ctx):
        return await after(ctx.call(LlmAgent("inner")))

    agents = {
        "subclass": Subclass("agent"),
        "filter": LlmAgent("agent", filters=[Filter()]),
        "caller": FunctionAgent(caller),
    }
    await Runner(agents[where], model=ScriptedModel(["Hi"]), session_service=store).run("Go")
    assert stored == [1]


async def test_no_branch_starts_after_a_timeout_that_another_swallowed():
    started = []

    async def stubborn(ctx):
        clock.reschedule(0)
        try:
            await asyncio.sleep(60)
        finally:
            raise ValueError("Its cleanup failed")

    async def late(ctx):
        started.append("late")

    async def root(ctx):
        nonlocal clock
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as clock:
                await ctx.parallel([stubborn, late], max_concurrency=1)
        return "Gave up"

    clock = None
    assert ((await run(root)).text, started) == ("Gave up", [])
