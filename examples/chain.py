"""A chain: a meeting's rough notes become a list of decisions, and then an email.

retinue run examples/chain.py "roof leaks again, agreed to get 3 quotes by May, no budget for paint"
"""

from retinue import ChainAgent, LlmAgent

extractor = LlmAgent(
    name="extractor",
    instruction="List the decisions and deadlines in these meeting notes, one short line each.",
    output_key="decisions",
)

writer = LlmAgent(
    name="writer",
    instruction="Write a short, friendly email that reports these decisions:\n{decisions}",
    include_previous_history=False,
)

agent = ChainAgent(name="minutes", sub_agents=[extractor, writer])
