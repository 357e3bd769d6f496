"""The crash matrix for a background task with an approval, across its session and its parent's."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tests.systems.scale import WHOLE
from tests.systems.world import World

SAMPLE = 4  # Crash points, unless the matrix is run whole.


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork and SIGKILL.")
def test_a_killed_task_pays_once_and_reports_once(tmp_path, record_property):
    command = [sys.executable, "-W", "error", "-m", "tests.systems.refund_desk"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as parent:

        def serve(folder, kill_after=None):
            folder.mkdir(exist_ok=True)
            print(json.dumps([str(folder), kill_after]), file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        assert serve(tmp_path) == 0
        calm = World(tmp_path / "world.log")
        ((transcript, sessions, paid),) = calm.notes("outcome")
        assert transcript[-2] == [
            "user",
            "[Background task s~task-1-0.1] refund finished: Refunded",
        ]
        assert (sessions, paid) == ([["s", "ok"], ["s~task-1-0.1", "ok"]], [7])

        moments, crashes = range(calm.notes("moments")[0]), 0
        for moment in moments if WHOLE else Random(0).sample(moments, SAMPLE):
            if code := serve(folder := tmp_path / str(moment), moment):
                assert code == -signal.SIGKILL, f"It failed before moment {moment}."
                assert serve(folder) == 0, f"It could not go on from moment {moment}."
                crashes += 1
            outcome = World(folder / "world.log").notes("outcome")
            assert outcome == calm.notes("outcome"), f"It was killed at moment {moment}."
    assert crashes
    record_property("crash points on SQLite", crashes)
