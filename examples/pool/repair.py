"""A lead has two teammates repair a small repository in the background, and hears from each.

python examples/pool/repair.py

The model `local` starts both tasks, but is too small to be trusted with the edits. So read the
files, which are printed at the end, and not what the agents say of them.
"""

import asyncio
import tempfile
from pathlib import Path

from retinue import AgentTool, Limits, LlmAgent, Runner, Workspace

FILES = {
    "prices.py": "def total(price, count):\n    return price + count\n",
    "names.py": "def shout(name):\n    return name.lower()\n",
}
GOALS = {
    "prices": "total must return the price times the count.",
    "names": "shout must return the name in upper case.",
}
REPORT = "There are two bugs. " + " ".join(f"In {m}.py, {goal}" for m, goal in GOALS.items())


def team(workspace: Workspace) -> LlmAgent:
    teammates = [
        LlmAgent(
            name=f"{module}_fixer",
            description=f"Repairs {module}.py",
            instruction=(
                f"In {module}.py, {goal} Read it with fs_read. Then call fs_write once, with the "
                "same path and the whole repaired file. Then say in one sentence what you changed."
            ),
            tools=workspace.tools("fs_read", "fs_write"),
        )
        for module, goal in GOALS.items()
    ]
    return LlmAgent(
        name="lead",
        instruction=(
            "You cannot edit files. For a new bug report, call prices_fixer and names_fixer, each "
            "with its own bug, and then say only that they have begun. When a background task's "
            "result comes, sum up that result in one sentence."
        ),
        tools=[AgentTool(teammate, background=True) for teammate in teammates],
    )


async def main(folder: Path) -> None:
    for name, text in FILES.items():
        await asyncio.to_thread((folder / name).write_text, text)
    async with Runner(team(Workspace(folder)), limits=Limits(model_calls=20)) as runner:
        started = await runner.run(REPORT)
        print(f"lead, at once: {started.text}\n")
        finished = await runner.wait(started.session_id)
    for message in finished.messages[len(started.messages) :]:
        print(f"{message.agent or 'inbox'}: {message.text}\n")
    for name in FILES:
        print(await asyncio.to_thread((folder / name).read_text))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
