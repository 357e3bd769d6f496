"""A router returns the classifier's word as it came, and the mapping has it in lower case."""

from retinue import END, START, LlmAgent, StateGraph

CREW = {"classifier": {"default": "Urgent"}}


def build(router):
    graph = StateGraph().add_node("classify", LlmAgent("classifier", output_key="level"))
    graph.add_node("page", lambda state: "The engineer is paged.")
    graph.add_edge(START, "classify").add_edge("page", END)
    return graph.add_conditional_edges("classify", router, {"urgent": "page", "low": END}).compile()


broken = build(lambda state: state["level"])
mended = build(lambda state: state["level"].lower())
