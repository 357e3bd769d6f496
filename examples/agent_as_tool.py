"""An agent as a tool: a cook consults a specialist, and keeps the conversation.

retinue run examples/agent_as_tool.py "I want pancakes, but I have no eggs"
"""

from retinue import AgentTool, LlmAgent

substitutes = LlmAgent(
    name="substitutes",
    description="Names what can replace a missing ingredient, and how much to use",
    instruction="Name the one best substitute and its amount, in one sentence.",
)

agent = LlmAgent(
    name="cook",
    instruction="Give short recipes. When an ingredient is missing, ask substitutes first.",
    tools=[AgentTool(substitutes)],
)
