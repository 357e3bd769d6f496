"""`run`, `chat` and `resume` as a script sees them."""

import os
import shlex
import signal

import pytest

from retinue.cli.commands.launch import Launch
from tests.cli.agents import HOSTILE
from tests.support.command import advised, fails, json_lines, retinue, start, succeeds

posix = pytest.mark.skipif(os.name != "posix", reason="It sends signals.")


def test_stdout_has_the_reply_alone_and_each_warning_is_told_once():
    done = retinue("run", "agents.py:noisy", "Hi")
    assert done.stdout == HOSTILE.replace("\r\n", "\n") + "\n"
    told = done.stderr.splitlines()
    assert sorted(line for line in told if "Downloading" not in line) == [
        "Only logged.",
        "Warning: noisy: Mind the gap.",
        "from a child",
        "printed",
    ]
    assert told[-11:] == [f"Downloading: {share}%" for share in range(0, 101, 10)]


def test_json_is_the_events_and_then_the_result():
    done = retinue("run", "agents.py:noisy", "Hi", "--json")
    *events, result = json_lines(done.stdout)
    assert [event["seq"] for event in events] == list(range(len(events)))
    assert [event["text"] for event in events if event["kind"] == "warning"] == ["Mind the gap."]
    assert (result["kind"], result["status"], result["text"]) == ("result", "ok", HOSTILE)
    assert result["warnings"] == ["noisy: Mind the gap."]
    assert "Mind the gap" not in done.stderr
    assert not {"\x1b", "\x9b", "\u202e"} & set(done.stdout)


def test_json_ends_with_the_error():
    done = retinue("run", "agents.py:echo", "fail", "--json")
    error = json_lines(done.stdout)[-1]
    assert done.returncode == 1
    assert (error["kind"], error["type"], error["path"]) == ("error", "KeyError", ["echo"])


def test_a_message_comes_from_stdin_or_a_file(folder):
    assert succeeds("run", "agents:echo", stdin="One\nTwo\n") == "One\nTwo\n"
    (folder / "note.txt").write_bytes("\ufeffCafé\r\n".encode())
    assert succeeds("run", "agents:echo", "--file", "note.txt") == "Café\n"


def test_dotenv_is_read_and_the_environment_wins(folder, provider, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    (folder / ".env").write_text(f"OPENAI_BASE_URL={provider.url}\nRETINUE_MODEL=openai:other\n")
    assert succeeds("run", "agents.py:hosted", "Hi") == "OK\n"
    assert provider.requests[0]["model"] == "test-model"


def test_chat_takes_a_message_a_line_and_can_be_continued():
    done = retinue("chat", "agents.py:echo", "--db", "s.db", stdin="a\n\nb\n")
    assert done.stdout == "a\na+b\n"
    assert succeeds(*advised(done.stderr, "conversation"), stdin="c") == "a+b+c\n"


def test_a_pause_prints_a_command_that_works_once(folder):
    where = ["--db", "my desk's.db", "--session=-$(x) y", "--user", "ann", "--app", "shop"]
    paused = retinue("run", "agents.py:payer", "Refund", *where)
    assert (paused.returncode, paused.stdout) == (3, "")
    assert not (folder / "ledger").exists()
    allow = advised(paused.stderr, "To allow it")
    assert advised(fails(1, "run", "agents.py:payer", "Hello?", *where), "To allow it") == allow
    assert succeeds(*allow) == "Result: paid\n"
    assert "has been used already" in fails(1, *allow)
    assert (folder / "ledger").read_text() == "7\n"


def test_a_pause_with_no_database_says_that_one_is_needed():
    done = retinue("run", "agents.py:asker", "Hi")
    assert done.returncode == 3
    assert "Which colour?" in done.stderr
    assert "--db FILE" in done.stderr
    assert "retinue resume" not in done.stderr


@pytest.mark.parametrize(
    ("agent", "flag", "value", "reply"),
    [
        ("asker", "--answer", "a=b", "'a=b'"),
        ("asker", "--answer-json", "[1]", "[1]"),
        ("payer", "--deny", "Too late.", "Result: A person denied this call. Too late."),
    ],
)
def test_a_decision_by_flag(agent, flag, value, reply):
    done = retinue("run", f"agents.py:{agent}", "Hi", "--db", "s.db", "--json")
    paused = json_lines(done.stdout)[-1]
    resume = advised(f"Go: {paused['resume']}", "Go")
    resumed = succeeds(*resume, flag, f"{paused['pending'][0]['id']}={value}")
    assert json_lines(resumed)[-1]["text"] == reply


def test_cancel_voids_what_is_pending():
    told = retinue("run", "agents.py:payer", "Hi", "--db", "s.db").stderr
    assert succeeds(*advised(told, "To end the run")) == "Cancelled the run.\n"
    assert "was cancelled" in fails(1, *advised(told, "To allow it"))


def test_a_limit_can_be_raised_on_resume():
    told = fails(1, "run", "agents.py:triage", "Hi", "--db", "s.db", "--limit", "model_calls=4")
    assert "--limit model_calls=N" in told
    assert succeeds(*advised(told, "To go on")) == "It is on its way.\n"


def test_tool_calls_can_be_limited():
    done = retinue("run", "agents.py:triage", "Hi", "--limit", "tool_calls=1", "--json")
    assert (done.returncode, json_lines(done.stdout)[-1]["code"]) == (1, "limit_exceeded")
    assert "--limit tool_calls=N" in done.stderr


@pytest.mark.parametrize("wish", ["If it did", "If it did not"])
def test_a_cancel_names_the_effect_that_it_cut_short(wish):
    where = "agents.py:sender", "s", "--db", "s.db"
    with start("run", "agents.py:sender", "Hi", "--db", "s.db", "--session", "s", "--json") as live:
        assert any("Sending" in line for line in live.stdout)
        told = succeeds("resume", *where, "--cancel")
        rest, told_live = live.communicate()
    assert "In doubt: sender started send" in told
    assert "In doubt: sender started send" in told_live
    assert [item["kind"] for item in json_lines(rest)[-1]["pending"]] == ["in_doubt"]
    assert "Pending" in succeeds("sessions", "show", *where[1:])
    succeeds(*advised(told, wish))
    assert "Pending" not in succeeds("sessions", "show", *where[1:])


def test_the_advice_doubles_a_limit_that_is_a_fraction():
    told = fails(1, "run", "agents.py:echo", "wait", "--db", "s.db", "--limit", "seconds=0.25")
    assert advised(told, "To go on")[-2:] == ["--limit", "seconds=0.5"]


@pytest.mark.parametrize(
    ("db", "shown"),
    [
        ("postgresql://ann:hu%2Fsh@db:5432/desk", "postgresql://ann@db:5432/desk"),
        ("postgresql://db/desk?password=hush&port=1", "postgresql://db/desk?port=1"),
        ("postgresql://db/desk?sslpassword=hush", "postgresql://db/desk"),
        ("postgresql://db:5432/desk?user=a@b", "postgresql://db:5432/desk?user=a@b"),
        ("what?password=.db", "what?password=.db"),
    ],
)
def test_a_printed_command_holds_no_password(db, shown):
    launch = Launch(agent="desk.py", db=db)
    for printed in launch.resume_command("s"), launch.chat_command("s"):
        assert shlex.split(printed)[-2:] == ["--db", shown]


def test_an_approval_says_that_a_command_is_unconfined(folder):
    (folder / "shell.py").write_text(
        "from agents import LlmAgent, call, uses\n"
        "from retinue import Permission, Workspace\n"
        "tools = Workspace('work', sandbox=False).tools()\n"
        "model = uses(call('bash_run', command='ls'))\n"
        "agent = LlmAgent('coder', model=model, tools=tools, permission=Permission('approval'))\n"
    )
    told = retinue("run", "shell.py", "Go").stderr
    assert "coder needs approval to call bash_run. It runs unconfined" in told


@posix
def test_ctrl_c_leaves_a_step_in_doubt_that_can_be_retried(folder):
    with start("run", "agents.py:sender", "Hi", "--db", "s.db", "--json") as process:
        assert any("Sending" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        _, told = process.communicate()
    assert process.returncode == 130
    assert told.startswith("Interrupted.\nTo go on: ")
    (folder / "release").touch()
    paused = retinue(*advised(told, "To go on"))
    assert paused.returncode == 3
    assert "read_only or idempotent" in paused.stderr
    assert json_lines(succeeds(*advised(paused.stderr, "run it again")))[-1]["text"] == "sent"
