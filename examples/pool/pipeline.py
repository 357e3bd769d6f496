"""A pipeline of short-lived agents, with a monitor that counts who is at work.

python examples/pool/pipeline.py
"""

import asyncio
from collections import Counter

from retinue.pool import AgentPool, AgentTemplate

templates = [
    AgentTemplate(id="researcher", system_prompt="List three facts about the subject, briefly."),
    AgentTemplate(id="writer", system_prompt="Turn these facts into two lively sentences."),
    AgentTemplate(id="reviewer", system_prompt="Correct any mistakes, and give only the text."),
]


async def pipeline(pool: AgentPool, subject: str) -> str:
    text = subject
    for template in templates:
        agent = await pool.create(f"{template.id}/{subject}", template_id=template.id)
        try:
            text = (await agent.send(text)).text
        finally:
            await pool.destroy(agent.id)
    return text


async def main() -> None:
    async with AgentPool(templates) as pool:
        work = asyncio.gather(pipeline(pool, "tides"), pipeline(pool, "honey"))
        while not work.done():
            await asyncio.wait([work], timeout=5)
            statuses = [await pool.status(id) for id in pool.list()]
            print(dict(Counter(status.state for status in statuses if status)))
        print(*work.result(), sep="\n\n")


if __name__ == "__main__":
    asyncio.run(main())
