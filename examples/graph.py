"""A graph that fans out over a list known only at run time: one note for each thing to pack.

retinue run examples/graph.py "Two nights of camping by a lake in October"
"""

from pydantic import BaseModel, Field

from retinue import END, START, InvocationContext, LlmAgent, State, StateGraph


class Packing(BaseModel):
    things: list[str] = Field(max_length=4)


lister = LlmAgent(
    name="lister",
    instruction="List the four things that matter most to pack. If this is no trip, list none.",
    output_schema=Packing,
    output_key="packing",
)
adviser = LlmAgent(name="adviser", instruction="In one sentence, say how to choose this item.")


async def advise(state: State, ctx: InvocationContext) -> dict[str, list[str]]:
    things = state["packing"]["things"]
    replies = await ctx.parallel([(adviser, f"{thing}, for: {ctx.message}") for thing in things])
    return {"advice": [f"{t}: {reply.text}" for t, reply in zip(things, replies, strict=True)]}


graph = StateGraph()
graph.add_node("list", lister)
graph.add_node("advise", advise)
graph.add_node("report", lambda state: "\n".join(state["advice"]))
graph.add_node("decline", lambda state: "Tell me about a trip, and I will help you pack.")
graph.add_edge(START, "list")
graph.add_conditional_edges(
    "list", lambda state: bool(state["packing"]["things"]), {True: "advise", False: "decline"}
)
graph.add_edge("advise", "report")
graph.add_edge("report", END)
graph.add_edge("decline", END)

agent = graph.compile(name="packer")
