"""The cycle replies with its first agent's latest, and that is the critic."""

from retinue import CycleAgent, LlmAgent

CREW = {"critic": {"default": "Shorter."}, "writer": {"default": "Bread at midnight"}}
EXPECT = "Bread"

agents = [LlmAgent("critic"), LlmAgent("writer")]

broken = CycleAgent("slogan", sub_agents=agents, max_iterations=2)
mended = CycleAgent("slogan", sub_agents=agents, max_iterations=2, reply_from="writer")
