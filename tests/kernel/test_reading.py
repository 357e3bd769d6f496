"""One way to read a journal, errors as data, and replay that leaves no trace."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    ChainAgent,
    ContextOverflow,
    Denied,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ModelError,
    ParallelAgent,
    RetinueError,
    Runner,
    StateError,
    StoreError,
    UsageError,
)
from retinue.kernel import SessionLog
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.kernel.bank import PAY, Bank
from tests.support.parts import always, fails, llm, of_kind, run

TRANSIENT = {"model_start", "text_delta", "cycle_end"}


def system():
    look = FunctionTool(lambda: {"a": 1}, name="look", read_only=True)
    pay = Bank("hang").tool(requires_approval=True, timeout=0.02)
    clerk = llm("clerk", [call("look"), call("look")], PAY, "Settled", tools=[look, pay])
    billing = llm("billing", call("clerk", request="Pay"), "Billed", tools=[AgentTool(clerk)])
    triage = llm("triage", call("transfer_to_agent", agent_name="billing"), sub_agents=[billing])
    panel = ParallelAgent("panel", sub_agents=[triage, fails("flaky")], on_error="continue")
    return ChainAgent("all", sub_agents=[panel, llm("last", ModelError("Down"), "Done")])


def facts(events):
    return [msgspec.to_builtins(e) | {"seq": 0} for e in events if e.kind not in TRANSIENT]


@pytest.mark.parametrize("store", [None, "s.db"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_live_and_stored_events_are_the_same(store, streamed, tmp_path):
    runner, live = Runner(system(), session_service=store and tmp_path / store), []

    async def go(plain, stream, *args, **options):
        try:
            if not streamed:
                result = await plain(*args, **options)
            else:
                async with stream(*args, **options) as events:
                    result = [event async for event in events] and events.result
        except AgentError as error:
            result = error.result
        live.extend(result.events)
        return result

    result = await go(runner.run, runner.stream, "Go", session_id="s")
    for decision in Allow(), Answer("Paid"), None:
        decisions = {item.id: decision for item in result.pending}
        result = await go(runner.resume, runner.resume_stream, "s", decisions)

    async with runner, runner.session_service.follow(session_id="s") as feed:
        stored = [event async for event in feed.events()]
    assert result.text == "Done"
    assert facts(live) == facts(e for e in stored if e.kind not in ("run_start", "run_end"))
    assert [event.seq for event in stored] == list(range(1, feed.last + 1))
    assert [e.output for e in stored if e.kind == "tool_executed" and e.tool == "look"] == [
        {"a": 1}
    ] * 2
    starts, ends = ([e.key for e in stored if e.kind == f"agent_{x}"] for x in ("start", "end"))
    assert sorted(starts) == sorted(ends)


async def long_session(path, turns):
    agent = always("a", "The same long reply, which is stored once", instruction="Be brief " * 9)
    async with Runner(agent, session_service=path) as runner:
        for turn in range(turns):
            await runner.run(f"Message {turn}", session_id="s", run_id=f"r{turn}")
        service = runner.session_service
        return await service.read(await service.require("app", "user", "s"))


async def test_one_run_and_a_cursor_decode_no_other_runs_rows(tmp_path):
    log = await long_session(tmp_path / "s.db", 30)
    every = [event for _, event in log.events()]
    cursor = next(e.seq for e in every if e.kind == "run_start" and e.run_id == "r28")
    # The first run has the texts that later ones refer to. All between lose everything but starts.
    kept = {*log.span(0), *log.span(28), *log.span(29), *(log.span(n).start for n in range(30))}
    gutted = SessionLog([row if n in kept else b"{" for n, row in enumerate(log.rows)], "s")

    assert gutted.run(gutted.find("r29")).steps()["0"].result.text.startswith("The same long")
    assert [run.id for run in gutted.runs(-2)] == ["r28", "r29"]
    assert [event for _, event in gutted.events(after=cursor)] == every[cursor:]
    with pytest.raises(StoreError, match="damaged"):
        gutted.run(10)


async def test_a_failed_model_call_is_a_step_with_its_request_and_time():
    async def slow(request):
        await asyncio.sleep(0.02)
        raise ModelError("Slow down", status=429)

    runner = Runner(LlmAgent("a", model=FunctionModel(slow), instruction="Be kind"))
    with pytest.raises(ModelError):
        await runner.run("Hello", session_id="s")
    service = runner.session_service
    (found,) = (await service.read(await service.require("app", "user", "s"))).in_context()

    step = found.run.steps()["0.0"]
    assert (step.kind, step.status, step.failure.status) == ("model", "failed", 429)
    assert step.ended - step.began >= 15
    assert [(r.instruction, r.messages[0].text) for r in found.requests["0.0"]] == [
        ("Be kind", "Hello")
    ]


class TooLong(ContextOverflow):
    code = 413


@pytest.mark.parametrize(
    ("error", "seen"),
    [
        (ModelError("Busy", status=429), ("model_error", 429, True, False, False)),
        (TooLong("Long"), ("context_overflow", None, True, True, False)),
        (type("Denied", (Exception,), {})(), ("exception", None, False, False, False)),
        (type("ModelError", (Exception,), {})(), ("exception", None, False, False, False)),
    ],
)
async def test_an_error_is_the_same_live_and_on_replay(error, seen, tmp_path):
    caught = []

    async def careful(ctx):
        try:
            await ctx.call(llm("a", error))
        except AgentError as failed:
            kinds = [isinstance(failed, kind) for kind in (ModelError, ContextOverflow, Denied)]
            caught.append((failed.code, failed.status, *kinds))
        await ctx.ask("Go on?")

    for first in True, False:
        async with Runner(FunctionAgent(careful), session_service=tmp_path / "s.db") as runner:
            await (runner.run("Go", session_id="s") if first else runner.resume("s"))
    assert caught == [seen, seen]


async def test_the_code_of_what_stopped_a_run_is_stored():
    runner = Runner(llm("a", ModelError("Busy", status=429)))
    with pytest.raises(ModelError) as caught:
        await runner.run("Go", session_id="s")
    assert (caught.value.status, caught.value.result.error_code) == (429, "model_error")
    assert (await runner.result("s")).error_code == "model_error"


async def test_replayed_code_emits_nothing_again():
    async def form(ctx):
        for field in "ab":
            ctx.emit(f"before {field}")
            await ctx.parallel([lambda branch, field=field: ask(branch, field)])

    async def ask(ctx, field):
        ctx.emit(f"asking {field}")
        await ctx.ask(field)
        ctx.emit(f"thanks {field}")

    runner = Runner(FunctionAgent(form))
    results = [await runner.run("Go", session_id="s"), await runner.resume("s")]
    while results[-1].pending:
        results.append(await runner.resume("s", {results[-1].pending[0].id: Answer("x")}))
    assert [[event.text for event in of_kind(result, "text_delta")] for result in results] == [
        ["before a", "asking a"],
        [],
        ["thanks a", "before b", "asking b"],
        ["thanks b"],
    ]


@pytest.mark.parametrize("where", ["agent", "branch", "filter"])
async def test_a_write_in_finally_waits_for_the_real_end(where):
    async def counted(ctx, work):
        ctx.state["held"] = []
        try:
            return await work
        finally:
            ctx.state["ends"] = ctx.state.get("ends", 0) + 1
            ctx.state["held"].append("released")

    class Counting(BaseFilter):
        async def agent(self, ctx, request, call_next):
            return await counted(ctx, call_next(request))

    async def asks(ctx):
        return await (ctx.ask("Buy?") if where == "filter" else counted(ctx, ctx.ask("Buy?")))

    async def forks(ctx):
        await ctx.parallel([asks])

    agent = FunctionAgent(forks if where == "branch" else asks)
    runner = Runner(agent, filters=[Counting()] if where == "filter" else [])
    paused = await runner.run("Go", session_id="s")
    assert paused.state == {"held": []}
    result = await runner.resume("s", {paused.pending[0].id: Answer("Yes")})
    assert result.state == {"held": ["released"], "ends": 1}


@dataclass
class Order:
    id: int
    items: list[str]


async def test_a_step_returns_the_type_that_is_named_live_and_on_replay():
    got = []

    async def desk(ctx):
        got.append(await ctx.step("find", lambda: Order(7, ["tea"]), returns=Order))
        got.append(await ctx.step("all", lambda: [{"id": "8", "items": []}], returns=list[Order]))
        await ctx.ask("Go on?")

    runner = Runner(FunctionAgent(desk))
    await runner.run("Go", session_id="s")
    await runner.resume("s")
    assert got == [Order(7, ["tea"]), [Order(8, [])]] * 2


async def test_a_result_that_does_not_fit_is_kept_and_a_type_that_cannot_runs_nothing():
    ran = []

    async def desk(ctx):
        with suppress(UsageError):
            await ctx.step("first", ran.append, "first", returns=asyncio.Lock)
        return await ctx.step("second", lambda: ran.append("second") or "Seven", returns=kind)

    runner, kind = Runner(FunctionAgent(desk)), int
    with pytest.raises(AgentError) as caught:
        await runner.run("Go", session_id="s")
    assert isinstance(caught.value.__cause__, StateError)
    kind = str
    assert ((await runner.resume("s")).text, ran) == ("Seven", ["second"])


async def test_a_model_hook_swaps_the_model_for_one_call():
    class Cheap(BaseFilter):
        async def model(self, ctx, request, call_next):
            if len(request.messages) == 1:
                ctx.model = ScriptedModel([call("look")])
            return await call_next(request)

    look = FunctionTool(lambda: 1, name="look")
    result = await run(agent := llm("a", "Done", tools=[look], filters=[Cheap()]))
    assert (result.text, len(agent.model.requests), result.usage.requests) == ("Done", 1, 2)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ctx: ctx.generate("Hello"),
        lambda ctx: ctx.call_tool(print, call("print")),
        lambda ctx: ctx.step("pay", print, reconcile=True),
        lambda ctx: setattr(ctx, "model", "openai:other"),
    ],
)
async def test_a_verb_that_is_given_the_wrong_thing_says_so(mistake):
    async def agent(ctx):
        await mistake(ctx)

    with pytest.raises(AgentError) as caught:
        await run(agent)
    assert caught.value.code == "usage_error"


async def test_abort_passes_every_except_clause():
    async def inner(ctx):
        with suppress(BaseException):
            ctx.abort(RetinueError("Stop everything"))
        return "Carried on"

    with pytest.raises(RetinueError, match=r"^Stop everything$"):
        await run(llm("a", call("inner", request="Go"), tools=[AgentTool(FunctionAgent(inner))]))
