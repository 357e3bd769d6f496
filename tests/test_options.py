"""Options as people bring them from other frameworks: None for nothing, and other names."""

import inspect

import pytest

from retinue import (
    END,
    START,
    AgentTool,
    AnthropicModel,
    BaseAgent,
    ChatCompletionsModel,
    FunctionTool,
    Limits,
    LlmAgent,
    McpServer,
    Permission,
    Runner,
    StateGraph,
    TeamAgent,
    TransferAgent,
    UsageError,
)
from retinue.pool import AgentPool, AgentTemplate, Subagents
from retinue.testing import ScriptedModel, call, run_multiagent
from tests.support.parts import always

writer, editor = always("writer", "A draft"), always("editor", "Edited")


def look_up(order: int) -> str:
    """Find an order."""
    return "Shipped"


async def test_no_transfer_instruction_means_the_default_rules():
    instructions = []
    for options in {}, {"transfer_instruction": None}:
        model = ScriptedModel([call("transfer_to_agent", agent_name="editor")])
        agent = TransferAgent(writer, model=model, sub_agents=[editor], **options)
        assert (await Runner(agent).run("Go")).text == "Edited"
        instructions.append(model.requests[0].instruction)
    assert instructions[0] == instructions[1]


def test_a_transfer_instruction_that_is_no_text_is_refused_at_once():
    with pytest.raises(UsageError, match="'transfer_writer' must be text, not function"):
        TransferAgent(writer, transfer_instruction=lambda ctx: "Pick one")


async def test_none_stands_for_no_filters():
    none = {"filters": None, "filters_name": None}
    tools = [FunctionTool(look_up, **none), AgentTool(writer, **none)]
    model = ScriptedModel([call("look_up", order=7), "Shipped"])
    desk = LlmAgent("desk", model=model, tools=tools, **none)
    assert (await Runner(desk, **none).run("Order 7?")).text == "Shipped"
    assert McpServer("docs", command=["docs"], **none).filters == ()
    assert AgentPool([AgentTemplate(id="plain")], filters=None).filters == ()


def test_none_stands_for_no_filters_in_a_system_test():
    report = run_multiagent(writer, {}, input="Go", filters=None)
    assert report.verdict == run_multiagent(writer, {}, input="Go").verdict


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"filters": "audit"}, "'audit' is not a filter"),
        ({"filters_name": 5}, "No filter is registered as 5"),
        ({"filters_name": [["audit"]]}, r"No filter is registered as \['audit'\]"),
    ],
)
def test_what_is_no_filter_is_refused(options, told):
    with pytest.raises(UsageError, match=told):
        LlmAgent("desk", **options)


class Echo(BaseAgent):
    async def run(self, ctx):
        return ctx.message


class Clerk(LlmAgent):
    def __init__(self, **options):
        self.desk = options.pop("desk")
        super().__init__("clerk", **options)


graph = StateGraph().add_node("writer", writer).add_edge(START, "writer").add_edge("writer", END)


@pytest.mark.parametrize(
    ("mistake", "keyword"),
    [
        (lambda: AgentTemplate(id="a", instruction=""), "instruction"),
        (lambda: AgentTemplate(id="a", whenToUse=""), "whenToUse"),
        (lambda: AgentTemplate(id="a", runtime={}), "runtime"),
        (lambda: Subagents(overrides={}), "overrides"),
        (lambda: LlmAgent("a", system_prompt=""), "system_prompt"),
        (lambda: LlmAgent("a", outputKey="k"), "outputKey"),
        (lambda: TeamAgent("a", members=[writer], member=1), "member"),
        (lambda: TransferAgent(writer, name="a"), "name"),
        (lambda: Echo("a", descriptoin=""), "descriptoin"),
        (lambda: Clerk(desk=1, tool=[]), "tool"),
        (lambda: graph.compile(checkpointer=None), "checkpointer"),
        (lambda: FunctionTool(look_up, readonly=True), "readonly"),
        (lambda: Limits(model_call=1), "model_call"),
        (lambda: Permission(denyTools=[]), "denyTools"),
        (lambda: AgentPool([], maxAgents=1), "maxAgents"),
        (lambda: AnthropicModel("m", apiKey="k"), "apiKey"),
        (lambda: ChatCompletionsModel(model_name="m"), "model_name"),
    ],
)
def test_an_unknown_keyword_is_refused_by_name(mistake, keyword):
    with pytest.raises(TypeError, match=f"argument '{keyword}'"):
        mistake()


def test_help_shows_the_real_signatures():
    assert "instruction" in inspect.signature(LlmAgent).parameters
    assert "depth" in inspect.signature(Subagents).parameters
