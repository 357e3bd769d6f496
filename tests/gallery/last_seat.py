"""Two bookings run at once on one global list, and the first tool call gets the seat."""

from retinue import ChainAgent, LlmAgent, ParallelAgent
from retinue.testing import FunctionModel, call

plane = {}


def act(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("book")


def build(pattern, place):
    def book(tool_context) -> str:
        """Take a seat."""
        seats = place(tool_context).setdefault("seats", ["14C"])
        return seats.pop() if seats else "Sold out"

    bookings = [LlmAgent(name, model=FunctionModel(act), tools=[book]) for name in ("ana", "ben")]
    return pattern("bookings", sub_agents=bookings)


broken, mended = build(ParallelAgent, lambda ctx: plane), build(ChainAgent, lambda ctx: ctx.state)
