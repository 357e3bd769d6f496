"""Code that uses Retinue passes mypy --strict, gets useful types, and has its mistakes found."""

import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from retinue import Event
from tests import typed_sample
from tests.support.command import succeeds

ROOT = Path(__file__).parents[1]


def test_the_examples_a_new_project_and_the_sample_pass_mypy_strict(tmp_path):
    succeeds("new", "shop", cwd=tmp_path)
    # Outside the repository and with no configuration, mypy finds the package as a user's does.
    (tmp_path / "sample.py").write_bytes(Path(typed_sample.__file__).read_bytes())
    files = [*ROOT.glob("examples/**/*.py"), *tmp_path.rglob("*.py")]
    assert {"desk.py", "agent.py", "test_agent.py", "sample.py"} <= {file.name for file in files}

    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", *files]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_sample_runs():
    typed_sample.main()


@pytest.mark.parametrize("event", get_args(Event))
def test_an_events_kind_is_a_literal_by_which_the_union_narrows(event):
    (literal,) = get_args(get_type_hints(event)["kind"])
    assert get_args(literal) == (event.kind,)
