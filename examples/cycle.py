"""A cycle: a writer and an editor pass a slogan back and forth until the editor is content.

retinue run examples/cycle.py "A bicycle repair van that comes to your door"
"""

from retinue import CycleAgent, LlmAgent, exit_loop

writer = LlmAgent(
    name="writer",
    instruction="Write one slogan for the business, and nothing else. Editor's note: {note}",
    output_key="slogan",
)

editor = LlmAgent(
    name="editor",
    instruction=(
        "The slogan is: {slogan}\n"
        "If it has at most eight words and says what the business does, call exit_loop. "
        "Otherwise say in one sentence what to change."
    ),
    tools=[exit_loop],
    output_key="note",
)

agent = CycleAgent(name="slogans", sub_agents=[writer, editor], max_iterations=3)
