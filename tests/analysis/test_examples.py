"""Recorded once, no example gives `chaos` or `explore` cause for alarm."""

from pathlib import Path

import pytest

from retinue.testing.chaos.faults import KINDS
from tests.support.in_process import retinue
from tests.support.provider import Provider
from tests.test_docs import try_the_first_tool

EXAMPLES = Path(__file__).parents[2] / "examples"
AGENTS = [*sorted(EXAMPLES.glob("*.py")), EXAMPLES / "support_desk/desk.py"]


@pytest.mark.parametrize("path", AGENTS, ids=lambda path: path.stem)
def test_an_agent(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--orchestrator", path, "--input", "Hello", "--approve"]
    with Provider(try_the_first_tool) as provider, monkeypatch.context() as patch:
        for name, value in provider.env.items():
            patch.setenv(name, value)
        ran = retinue("explore", *flags, "--record", "run.jsonl", "--live-tools", "--patience", 60)
    assert ran.code == 0, ran.out + ran.err
    assert ran.out.endswith("which is all -> HEALTHY\n")

    # An outage is a crash that keeps the globals, and no example changes one.
    kinds = [f"--fault={kind}" for kind in KINDS if kind != "outage"]
    ran = retinue("chaos", *flags, *kinds, "--recording", "run.jsonl")
    assert ran.code == 0, ran.out + ran.err
    assert "survived" in ran.out


@pytest.mark.parametrize("command", ["chaos", "explore"])
def test_the_plain_function(command):
    folder = EXAMPLES / "system_test"
    ran = retinue(
        *(command, "--orchestrator", f"{folder}/newsroom.py:run", "--expect", "draft"),
        *("--counterparties", folder / "crew.json", "--input", '{"topic": "tides"}'),
    )
    assert ran.code == 0, ran.out + ran.err
