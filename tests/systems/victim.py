"""A process that forks a child for each job that it reads, and prints how the child ended.

It has imported everything and has one thread, so a new process is cheap and safe. A job takes a
session in a store as far as it can, or until the moment at which it is to be killed.
"""

import asyncio
import gc
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from retinue import SessionService
from retinue.sessions import Store
from tests.postgres.server import MISSING
from tests.systems.driver import Driver
from tests.systems.queue_driver import QueueDriver
from tests.systems.remote import HAS_A2A
from tests.systems.trees import grow
from tests.systems.world import World


def doomed(db: str, world: World) -> Store:
    """There is a moment before and a moment after each write."""

    async def between_moments(write, *args):
        world.moment("store")
        result = await write(*args)
        world.moment("store")
        return result

    store = SessionService(db).store
    store.create = partial(between_moments, store.create)
    store.append = partial(between_moments, store.append)
    store.send = partial(between_moments, store.send)
    return store


async def work(agent, db: str, world: World, kill_after: int | None, queued: bool) -> None:
    if kill_after is not None:
        world.set_alarm("store", kill_after, lambda: os.kill(os.getpid(), signal.SIGKILL))
    store = doomed(db, world)
    driver = (QueueDriver if queued else Driver)(agent, world, store)
    await driver.write_off()
    await driver.finish()
    world.note("moments", world.moments.get("store", 0))
    await store.close()


def main() -> None:
    logging.disable(logging.WARNING)  # Branches write the same keys on purpose.
    if HAS_A2A:
        warnings.filterwarnings("ignore", "Legacy A2A tracing", DeprecationWarning)
        import_module("retinue.agents.remote.wire").certificates()
        import_module("retinue.agents.remote.peer")
    import_module("retinue.sessions.sqlite" if MISSING else "retinue.sessions.postgres")
    gc.freeze()  # Or each child's collector would touch, and so copy, every page.
    grown = cache(grow)
    for line in sys.stdin:
        tree, db, log, remote, timing, kill_after, queued = json.loads(line)
        agent = grown(*tree)
        if not (child := os.fork()):
            try:
                signal.alarm(120)  # A child that hangs must not outlive the tests.
                world = World(Path(log), timing=timing, pauses=True, remote=remote)
                asyncio.run(work(agent, db, world, kill_after, queued))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
