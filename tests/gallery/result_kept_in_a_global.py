"""One step leaves the price for the next in a global, which a new process does not have."""

from retinue import ChainAgent, FunctionAgent

remembered = {}


def build(place):
    def price(ctx):
        place(ctx)["price"] = 12

    def offer(ctx):
        return f"That is {place(ctx).get('price', 0)} euros."

    return ChainAgent("quote", sub_agents=[FunctionAgent(price), FunctionAgent(offer)])


broken, mended = build(lambda ctx: remembered), build(lambda ctx: ctx.state)
