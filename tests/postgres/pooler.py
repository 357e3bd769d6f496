"""A throwaway PgBouncer on loopback, in front of the test's server."""

import os
import shutil
import subprocess
import time
from contextlib import suppress

from tests.postgres.server import PASSWORD, sql
from tests.support.processes import free_port

PROGRAM = shutil.which("pgbouncer", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
NO_POOLER = None if PROGRAM else "It needs PgBouncer: apt-get install pgbouncer."


class PgBouncer:
    """Each of `settings` is one of PgBouncer's."""

    def __init__(self, server, **settings):
        self.server, self.port = server, free_port()
        self.settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "plain",
            "auth_file": "users",
        } | settings

    def __enter__(self):
        (self.server.folder / "users").write_text(f'"retinue" "{PASSWORD}"\n')
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self.settings.items()]
        (self.server.folder / f"{self.port}.ini").write_text("\n".join(lines))
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def before(self, url):
        """The server's `url`, by way of this pooler."""
        return url.replace(f":{self.server.port}/", f":{self.port}/")

    def start(self):
        import psycopg

        path = self.server.folder / f"{self.port}.log"
        with open(path, "ab") as log:
            command, owner = [PROGRAM, f"{self.port}.ini"], self.server.as_owner()
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **owner)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                sql(self.server.url(port=self.port), "SELECT 1")
                return
            time.sleep(0.02)
        self.kill()
        raise ChildProcessError(f"PgBouncer did not start:\n{path.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()
