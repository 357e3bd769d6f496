"""PostgreSQL, Temporal, two workers and a server on loopback, until Ctrl-C: make cluster

It is for trying things out, so its data ends with it.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.postgres.server import PROGRAMS, Postgres
from tests.temporal.servers import MISSING, Temporal, environment

INSTALL = {
    "PostgreSQL": "apt-get install postgresql, or brew install postgresql",
    "temporal": "conda install -c conda-forge temporalio-cli, or brew install temporal",
}


def check_programs():
    found = {"PostgreSQL": PROGRAMS, "temporal": shutil.which("temporal")}
    if lacking := [name for name, place in found.items() if not place]:
        sys.exit("\n".join(f"{name} is not on the PATH. Run: {INSTALL[name]}" for name in lacking))
    if MISSING:
        sys.exit(MISSING)


@contextmanager
def retinue(*arguments):
    # In a session of its own, or at Ctrl-C it would wait for a database that has gone.
    command = [sys.executable, "-m", "retinue", *arguments]
    with subprocess.Popen(command, env=environment(), start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run(agents, port, model):
    with ExitStack() as stack:
        db = stack.enter_context(Postgres()).database()
        address = stack.enter_context(Temporal()).address
        shared = [*agents, "--db", db, "--temporal", address]
        print(f"To join this cluster: --db {db} --temporal {address}", flush=True)
        work = ["worker", *shared, "--model", model]
        workers = [stack.enter_context(retinue(*work)) for _ in range(2)]
        print("Workers, either of which you may kill:", *[each.pid for each in workers], flush=True)
        server = stack.enter_context(retinue("serve", *shared, "--port", port))
        while server.poll() is None and any(worker.poll() is None for worker in workers):
            time.sleep(0.2)
        return "The cluster has stopped, since its server or both of its workers ended."


def stop(*_):
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # The clearing up must finish.
        signal.signal(number, signal.SIG_IGN)
    sys.exit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="+", metavar="AGENT")
    parser.add_argument("--port", default="8000")
    given = parser.parse_args()
    check_programs()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, stop)
    sys.exit(run(given.agents, given.port, os.environ.get("RETINUE_MODEL") or "local"))
