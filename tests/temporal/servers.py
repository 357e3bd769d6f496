"""A throwaway Temporal on loopback, and workers as processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from tests.postgres import server as postgres

AGENTS = Path(__file__).with_name("agents.py")
STARTING = 120  # Seconds, on a machine that is very busy.


def _missing() -> str | None:
    if not find_spec("temporalio"):
        return "It needs the temporal extra."
    if not shutil.which("temporal"):
        return "It needs `temporal`: conda-forge's temporalio-cli, or `brew install temporal`."
    return postgres.MISSING


MISSING = _missing()  # Why a test that needs a cluster must skip, or None.


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environment() -> dict[str, str]:
    """This process's, without a developer's own settings for Temporal."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    return kept | {"TEMPORAL_CONFIG_FILE": os.devnull, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}


class Temporal:
    """The development server, with the namespaces "default" and "other".

    It keeps its data in memory, unless it is `durable`.
    """

    def __init__(self, *, durable: bool = False) -> None:
        self.durable = durable
        self.process: subprocess.Popen | None = None

    def __enter__(self) -> "Temporal":
        self.folder = Path(tempfile.mkdtemp(prefix="retinue-temporal-"))
        try:
            self.port = free_port()
            self.address = f"127.0.0.1:{self.port}"
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> None:
        command = ["temporal", "server", "start-dev", "--headless", "--namespace", "other"]
        command += ["--ip", "127.0.0.1", "--port", str(self.port)]
        command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
        if self.durable:  # Against the death of the process, which needs no sync to disk.
            command += ["--db-filename", str(self.folder / "temporal.db")]
            command += ["--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=off"]
        log = self.folder / "log"
        for _ in range(3):  # Another process may take one of its inner ports first.
            self.process = spawn(command, log)
            if says(self.process, log, "Metrics:"):
                return
            self.kill()
        raise ChildProcessError(f"Temporal did not start:\n{log.read_text()}")

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def restart(self) -> None:
        self.kill()
        self.start()


class Command:
    """A `retinue` command that goes on in the background, and writes to `log`."""

    def __init__(self, log: Path, *arguments: object) -> None:
        self.log = log
        self.process = spawn([sys.executable, "-m", "retinue", *map(str, arguments)], log)
        self.pid = self.process.pid

    def wait_for(self, text: str) -> "Command":
        assert says(self.process, self.log, text), self.log.read_text()
        return self

    def terminate(self) -> int:
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(STARTING)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Cluster:
    """The workers and servers of one database and task queue. Leaving the block kills them."""

    def __init__(self, folder: Path, db: str, address: str, task_queue: str = "retinue") -> None:
        self.folder, self.db, self.address, self.task_queue = folder, db, address, task_queue
        self.flags = ["--db", db, "--temporal", address, "--task-queue", task_queue]
        self.commands: list[Command] = []

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for command in self.commands:
            command.kill()

    def start(self, *arguments: object) -> Command:
        log = self.folder / f"{arguments[0]}-{len(self.commands)}.log"
        self.commands.append(Command(log, *arguments, *self.flags))
        return self.commands[-1]

    def worker(self, *names: str, flags: tuple = ()) -> Command:
        """One that has the agents with these `names` in agents.py, once it takes runs."""
        agents = [f"{AGENTS}:{name}" for name in names]
        return self.start("worker", *agents, *flags).wait_for("Taking runs")

    def client(self, agent, **options):
        from retinue.temporal import TemporalRunner

        ours = {"temporal": self.address, "session_service": self.db, "task_queue": self.task_queue}
        return TemporalRunner(agent, **ours | options)


def spawn(command: list[str], log: Path) -> subprocess.Popen:
    with open(log, "wb") as file:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment()
        )


def says(process: subprocess.Popen, log: Path, text: str) -> bool:
    """Wait for `text` in the process's log, or for its end."""
    deadline = time.monotonic() + STARTING
    while process.poll() is None and time.monotonic() < deadline:
        if text in log.read_text():
            break
        time.sleep(0.02)
    return text in log.read_text()
