"""Sales and support hand off only to each other, so nobody ever reaches returns."""

from retinue import LlmAgent, handoff, handoff_graph


def build(*from_support):
    sales = LlmAgent("sales", tools=[handoff("support")])
    support = LlmAgent("support", tools=[handoff(name) for name in from_support])
    return handoff_graph([sales, support, LlmAgent("returns")])


broken, mended = build("sales"), build("sales", "returns")
