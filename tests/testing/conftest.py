import json
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.in_process import retinue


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
def multiagent(folder):
    """`retinue multiagent run`, in this process."""
    return partial(retinue, "multiagent", "run")
