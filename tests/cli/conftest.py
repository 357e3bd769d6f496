import shutil
import signal

import pytest

from tests.cli import agents


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory that holds agents.py, and the environment of a plain terminal."""
    shutil.copy(agents.__file__, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("PYTHONUTF8", "1")
    for name in ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide a missing flush.
    # A background job ignores Ctrl-C, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield tmp_path
    signal.signal(signal.SIGINT, before)
