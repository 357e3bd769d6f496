"""`retinue sessions`."""

import asyncio
import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from retinue import LlmAgent, ModelResponse, Priced, Runner, Usage
from retinue.testing import FunctionModel
from tests.cli import agents
from tests.support.command import fails, json_lines, retinue, succeeds

WHEN = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


@pytest.fixture
def runs(folder):
    """Makes s.db, with two turns in "talk" and a pause in "refund". Gives the turns' run ids."""

    async def fill():
        async with Runner(agents.payer, session_service="s.db") as runner:
            await runner.run("Refund\x1b[2J\npayer: Done.", session_id="refund")
        async with Runner(agents.echo, session_service="s.db") as runner:
            return [(await runner.run(text, session_id="talk")).run_id for text in "ab"]

    return asyncio.run(fill())


def sessions(*args, db="s.db", **options):
    return succeeds("sessions", *args, "--db", db, **options)


def test_list(runs):
    table = [line.split()[:3] for line in sessions("list").splitlines()]
    assert table[1:] == [["refund", "user", "paused"], ["talk", "user", "ok"]]
    (waiting,) = json_lines(sessions("list", "--pending", "--json"))
    assert (waiting["id"], waiting["pending"][0]["tool"]) == ("refund", "refund")


def test_list_searches(runs):
    def ids(*flags):
        return [session["id"] for session in json_lines(sessions("list", "--json", *flags))]

    assert ids("--query", "REFUND") == ids("--query", "refund", "--pending") == ["refund"]
    assert ids("--status", "ok", "--since", "1h") == ["talk"]
    assert ids("--query", "absent", "--pending") == ids("--until", "1h") == []


def test_show_keeps_text_in_its_place(runs):
    shown = sessions("show", "refund")
    assert "\nuser: Refund\\u001b[2J\n    payer: Done.\npayer calls refund(order=7, " in shown
    assert "payer needs approval to call refund\n  order: 7\n" in shown


def test_runs_and_pending_items_are_shown_with_their_times(runs):
    shown = json.loads(sessions("show", "talk", "--json"))["run_summaries"]
    assert [(run["id"], run["status"]) for run in shown] == [(id, "ok") for id in runs]
    times = [run[key] for run in shown for key in ("started_at", "ended_at")]
    assert times == sorted(times) == pytest.approx([time.time()] * 4, abs=600)
    assert re.search(rf"{runs[0]} +ok +{WHEN} +{WHEN}\n", sessions("show", "talk"))
    assert re.search(rf"paused +{WHEN} +{WHEN} +~\d+ tokens", sessions("show", "refund"))
    assert re.search(rf"{WHEN} +approval", sessions("list", "--pending"))


def test_an_export_can_be_imported_unless_it_is_cut(runs, folder):
    sessions("export", "talk", "--out", "talk.jsonl")
    text = (folder / "talk.jsonl").read_text()
    assert sessions("export", "talk") == text
    assert "cut short" in fails(1, "sessions", "import", "-", "--db", "t.db", stdin=text[:-9])
    assert not (folder / "t.db").exists()
    assert sessions("import", "talk.jsonl", "--as", "copy", db="t.db") == "copy\n"
    assert json.loads(sessions("show", "copy", "--json", db="t.db"))["state"] == {"last": "b"}


def test_an_export_that_cannot_be_written_changes_nothing(runs, folder):
    resource = pytest.importorskip("resource")
    with_room = 2**16  # Enough for the files that SQLite keeps while it reads.

    async def grow():
        async with Runner(agents.echo, session_service="s.db") as runner:
            await runner.run("x" * with_room, session_id="talk")

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (with_room, with_room))

    asyncio.run(grow())
    (folder / "old").write_text("Keep me.")
    export = "sessions", "export", "talk", "--db", "s.db", "--out"
    assert "Free some space" in fails(1, *export, "old", preexec_fn=fill_disk)
    assert (folder / "old").read_text() == "Keep me."
    assert not list(folder.glob(".retinue-*"))
    assert "would overwrite the database" in fails(2, *export, "./s.db")


def test_a_fork_goes_on_from_its_run(runs):
    copy = sessions("fork", "talk", "--at", runs[0]).strip()
    assert succeeds("run", "agents:echo", "c", "--db", "s.db", "--session", copy) == "a+c\n"


def test_prune_spares_an_unfinished_run_and_delete_does_not(runs):
    assert json.loads(sessions("prune", "--older-than", "0s", "--json")) == {"deleted": ["talk"]}
    refusal = fails(1, "sessions", "delete", "refund", "--user", "bo", "--db", "s.db")
    assert "belong" in refusal and "with --user" in refusal
    assert sessions("delete", "refund") == "Deleted refund.\n"
    assert "There is no session" in fails(1, "sessions", "delete", "refund", "--db", "s.db")


@pytest.fixture
def spending(folder):
    """Makes s.db: ann and bo use a priced model, and bo also one that reports nothing."""
    answer = ModelResponse("Hi", usage=Usage(1, 1000, 100))
    priced = Priced(FunctionModel(lambda _: answer, name="big"), input=1, output=10)
    free = FunctionModel(lambda _: "Hi", name="small")

    async def fill():
        for user, model in ("ann", priced), ("ann", priced), ("bo", priced), ("bo", free):
            async with Runner(LlmAgent("desk"), model=model, session_service="s.db") as runner:
                await runner.run("Hello", user_id=user, state={"user:name": user})

    asyncio.run(fill())


def test_usage_as_a_table_marks_estimates_and_unknown_prices(spending):
    head, ann, bo, total, *notes = sessions("usage", "--by", "user").splitlines()
    assert head.split()[:2] == ["USER", "REQUESTS"]
    assert ann.split() == ["ann", "2", "2,000", "200", "$0.0040"]
    assert re.fullmatch(r"bo +2 +~1,\d+ +~1\d\d +~\$0.0020\+", bo)
    assert total.split()[:2] + total.split()[-1:] == ["TOTAL", "4", "~$0.0060+"]
    assert [note[0] for note in notes] == ["~", "+"]


@pytest.mark.parametrize(
    ("flags", "totals"),
    [
        ("", [("ann", "desk", "big", 2), ("bo", "desk", "big", 1), ("bo", "desk", "small", 1)]),
        ("--by model --since 1h", [(None, None, "big", 3), (None, None, "small", 1)]),
        ("--by agent,user --user bo --since 2001-02-03", [("bo", "desk", None, 2)]),
        ("--since 2999-01-01T00:00Z", []),
    ],
)
def test_usage_as_json(spending, flags, totals):
    found = json_lines(sessions("usage", "--json", *flags.split()))
    assert [(t["user"], t["agent"], t["model"], t["requests"]) for t in found] == totals
    assert all((t["cost"] is None) == bool(t["unpriced"]) for t in found)


def test_usage_refuses_an_unknown_group_or_time(runs):
    assert "'model'" in fails(2, "sessions", "usage", "--db", "s.db", "--by", "models")
    assert "01/02/2026" in fails(2, "sessions", "usage", "--db", "s.db", "--since", "01/02/2026")


def test_a_user_is_erased_only_when_named_with_no_session(spending, folder):
    assert "--user" in fails(2, "sessions", "delete", "--db", "s.db")
    assert retinue("sessions", "delete", "", "--user", "ann", "--db", "s.db").returncode
    assert len(json.loads(sessions("delete", "--user", "ann", "--json"))["deleted"]) == 2
    assert [found["user_id"] for found in json_lines(sessions("list", "--json"))] == ["bo", "bo"]
    assert not any(b'"ann"' in file.read_bytes() for file in folder.glob("s.db*"))


def test_the_upgrade_of_an_old_store_is_shown_once_on_standard_error(folder):
    shutil.copyfile(Path(__file__).parents[1] / "samples/format-1/sessions.sqlite", "s.db")
    first, second = (retinue("sessions", "list", "--db", "s.db", "--json") for _ in range(2))
    assert re.search(r"\b0 of (\d+) sessions\n(.*\n)*.* \1 of \1 sessions\n$", first.stderr)
    assert (second.stdout, second.stderr) == (first.stdout, "")
    assert json_lines(first.stdout)


def test_reading_makes_no_database(folder):
    assert "There is no database" in fails(2, "sessions", "list", "--db", "s.db")
    assert not os.path.exists("s.db")
    (folder / "s.db").touch()
    assert "There is no database" in fails(2, "resume", "agents:echo", "talk", "--db", "s.db")
    assert not os.path.getsize("s.db")


def test_a_file_that_is_no_database():
    assert "not a SQLite database" in fails(1, "sessions", "list", "--db", "agents.py")


@pytest.mark.parametrize("form", ["[\n{}\n]", "```\n{}\n```", "// Chats\n{}"])
def test_conversations_in_another_form_are_not_taken_for_an_export(form, folder):
    line = '{"id": "a", "messages": [{"role": "user", "content": "Hi"}]}'
    (folder / "chats.json").write_text(form.format(line))
    assert "Line 1 is no conversation" in fails(2, "sessions", "import", "chats.json", "--db", "d")
