"""A customer chats on while a refund awaits its reviewer. The program forks for each job."""

import asyncio
import json
import logging
import os
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path

from retinue import Allow, Answer, FunctionTool, LlmAgent, Retry, Runner
from retinue.testing import FunctionModel, call
from tests.systems.victim import doomed
from tests.systems.world import World


def answer(request):
    last = request.messages[-1].text
    return call("refund", order=7) if last == "Refund me" else f"Read: {last}"


async def serve(db, world):
    """Takes the story from wherever the store has it to its end, and notes what came of it."""

    async def refund(order: int) -> str:
        world.moment("store")
        world.note("paid", order)
        world.moment("store")
        return "Refunded"

    tool = FunctionTool(refund, background=True, requires_approval=True)
    agent = LlmAgent("desk", model=FunctionModel(answer), tools=[tool])
    runner = Runner(agent, session_service=(store := doomed(db, world)))
    service = runner.session_service
    for number, text in enumerate(["Refund me", "Any news?"]):
        await (await runner.enqueue(text, session_id="s", run_id=f"m{number}")).result()
    await runner.wait("s")
    while tasks := await service.list_pending():
        (item,) = tasks[0].pending
        decision = Allow()
        if item.kind == "in_doubt":
            decision = Answer("Refunded") if world.notes("paid") else Retry()
        await runner.resume(tasks[0].id, {item.id: decision})
        await runner.wait("s")
    transcript = [[m.role, m.text] for m in (await runner.wait("s")).messages]
    sessions = [[header.id, header.status] for header in await service.list_sessions()]
    world.note("outcome", [transcript, sessions, world.notes("paid")])
    world.note("moments", world.moments["store"])
    await runner.close()
    await store.close()


def main():
    logging.disable(logging.WARNING)
    import_module("retinue.sessions.sqlite")
    for line in sys.stdin:
        folder, kill_after = json.loads(line)
        if not (child := os.fork()):
            try:
                signal.alarm(120)  # A child that hangs must not outlive the tests.
                world = World(Path(folder, "world.log"))
                if kill_after is not None:
                    world.set_alarm(
                        "store", kill_after, lambda: signal.raise_signal(signal.SIGKILL)
                    )
                asyncio.run(serve(str(Path(folder, "sessions.db")), world))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
