"""Two reviewers at once write one key, so the first review is lost."""

from retinue import LlmAgent, ParallelAgent


def build(style_key, safety_key):
    style = LlmAgent("style", instruction="Review the style.", output_key=style_key)
    safety = LlmAgent("safety", instruction="Review the safety.", output_key=safety_key)
    return ParallelAgent("reviews", sub_agents=[style, safety])


broken, mended = build("review", "review"), build("style", "safety")
