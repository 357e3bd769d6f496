"""What the tests run in other processes: python -m tests.sessions.children NAME ARGS..."""

import asyncio
import itertools
import json
import os
import signal
import sys
import warnings

from retinue import Allow, FunctionAgent, RetinueError, Runner
from retinue.sessions import leases
from retinue.sessions.upgrade import Backfill
from tests.sessions.agents import counter, desk
from tests.sessions.tally import TURNS, work


def say(word):
    print(json.dumps(word), flush=True)


def wait_for_go():
    say("ready")
    sys.stdin.readline()


def outcome(work):
    try:
        return work().text
    except RetinueError as error:
        return f"{type(error).__name__}: {error}"


def write_to(ledger):
    def write(entry):
        with open(ledger, "a") as file:
            print(entry, file=file)

    return write


def count(path, times):
    runner = Runner(counter, session_service=path)
    wait_for_go()
    return [int(runner.run_sync("Add", session_id="s").text) for _ in range(int(times))]


def approve(path, ledger, pending_id):
    runner = Runner(desk(write_to(ledger)), session_service=path)
    wait_for_go()
    return outcome(lambda: runner.resume_sync("s", {pending_id: Allow()}))


def hold(path, ledger, how="blocking"):
    """Stays in a step until told to go on, then makes a payment."""
    leases.RENEW = 0.1

    async def wait():
        if how == "blocking":
            wait_for_go()
        else:
            say("ready")
            await asyncio.Event().wait()

    async def holder(ctx):
        await ctx.step("wait", wait)
        await ctx.step("pay", write_to(ledger), "holder")
        return "held"

    runner = Runner(FunctionAgent(holder), session_service=path)
    return outcome(lambda: runner.run_sync("Hold", session_id="s"))


def fill_the_disk(path):
    """A limit on the size of files fails writes as a full disk does."""
    import resource

    usual, done = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def work(number):
        done.append(number)
        if done == [0, 1, 2]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(f"{path}-wal"), usual[1]))

    async def worker(ctx):
        for number in range(5):
            await ctx.step("work", work, number, idempotent=True)
        return "finished"

    runner = Runner(FunctionAgent(worker), session_service=path)
    first = outcome(lambda: runner.run_sync("Work", session_id="s"))
    status = asyncio.run(runner.session_service.get_session(session_id="s")).status
    again = outcome(lambda: runner.resume_sync("s"))
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    return [first, status, again, outcome(lambda: runner.resume_sync("s")), done]


def as_a_plain_user(path):
    runner = Runner(counter, session_service=path)
    Runner(counter).run_sync("Import what a run needs, while that is allowed")
    if os.getuid() == 0:  # Permissions do not bind root.
        os.setuid(65534)
    return outcome(lambda: runner.run_sync("Add", session_id="s"))


def upgrade(path, fatal):
    """Is killed in the upgrade, as it comes to the session with that number."""
    read, numbers = Backfill.read, itertools.count(1)

    def read_or_die(*args):
        if next(numbers) == int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)
        return read(*args)

    Backfill.read = read_or_die
    Runner(counter, session_service=path).run_sync("Add")


def fork(path):
    """The child goes on with the parent's runner, before and after the parent closes it."""
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    runner = Runner(counter, session_service=path)
    runner.run_sync("Parent", session_id="s")
    child_ran, parent_closed = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            runner.run_sync("Child", session_id="s")
            os.write(child_ran[1], b".")
            os.read(parent_closed[0], 1)
            runner.run_sync("Child", session_id="s")
        finally:
            os._exit(0)
    os.close(child_ran[1])
    os.read(child_ran[0], 1)
    runner.run_sync("Parent", session_id="s")
    asyncio.run(runner.close())
    os.write(parent_closed[1], b".")
    os.waitpid(pid, 0)
    return Runner(counter, session_service=path).run_sync("Parent", session_id="s").text


def tally(store, name):
    asyncio.run(work(store, name, say))
    return TURNS


if __name__ == "__main__":
    say(globals()[sys.argv[1]](*sys.argv[2:]))
