"""The gate of `make coverage` judges each package alone, and branches apart from lines."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("kernel", "short"),
    [
        ((950, 950), None),
        ((949, 1000), "the branches of src/retinue/kernel."),
        ((1000, 949), "the lines of src/retinue/kernel."),
        (None, "the branches of src/retinue/kernel, the lines of src/retinue/kernel."),
    ],
    ids=["enough", "branches", "lines", "not measured"],
)
def test_one_package_that_is_short_fails_it(tmp_path, kernel, short):
    def file(branches, lines):
        counts = {"num_branches": 1000, "num_statements": 1000}
        return {"summary": counts | {"covered_branches": branches, "covered_lines": lines}}

    covered = {"agents": (1000, 1000), "sessions": (1000, 1000), "kernel": kernel}
    files = {f"src/retinue/{name}/a.py": file(*had) for name, had in covered.items() if had}
    (tmp_path / "build/coverage").mkdir(parents=True)
    (tmp_path / "build/coverage/report.json").write_text(json.dumps({"files": files}))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    command = [sys.executable, ROOT / "tests/coverage_gate.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == bool(short), done.stderr
    assert f"Under 95% covered: {short}" in done.stderr if short else not done.stderr
