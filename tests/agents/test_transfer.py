import pytest

from retinue import (
    AgentError,
    AgentTool,
    BaseFilter,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    Reply,
    Runner,
    TransferAgent,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import always, llm, of_kind, read, results, run, started, writes


def to(name):
    return call("transfer_to_agent", agent_name=name)


def targets(model):
    tools = [tool for tool in model.requests[0].tools if tool.name == "transfer_to_agent"]
    return tools[0].parameters["properties"]["agent_name"]["enum"] if tools else []


async def test_a_transfer_finishes_in_place_and_the_head_takes_its_reply():
    billing = llm("Billing & refunds", "Refunded", description="Money")
    triage = llm("triage", to(billing.name), sub_agents=[billing], output_key="answer")
    last = llm("last", "Logged", instruction="Log {answer}")

    result = await run(ChainAgent("c", sub_agents=[triage, last]))

    assert started(result) == ["c", "triage", "Billing & refunds", "last"]
    assert "- Billing & refunds: Money" in triage.model.requests[0].instruction
    assert last.model.requests[0].instruction == "Log Refunded"
    narration = "[triage] transferred the conversation to Billing & refunds."
    assert read(billing) == [("user", f"Hello\n\n{narration}")]
    assert [(e.agent, e.target) for e in of_kind(result, "transfer")] == [("triage", billing.name)]


@pytest.mark.parametrize(
    ("no_parent", "no_peers", "allowed"),
    [
        (False, False, ["top", "peer"]),
        (True, False, ["peer"]),
        (False, True, ["top"]),
        (True, True, []),
    ],
)
async def test_one_list_feeds_the_prompt_the_enum_and_the_check(no_parent, no_peers, allowed):
    flags = {"disallow_transfer_to_parent": no_parent, "disallow_transfer_to_peers": no_peers}
    forbidden = [name for name in ("top", "peer", "nobody") if name not in allowed]
    child = llm("child", *map(to, forbidden), "Staying", **flags)

    result = await run(llm("top", to("child"), sub_agents=[child, llm("peer")]))

    prompt = child.model.requests[0].instruction
    assert targets(child.model) == [name for name in ("top", "peer") if name in prompt] == allowed
    assert result.agent == "child"
    assert all(name in results(child)[-1] for name in allowed)


@pytest.mark.parametrize(("message", "instruction"), [("Ask b.", "Help.\n\nAsk b."), ("", "Help.")])
async def test_default_transfer_message_replaces_the_guidance(message, instruction):
    agent = llm(
        "a", "Hi", instruction="Help.", sub_agents=[llm("b")], default_transfer_message=message
    )
    await run(agent)
    assert (agent.model.requests[0].instruction, targets(agent.model)) == (instruction, ["b"])


async def test_a_workflow_and_a_delegation_start_groups_of_their_own():
    step, helper = llm("step", call("helper", request="Hi"), "Done"), llm("helper", "Hi")
    step = step.with_tools([AgentTool(helper)])
    await run(llm("top", to("flow"), sub_agents=[ChainAgent("flow", sub_agents=[step]), llm("b")]))
    assert targets(step.model) == targets(helper.model) == []


async def test_a_transfer_inside_a_delegation_stays_private():
    deep = llm("deep", "Found")
    helper = llm("helper", to("deep"), sub_agents=[deep])
    boss = llm("boss", call("helper", request="Find it"), "Done", tools=[AgentTool(helper)])
    result = await run(boss)

    assert read(deep)[0][1].startswith("Find it\n\n[helper] transferred")
    assert results(boss) == ["Found"]
    assert {m.agent for m in result.messages} == {"", "boss"}


async def test_ordinary_calls_come_first_and_the_first_transfer_wins():
    def note():
        return "Noted"

    subs = [llm("b", to("a")), llm("c")]
    agent = llm("a", [to("b"), call("note"), to("c")], "Back", tools=[note], sub_agents=subs)
    result = await run(agent)

    assert [e.tool for e in of_kind(result, "tool_executed")][:2] == ["note", "transfer_to_agent"]
    assert started(result) == ["a", "b", "a"]
    assert results(agent)[:2] == ["Transferred to b.", "Noted"]
    assert "not carried out" in results(agent)[2]


async def test_a_tool_may_transfer_but_only_to_a_target():
    def route(name: str, tool_context):
        tool_context.actions.transfer_to_agent = name

    script = [call("route", name="nobody"), call("route", name="b")]
    result = await run(agent := llm("a", *script, tools=[route], sub_agents=[llm("b", "Here")]))
    assert (result.text, "Choose from: b." in results(agent)[0]) == ("Here", True)


async def test_code_may_transfer_and_a_wrong_name_fails():
    def route(ctx):
        return Reply(transfer=ctx.message)

    agent = FunctionAgent(route, sub_agents=[writes("billing")])
    assert (await run(agent, "billing")).agent == "billing"
    with pytest.raises(AgentError, match="Did you mean 'billing'"):
        await run(agent, "biling")


@pytest.mark.parametrize(("next_turn", "first"), [("head", "triage"), ("last_agent", "billing")])
async def test_next_turn(next_turn, first):
    billing = always("billing", "Paid", disallow_transfer_to_parent=True)
    triage = always("triage", to("billing"), sub_agents=[billing], next_turn=next_turn)
    runner = Runner(ChainAgent("c", sub_agents=[triage]))
    await runner.run("One", session_id="s")

    result = await runner.run("Two", session_id="s")

    assert (started(result)[1], result.state) == (first, {})
    assert ("assistant", "Paid") in read(billing)
    assert started(await runner.run("Three", session_id="other"))[1] == "triage"


async def test_a_skipped_agent_does_not_take_the_conversation():
    class Closed(BaseFilter):
        async def agent(self, ctx, request, call_next):
            return "We are closed"

    billing = llm("billing", filters=[Closed()])
    runner = Runner(
        llm("triage", to("billing"), "Hi", sub_agents=[billing], next_turn="last_agent")
    )
    assert (await runner.run("One", session_id="s")).text == "We are closed"
    assert (await runner.run("Two", session_id="s")).agent == "triage"


def weather():
    return FunctionAgent(lambda ctx: "31 degrees", name="weather", description="Forecasts")


async def test_a_proxy_with_no_sub_agents_asks_no_model():
    proxy = TransferAgent(weather(), model=ScriptedModel([]))
    result = await run(top := llm("top", to("transfer_weather"), sub_agents=[proxy]))

    assert "- transfer_weather: Forecasts" in top.model.requests[0].instruction
    assert (result.text, result.agent) == ("31 degrees", "weather")


@pytest.mark.parametrize(
    ("rules", "shown"), [("", "If the reply is complete"), ("Over {n}", "Over 30")]
)
@pytest.mark.parametrize(("choice", "text"), [(to("analyst"), "Hot"), ("done", "31 degrees")])
async def test_a_proxy_picks_a_sub_agent_or_nobody(rules, shown, choice, text):
    target, analyst, model = weather(), llm("analyst", "Hot"), ScriptedModel([choice])
    proxy = TransferAgent(
        target, model=model, sub_agents=[target, analyst], transfer_instruction=rules
    )

    result = await run(proxy, state={"n": 30})

    assert (result.text, targets(model)) == (text, ["analyst"])
    assert shown in model.requests[0].instruction
    assert "[weather]: 31 degrees" in read(proxy)[0][1]
    assert [m.text for m in result.messages if m.text][1:] == list(
        dict.fromkeys(["31 degrees", text])
    )


@pytest.mark.parametrize("choice", ["top", "peer"])
async def test_under_a_coordinator_a_proxy_may_pick_it_or_a_peer(choice):
    model = ScriptedModel([to("weather"), to(choice)])
    proxy = TransferAgent(weather(), model=model, sub_agents=[llm("analyst")])
    top = llm("top", to(proxy.name), "Back", sub_agents=[proxy, llm("peer", "Here")])

    assert (await run(top)).agent == choice
    assert "Choose from: analyst, top, peer." in read(proxy)[-1][1]


async def test_a_proxy_gives_up_on_a_model_that_keeps_misnaming():
    proxy = TransferAgent(weather(), model=ScriptedModel([to("x")] * 4), sub_agents=[llm("a")])
    with pytest.raises(AgentError, match="4 malformed replies"):
        await run(proxy)


async def test_last_agent_is_about_turns_and_not_about_a_cycles_rounds():
    triage = always(
        "triage", to("billing"), sub_agents=[always("billing", "Hi")], next_turn="last_agent"
    )
    result = await run(CycleAgent("c", sub_agents=[triage], max_iterations=2))
    assert started(result)[1:] == ["triage", "billing"] * 2
