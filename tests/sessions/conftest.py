import json
import subprocess
import sys
from pathlib import Path

import pytest

from retinue import SessionService
from retinue.sessions import MemoryStore
from retinue.sessions.sqlite import SqliteStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "desk.db"


@pytest.fixture(params=["memory", "sqlite"])
def open_store(request, path):
    """Opens a store over the same data each time."""
    memory = MemoryStore()
    return lambda: memory if request.param == "memory" else SqliteStore(path)


@pytest.fixture
async def service(open_store):
    service = SessionService(open_store())
    yield service
    await service.close()


@pytest.fixture
async def stored(path):
    """A service on the SQLite file alone."""
    service = SessionService(path)
    yield service
    await service.close()


class Child(subprocess.Popen):
    """A process that runs one function of `children.py`, and talks in lines of JSON."""

    def hear(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return json.loads(line)

    def go(self):
        print(file=self.stdin, flush=True)

    def last_word(self):
        word = self.hear()
        assert (self.wait(60), self.stderr.read()) == (0, "")
        return word


@pytest.fixture
def spawn():
    children = []

    def spawn(*args):
        command = [sys.executable, "-W", "error", "-m", "tests.sessions.children", *map(str, args)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        children.append(Child(command, cwd=Path(__file__).parents[2], text=True, **pipes))
        return children[-1]

    yield spawn
    for child in children:
        child.kill()
        child.communicate()
