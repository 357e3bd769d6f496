"""What a person sees and types."""

import re

import pytest

from tests.support.command import Terminal, advised, succeeds
from tests.support.provider import Raw, Say, delta

pytest.importorskip("termios")

TREE = """\
triage
├─ → shipping
└─ ✓ T
shipping
├─ lookups
│  ╞═ orders in parallel
│  │  ├─ order(number=7)
│  │  │  └─ ✓ shipped
│  │  │  Result: shipped
│  │  └─ ✓ T
│  ╞═ policy in parallel
│  │  │  30 days.
│  │  └─ ✓ T
│  └─ ✓ T
├─ refine
│  ├─ writer
│  │  │  It is on its way.
│  │  └─ ✓ T
│  ├─ critic
│  │  ├─ exit_loop()
│  │  │  └─ ✓ The loop has ended.
│  │  └─ ✓ T
│  ├─ ↺ 1 iteration: an agent ended it
│  └─ ✓ T
└─ ✓ T

It is on its way.

writer · 6 model calls · N tokens in, N out (estimated) · T"""


def assert_inert(raw):
    assert not any(active in raw for active in ("\x1b[2J", "\x9b", "\u202e"))


def test_a_run_is_drawn_as_a_tree():
    with Terminal("run", "agents.py:triage", "Where is order 7?") as terminal:
        assert terminal.wait() == 0
    # The scripted models report no usage, so each count of tokens is marked as an estimate.
    shown = re.sub(r"~[\d,]+ tokens · ", "", terminal.text)
    assert re.sub(r"[\d,]+ (tokens in|out)", r"N \1", shown) == TREE


def test_a_run_taller_than_the_screen_leaves_each_line_once(folder):
    with Terminal("run", "agents.py:tall", "Hi", height=12, width=40) as terminal:
        terminal.expect("more rows")
        (folder / "release").touch()
        assert terminal.wait() == 0
    said = [line.lstrip("│ ") for line in terminal.text.splitlines() if " line " in line]
    assert said == [f"{name} line {number}." for name in "abcdefgh" for number in range(30)]
    assert "more rows" not in terminal.text


def test_a_retry_drops_the_partial_text(provider):
    provider.script = [Raw([delta(content="False start"), 0.3], then="drop"), "Second try."]
    with Terminal("run", "agents.py:hosted", "Hi") as terminal:
        assert terminal.wait() == 0
    assert "False start" not in terminal.text
    assert "↻" in terminal.text
    assert terminal.text.count("Second try.") == 1
    assert terminal.text.endswith("11 tokens in, 8 out (estimated) · T")  # Both attempts count.


def test_text_stays_text_and_warnings_come_once():
    with Terminal("run", "agents.py:noisy", "Hi") as terminal:
        assert terminal.wait() == 0
    assert_inert(terminal.raw)
    assert r"[red]a\u001b[2J\u009b\u202e" in terminal.text
    for once in ("printed", "Only logged.", "! Mind the gap.", "100% Downloading"):
        assert terminal.text.count(once) == 1


def test_an_approval_shows_the_whole_arguments_and_has_no_default(folder):
    with Terminal("run", "agents.py:payer", "Refund") as terminal:
        terminal.answer("[n]o: ", "")
        terminal.expect("[n]o: ")
        assert not (folder / "ledger").exists()
        terminal.type("y\n")
        assert terminal.wait() == 0
    why = r'"[red]a\u001b[2J\u009b\u202e\u200b\r\nAllow' + "x" * 600 + 'end"'
    assert f"payer needs approval to call refund\n  order: 7\n  why: {why}\n" in terminal.text
    assert_inert(terminal.raw)
    assert (folder / "ledger").read_text() == "7\n"


def test_what_was_typed_before_a_prompt_does_not_answer_it(folder):
    with Terminal("run", "agents.py:asker", "wait") as terminal:
        terminal.answer("Waiting for release", "early")
        terminal.expect("early")
        (folder / "release").touch()
        terminal.answer("Answer: ", "green")
        assert terminal.wait() == 0
    assert "\n'green'\n" in terminal.text


def test_ctrl_c_at_a_prompt_leaves_the_run_paused():
    with Terminal("run", "agents.py:payer", "Refund", "--db", "s.db") as terminal:
        terminal.interrupt("[n]o: ")
        assert terminal.wait() == 130
    with Terminal(*advised(terminal.text, "To go on")) as terminal:
        terminal.answer("[n]o: ", "n")
        terminal.answer("(optional): ", "Too late.")
        assert terminal.wait() == 0
    assert "\nResult: A person denied this call. Too late.\n" in terminal.text


def test_a_step_in_doubt_takes_its_result_at_the_prompt():
    with Terminal("run", "agents.py:sender", "Hi", "--db", "s.db") as terminal:
        terminal.expect("Sending")
        terminal.type("\x03")
        assert terminal.wait() == 130
    assert "■ stopped" in terminal.text
    resume = advised(terminal.text, "To go on")
    with Terminal(*resume) as terminal:
        terminal.answer("[d]eny it: ", "a")
        terminal.answer("Result: ", "It went out.")
        assert terminal.wait() == 0
    assert succeeds(*resume) == "It went out.\n"


def test_chat_outlives_ctrl_c_and_a_failure():
    with Terminal("chat", "agents.py:echo") as terminal:
        terminal.answer("> ", "a")
        terminal.answer("\n> ", "wait")
        terminal.expect("Waiting for release")
        terminal.type("\x03")
        terminal.answer("\n> ", "fail")
        terminal.expect("KeyError")
        terminal.answer("\n> ", "b")
        terminal.expect("\n> ")
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert "\na+wait+fail+b\n" in terminal.text


def test_ctrl_c_in_chat_names_the_effect_that_it_cut_short():
    with Terminal("chat", "agents.py:sender") as terminal:
        terminal.answer("> ", "Hi")
        terminal.expect("Sending")
        terminal.type("\x03")
        terminal.answer("\n> ", "/exit")
        assert terminal.wait() == 0
    assert "In doubt: sender started send" in terminal.text


def test_ctrl_c_at_a_prompt_in_chat_frees_the_session():
    with Terminal("chat", "agents.py:asker") as terminal:
        terminal.answer("> ", "Hi")
        terminal.interrupt("Answer: ")
        terminal.answer("\n> ", "Again")
        terminal.answer("Answer: ", "red")
        terminal.answer("\n> ", "/exit")
        assert terminal.wait() == 0
    assert "\n'red'\n" in terminal.text


def test_the_cost_is_shown_where_it_is_known(provider):
    provider.script = [Say("Hi", input_tokens=1000, output_tokens=100)]
    with Terminal("run", "agents.py:hosted", "Hi", "--model", "openai:gpt-4o") as terminal:
        assert terminal.wait() == 0
    assert terminal.text.endswith("1,000 tokens in, 100 out · $0.0035 · T")
