import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from retinue import (
    AgentError,
    AgentTool,
    ChainAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    Runner,
    UsageError,
)
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.support.parts import always, fails, llm, read, run
from tests.support.processes import python


async def test_one_stream_carries_the_whole_tree():
    helpers = [AgentTool(llm(name, f"From {name}")) for name in "xy"]
    boss = llm("boss", [call("x", request="A"), call("y", request="B")], "Done", tools=helpers)

    async with Runner(boss).stream("Go") as stream:
        events = [event async for event in stream]

    assert [event.seq for event in events] == list(range(len(events)))
    assert [(e.path, e.text) for e in events if e.kind == "text_delta"] == [
        (("boss", "x"), "From x"),
        (("boss", "y"), "From y"),
        (("boss",), "Done"),
    ]
    assert [event.kind for event in events if event.agent == "x"] == [
        *("agent_start", "model_start", "text_delta", "model_end", "agent_end")
    ]
    (called,) = [e for e in events if e.kind == "tool_call" and e.tool == "x"]
    assert all(e.key.startswith(called.key + ".") for e in events if e.agent == "x")
    assert (str(stream.result), stream.result.events) == ("Done", events)


async def test_events_arrive_while_the_run_goes_on():
    seen = asyncio.Event()

    async def agent(ctx):
        ctx.emit("Working")
        await seen.wait()

    async with Runner(FunctionAgent(agent)).stream("Go") as stream:
        async for event in stream:
            if event.kind == "text_delta":
                seen.set()
    assert stream.result.status == "ok"


async def test_a_stream_raises_the_failure_after_its_events():
    statuses = []
    with pytest.raises(AgentError):
        async with Runner(fails("a")).stream("Go") as stream:
            async for event in stream:
                statuses.append(getattr(event, "status", None))
    assert statuses == [None, "failed"]


async def test_a_session_remembers_and_a_run_without_one_does_not():
    runner = Runner(agent := always("a", "Hi"))
    await runner.run("One", session_id="s")
    await runner.run("Two", session_id="s")
    assert read(agent) == [("user", "One"), ("assistant", "Hi"), ("user", "Two")]

    await runner.run("Three")
    assert read(agent) == [("user", "Three")]


async def test_run_sync_works_inside_a_running_loop_and_from_many_threads():
    runner = Runner(FunctionAgent(lambda ctx: ctx.message * ctx.deps, name="a"))
    assert runner.run_sync("x", deps=2).text == "xx"

    def turn(n):
        return asyncio.run(runner.run("y", deps=n, session_id="s")).text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(turn, range(1, 9))) == ["y" * n for n in range(1, 9)]


def test_run_sync_in_its_own_loop_is_refused_instead_of_hanging():
    async def outer(ctx):
        return Runner(always("inner", "Hi")).run_sync("Go").text

    with pytest.raises(AgentError, match="Await the async method"):
        Runner(FunctionAgent(outer)).run_sync("Go")


async def test_one_agent_serves_many_runs_and_places_at_once():
    async def echo(request):
        await asyncio.sleep(0)
        return request.messages[-1].text

    shared = LlmAgent("echo", model=FunctionModel(echo))
    twins = [ChainAgent(name, sub_agents=[shared]) for name in "ab"]
    runner = Runner(ParallelAgent("p", sub_agents=twins))

    done = await asyncio.gather(*(runner.run(str(n)) for n in range(50)))
    assert [r.output for r in done] == [{"a": str(n), "b": str(n)} for n in range(50)]


async def test_an_agent_takes_its_callers_model_and_then_the_runners():
    own = ScriptedModel([call("helper", request="Hi"), "The caller's", "Own"])
    boss = LlmAgent("boss", model=lambda ctx: own, tools=[AgentTool(LlmAgent("helper"))])
    chain = ChainAgent("c", sub_agents=[boss, LlmAgent("last")])

    result = await run(chain, model=ScriptedModel(["The runner's"]))
    assert [m.text for m in result.messages[2:]] == ["The caller's", "Own", "The runner's"]


async def test_with_no_model_the_error_lists_the_choices():
    with pytest.raises(AgentError, match=r"(?s)RETINUE_MODEL.*local"):
        await run(LlmAgent("a"))


@pytest.mark.parametrize(
    ("mistake", "told"),
    [
        (lambda: ChainAgent("c", sub_agents=[LlmAgent("a"), LlmAgent("a")]), "named 'a'"),
        (lambda: LlmAgent("a", tools=[AgentTool(LlmAgent("a"))]), "named 'a'"),
        (lambda: LlmAgent("user"), "names the person"),
        (lambda: LlmAgent("two\nlines"), "one short line"),
        (lambda: LlmAgent("a", sub_agents=[print]), "FunctionAgent"),
        (lambda: LlmAgent("a", tools=[LlmAgent("b")]), "AgentTool"),
        (lambda: LlmAgent("a", model=42), "not a model"),
        (lambda: LlmAgent("a", next_turn="last"), "last_agent"),
        (lambda: ChainAgent("c", sub_agents=[]), "at least one"),
        (lambda: ChainAgent("c", sub_agents=[LlmAgent("draft")], reply_from="darft"), "'draft'"),
        (lambda: ParallelAgent("p", sub_agents=[LlmAgent("a")], on_error="skip"), "'continue'"),
        (lambda: Runner("a"), "must be agents"),
        (lambda: Runner(LlmAgent("a"), session_service="mysql://u:secret@h/db"), "mysql:// URLs"),
        (lambda: Runner(LlmAgent("a")).run_sync({"text": "Hi"}), "A message is text"),
        (lambda: Runner(LlmAgent("a")).run_sync("Hi", session_id=""), "session_id"),
        (lambda: Runner(LlmAgent("a")).run_sync("Hi", session="s"), "Did you mean 'session_id'"),
    ],
)
def test_a_mistake_is_named_with_its_fix(mistake, told):
    with pytest.raises(UsageError, match=told):
        mistake()


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match="instructions"):
        LlmAgent("a", instructions="Help")


def test_import_loads_no_heavy_library():
    heavy = "{'aiohttp', 'httpx', 'sqlite3', 'pydantic', 'typer', 'rich', 'numpy', 'a2a', 'pytest'}"
    code = f"import sys, retinue, retinue.testing; print({heavy} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


@pytest.mark.parametrize("own", [(700, 10, 10), (0, 10, 10), (10**7, 5, 5)])
async def test_many_runs_pace_the_collector_and_leave_it_as_the_program_set_it(own):
    runs, seen, all_live = 300, [], asyncio.Event()

    async def wait(ctx):
        seen.append(gc.get_threshold()[0])
        if len(seen) == runs:
            all_live.set()
        await all_live.wait()
        return "done"

    runner, before = Runner(FunctionAgent(wait)), gc.get_threshold()
    gc.set_threshold(*own)
    try:
        await asyncio.gather(*[runner.run("hi") for _ in range(runs)])
        await asyncio.sleep(0)
        assert gc.get_threshold()[0] == own[0]
    finally:
        gc.set_threshold(*before)
    assert seen[-1] == (64_000 if own[0] == 700 else own[0])


async def test_the_collectors_pace_is_kept_while_many_of_the_runs_go_on():
    begun, first, second = asyncio.Semaphore(0), asyncio.Event(), asyncio.Event()

    async def wait(ctx):
        begun.release()
        await ctx.deps.wait()
        return "done"

    runner = Runner(FunctionAgent(wait))
    early, late = (
        asyncio.gather(*[runner.run("hi", deps=end) for _ in range(150)]) for end in (first, second)
    )
    for _ in range(300):
        await begun.acquire()
    first.set()
    await early
    pace = gc.get_threshold()[0]
    second.set()
    await late
    assert pace == 64_000
