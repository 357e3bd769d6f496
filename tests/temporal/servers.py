"""A throwaway Temporal on loopback, and workers as processes."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tests.postgres import server as postgres
from tests.support.processes import Background, free_port

AGENTS = Path(__file__).with_name("agents.py")


def _missing() -> str | None:
    if not find_spec("temporalio"):
        return "It needs the temporal extra."
    if not shutil.which("temporal"):
        return "It needs `temporal`: conda-forge's temporalio-cli, or `brew install temporal`."
    return postgres.MISSING


MISSING = _missing()  # Why a test that needs a cluster must skip, or None.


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
        self.process: Background | None = None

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
        for _ in range(3):  # Another process may take one of its inner ports first.
            self.process = Background(command, self.folder, env=environment())
            with suppress(AssertionError):
                self.process.expect("Metrics:")
                return
        raise ChildProcessError(f"Temporal did not start:\n{self.process.log}")

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()

    def restart(self) -> None:
        self.kill()
        self.start()

    def wipe(self) -> None:
        self.kill()
        for file in self.folder.glob("temporal.db*"):
            file.unlink()
        self.start()


class Cluster:
    """The workers and servers of one database and task queue. Leaving the block kills them."""

    def __init__(self, folder: Path, db: str, address: str, task_queue: str = "retinue") -> None:
        self.folder, self.db, self.address, self.task_queue = folder, db, address, task_queue
        self.flags = ["--db", db, "--temporal", address, "--task-queue", task_queue]
        self.commands: list[Background] = []

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for command in self.commands:
            command.kill()

    def start(self, *arguments: object) -> Background:
        command = [sys.executable, "-m", "retinue", *arguments, *self.flags]
        self.commands.append(Background(command, self.folder, env=environment()))
        return self.commands[-1]

    def worker(self, *names: str, flags: tuple = ()) -> Background:
        """One that has the agents with these `names` in agents.py, once it takes runs."""
        agents = [f"{AGENTS}:{name}" for name in names]
        worker = self.start("worker", *agents, *flags)
        worker.expect("Taking runs")
        return worker

    def client(self, agent, **options):
        from retinue.temporal import TemporalRunner

        ours = {"temporal": self.address, "session_service": self.db, "task_queue": self.task_queue}
        return TemporalRunner(agent, **ours | options)
