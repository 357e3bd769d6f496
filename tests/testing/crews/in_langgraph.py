"""A swarm, whose agents hand the conversation over."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph_swarm import create_handoff_tool, create_swarm
from shop import refund

model = ChatOpenAI(model="gpt-5.4-mini")
triage = create_agent(
    model,
    tools=[create_handoff_tool(agent_name="billing")],
    system_prompt="You are triage.",
    name="triage",
)
billing = create_agent(model, tools=[refund], system_prompt="You are billing.", name="billing")
swarm = create_swarm([triage, billing], default_active_agent="triage").compile()


def run(message):
    return swarm.invoke({"messages": [("user", message)]})["messages"][-1].content
