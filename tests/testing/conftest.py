import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from retinue.cli.app import app
from retinue.cli.render import output
from tests.support.provider import Provider


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    for name, module in list(sys.modules.items()):
        place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
        if str(place).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(folder):
    def write(name, content):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write


@pytest.fixture
def multiagent(folder, monkeypatch, capsys):
    """`retinue multiagent run`, in this process."""

    def run(*args):
        monkeypatch.setattr(output, "stdout", sys.stdout)
        monkeypatch.setattr(output, "reserve", lambda: None)
        with pytest.raises(SystemExit) as ended:
            app(["multiagent", "run", *args], prog_name="retinue")
        return Ran(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def provider(monkeypatch):
    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
    assert not provider.refused
