"""Code that uses Retinue gets useful types, and mypy and pyright find its mistakes."""

import json
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from retinue import Event
from tests import typed_sample
from tests.support.command import succeeds

ROOT = Path(__file__).parents[1]


@pytest.fixture
def project(tmp_path):
    """A folder outside the repository, from which a checker finds the package as a user's does."""
    for name in "typed_sample.py", "typed_mistakes.py":
        (tmp_path / name).write_bytes((ROOT / "tests" / name).read_bytes())
    return tmp_path


def output_of(checker, *args, cwd):
    done = subprocess.run([sys.executable, "-m", checker, *args], cwd=cwd, capture_output=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def assert_only_the_planted(errors):
    """`errors` maps a file's name and a line's number to what the checker said of that line."""
    lines = (ROOT / "tests" / "typed_mistakes.py").read_text().splitlines()
    planted = {("typed_mistakes.py", n): s for n, s in enumerate(lines, 1) if s.endswith("# wrong")}
    assert {place: errors[place] for place in errors.keys() - planted.keys()} == {}
    assert [planted[place] for place in planted.keys() - errors.keys()] == []


@pytest.mark.slow
def test_mypy_finds_every_planted_mistake_and_none_in_the_examples_or_a_new_project(project):
    succeeds("new", "shop", cwd=project)
    files = [*ROOT.glob("examples/**/*.py"), *project.rglob("*.py")]
    assert {"desk.py", "agent.py", "test_agent.py"} <= {file.name for file in files}

    output = output_of("mypy", "--strict", "--config-file=", "--output=json", *files, cwd=project)
    errors = [e for e in map(json.loads, output.splitlines()) if e["severity"] == "error"]
    assert_only_the_planted({(Path(e["file"]).name, e["line"]): e["message"] for e in errors})


def test_pyright_finds_every_planted_mistake(project):
    # As with mypy, a comparison that cannot hold is reported only by a strict setting.
    (project / "pyrightconfig.json").write_text('{"reportUnnecessaryComparison": true}')
    # With --outputjson, pyright's launcher does not look online for a newer version.
    output = output_of("pyright", "--outputjson", "--pythonpath", sys.executable, cwd=project)
    assert_only_the_planted(
        {
            (Path(e["file"]).name, e["range"]["start"]["line"] + 1): e["message"]
            for e in json.loads(output)["generalDiagnostics"]
        }
    )


def test_the_sample_runs():
    typed_sample.main()


@pytest.mark.parametrize("event", get_args(Event))
def test_an_events_kind_is_a_literal_by_which_the_union_narrows(event):
    (literal,) = get_args(get_type_hints(event)["kind"])
    assert get_args(literal) == (event.kind,)
