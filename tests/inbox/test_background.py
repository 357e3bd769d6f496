"""Background tasks, on every store."""

import asyncio
from datetime import timedelta

import pytest

from retinue import (
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    ChainAgent,
    Deny,
    FunctionAgent,
    FunctionTool,
    Guard,
    LimitExceeded,
    Limits,
    LlmAgent,
    Permission,
    Runner,
    UsageError,
    ask_user,
)
from retinue.pool import AgentTemplate, Subagents, task_run
from retinue.testing import FunctionModel, ScriptedModel, call, run_multiagent
from tests.support.processes import eventually


def clerk(*calls):
    """Makes `calls` when it is told "Go", and else repeats what it has read."""

    def answer(request):
        last = request.messages[-1]
        return list(calls) if last.text == "Go" else f"Read: {last.text}"

    return FunctionModel(answer)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: int, tool_context) -> str:
        paid.append((order, tool_context.user_id, tool_context.state.get("tier")))
        tool_context.state["tier"] = "changed"
        return f"Refunded {order}"

    return refund


@pytest.fixture
def desk(refund):
    tool = FunctionTool(refund, background=True, requires_approval=True)
    return LlmAgent("desk", model=clerk(call("refund", order=7)), tools=[tool])


async def read(runner, id="s", user_id="user"):
    service = runner.session_service
    return await service.get_session(app_name=runner.app_name, session_id=id, user_id=user_id)


async def results(runner, user_id="user"):
    return [m.text for m in (await read(runner, user_id=user_id)).messages if m.task_id]


async def tasks(runner):
    return await runner.session_service.list_tasks(app_name=runner.app_name, session_id="s")


async def pending(runner):
    return await runner.session_service.list_pending(app_name=runner.app_name)


async def test_a_customer_chats_on_while_a_refund_waits(make, desk, paid):
    first = make(desk)
    started = await first.run("Go", session_id="s", user_id="ann", state={"tier": "gold"})
    assert (await first.wait("s", user_id="ann")).run_id == started.run_id
    assert (await first.run("Hello", session_id="s", user_id="ann")).text == "Read: Hello"
    await first.close()

    second = make(desk)
    (task,) = await pending(second)
    assert task.id in started.text and not paid
    decisions = {task.pending[0].id: Allow({"order": 8})}
    await second.resume(task.id, decisions, user_id="ann")
    answer = await second.wait("s", user_id="ann")
    assert answer.text == f"Read: [Background task {task.id}] refund finished: Refunded 8"
    assert paid == [(8, "ann", "gold")] and answer.state["tier"] == "gold"
    await second.resume(task.id, user_id="ann")
    await second.wait("s", user_id="ann")
    assert len(await results(second, "ann")) == 1


async def test_a_worker_does_the_task_and_answers_its_denial(make, desk, paid, serving):
    runner = make(desk)
    async with serving(make(desk)):
        await runner.enqueue("Go", session_id="s")
        while not (found := await pending(runner)):
            await asyncio.sleep(0.01)
        await runner.resume(found[0].id, {found[0].pending[0].id: Deny("Too old")})
        while not (told := await results(runner)):
            await asyncio.sleep(0.01)
    assert told[0].endswith("failed: A person denied this call. Too old") and not paid


async def test_an_approval_that_expires_is_reported(refund, clock):
    tool = FunctionTool(refund, background=True, requires_approval=True, approval_timeout=60)
    runner = Runner(LlmAgent("desk", model=clerk(call("refund", order=7)), tools=[tool]))
    await runner.run("Go", session_id="s")
    await runner.wait("s")
    clock.advance(61)
    assert "expired before anyone decided" in (await runner.wait("s")).text


async def test_a_task_begins_with_no_worker_and_gets_the_deps():
    seen = []

    def look(tool_context):
        seen.append(tool_context.deps)
        raise ValueError("No such order")

    agent = LlmAgent("desk", model=clerk(call("look")), tools=[FunctionTool(look, background=True)])
    async with Runner(agent) as runner:
        await runner.run("Go", session_id="s", deps="db")
        await eventually(lambda: seen)
        assert "look failed: ValueError: No such order" in (await runner.wait("s")).text
    assert seen == ["db"]


@pytest.mark.parametrize("begun", [True, False])
async def test_cancelling_the_parent_ends_its_tasks_with_no_message(make, desk, paid, begun):
    runner = make(desk)
    await (await runner.enqueue("Go", session_id="s")).result()
    if begun:
        await runner.wait("s")
    assert await runner.cancel("s")
    assert [task.status for task in await tasks(runner)] == ["cancelled"]
    await runner.wait("s")
    assert not (paid or await pending(runner) or await results(runner) or await runner.cancel("s"))


@pytest.mark.parametrize("begun", [True, False])
async def test_cancelling_a_task_tells_the_parent(make, desk, begun):
    runner = make(desk)
    await (await runner.enqueue("Go", session_id="s")).result()
    if begun:
        await runner.wait("s")
    assert await runner.cancel((await tasks(runner))[0].id)
    assert (await runner.wait("s")).text.endswith("refund was cancelled.")


async def test_deleting_the_parent_stops_and_erases_a_running_task(make, app):
    running = asyncio.Event()

    async def hang():
        running.set()
        await asyncio.Future()

    tool = FunctionTool(hang, background=True)
    runner = make(LlmAgent("desk", model=clerk(call("hang")), tools=[tool]))
    await runner.run("Go", session_id="s")
    await running.wait()
    service = make(runner.agent).session_service
    assert await service.prune_sessions(older_than=timedelta(0), app_name=app) == []
    assert await service.delete_session(app_name=app, session_id="s")
    assert await service.list_sessions(app_name=app) == []


class Double(BaseFilter):
    def __init__(self):
        self.agents = []

    async def agent(self, ctx, request, call_next):
        self.agents.append(request.agent.name)
        return await call_next(request)

    async def tool(self, ctx, request, call_next):
        return await call_next(request.replace(arguments={"order": request.arguments["order"] * 2}))


async def test_filters_see_the_call_once_and_an_ancestors_permission_binds(refund, paid):
    tool = FunctionTool(refund, background=True)
    own, outer = Double(), Double()
    desk = LlmAgent("desk", model=clerk(call("refund", order=1)), tools=[tool], filters=[own])
    chain = ChainAgent("chain", sub_agents=[desk], filters=[Permission("approval")])
    runner = Runner(chain, filters=[outer, Guard(input=lambda text, ctx: None)])
    await runner.run("Go", session_id="s")
    await runner.wait("s")
    (task,) = await pending(runner)
    await runner.resume(task.id, {task.pending[0].id: Allow()})
    assert paid == [(4, "user", None)]
    assert (own.agents, outer.agents) == (["desk"], ["chain", "desk"])


async def test_what_could_never_run_is_refused_at_once(refund):
    calls = [call("refund", order="many"), call("refund", order=1)]
    tool, rule = FunctionTool(refund, background=True), Permission("readonly")
    runner = Runner(LlmAgent("desk", model=clerk(*calls), tools=[tool], permission=rule))
    result = await runner.run("Go", session_id="s")
    assert [m.is_error for m in result.messages if m.role == "tool"] == [True, True]
    assert await tasks(runner) == []


async def test_a_teammate_asks_and_runs_background_tools_in_place(refund, paid):
    script = [call("ask_user", question="Which?"), call("refund", order=3), "Done"]
    tools = [ask_user, FunctionTool(refund, background=True)]
    mate = LlmAgent("mate", model=ScriptedModel(script), tools=tools)
    model, tool = clerk(call("mate", request="Help")), AgentTool(mate, background=True)
    runner = Runner(LlmAgent("lead", model=model, tools=lambda ctx: [tool]))
    await runner.run("Go", session_id="s")
    await runner.wait("s")
    (task,) = await pending(runner)
    await runner.resume(task.id, {task.pending[0].id: Answer(3)})
    assert (await runner.wait("s")).text.endswith("mate finished: Done") and len(paid) == 1


async def test_tasks_share_their_parents_limits(make):
    looping = FunctionModel(lambda request: call("look"))
    mate = LlmAgent("mate", model=looping, tools=[FunctionTool(lambda: "", name="look")])
    model = clerk(call("mate", request="a"), call("mate", request="b"))
    lead = LlmAgent("lead", model=model, tools=[AgentTool(mate, background=True)])
    runner = make(lead, limits=Limits(model_calls=8))
    await (await runner.enqueue("Go", session_id="s")).result()
    await runner.wait("s")
    assert len(looping.requests) <= 6
    assert ["model_calls=8" in text for text in await results(runner)] == [True, True]


async def test_results_that_start_more_tasks_end_at_the_limit():
    model = FunctionModel(lambda r: "Started" if r.messages[-1].role == "tool" else call("again"))
    tool = FunctionTool(lambda: "Again", name="again", background=True)
    runner = Runner(LlmAgent("desk", model=model, tools=[tool]), limits=Limits(model_calls=7))
    await runner.run("Go", session_id="s")
    with pytest.raises(LimitExceeded, match="model_calls=7"):
        await runner.wait("s")
    assert len(model.requests) == 7


async def test_open_tasks_are_capped(refund):
    tool = FunctionTool(refund, background=True, requires_approval=True)
    model = clerk(*[call("refund", order=n) for n in range(22)])
    runner = Runner(LlmAgent("desk", model=model, tools=[tool], parallel_tool_calls=True))
    result = await runner.run("Go", session_id="s")
    assert sum("20 background tasks are open" in m.text for m in result.messages[:-1]) == 2
    await runner.wait("s")
    assert len(await pending(runner)) == 20


@pytest.mark.parametrize("allowed", [True, False])
async def test_task_run_goes_to_the_background_only_where_allowed(refund, paid, allowed):
    model = ScriptedModel([call("refund", order=2), "Paid"])
    template = AgentTemplate(id="payer", tools=[refund], model=model)
    rule = Permission("approval")
    tool = task_run([template], subagents=Subagents(background=allowed, permission=rule))
    assert ("background" in tool.spec.parameters["properties"]) == allowed
    task = call("task_run", description="a", prompt="b", agent_template_id="payer", background=True)
    runner = Runner(LlmAgent("lead", model=clerk(task), tools=[tool]))
    result = await runner.run("Go", session_id="s")
    await runner.wait("s")
    assert ("You may not run a task in the background" in result.text) != allowed
    assert [s.pending[0].tool for s in await pending(runner)] == ["refund"] * allowed
    assert not paid


async def test_a_templates_task_keeps_the_permission_for_children(refund, paid):
    tools = [FunctionTool(refund, background=True)]
    model = ScriptedModel([call("refund", order=2), "Started"])
    template = AgentTemplate(id="payer", tools=tools, model=model)
    tool = task_run([template], subagents=Subagents(permission=Permission("approval")))
    task = call("task_run", description="a", prompt="b", agent_template_id="payer")
    runner = Runner(LlmAgent("lead", model=clerk(task), tools=[tool]))
    await runner.run("Go", session_id="s")
    await runner.wait("s")
    assert len(await pending(runner)) == 1 and not paid


async def test_a_tool_that_no_other_process_could_find_is_an_error(refund):
    tool = FunctionTool(refund, background=True)

    async def improvise(ctx):
        return await ctx.call(LlmAgent("new", model=clerk(call("refund", order=1)), tools=[tool]))

    with pytest.raises(UsageError, match="made during a run"):
        await Runner(FunctionAgent(improvise)).run("Go")
    with pytest.raises(UsageError, match="cannot be its agent's reply"):
        FunctionTool(refund, background=True, return_direct=True)


def test_a_system_test_does_the_tasks_and_replays_them(desk, paid, tmp_path):
    agent, file = LlmAgent("desk", tools=desk.tools), tmp_path / "refund.jsonl"
    options = {"tools": {"refund": lambda order: "Sent"}, "decide": lambda item: Allow()}
    first = run_multiagent(agent, input="Go", record=file, model=desk.model, **options)
    first.assert_healthy().assert_effects([call("refund", order=7)])
    again = run_multiagent(agent, recording=file, expect="refund finished: Sent")
    again.assert_healthy().assert_effects(["refund"])
    assert not paid and len(desk.model.requests) == 3


async def test_no_other_session_can_take_a_tasks_id():
    runner, id = Runner(FunctionAgent(lambda ctx: "ok", name="desk")), "anns~task-1-0.1"
    await runner.run("Hi", session_id="anns", user_id="ann")
    for send in runner.run, runner.enqueue:
        with pytest.raises(UsageError, match="background task's id"):
            await send("Hi", session_id=id, user_id="bob")
    with pytest.raises(UsageError, match="background task's id"):
        await runner.session_service.create_session(session_id=id, user_id="bob")
    assert await runner.session_service.list_sessions(user_id="bob") == []
