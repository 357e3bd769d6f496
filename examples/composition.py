"""Patterns inside patterns: two planners at once, then a draft that is cut until it is short.

retinue run examples/composition.py "A rainy Saturday in Porto with two children"
"""

from retinue import ChainAgent, CycleAgent, LlmAgent, ParallelAgent

sights = LlmAgent(name="sights", instruction="Suggest two things to see.", output_key="sights")
meals = LlmAgent(name="meals", instruction="Suggest a lunch and a dinner.", output_key="meals")

planner = LlmAgent(
    name="planner",
    instruction=(
        "Plan the day in under 80 words.\nSights: {sights}\nMeals: {meals}\n"
        "If there is an earlier plan here, it was too long, so shorten it: {plan}"
    ),
    include_previous_history=False,
    output_key="plan",
)

agent = ChainAgent(
    name="day_out",
    sub_agents=[
        ParallelAgent(name="ideas", sub_agents=[sights, meals]),
        CycleAgent(
            name="shorten",
            sub_agents=[planner],
            until=lambda state: len(state.get("plan", "").split()) < 80,
            max_iterations=3,
        ),
    ],
)
