"""Runs that wait: `run`, `signal`, `worker`, and `check` against a database."""

import asyncio
import re
import shutil
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

from retinue.testing.evaluation.sources import unchanged
from retinue.testing.replay.unfinished import replay_unfinished
from tests.support.in_process import again, retinue
from tests.support.processes import Background, until

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"
SYSTEM = """
from pathlib import Path
from retinue import FunctionAgent, FunctionTool, LlmAgent
from retinue.testing import FunctionModel, call

def effect(name: str):
    "Leave a mark."
    with open(Path(__file__).with_name("marks"), "a") as file:
        file.write(name + " ")

def model(request):
    effect("model")
    return call("effect", name="tool")

gated = FunctionTool(effect, requires_approval=True)
clerk = LlmAgent("clerk", model=FunctionModel(model), tools=[gated])

async def track(ctx):
    await ctx.step("book", effect, "book")
    return str(await ctx.wait_for("delivered"))

async def nap(ctx):
    await ctx.sleep(3600)

async def desk(ctx):
    if ctx.message == "approve":
        return await ctx.call(clerk, "Go")
    if ctx.message == "both":
        return await ctx.parallel([nap, track])
    note = await track(ctx)
    await ctx.step("thank", effect, "thank")
    return note

agent = FunctionAgent(desk, name="desk", sub_agents=[clerk])
"""


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "parcel.py").write_text(SYSTEM)
    return tmp_path / "parcel.py"


def run(message, session):
    return retinue("run", "parcel.py", message, "--session", session, "--db", "s.db")


def test_run_says_what_it_waits_for_and_its_commands_go_on(system):
    ran = run("track", "s")
    assert ran.code == 3 and "desk waits for the signal 'delivered'" in ran.err
    assert "waiting" in retinue("sessions", "list", "--db", "s.db").out
    assert "waits for the signal" in retinue("sessions", "show", "s", "--db", "s.db").out
    send, resume = re.findall(r"retinue .*", ran.err)
    assert again(send, "DHL").code == 2
    assert [again(send, '{"by": "DHL"}', "--id", "evt").code for _ in range(2)] == [0, 0]
    assert "other content" in again(send, "1", "--id", "evt").err
    assert "no session 'x'" in retinue("signal", "x", "delivered", "--db", "s.db").err
    assert again(resume).out == "{'by': 'DHL'}\n"
    assert "Without --db" in retinue("run", "parcel.py", "track").err


def test_a_worker_needs_no_temporal_and_waits_for_its_database(system, tmp_path):
    run("track", "s")
    retinue("signal", "s", "delivered", "--db", "s.db")
    command = [sys.executable, "-m", "retinue", "worker", system, "--db", "later/s.db"]
    with Background(command, tmp_path) as worker:
        worker.expect("the worker waits")
        (tmp_path / "soon").mkdir()
        shutil.move("s.db", "soon")
        (tmp_path / "soon").rename("later")
        until(lambda: "session 's': ok" in worker.log)
        assert worker.stop() == 0
    assert Path("marks").read_text() == "book thank "


BOOK = '    await ctx.step("book"'


@pytest.mark.parametrize(
    ("old", "new", "unfit"),
    [
        ('"thank", effect', '"greet", effect', []),
        ('"book", effect', '"order", effect', ["both", "signalled", "track"]),
        ('"delivered"', '"arrived"', ["both", "signalled", "track"]),
        ('"Go"', '"Stop"', ["approve"]),
        (BOOK, f'    await ctx.step("new", effect, "new")\n{BOOK}', ["both", "signalled", "track"]),
        (BOOK, f'    if ctx.patched("p"): await ctx.step("new", effect, "new")\n{BOOK}', []),
        ("    note = ", "    1 / 0\n    note = ", ["signalled", "track"]),
    ],
)
def test_check_lists_the_runs_that_new_code_would_break_and_does_nothing(system, old, new, unfit):
    for message in "track", "signalled", "approve", "both":
        assert run(message, message).code == 3
    retinue("signal", "signalled", "delivered", "--db", "s.db")
    before = Path("marks").read_text(), Path("s.db").read_bytes()
    system.write_text(SYSTEM.replace(old, new))

    checked = retinue("check", system, "--db", "s.db", "--json")

    assert [found["session_id"] for found in checked.json()["runs"]] == unfit
    assert (checked.code, checked.json()["replayed"]) == (1 if unfit else 0, 4)
    assert (Path("marks").read_text(), Path("s.db").read_bytes()) == before


def test_check_warns_of_the_runs_of_another_root(system):
    run("track", "s")
    system.write_text(SYSTEM.replace('name="desk"', 'name="counter"'))
    checked = retinue("check", system, "--db", "s.db")
    assert checked.code == 0 and "1 run of 'desk'" in checked.out
    assert retinue("check", system, "--db", "s.db", "--strict").code == 1
    assert retinue("check", system, "--db", "none.db").code == 2


def test_every_patterns_runs_of_format_1_fit_and_the_file_keeps_its_format(tmp_path):
    db = Path(shutil.copy(SAMPLE / "sessions.sqlite", tmp_path))
    sample = import_module("tests.samples.format-1.agents")
    before, verdicts = db.read_bytes(), Counter()

    async def replay():
        async with unchanged(db) as service:
            for root in sample.PATTERNS.values():
                verdicts.update(
                    [run.verdict async for run in replay_unfinished(root, service, "app")]
                )

    done = sample.done.copy()
    asyncio.run(replay())
    assert verdicts.keys() == {"fits", "foreign"} and verdicts["fits"] > 20
    assert (db.read_bytes(), sample.done) == (before, done)
