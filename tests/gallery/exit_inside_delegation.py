"""The critic can end the loop, but is consulted as a tool, and no escalation leaves a tool."""

from retinue import AgentTool, CycleAgent, LlmAgent, exit_loop

critic = LlmAgent("critic", instruction="Call exit_loop if it is good.", tools=[exit_loop])

broken = CycleAgent("polish", sub_agents=[LlmAgent("writer", tools=[AgentTool(critic)])])
mended = CycleAgent("polish", sub_agents=[LlmAgent("writer"), critic])
