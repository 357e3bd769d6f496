"""A crew written in another framework, whose tools call `delegate`."""

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from retinue.testing import delegate, run_multiagent

CREW = {
    "researcher": {"facts": {"tides": "two tables"}},
    "critic": {"default": "mind the moon"},
    "writer": {"facts": {"tables": "a draft"}},
}


@tool
def ask(colleague: str, task: str) -> str:
    """Ask a colleague."""
    return delegate(colleague, task)


def calls(task, *colleagues):
    asked = [{"name": "ask", "args": {"colleague": c, "task": task}, "id": c} for c in colleagues]
    return {"messages": [AIMessage("", tool_calls=asked)]}


def crew(writer):
    def plan(state):
        return calls(state["messages"][0].content, "researcher", "critic")

    def brief(state):
        return calls("; ".join(message.content for message in state["messages"][-2:]), writer)

    graph = StateGraph(MessagesState)
    graph.add_sequence([plan, ("gather", ToolNode([ask])), brief, ("write", ToolNode([ask]))])
    return graph.add_edge(START, "plan").compile()


def run_sync(job):
    return crew(job["writer"]).invoke({"messages": [job["topic"]]})["messages"][-1].content


async def run_async(job):
    state = await crew(job["writer"]).ainvoke({"messages": [job["topic"]]})
    return state["messages"][-1].content


@pytest.mark.parametrize("run", [run_sync, run_async])
def test_the_verdicts_on_a_langgraph_crew(run):
    def report(**job):
        return run_multiagent(run, CREW, input=job, expect="draft")

    good = report(topic="tides", writer="writer").assert_healthy()
    assert (good.reached, good.delegations) == (["critic", "researcher", "writer"], 3)

    astray = report(topic="tides", writer="author")
    assert (astray.verdict, astray.unknown_agents) == ("broken", ["author"])
    empty = report(topic="bees", writer="writer")
    assert (empty.verdict, empty.missed) == ("broken", ["draft"])
    failed = report(topic="tides")
    assert (failed.verdict, failed.error) == ("broken", "KeyError: 'writer'")
