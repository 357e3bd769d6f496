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
from tests.parts import always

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
    ("mistake", "told"),
    [
        (lambda: AgentTemplate(id="a", instruction=""), "^AgentTemplate .*: id, system_prompt"),
        (lambda: AgentTemplate(id="a", whenToUse=""), "Did you mean 'when_to_use'"),
        (lambda: AgentTemplate(id="a", runtime={}), "^AgentTemplate has no option 'runtime'"),
        (lambda: Subagents(overrides={}), "^Subagents has no option 'overrides'.*permission"),
        (lambda: LlmAgent("a", system_prompt=""), "^LlmAgent .*instruction.*output_key"),
        (lambda: LlmAgent("a", outputKey="k"), "Did you mean 'output_key'"),
        (lambda: TeamAgent("a", members=[writer], member=1), "^TeamAgent .*mean 'members'"),
        (lambda: TeamAgent("a", agents=[writer]), "^TeamAgent has no option 'agents'"),
        (lambda: TransferAgent(writer, name="a"), "^TransferAgent has no option 'name'"),
        (lambda: Echo("a", descriptoin=""), "^Echo .*Did you mean 'description'"),
        (lambda: Clerk(desk=1, tool=[]), "^Clerk has no option 'tool'. Did you mean 'tools'"),
        (lambda: graph.compile(checkpointer=None), "^StateGraph.compile has no option"),
        (lambda: FunctionTool(look_up, readonly=True), "^FunctionTool .*mean 'read_only'"),
        (lambda: Permission(denyTools=[]), "^Permission .*Did you mean 'deny_tools'"),
        (lambda: AgentPool([], maxAgents=1), "^AgentPool .*Did you mean 'max_agents'"),
        (lambda: AnthropicModel("m", apiKey="k"), "^AnthropicModel .*Did you mean 'api_key'"),
        (lambda: ChatCompletionsModel(model_name="m"), "^ChatCompletionsModel .*: name, "),
    ],
)
def test_an_unknown_keyword_is_named_with_its_class_and_the_choices(mistake, told):
    with pytest.raises(UsageError, match=told) as caught:
        mistake()
    assert isinstance(caught.value, TypeError)


def test_another_type_error_of_a_constructor_stays_as_it_is():
    class Broken(Echo):
        def __init__(self, **options):
            len(options["size"])

    with pytest.raises(TypeError, match="'int' has no len"):
        Broken(size=1)


def test_help_shows_the_real_signatures():
    assert "instruction" in inspect.signature(LlmAgent).parameters
    assert "depth" in inspect.signature(Subagents).parameters
