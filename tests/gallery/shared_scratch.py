"""Each branch notes its city in one global while it waits for the forecaster."""

from retinue import FunctionAgent, LlmAgent, ParallelAgent

CREW = {"forecaster": {"facts": {"Oslo": "snow", "Lima": "fog"}}}

forecaster, scratch = LlmAgent("forecaster"), {}


def build(notes):
    async def report(ctx):
        noted = notes()
        noted["city"] = ctx.agent.name
        weather = await ctx.call(forecaster, noted["city"])
        return f"{noted['city']} has {weather}."

    cities = [FunctionAgent(report, name=city) for city in ("Oslo", "Lima")]
    return ParallelAgent("weather", sub_agents=cities)


broken, mended = build(lambda: scratch), build(dict)
