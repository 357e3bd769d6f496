"""A team inside a chain: a brief, then a leader who shares out the work, then a title.

retinue run examples/team.py "A museum label for a Roman oil lamp"
"""

from retinue import ChainAgent, LlmAgent, TeamAgent

briefer = LlmAgent(name="briefer", instruction="Say in one sentence who will read this, and why.")

historian = LlmAgent(
    name="historian", description="Knows the facts", instruction="Give three short facts."
)
stylist = LlmAgent(
    name="stylist", description="Writes plainly", instruction="Write it in 40 plain words."
)

team = TeamAgent(
    name="label_team",
    instruction="Get facts from the historian, have the stylist write them up, and give that text.",
    members=[historian, stylist],
    output_key="label",
)

titler = LlmAgent(name="titler", instruction="Repeat this under a title of three words:\n{label}")

agent = ChainAgent(name="museum", sub_agents=[briefer, team, titler])
