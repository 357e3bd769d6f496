"""`tool_choice=`, and `tools=` and `model=` as functions of the context."""

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    FunctionTool,
    LlmAgent,
    Permission,
    Runner,
    TeamAgent,
    UsageError,
    ask_user,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import always, llm, results, run


def look(city: str):
    return f"Sun in {city}"


def choices(agent):
    return [request.tool_choice for request in agent.model.requests]


def offered(agent):
    return [[tool.name for tool in request.tools] for request in agent.model.requests]


@pytest.mark.parametrize("choice", ["required", "look"])
async def test_a_choice_holds_until_a_good_call_in_each_turn_and_over_a_pause(choice):
    tool = FunctionTool(look, requires_approval=True)
    script = [call("look"), call("look", city="Faro"), "Warm", call("look", city="Rio")]
    runner = Runner(agent := llm("a", *script, tools=[tool], tool_choice=choice))
    (pending,) = (await runner.run("Go", session_id="s")).pending
    await runner.resume("s", {pending.id: Allow()})
    await runner.run("Thanks", session_id="s")
    assert choices(agent) == [choice, choice, None, choice]


@pytest.mark.parametrize("choice", ["required", "look"])
async def test_text_is_no_answer_while_a_call_is_required(choice):
    agent = llm("a", "A guess", call("look", city="Faro"), "Warm", tools=[look], tool_choice=choice)
    assert (await run(agent)).text == "Warm" and choices(agent) == [choice, choice, None]
    assert "one is needed" in agent.model.requests[1].messages[-1].text
    with pytest.raises(AgentError, match=r"4 malformed replies.*one is needed"):
        await run(llm("a", *["A guess"] * 4, tools=[look], tool_choice=choice))


async def test_under_none_no_call_is_run_but_typed_output_is_given():
    agent = llm("a", call("look", city="Faro"), "Sorry", tools=[look], tool_choice="none")
    await run(agent)
    assert choices(agent) == ["none", "none"] and "no tool 'look' now" in results(agent)[0]

    answer = call("final_answer", value=3)
    typed = llm("a", answer, tools=[look], tool_choice="none", output_schema=int)
    assert (await run(typed)).output == 3 and choices(typed) == ["final_answer"]


async def test_a_choice_of_no_tool_is_refused():
    with pytest.raises(UsageError, match=r"'lok', which is no tool.*look"):
        llm("a", tools=[look], tool_choice="lok")
    with pytest.raises(UsageError, match="Give 'required'"):
        llm("a", tools=[look], tool_choice={"type": "any"})
    with pytest.raises(AgentError, match="'lok', which is no tool"):
        await run(llm("a", tools=lambda ctx: [look], tool_choice="lok"))


async def test_tools_follow_the_state_from_request_to_request():
    def log_in(tool_context):
        tool_context.state["known"] = True

    async def tools(ctx):
        return [look] if ctx.state.get("known") else [log_in]

    script = [call("look", city="Faro"), call("log_in"), call("look", city="Faro"), "Warm"]
    agent = llm("a", *script, tools=tools, permission=Permission(deny_tools=["erase"]))
    await run(agent)
    assert offered(agent) == [["log_in"], ["log_in"], ["look"], ["look"]]
    assert "no tool 'look'" in results(agent)[0] and results(agent)[2] == "Sun in Faro"

    team = TeamAgent("t", model=ScriptedModel(["Hi"]), members=[llm("m")], tools=tools)
    await run(team)
    assert offered(team) == [["delegate_to_member", "log_in"]]


async def test_a_resume_replays_what_was_given_and_runs_only_what_still_is(tmp_path):
    paid = []
    read = FunctionTool(look, read_only=True)
    pay = FunctionTool(lambda: paid.append(1), name="pay", requires_approval=True)
    reads = [call("look", city="Faro"), call("look", city="Beja")]

    def runner(*script):
        agent = llm("a", *script, tools=lambda ctx: ctx.deps)
        return Runner(agent, session_service=tmp_path / "test.db")

    async with runner(reads, call("pay")) as first:
        (pending,) = (await first.run("Go", session_id="s", deps=[read, pay])).pending
    async with runner(call("ask_user", question="So?")) as second:
        (question,) = (await second.resume("s", {pending.id: Allow()}, deps=[ask_user])).pending
    async with runner("Done") as third:
        await third.resume("s", {question.id: Answer("Stop")}, deps=[ask_user, read, pay])

    assert not paid and offered(second.agent) == [["ask_user"]]
    withdrawn = "The tool pay is withdrawn, so it was not run."
    assert results(third.agent) == ["Sun in Faro", "Sun in Beja", withdrawn, "Stop"]
    assert offered(third.agent) == [["ask_user", "look", "pay"]]


async def test_a_call_that_has_begun_waits_for_its_tool_to_be_given_again():
    clerk = AgentTool(llm("clerk", call("ask_user", question="So?"), "Ok", tools=[ask_user]))
    runner = Runner(llm("a", call("clerk", request="Go"), "Done", tools=lambda ctx: ctx.deps))
    (question,) = (await runner.run("Go", session_id="s", deps=[clerk])).pending
    with pytest.raises(UsageError, match="clerk had begun"):
        await runner.resume("s", {question.id: Answer("Yes")}, deps=[])
    assert (await runner.resume("s", deps=[clerk])).text == "Done"


async def test_one_tool_with_no_brackets_is_explained():
    with pytest.raises(UsageError, match="must be a list"):
        llm("a", tools=look)
    with pytest.raises(AgentError, match="put it in a list"):
        await run(llm("a", tools=lambda city: "Sun"))


async def test_a_model_function_may_be_async():
    async def pick(ctx):
        return always("m", ctx.state["tier"]).model

    assert (await run(LlmAgent("a", model=pick), state={"tier": "big"})).text == "big"
    assert (await run(LlmAgent("a"), model=pick, state={"tier": "small"})).text == "small"

    async def wrong(ctx): ...

    with pytest.raises(AgentError, match="must return a Model or a string, not None"):
        await run(LlmAgent("a", model=wrong))
