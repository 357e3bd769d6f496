"""The benchmarks run, at a tiny size, and their checks can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("resource", reason="The benchmarks need a POSIX system.")

from benchmarks.interfaces import __main__ as interfaces
from benchmarks.interfaces import reads, systems, turns
from benchmarks.peers.player import play
from benchmarks.peers.provider import Provider
from benchmarks.peers.script import Script

pytestmark = pytest.mark.slow


def call(name, **arguments):
    return {"id": "same", "function": {"name": name, "arguments": json.dumps(arguments)}}


MESSAGES = [
    {"role": "system", "content": "Answer as {the desk}."},
    {"role": "user", "content": [{"type": "text", "text": "Où sont 7 et 8 ?"}]},
    {"role": "assistant", "content": "Wait.", "tool_calls": [call("get", n=7), call("get", n="8")]},
    {"role": "tool", "content": "In Oslo"},
    {"role": "tool", "content": ""},
    {"role": "assistant", "content": None, "tool_calls": [call("pay", n=8), call("pay", m=[1])]},
    {"role": "tool", "content": "Paid"},
    {"role": "tool", "content": "Paid too"},
    {"role": "assistant", "content": "One is in Oslo."},
    {"role": "user", "content": "Nobody answers this."},
]


def rows_of(benchmark, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", "--rounds=1", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line.split(" | ")[0][2:] for line in done.stdout.splitlines() if line.startswith("|")]


def test_the_table_has_every_row():
    wanted = {name for each in (turns, reads, systems) for g in each.GROUPS for name in g.rows}
    assert wanted < {*rows_of("interfaces", "--tiny", "--store=sqlite")}


def test_the_verdict_names_each_row_that_misses(capsys):
    plain, streamed = {"SQLite": [2, 2, 3]}, {"SQLite": [4, 5, 10]}
    interfaces.judge({"Turn, HTTP": plain, "Turn, AG-UI": streamed, "Fork": {"SQLite": [1, 13]}})
    verdicts = [line.split(" | ")[-1] for line in capsys.readouterr().out.splitlines()[3:]]
    assert verdicts == ["no: Turn, AG-UI (SQLite) 2.5 |", "no: Turn, AG-UI (SQLite) 3.3 |", "yes |"]


def test_retinue_and_the_floor_play_a_file_of_conversations(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": MESSAGES}) + "\r\n\r\n", "utf-16")
    rows = rows_of("peers", path, "--pace=0", "--beside", "floor")
    assert rows[2:] == ["No framework", "Retinue"]


async def test_an_entry_that_skips_work_is_caught():
    script = Script([MESSAGES])

    async def without_tools(session, text):
        yield "Wait.One is in Oslo."

    with pytest.raises(RuntimeError, match="did not make"):
        await play(without_tools, script.conversations, "s")
    forgetful = [MESSAGES[0], {"role": "user", "content": "0. Something else"}]
    with pytest.raises(ValueError, match="in place of"):
        Provider(script, 0).answer_to({"messages": forgetful})
