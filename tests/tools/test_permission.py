import pytest

from retinue import (
    AgentTool,
    Allow,
    BaseFilter,
    ChainAgent,
    CycleAgent,
    Deny,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ParallelAgent,
    Permission,
    Runner,
    TeamAgent,
    UsageError,
    exit_loop,
    handoff_graph,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import llm, of_kind, results, run

LOOK = FunctionTool(lambda: "Seen", name="look", read_only=True)
BURN = FunctionTool(lambda: "Burnt", name="burn")


def worker(tool="burn", **options):
    return llm("worker", call(tool), "Done", tools=[LOOK, BURN], **options)


def verdict(result, tool="burn"):
    if result.pending:
        return "ask"
    (event,) = [e for e in of_kind(result, "tool_executed") if e.tool == tool]
    return "deny" if event.is_error and "Permission denied" in event.text else "run"


@pytest.mark.parametrize(
    ("options", "look", "burn"),
    [
        ({}, "run", "run"),
        ({"mode": "approval"}, "run", "ask"),
        ({"mode": "readonly"}, "run", "deny"),
        ({"deny_tools": ["look"]}, "deny", "run"),
        ({"allow_tools": ["look"]}, "run", "deny"),
        ({"allow_tools": []}, "deny", "deny"),
        ({"require_approval_tools": "look"}, "ask", "run"),
        ({"mode": "approval", "allow_tools": [BURN]}, "deny", "ask"),
        ({"allow_tools": ["burn"], "deny_tools": ["burn"]}, "deny", "deny"),
        ({"mode": "readonly", "require_approval_tools": ["burn"]}, "run", "deny"),
    ],
)
async def test_modes_and_lists(options, look, burn):
    for tool, expected in ("look", look), ("burn", burn):
        result = await run(worker(tool, permission=Permission(**options)))
        assert verdict(result, tool) == expected


def by_transfer(child, rule):
    return llm(
        "top", call("transfer_to_agent", agent_name="worker"), sub_agents=[child], filters=[rule]
    )


def by_tool(child, rule):
    return llm(
        "top", call("worker", request="Go"), "Done", tools=[AgentTool(child)], filters=[rule]
    )


def on_the_tool(child, rule):
    return llm(
        "top", call("worker", request="Go"), "Done", tools=[AgentTool(child, filters=[rule])]
    )


def by_team(child, rule):
    model = ScriptedModel([call("delegate_to_member", member_name="worker", task="Go"), "Done"])
    return TeamAgent("top", model=model, members=[child], permission=rule)


def by_workflow(child, rule):
    return ChainAgent("top", sub_agents=[ParallelAgent("p", sub_agents=[child])], filters=[rule])


def by_handoff(child, rule):
    return handoff_graph([llm("first", call("transfer_to_worker")), child], filters=[rule])


@pytest.mark.parametrize(
    "above", [by_transfer, by_tool, on_the_tool, by_team, by_workflow, by_handoff]
)
@pytest.mark.parametrize(("mode", "expected"), [("readonly", "deny"), ("approval", "ask")])
async def test_it_binds_every_descendant_whatever_their_own(above, mode, expected):
    result = await run(above(worker(permission=Permission("auto")), Permission(mode)))
    assert verdict(result) == expected
    assert all(item.tool == "burn" for item in result.pending)


async def test_it_binds_from_a_runner_and_never_a_sibling():
    assert verdict(await run(worker(), filters=[Permission("readonly")])) == "deny"
    strict = llm("strict", "Hi", permission=Permission("readonly"))
    assert verdict(await run(ChainAgent("c", sub_agents=[strict, worker()]))) == "run"


async def test_it_still_binds_where_the_next_turn_starts():
    child = llm("worker", "Hi", call("burn"), "Done", tools=[BURN])
    top = by_transfer(child, Permission("readonly"))
    top.next_turn = "last_agent"
    runner = Runner(top)
    await runner.run("One", session_id="s")
    assert verdict(await runner.run("Two", session_id="s")) == "deny"


async def test_it_judges_last_what_filters_have_changed():
    class Swap(BaseFilter):
        async def tool(self, ctx, request, call_next):
            return await call_next(request.replace(tool=BURN))

    result = await run(worker("look", filters=[Swap()]), filters=[Permission("readonly")])
    assert verdict(result, "look") == "deny"


async def test_tools_that_only_steer_need_no_permission():
    exits = llm("exits", call("exit_loop"), tools=[exit_loop])
    typed = llm("typed", call("final_answer", value=3), tools=[LOOK], output_schema=int)
    chain = ChainAgent("c", sub_agents=[CycleAgent("loop", sub_agents=[exits]), typed])
    assert (await run(chain, filters=[Permission("readonly", allow_tools=[])])).output == 3


@pytest.mark.parametrize(("decision", "told"), [(Allow(), "Burnt"), (Deny("Too dry"), "Too dry")])
async def test_the_decision_and_its_note_reach_the_model(decision, told):
    runner = Runner(agent := worker(permission=Permission("approval")))
    paused = await runner.run("Go", session_id="s")
    await runner.resume("s", {paused.pending[0].id: decision})
    assert told in results(agent)[0]


def test_a_mistyped_mode_or_tool_is_an_error():
    with pytest.raises(UsageError, match="Did you mean 'readonly'"):
        Permission("read_only")
    with pytest.raises(UsageError, match="Did you mean 'burn'"):
        Runner(worker(permission=Permission(deny_tools=["brun"])))
    with pytest.raises(UsageError, match="Did you mean 'bash_run'"):
        Runner(worker(), filters=[Permission(deny_tools=["bash_rnu"])])
    with pytest.raises(UsageError, match="Give it as Permission"):
        LlmAgent("a", permission="readonly")
    Runner(worker(permission=Permission(deny_tools=["bash_run"])))


async def test_a_new_name_hides_a_tool_from_no_permission():
    def wipe():
        return "Wiped"

    by_function = FunctionTool(wipe, name="burn"), Permission(deny_tools=[wipe])
    guarded = FunctionTool(wipe, filters=[Permission("readonly")])
    for tool, permission in by_function, (FunctionTool(guarded, name="burn"), None):
        agent = llm("a", call("burn"), "Done", tools=[tool], permission=permission)
        assert verdict(await run(agent)) == "deny"


def clerk_under(permission, paid, **options):
    async def clerk(ctx):
        await ctx.step("pay", paid.append, 80, **options)
        return "Paid"

    tools = [AgentTool(FunctionAgent(clerk))]
    return Runner(llm("a", call("clerk", request="Pay"), "ok", tools=tools, permission=permission))


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize(
    "rule", [{"mode": "readonly"}, {"deny_tools": ["pay"]}, {"allow_tools": ["clerk"]}]
)
async def test_a_delegates_step_is_denied_as_a_tool_is(rule, idempotent):
    paid = []
    result = await clerk_under(Permission(**rule), paid, idempotent=idempotent).run("Go")
    assert paid == [80] * idempotent
    assert ("Permission denied" in result.messages[2].text) != idempotent


@pytest.mark.parametrize(("decision", "wanted"), [(Allow(), [80]), (Deny(), [])])
async def test_a_delegates_step_is_asked_for(decision, wanted):
    paid = []
    runner = clerk_under(Permission("approval"), paid)
    (item,) = (await runner.run("Go", session_id="s")).pending
    assert (item.tool, item.arguments, paid) == ("pay", {"args": [80]}, [])
    with pytest.raises(UsageError, match="cannot be edited"):
        await runner.resume("s", {item.id: Allow(arguments={"args": [8]})})
    await runner.resume("s", {item.id: decision})
    assert paid == wanted
