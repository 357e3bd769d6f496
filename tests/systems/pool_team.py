"""Teams of pooled agents, and a process that forks a child to be killed for each job."""

import asyncio
import json
import logging
import os
import signal
import sys
import traceback
from pathlib import Path

from retinue import Allow, FunctionTool, Retry
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.sessions import sqlite  # noqa: F401  So that no child has to import it.
from retinue.testing import FunctionModel, call
from tests.systems.victim import doomed
from tests.systems.world import World

NAMES = "ann", "bob", "cy"


def debate(request):
    """Each answers the next, and Bob pays first. A reply shows how much its speaker has heard."""
    name, heard = request.instruction, [m for m in request.messages if m.role == "user"]
    if name == "bob" and len(heard) == 1 and request.messages[-1].role == "user":
        return call("pay")
    return f"@{NAMES[(NAMES.index(name) + 1) % 3]} after {len(heard)} messages"


def correspond(request):
    """Ann writes to Bob, who pays and writes back. She then writes to Cy."""
    name, last = request.instruction, request.messages[-1]
    if last.role == "user" and name == "ann":
        return call("send_message", to="cy" if "from:" in last.text else "bob", message="Over")
    if last.role == "user" and name == "bob":
        return call("pay")
    return call("send_message", to="ann", message="Paid") if last.text == "Receipt" else "Done"


def new_pool(kind, store, world):
    def pay(tool_context):
        if tool_context.idempotency_key not in world.notes("paid"):
            world.note("paid", tool_context.idempotency_key)
        return "Receipt"

    tools = ["send_message", FunctionTool(pay, requires_approval=True)]
    template = AgentTemplate(id="member", system_prompt="{name}", tools=tools)
    model = FunctionModel(correspond if kind == "send_message" else debate)
    return AgentPool([template], session_service=store, model=model)


async def finish(kind, pool):
    """Take the team as far as it goes, from wherever the last process left it."""
    await pool.resume_all()
    room = Room(pool, id="debate")
    for name in NAMES:
        if pool.get(name) is None:
            await pool.create(name, template_id="member", metadata={"name": name})
        room.join(name, name)
    if kind == "send_message":
        await pool.get("ann").runner.enqueue("Begin", session_id="ann", run_id="first")
    elif not room.transcript:
        await room.say("chair", "@ann @cy begin", relay=4)
    while True:
        await pool.wait()
        asked = [(id, item) for id in NAMES for item in (await pool.status(id)).pending]
        if not asked:
            return
        id, item = asked[0]
        await pool.get(id).decide(item.id, Allow() if item.kind == "approval" else Retry())


async def work(kind, db, log, kill_after):
    world = World(Path(log))
    if kill_after is not None:
        world.set_alarm("store", kill_after, lambda: os.kill(os.getpid(), signal.SIGKILL))
    store = doomed(db, world)
    async with new_pool(kind, store, world) as pool:
        await finish(kind, pool)
    world.note("moments", world.moments.get("store", 0))
    await store.close()


def main():
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                signal.alarm(60)  # A child that hangs must not outlive the tests.
                asyncio.run(work(*json.loads(line)))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
