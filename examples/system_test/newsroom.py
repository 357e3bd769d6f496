"""A plain function that has a story researched, written and checked.

retinue multiagent run --orchestrator examples/system_test/newsroom.py:run \\
    --counterparties examples/system_test/crew.json --input '{"topic": "tides"}' --expect draft
"""

from retinue.testing import delegate


def run(payload: dict[str, str]) -> dict[str, str]:
    sources = delegate("researcher", f"research: {payload['topic']}")
    story = delegate("writer", f"write about: {sources}")
    for _ in range(3):
        verdict = delegate("editor", f"check: {story}")
        if verdict == "approved":
            return {"story": story}
        story = delegate("writer", f"revise: {verdict}")
    raise RuntimeError("The editor approved none of three versions.")
