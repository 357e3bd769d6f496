"""A parallel panel: three readers judge one plan at once, and none sees the others.

retinue run examples/parallel.py "Open a bakery that sells only at night"
"""

from retinue import LlmAgent, ParallelAgent

VIEWS = {
    "accountant": "what it will cost and earn",
    "customer": "whether you would come back",
    "neighbour": "what it will do to the street",
}

agent = ParallelAgent(
    name="panel",
    sub_agents=[
        LlmAgent(name=name, instruction=f"You are the {name}. In two sentences, say {view}.")
        for name, view in VIEWS.items()
    ],
)
