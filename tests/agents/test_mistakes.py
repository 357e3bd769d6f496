"""Each pattern refuses a definition that cannot work, and a user's function that misbehaves."""

import pytest

from retinue import (
    END,
    START,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    McpServer,
    ModelError,
    ModelResponse,
    ParallelAgent,
    RetinueError,
    Runner,
    StateGraph,
    Summary,
    TeamAgent,
    TransferAgent,
    UsageError,
    Window,
    handoff,
    handoff_graph,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import always, llm, run

writer = always("writer", "A draft")


def shop():
    return McpServer("shop", command=["never-started"])


@pytest.mark.parametrize(
    ("build", "told"),
    [
        (lambda: CycleAgent("a", sub_agents=[writer], until="done"), "function of the state"),
        (lambda: FunctionAgent("greet"), "function of the context first, not 'greet'"),
        (lambda: ParallelAgent("a", sub_agents=[writer, writer]), "lists an agent twice"),
        (lambda: TeamAgent("a", members=[]), "needs at least one member"),
        (lambda: LlmAgent("a", instruction=["Help."]), "must be text, or a function"),
        (lambda: LlmAgent("a", tools=len), "tools must be a list"),
        (lambda: LlmAgent("a", tools=[shop(), shop()]), "two servers named 'shop'"),
        (lambda: LlmAgent("a", history="short"), r"Give Window\(20\)"),
        (lambda: Window(0), "1 or more"),
        (lambda: Summary(after=4, keep=4), "keep must be less than after"),
        (lambda: StateGraph().add_node(START, writer), "START is built in"),
        (lambda: StateGraph().add_node("a", StateGraph()), "Compile it first"),
        (lambda: StateGraph().add_edge(["a", "b"], "c"), "one name at a time"),
        (lambda: StateGraph().add_conditional_edges("a", "b"), "must be a function of the state"),
        (lambda: StateGraph().add_conditional_edges("a", len, {}), "leads nowhere"),
        (lambda: handoff_graph([]), "needs at least one agent"),
        (
            lambda: handoff_graph([llm("a", tools=[handoff("writer", state_key="turn")]), writer]),
            "writes 'turn', but this graph reads 'active_agent'",
        ),
    ],
)
def test_a_definition_that_cannot_work(build, told):
    with pytest.raises(UsageError, match=told):
        build()


async def test_an_agent_with_a_handoff_of_its_own_is_given_no_others():
    desk = llm("desk", call("transfer_to_writer"), tools=[handoff("writer")])
    result = await run(handoff_graph([desk, writer, always("critic", "No")]))
    assert [tool.name for tool in desk.model.requests[0].tools] == ["transfer_to_writer"]
    assert (result.agent, result.text) == ("writer", "A draft")


async def test_a_node_that_returns_a_list():
    graph = StateGraph().add_node("list", lambda state: ["tent"]).add_edge(START, "list")
    with pytest.raises(RetinueError, match="dict of updates, a reply or None, not a list"):
        await run(graph.add_edge("list", END).compile())


async def test_an_instruction_function_that_returns_nothing():
    desk = llm("desk", "Hi", instruction=lambda ctx: None)
    with pytest.raises(RetinueError, match="must return text, not None"):
        await run(desk)
    assert desk.model.requests == []


async def test_an_empty_summary_fails_the_run_and_a_resume_asks_again():
    summary = Summary(after=2, keep=1, model=ScriptedModel([" ", "They said hello."]))
    runner = Runner(desk := always("desk", "Hi", history=summary))
    await runner.run("Hello", session_id="s")
    with pytest.raises(RetinueError, match="empty summary") as caught:
        await runner.run("Again", session_id="s")
    assert isinstance(caught.value.__cause__, ModelError)
    assert (await runner.resume("s")).text == "Hi"
    assert "They said hello." in desk.model.requests[-1].messages[0].text


async def test_a_routing_reply_that_was_cut_short_is_not_taken_for_nobody():
    cut = ModelResponse("I would", finish="length")
    model = ScriptedModel([cut, call("transfer_to_agent", agent_name="critic")])
    runner = Runner(TransferAgent(writer, model=model, sub_agents=[always("critic", "No")]))
    with pytest.raises(RetinueError, match="cut short"):
        await runner.run("Go", session_id="s")
    assert (await runner.resume("s")).agent == "critic"


async def test_a_direct_result_that_never_fits_the_schema_ends_the_run():
    tool = FunctionTool(lambda: "many", name="count", return_direct=True)
    desk = always("desk", call("count"), tools=[tool], output_schema=int)
    with pytest.raises(RetinueError, match="a direct result did not fit"):
        await run(desk)
    assert len(desk.model.requests) == 4


async def test_one_agent_offers_the_right_parent_under_many_parents():
    child = always("child", "Hi")
    for number in range(70):
        down = call("transfer_to_agent", agent_name="child")
        await run(llm(f"parent {number}", down, sub_agents=[child]))
        (transfer,) = child.model.requests[-1].tools
        assert transfer.parameters["properties"]["agent_name"]["enum"] == [f"parent {number}"]


def test_an_agent_with_a_server_is_not_known_to_be_read_only():
    assert LlmAgent("a").read_only
    assert not LlmAgent("a", tools=[shop()]).read_only
