"""Queued messages, and steering."""

import asyncio
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    Media,
    ModelError,
    ModelRequest,
    ParallelAgent,
    RunCancelled,
    RunExists,
    SessionBusy,
    SessionError,
    UsageError,
    Window,
)
from retinue.runner.queued import InboxClient
from retinue.sessions import MemoryStore
from retinue.sessions.items import MessageItem, ResumeItem, StopItem
from retinue.testing import FunctionModel, call
from tests.inbox.parts import DAY, Gate, due, echo, reaches, said, session_of, soon
from tests.support.parts import always, llm, read, runner_of


async def test_a_message_outlives_its_sender_with_all_that_it_carries(make, serving):
    async def show(ctx):
        return f"{ctx.user_id} {ctx.run_id} {ctx.state['price']!r} {ctx.media[0].name}"

    sender = make(lambda ctx: "the sender must run nothing")
    options = {"state": {"price": Decimal("2.50")}, "media": [Media.from_bytes(b"%PDF-", "a.pdf")]}
    job = await sender.enqueue("Hi", user_id="ann", run_id="m1", **options)
    await sender.close()
    client, waiting = InboxClient(sender.session_service), asyncio.create_task(job.result())
    header = await sender.session_service.require(sender.app_name, "ann", job.session_id)
    assert header.status == "new"
    async with serving(make(show)):
        assert (await soon(client.wait(header))).text == "ann m1 Decimal('2.50') a.pdf"
    assert (await waiting).text == "ann m1 Decimal('2.50') a.pdf"


async def test_messages_run_once_and_in_order_under_several_schedulers(make, serving):
    sender, texts = make(echo), [str(n) for n in range(12)]
    async with serving(make(echo)), serving(make(echo)):
        jobs = [await sender.enqueue(t, session_id="s", run_id=t) for t in texts for _ in range(2)]
        answers = await soon(asyncio.gather(*[job.result() for job in jobs[::2]]))
    assert [answer.text for answer in answers] == [f"re: {text}" for text in texts]
    assert (await session_of(sender)).runs == texts
    with pytest.raises(SessionError, match="other content"):
        await sender.enqueue("Another", session_id="s", run_id="0")


async def test_a_job_runs_no_later_message(make):
    runner = make(echo)
    jobs = [await runner.enqueue(text, session_id="s") for text in "abc"]
    assert (await jobs[1].result()).text == "re: b"
    assert len((await session_of(runner)).runs) == 2
    assert (await runner.wait("s")).text == "re: c"
    assert (await jobs[0].result()).text == "re: a"


@pytest.mark.parametrize("first", ["busy", "paused", "waiting", "failed", "cancelled"])
async def test_a_message_waits_for_the_run_before_it(make, serving, first):
    gate = Gate()

    async def desk(ctx):
        match ctx.message:
            case "busy":
                await gate.hold()
            case "paused":
                await ctx.ask("Well?")
            case "waiting" | "cancelled":
                await ctx.wait_for("go")
            case "failed":
                raise ValueError("broken")
        return await echo(ctx)

    runner = make(desk)
    job = await runner.enqueue(first, session_id="s")
    await runner.enqueue("next", session_id="s")
    async with serving(make(desk)):
        if first == "busy":
            await gate.reached()
            assert len((await session_of(runner)).runs) == 1
            gate.open()
        elif first == "failed":
            with pytest.raises(AgentError, match="broken") as raised:
                await job.result()
            assert raised.value.result.status == "failed"
        else:
            stopped = await job.result()
            assert (stopped.status, await due(runner)) == (
                first.replace("cancelled", "waiting"),
                [],
            )
            if first == "paused":
                await runner.resume("s", {stopped.pending[0].id: Answer(1)})
            else:
                await (runner.signal("s", "go") if first == "waiting" else runner.cancel("s"))
        await reaches(runner, "ok", runs=2)
    answered = [f"re: {first}"] * (first not in ("failed", "cancelled"))
    assert await said(runner) == [first, *answered, "next", "re: next"]


async def test_messages_for_later_block_none_and_run_by_their_times(make, clock):
    runner = make(echo)
    last = await runner.enqueue("3", session_id="s", at=timedelta(days=2))
    await runner.enqueue("2", session_id="s", at=clock.now() + timedelta(days=1))
    await runner.enqueue("0", session_id="s")
    await runner.enqueue("1", session_id="s", at=clock.now().timestamp() - DAY)
    assert ((await runner.wait("s")).text, await due(runner)) == ("re: 1", [])
    clock.advance(3 * DAY)
    assert (await last.result()).text == "re: 3"
    assert (await said(runner))[::2] == ["0", "1", "2", "3"]
    await runner.enqueue("4", session_id="s", at=timedelta(days=1))
    assert (await runner.wait("s")).text == "re: 4"


@pytest.mark.parametrize(
    "options",
    [{"at": 60}, {"at": datetime(2030, 1, 1)}, {"at": "soon"}, {"deps": 1}, {"steer": "yes"}],
)
async def test_what_cannot_be_queued_is_refused_and_makes_no_session(options):
    runner = runner_of(echo)
    with pytest.raises(UsageError, match=next(iter(options))):
        await runner.enqueue("Hi", session_id="s", **options)
    assert await session_of(runner) is None


async def test_a_run_id_that_a_direct_run_had_is_not_run_again(make):
    runner = make(echo)
    await runner.run("a", session_id="s", run_id="m")
    job = await runner.enqueue("a", session_id="s", run_id="m")
    await runner.enqueue("b", session_id="s")
    with pytest.raises(RunExists):
        await job.result()
    assert (await runner.wait("s")).text == "re: b"


async def test_a_run_that_its_process_interrupts_is_due_again_and_keeps_its_place(make):
    gate = Gate()

    async def slow(ctx):
        await gate.hold()
        return await echo(ctx)

    closing, runner = make(slow), make(slow)
    job = await closing.enqueue("a", session_id="s")
    await closing.enqueue("b", session_id="s")
    waiting = asyncio.create_task(job.result())
    await gate.reached()
    await closing.close()
    with pytest.raises(RunCancelled, match="closed"):
        await waiting
    with pytest.raises(SessionBusy, match="queued"):
        await runner.run("c", session_id="s")
    gate.open()
    await runner.wait("s")
    assert await said(runner) == ["a", "re: a", "b", "re: b"]


async def test_giving_up_a_wait_does_not_stop_the_run(make):
    gate = Gate()

    async def slow(ctx):
        await ctx.step("pay", gate.hold)
        return "paid"

    runner = make(slow)
    waiting = asyncio.create_task((await runner.enqueue("Go", session_id="s")).result())
    await gate.reached()
    waiting.cancel()
    await asyncio.wait([waiting])
    gate.open()
    await reaches(runner, "ok")


async def test_a_job_that_is_stopped_stays_stopped_or_is_withdrawn(make, serving):
    gate = Gate()

    async def slow(ctx):
        await gate.hold()
        return await echo(ctx)

    runner = make(slow)
    first, second = [await runner.enqueue(text, session_id="s") for text in "ab"]
    async with serving(make(slow)):
        await gate.reached()
        await second.stop()
        await soon(first.stop())
        with pytest.raises(RunCancelled, match="withdrawn"):
            await second.result()
        with pytest.raises(RunCancelled) as raised:
            await first.result()
    assert (raised.value.code, await runner.advance("s")) == ("interrupted", None)
    gate.open()
    assert (await runner.resume("s")).text == "re: a"


async def test_a_client_with_no_agent_decides_cancels_and_adds_notes(make, serving):
    async def desk(ctx):
        return f"{ctx.run_log.start.data} {await ctx.ask('Well?')} {ctx.messages[0].text}"

    runner = make(desk)
    client = InboxClient(runner.session_service)
    header = await runner.session_service.require(runner.app_name, "user", "s", create=True)
    async with serving(make(desk)):
        note = await client.send(header, MessageItem("desk", "A note", reply=False))
        paused = await (await client.send(header, MessageItem("desk", "Go", data=[1]))).result()
        decision = ResumeItem(paused.run_id, {paused.pending[0].id: Answer("yes")})
        jobs = [await client.send(header, decision) for _ in range(2)]
        assert (await jobs[0].result()).text == "[1] yes A note"
        with pytest.raises(SessionError, match="used already"):
            await jobs[1].taken()
        paused = await (await client.send(header, MessageItem("desk", "Again"))).result()
        with pytest.raises(RunCancelled):
            await (await client.send(header, StopItem(paused.run_id))).result()
    assert ((await note.result()).text, (await session_of(runner)).status) == ("", "cancelled")


async def test_a_step_sends_to_another_session_once_however_often_it_runs(make):
    tries = []

    async def desk(ctx):
        async def tell():
            await runner.enqueue("Hello", session_id="other", run_id=ctx.idempotency_key)
            tries.append(1)
            if len(tries) == 1:
                raise ConnectionError

        if ctx.session_id == "s":
            await ctx.step("tell", tell, idempotent=True)
        return await echo(ctx)

    runner = make(desk)
    with pytest.raises(AgentError):
        await runner.run("Go", session_id="s")
    await runner.resume("s")
    await runner.wait("other")
    assert (tries, await said(runner, "other")) == ([1, 1], ["Hello", "re: Hello"])


async def test_a_run_cannot_wait_for_its_own_session():
    runner = runner_of(FunctionAgent(lambda ctx: runner.wait("s"), name="desk"))
    with pytest.raises(AgentError, match="for ever"):
        await runner.run("Go", session_id="s")


def steers(runner, *texts):
    """A tool that steers the run from another runner, as a user who types meanwhile does."""
    jobs = []

    async def look_up():
        """Look it up."""
        jobs.extend([await runner.enqueue(t, session_id="s", steer=True) for t in texts])
        return "found"

    return look_up, jobs


@pytest.mark.parametrize("options", [{}, {"include_previous_history": False}])
async def test_steering_is_read_in_the_next_request_and_once(make, options):
    look_up, jobs = steers(make(echo), "In blue", "Size 9")
    pay = FunctionTool(lambda: "paid", name="pay", description="Pay.", requires_approval=True)
    script = call("look_up"), call("pay"), "done"
    agent = llm("desk", *script, tools=[look_up, pay], **options)
    runner = make(agent)
    paused = await runner.run("Shoes", session_id="s")
    assert read(agent)[-2:] == [("tool", "found"), ("user", "In blue\n\nSize 9")]
    await runner.enqueue("Yes, allow it", session_id="s", steer=True, state={"k": 1})
    assert (await runner.wait("s")).pending == paused.pending
    result = await make(agent).resume("s", {paused.pending[0].id: Allow()})
    users = [text for role, text in read(agent) if role == "user"]
    assert (users, result.state) == (["Shoes", "In blue\n\nSize 9", "Yes, allow it"], {"k": 1})
    assert ((await jobs[0].result()).text, jobs[0].run_id) == ("done", result.run_id)
    assert (await runner.advance("s"), (await session_of(runner)).messages) == (
        None,
        result.messages,
    )


@pytest.mark.parametrize("place", ["memory", "sqlite"], indirect=True)
@pytest.mark.parametrize("inside", ["branch", "delegation", "private call"])
async def test_only_the_agent_with_the_conversation_is_steered(make, inside):
    look_up, _ = steers(make(echo), "In blue")
    helper = llm("helper", call("look_up"), "helped", tools=[look_up])
    last = always("last", "done")

    async def judge(ctx):
        await ctx.step("look_up", look_up)
        request = ModelRequest(messages=ctx.messages)
        return (await ctx.generate(request, model=helper.model, private=True)).text or "judged"

    if inside == "delegation":
        last = root = llm("desk", call("helper", request="Help"), "done", tools=[AgentTool(helper)])
    else:
        first = ParallelAgent("both", sub_agents=[helper])
        first = first if inside == "branch" else FunctionAgent(judge)
        root = ChainAgent("desk", sub_agents=[first, last])
    assert (await make(root).run("Shoes", session_id="s")).text == "done"
    assert "In blue" not in str(helper.model.requests)
    assert str(read(last)).count("In blue") == 1


@pytest.mark.parametrize("ending", ["replied", "failed"])
async def test_steering_that_no_answer_follows_is_the_next_turn(make, ending):
    look_up, jobs = steers(make(echo), "In blue")

    async def answer(request):
        if not jobs:
            await look_up()
            return "done" if ending == "replied" else call("nothing")
        return ModelError("away") if request.messages[-2].role == "tool" and fails.pop() else "blue"

    fails = [False, True]
    agent = always("desk", "")
    agent.model = FunctionModel(answer)
    runner = make(agent)
    await runner.enqueue("Shoes", session_id="s")
    assert (await runner.wait("s")).text == "blue"
    assert (await session_of(runner)).runs[1:] == [jobs[0].run_id]
    assert (await said(runner)).count("In blue") == 1


async def test_a_window_keeps_the_message_and_all_that_steers_it():
    store = MemoryStore()
    look_up, _ = steers(runner_of(always("desk", ""), session_service=store), "In blue", "Size 9")
    agent = llm("desk", "Hello", call("look_up"), "done", tools=[look_up], history=Window(1))
    runner = runner_of(agent, session_service=store)
    for text in "Hi", "Shoes":
        await runner.run(text, session_id="s")
    assert read(agent) == [("user", "Shoes\n\nIn blue\n\nSize 9")]


async def test_a_filter_that_pauses_in_the_model_step_replays_on_the_same_steering(make):
    class Review(BaseFilter):
        async def model(self, ctx, request, call_next):
            await ctx.ask(f"Send {request.messages[-1].text!r}?")
            return await call_next(request)

    agent = llm("desk", "first", "second", filters=[Review()])
    runner = make(agent)
    for text in "a", "b":
        await runner.enqueue(text, session_id="s", steer=True)
    (question,) = (await runner.wait("s")).pending
    await runner.enqueue("c", session_id="s", steer=True)
    await runner.resume("s", {question.id: Answer(True)})
    assert read(agent) == [("user", "a\n\nb")]
    assert (await runner.wait("s")).pending[0].prompt == "Send 'c'?"


async def test_a_queued_message_is_imported_only_once(make):
    runner = make(echo)
    service, where = runner.session_service, {"app_name": runner.app_name, "session_id": "s"}
    await runner.run("first", session_id="s")
    await runner.enqueue("pay", session_id="s")
    text = await service.export_session(**where)
    with pytest.raises(SessionError, match="queued message"):
        await service.import_session(text, session_id="one")
    await service.delete_session(**where)
    await service.import_session(text, session_id="one")
    assert (await runner.wait("one")).text == "re: pay"
    with pytest.raises(SessionError, match="queued message"):
        await service.import_session(text, session_id="two")
