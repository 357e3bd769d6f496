"""Transfer: a library's front desk passes each visitor to the right colleague, who keeps them.

retinue chat examples/sub_agents.py
"""

from retinue import FunctionTool, LlmAgent

SHELVES = {"middlemarch": "fiction, shelf 12", "the origin of species": "science, shelf 3"}


def find_book(title: str) -> str:
    """Say where a book stands in the library."""
    return SHELVES.get(title.lower(), "We do not have that book.")


catalogue = LlmAgent(
    name="catalogue",
    description="Finds books on the shelves",
    instruction="Look the book up with find_book, then tell the visitor where it is.",
    tools=[FunctionTool(find_book, read_only=True)],
)

membership = LlmAgent(
    name="membership",
    description="Library cards, fees and fines",
    instruction="A card is free. A late book costs 20 cents a day. Answer briefly.",
)

agent = LlmAgent(
    name="front_desk",
    instruction="You greet visitors to a library, and pass their questions on.",
    sub_agents=[catalogue, membership],
    next_turn="last_agent",
)
