"""Systems of any size on a model that answers at once, so that all the cost is Retinue's."""

import asyncio

from retinue import (
    ChainAgent,
    CycleAgent,
    FunctionTool,
    Limits,
    LlmAgent,
    Model,
    ModelResponse,
    ParallelAgent,
    Runner,
    ToolCall,
)

QUESTION = "Has my parcel left the warehouse yet?"
ANSWER = " ".join(["The parcel left this morning and should arrive by Friday."] * 4)
ARGUMENTS = {"transfer_to_agent": {"agent_name": "tracker"}, "track": {"order": 7}}


class Instant(Model):
    """Calls the first tool on offer, once, and then answers."""

    def __init__(self, latency=0.0):
        self.latency = latency

    async def generate(self, request, ctx):
        if self.latency:
            await asyncio.sleep(self.latency)
        if request.tools and request.messages[-1].role == "user":
            name = request.tools[0].name
            return ModelResponse(tool_calls=[ToolCall(name, ARGUMENTS[name])])
        return ModelResponse(ANSWER)


async def track(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} is on the road."


def runner(agent, store=None, latency=0.0):
    limits = Limits(model_calls=None)
    return Runner(agent, model=Instant(latency), session_service=store, limits=limits)


def chat():
    return LlmAgent("chat", instruction="Answer briefly.")


def tools(count=1):
    others = [FunctionTool(track, name=f"track{n}") for n in range(count - 1)]
    return LlmAgent("tracker", tools=[track, *others])


def handoff():
    return LlmAgent("triage", sub_agents=[tools()])


def stage(name):
    return LlmAgent(
        name, instruction="Improve: {text}", output_key="text", include_previous_history=False
    )


def chain(length):
    return ChainAgent("chain", sub_agents=[stage(f"stage{n}") for n in range(length)])


def fanout(width):
    panel = ParallelAgent("panel", sub_agents=[LlmAgent(f"worker{n}") for n in range(width)])
    return ChainAgent("fanout", sub_agents=[panel, LlmAgent("join")])


def cycle(rounds):
    return CycleAgent("cycle", sub_agents=[stage("writer"), stage("critic")], max_iterations=rounds)
