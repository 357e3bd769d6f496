"""Whatever is not a rejection counts as approval, a reviewer's silence included."""

from retinue import FunctionAgent, LlmAgent

CREW = {"reviewer": {"default": "APPROVE"}}


def build(approves):
    async def publish(ctx):
        verdict = await ctx.call("reviewer", "May this go out?")
        return "Published." if approves(verdict.text) else "Held back."

    return FunctionAgent(publish, sub_agents=[LlmAgent("reviewer")])


broken, mended = build(lambda text: "REJECT" not in text), build(lambda text: text == "APPROVE")
