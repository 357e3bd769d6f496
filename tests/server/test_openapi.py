"""schemathesis, driven by the OpenAPI document, finds no 5xx and no answer that departs from it."""

import os
import re
import subprocess
import sys

import pytest

from retinue.server import create_app
from tests.server.api_agents import agent
from tests.server.harness import Served, send

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,"
CHECKS += "response_schema_conformance,negative_data_rejection"
# Ids at random would nearly all be 404, so most requests go to sessions in each state.
CONFIG = """
[dictionaries.sessions]
values = ["done", "paused", "failed", "fresh"]
[parameters]
"path.session_id" = { dictionary = "sessions", probability = 0.7 }
"""


def fuzz(tmp_path, *options):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Served(create_app(agent, session_service=tmp_path / "s.db")) as server:
        for session, message in ("done", "hi"), ("paused", "ask q"), ("failed", "fail"):
            send(server, message, session)
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{server.url}/api/openapi.json",
        ]
        command += ["--checks", CHECKS, "--generation-database", "none", "--no-color", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"Tested: 17\b", done.stdout), done.stdout
    print(done.stdout)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    pytest.importorskip("schemathesis")
    monkeypatch.chdir(tmp_path)


def test_a_short_seeded_run(tmp_path):
    fuzz(tmp_path, "--seed", "1", "--max-examples", "10", "--phases", "fuzzing")


@pytest.mark.slow
def test_every_phase(tmp_path):
    whole = os.environ.get("RETINUE_TEST_WHOLE")
    fuzz(
        tmp_path, *(["--max-examples", "200"] if whole else ["--seed", "2", "--max-examples", "20"])
    )
