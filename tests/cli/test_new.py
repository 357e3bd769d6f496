"""`retinue new` writes a project that works, and overwrites nothing."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from retinue.cli.commands.new import TEMPLATE
from tests.support.command import advised, fails, retinue, succeeds
from tests.support.provider import call


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def test_the_project_passes_its_tests_and_the_check():
    told = succeeds("new", "work/mon café")
    (folder,) = shlex.split(re.search("cd (.*)", told)[1])
    assert contents(folder) == {name[:-3]: data for name, data in contents(TEMPLATE).items()}
    assert succeeds("check", "--strict", folder) == "No mistakes found in desk.\n"
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "retinue.testing.plugin"}
    command = [sys.executable, "-P", "-m", "pytest", "-W", "error"]
    done = subprocess.run(command, cwd=folder, env=os.environ | plugins, capture_output=True)
    assert done.returncode == 0 and b"3 passed" in done.stdout, done.stdout


def test_the_readmes_run_pauses_for_the_refund(provider, monkeypatch):
    provider.script = [
        call("transfer_to_agent", agent_name="refunds"),
        call("refund", number=7),
        "It is paid.",
    ]
    assert json.loads(succeeds("new", "shop", "--json"))["folder"] == "shop"
    monkeypatch.chdir("shop")
    shutil.copy(".env.example", ".env")
    readme = Path("README.md").read_text()
    paused = retinue(*shlex.split(re.search("^retinue (run .*)", readme, re.MULTILINE)[1]))
    assert paused.returncode == 3, paused.stderr
    assert succeeds(*advised(paused.stderr, "To allow it")) == "It is paid.\n"
    assert provider.requests[-1]["messages"][-1]["content"] == "Paid 32 euros back."


def test_other_files_may_be_there(folder):
    before = contents(folder)
    succeeds("new", ".")
    assert contents(folder).items() > before.items()


@pytest.mark.parametrize("taken", ["shop", "shop/README.md", "shop/tests"])
def test_nothing_is_written_if_anything_is_in_the_way(folder, taken):
    Path(taken).parent.mkdir(exist_ok=True)
    Path(taken).write_text("Mine")
    before = contents(folder)
    assert f"would replace {str(Path(taken))!r}, so nothing" in fails(2, "new", "shop")
    assert contents(folder) == before


def test_a_link_that_leads_nowhere_is_in_the_way():
    Path("agent.py").symlink_to("elsewhere.py")
    assert "'agent.py'" in fails(2, "new", ".")
    assert not Path("elsewhere.py").exists()


def test_a_failure_leaves_nothing_behind():
    resource = pytest.importorskip("resource")

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    assert "Free some space" in fails(1, "new", "work/shop", preexec_fn=small_disk, env=env)
    assert not Path("work").exists()
