"""The command line, called in this process."""

import io
import json
import os
import shlex
import sys
from contextlib import redirect_stderr
from typing import NamedTuple

import pytest

from retinue.cli.app import app
from retinue.cli.render import output


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def retinue(*args):
    out, err, loaded = io.StringIO(), io.StringIO(), set(sys.modules)
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(err):
        patch.setattr(output, "stdout", out)
        patch.setattr(output, "reserve", lambda: None)
        patch.setattr(sys, "path", sys.path.copy())
        with pytest.raises(SystemExit) as ended:
            app([str(arg) for arg in args], prog_name="retinue")
    for name in set(sys.modules) - loaded:  # A system's globals end with its command's process.
        file = getattr(sys.modules[name], "__file__", None) or ""
        if name.startswith("tests.") or f"{os.sep}pytest-of-" in file:  # Or under `tmp_path`.
            del sys.modules[name]
    return Ran(ended.value.code, out.getvalue(), err.getvalue())


def again(printed, *more):
    """Run a command that another printed, as a shell would read it."""
    program, *args = shlex.split(printed)
    assert program == "retinue"
    return retinue(*args, *more)
