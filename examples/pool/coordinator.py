"""A coordinator shares work among a researcher, a coder and a reviewer, and is watched meanwhile.

python examples/pool/coordinator.py "Write primes.py, which prints the primes below 50"
"""

import asyncio
import sys

from retinue import Allow, Deny
from retinue.events import ToolExecuted
from retinue.pool import AgentPool, AgentTemplate, Permission, Subagents

READ = ["fs_read", "fs_glob", "fs_grep"]

templates = [
    AgentTemplate(
        id="coordinator",
        system_prompt="Split the job into tasks, give each to the right agent, and then report.",
        tools=["task_run"],
        subagents=Subagents(
            depth=1,
            templates=["researcher", "coder", "reviewer"],
            permission=Permission(mode="approval"),
        ),
    ),
    AgentTemplate(id="researcher", when_to_use="To learn what the files say", tools=READ),
    AgentTemplate(id="coder", when_to_use="To write code", tools=[*READ, "fs_write", "fs_edit"]),
    AgentTemplate(id="reviewer", when_to_use="To check code that was written", tools=READ),
]


def report(event: ToolExecuted) -> None:
    print(f"{' > '.join(event.path)} used {event.tool}")


async def main(job: str) -> None:
    async with AgentPool(templates, workspace="work") as pool:
        coordinator = await pool.create("coordinator-1", template_id="coordinator")
        coordinator.on("tool_executed", report)
        result = await coordinator.send(job)
        while result.pending:
            item = result.pending[0]
            answer = await asyncio.to_thread(input, f"{item.prompt} {item.arguments!r} [y/N] ")
            result = await coordinator.decide(item.id, Allow() if answer == "y" else Deny())
        print(result.text)


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "Write hello.py, which greets the world."))
