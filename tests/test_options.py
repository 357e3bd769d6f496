"""Options as people bring them from other frameworks: None for nothing, and other names."""

import pytest

from retinue import (
    AgentTool,
    FunctionTool,
    LlmAgent,
    McpServer,
    Runner,
    TransferAgent,
    UsageError,
)
from retinue.pool import AgentPool, AgentTemplate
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
