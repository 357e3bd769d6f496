"""A debate of three that is killed halfway, and finishes in a new process.

Each reply mentions the next speaker, and the room passes it on.

RETINUE_MODEL=local python examples/pool/debate.py
"""

import asyncio
import multiprocessing
import tempfile
import time
from pathlib import Path

from retinue.pool import AgentPool, AgentTemplate, Room

debater = AgentTemplate(
    id="debater",
    system_prompt=(
        "You are {name}, in a debate. Your position, which you never give up: {position}\n"
        'Start every reply with "@{next}", then give one new argument for your position, '
        "in one sentence."
    ),
)

SIDES = [
    {"name": "Ban", "next": "Allow", "position": "Cars must be banned from city centres."},
    {"name": "Allow", "next": "Toll", "position": "Cars must stay allowed in city centres."},
    {"name": "Toll", "next": "Ban", "position": "Cars must pay a toll in city centres."},
]
HALFWAY = 3  # Lines of the transcript.


async def begin(db: Path | None = None) -> None:
    async with AgentPool([debater], session_service=db) as pool:
        room = Room(pool, id="debate")
        for side in SIDES:
            await pool.create(side["name"], template_id="debater", metadata=side)
            room.join(side["name"], side["name"])
        await room.say("Moderator", "@Ban should city centres ban cars?", relay=4)


def first_process(db: Path) -> None:
    asyncio.run(begin(db))


async def finish(db: Path, lines_before: int) -> None:
    async with AgentPool([debater], session_service=db) as pool:
        await pool.resume_all()
        await pool.wait()
        for number, line in enumerate(Room(pool, id="debate").transcript, 1):
            print(f"{line.sender}: {line.text}\n")
            if number == lines_before:
                print("-- The first process was killed here. --\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "debate.db")
        first = multiprocessing.get_context("spawn").Process(target=first_process, args=[db])
        first.start()
        onlooker = AgentPool([debater], session_service=db)  # It loads no agent, so it runs none.
        room = Room(onlooker, id="debate")
        while first.is_alive() and len(room.transcript) < HALFWAY:
            time.sleep(0.05)
        first.kill()
        first.join()
        lines = len(room.transcript)
        asyncio.run(onlooker.close())
        asyncio.run(finish(db, lines))


if __name__ == "__main__":
    main()
