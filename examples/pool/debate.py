"""A debate that runs by itself: each reply mentions the opponent, and the room passes it on.

RETINUE_MODEL=local python examples/pool/debate.py
"""

import asyncio

from retinue.pool import AgentPool, AgentTemplate, Room

debater = AgentTemplate(
    id="debater",
    system_prompt=(
        "You are {name}, in a debate. Your position, which you never give up: {position}\n"
        'Start every reply with "@{opponent}", then give one new argument for your position, '
        "in at most two sentences."
    ),
)

SIDES = [
    {"name": "Pro", "opponent": "Con", "position": "Cars must be banned from city centres."},
    {"name": "Con", "opponent": "Pro", "position": "Cars must stay allowed in city centres."},
]


async def main() -> None:
    async with AgentPool([debater]) as pool:
        room = Room(pool)
        for side in SIDES:
            await pool.create(side["name"], template_id="debater", metadata=side)
            room.join(side["name"], side["name"])
        await room.say("Moderator", "@Pro should city centres ban cars?", relay=3)
        for line in room.transcript:
            print(f"{line.sender}: {line.text}\n")


if __name__ == "__main__":
    asyncio.run(main())
