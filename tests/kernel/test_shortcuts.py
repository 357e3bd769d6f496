"""What the kernel does to save time changes nothing that a user can see."""

import asyncio
import copy
import pickle
import random
from contextlib import suppress
from contextvars import ContextVar

import msgspec
import pytest

from retinue import Answer, BaseFilter, FunctionAgent, LlmAgent, Message, Runner, ToolCall
from retinue.kernel import Done
from retinue.kernel.journal.history import Views, render
from retinue.sessions import MemoryStore
from retinue.testing import ScriptedModel
from tests.support.parts import run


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
    ids = 25 if seed % 2 else 999  # Agent code may use an id again.
    for n in range(120):
        author, earlier = rng.choice("ab"), f"call{(n - rng.randrange(1, 6)) % ids}"
        messages += rng.choice(
            [
                [Message("user", rng.choice(["Hi", " "]), rng.choice(["", "", "a"]))],
                [Message("assistant", rng.choice(["Yes", "Yes", " "]), author)],
                [Message("assistant", "", author, (ToolCall("tool", {}, f"call{n % ids}"),))],
                [Message("tool", f"Result {n}", author, call_id=earlier)],
                [Message("assistant", agent=author, transfer="c")],
            ]
        )
        shown = messages[rng.randrange(3) :] if rng.random() < 0.1 else messages.copy()
        assert views.render(author, shown) == render(author, shown)


class Counting(MemoryStore):
    answers = 0

    async def append(self, lease, batch):
        self.answers += sum(
            isinstance(row, Done) and row.operation.kind == "model" for row in batch.rows
        )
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
            reply = await super().run(ctx)
            return await after(asyncio.sleep(0.01, reply))  # The commit begins once the code waits.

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


@pytest.mark.parametrize("how", ["answer", "cancel"])
async def test_a_runner_goes_on_after_another_finished_the_run_that_it_paused(how, tmp_path):
    async def desk(ctx):
        return await ctx.ask("Sure?") if ctx.message == "Refund" else "Hello."

    agent, path = FunctionAgent(desk), tmp_path / "sessions.db"
    one, two = Runner(agent, session_service=path), Runner(agent, session_service=path)
    async with one, two:
        await one.run("Hi", session_id="s")
        (question,) = (await one.run("Refund", session_id="s")).pending
        answers = {question.id: Answer("Yes")}
        await (two.resume("s", answers) if how == "answer" else two.cancel("s"))
        assert (await one.run("Thanks", session_id="s")).text == "Hello."


@pytest.mark.parametrize("store", [None, "sessions.db"])
async def test_branches_overlap_and_start_in_order_whatever_the_task_factory(store, tmp_path):
    started, everyone = [], asyncio.Barrier(8)

    def numbered(n):
        async def branch(ctx):
            started.append(n)
            await asyncio.wait_for(everyone.wait(), 30)

        return branch

    async def root(ctx):
        await ctx.parallel([numbered(n) for n in range(8)])

    eager = getattr(asyncio, "eager_task_factory", None)  # From Python 3.12.
    asyncio.get_running_loop().set_task_factory(eager)
    async with Runner(FunctionAgent(root), session_service=store and tmp_path / store) as runner:
        await runner.run("Go")
    assert started == list(range(8))


async def test_a_run_whose_task_is_cancelled_before_its_first_step_ends():
    others = asyncio.all_tasks()
    caller = asyncio.create_task(run(LlmAgent("a", model=ScriptedModel(["Hi"]))))
    await asyncio.sleep(0)
    (task,) = asyncio.all_tasks() - others - {caller}
    task.cancel()
    await asyncio.wait([caller], timeout=30)
    assert caller.cancelled()


async def test_a_result_is_copied_whole_and_serialised_without_what_it_is_read_from():
    agent = LlmAgent("a", model=ScriptedModel(["Hi"]), output_key="reply")
    result = await run(agent, state={"temp:token": "secret"})
    twins = copy.copy(result), copy.deepcopy(result), pickle.loads(pickle.dumps(result))
    for twin in twins:
        assert (twin.state, twin.events, twin) == ({"reply": "Hi"}, result.events, result)
    fields = ["status", "text", "output", "agent", "pending", "session_id", "run_id", "error"]
    fields += ["error_code", "warnings", "started_at", "ended_at", "waits"]
    assert list(msgspec.json.decode(msgspec.json.encode(result))) == fields
