"""A throwaway PostgreSQL on loopback, from the programs on the PATH or in Debian's directory.

with Postgres() as server:  # Skip the test first if MISSING.
    url = server.database()
"""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from signal import SIGINT

from tests.support.processes import free_port

PASSWORD = "s3cret-Pw"


def _programs() -> Path | None:
    debian = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[4])
    )
    initdb = shutil.which("initdb") or (debian[-1] if debian else None)
    return Path(initdb).resolve().parent if initdb else None


def _missing() -> str | None:
    if os.name != "posix":
        return "It needs a POSIX system to start PostgreSQL."
    if not find_spec("psycopg"):
        return "It needs the postgres extra."
    return None if PROGRAMS else "It needs PostgreSQL's programs: apt-get install postgresql."


PROGRAMS = _programs()
MISSING = _missing()  # Why a test that needs a server must skip, or None.


class Postgres:
    """Each of `settings` is one of the server's. It syncs nothing to disk, unless `fsync="on"`."""

    def __init__(self, **settings: object) -> None:
        self.settings = {
            "fsync": "off",
            "max_connections": 200,
            "shared_buffers": "32MB",
        } | settings
        self.process: subprocess.Popen | None = None
        self._names = count()

    def __enter__(self) -> "Postgres":
        # Not under pytest's folder, which the user that root hands the server to cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="retinue-postgres-"))
        try:
            self._initialise()
            for tries_left in 2, 1, 0:  # Another process may take the port first.
                self.port = free_port()
                with suppress(*[ChildProcessError] * bool(tries_left)):
                    self.start()
                    break
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def url(self, name: str = "postgres", *, port: int | None = None) -> str:
        return f"postgresql://retinue:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def database(self, options: str = "") -> str:
        """The URL of a new, empty database. `options` are those of CREATE DATABASE."""
        name = f"test{next(self._names)}"
        sql(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self) -> None:
        """Returns once it takes connections."""
        import psycopg

        settings = {"listen_addresses": "127.0.0.1", "port": self.port, **self.settings}
        settings["unix_socket_directories"] = ""
        command = [PROGRAMS / "postgres", "-D", "data"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self.as_owner())
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                # By its folder, since another test's server may have taken the port.
                if self.folder.name in sql(self.url(), "SHOW data_directory")[0][0]:
                    return
            time.sleep(0.02)
        raise ChildProcessError(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()}")

    def stop(self, *, crash: bool = False) -> None:
        """With `crash` it writes nothing more, and has to recover when it starts."""
        from signal import SIGQUIT

        if self.process is not None:
            self.process.send_signal(SIGQUIT if crash else SIGINT)
            self.process.wait(120)
            self.process = None

    def restart(self, *, crash: bool = False) -> None:
        self.stop(crash=crash)
        self.start()

    def _initialise(self) -> None:
        (self.folder / "password").write_text(PASSWORD)
        if user := self.as_owner().get("user"):
            for path in self.folder, self.folder / "password":
                shutil.chown(path, user)
        command = [PROGRAMS / "initdb", "--pgdata=data", "--username=retinue", "--pwfile=password"]
        command += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        done = subprocess.run(command, capture_output=True, text=True, **self.as_owner())
        assert done.returncode == 0, done.stderr

    def as_owner(self) -> dict:
        """PostgreSQL refuses to run as root."""
        import pwd

        if os.geteuid() != 0:
            return {"cwd": self.folder}
        users = {user.pw_name: user for user in pwd.getpwall()}
        user = users.get("postgres") or users["nobody"]
        return {"cwd": self.folder, "user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def sql(url: str, statement: str, *values: object) -> list[tuple]:
    """Run one statement, and give its rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True, connect_timeout=60) as db:
        cursor = db.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else []
