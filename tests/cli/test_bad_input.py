"""Finding the agent, and one clear message for each thing that can be wrong."""

import os
import socket
from importlib.metadata import version

import pytest

from tests.support.command import advised, fails, retinue, succeeds

HEAD = "from retinue import *\ndef make(name): return FunctionAgent(lambda _: name, name=name)\n"


def test_the_version():
    assert succeeds("--version") == f"retinue {version('retinue')}\n"


@pytest.mark.parametrize(
    ("code", "reply"),
    [
        ("other = make('other'); root_agent = make('root')", "root\n"),
        ("from sibling import leaf; top = alias = ChainAgent('top', sub_agents=[leaf])", "leaf\n"),
    ],
)
def test_the_root_is_found_without_a_name(folder, code, reply):
    (folder / "app").mkdir()
    (folder / "app/sibling.py").write_text(HEAD + "leaf = make('leaf')")
    (folder / "app/json.py").write_text(HEAD + code)
    assert succeeds("run", "app/json.py", "Hi") == reply


@pytest.mark.parametrize("spec", ["app/agent.py:team.lead", "app:team.lead", "app.agent:team.lead"])
def test_every_command_reads_a_name_in_the_same_way(folder, spec):
    (folder / "app").mkdir()
    (folder / "app/agent.py").write_text(HEAD + "class team: lead = make('lead')")
    assert succeeds("run", spec, "Hi") == "lead\n"
    assert "HEALTHY" in succeeds("multiagent", "run", "--agent", spec, "--expect", "lead")


def test_a_file_in_a_package_may_import_relatively(folder):
    (folder / "app").mkdir()
    (folder / "app/__init__.py").write_text(HEAD)
    (folder / "app/main.py").write_text("from . import make\nagent = make('inner')")
    assert succeeds("run", "app/main.py", "Hi") == "inner\n"


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("def (", "invalid syntax ({}, line 3)"),
        ("import absent", "not installed ({}, line 3)"),
        ("raise SystemExit", "imported ({}, line 3)"),
        ("", "No agent was found"),
        ("a, b = make('a'), make('b')", "bad.py:a, bad.py:b"),
        ("ChainAgent('c', sub_agents=[make('a'), make('a')])", "named 'a'"),
    ],
)
def test_a_file_that_gives_no_agent(folder, code, told):
    (folder / "bad.py").write_text(HEAD + code)
    assert told.format(folder / "bad.py") in fails(2, "run", "bad.py", "Hi")


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("run agent.py Hi", "mean 'agents.py'?"),
        ("run absent:agent Hi", "no module 'absent'"),
        ("run agents.py:eco Hi", "Did you mean 'echo'?"),
        ("run agents.py:refund Hi", "not an agent"),
        ("run agents.py:echo Hi --modle x", "No such option"),
        ("run agents.py:echo Hi --limit tokens=-1", "tokens=-1"),
        ("run agents.py:echo", "no message"),
        ("run agents.py:echo --file .", "Cannot read '.'"),
        ("resume agents.py:echo s --db s.db --allow a --deny a", "two decisions on 'a'"),
    ],
)
def test_a_wrong_command(command, told):
    assert told in fails(2, *command.split())


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("note", "Hi".encode("utf-16-le"), "Save it as UTF-8"),
        ("note", b"x" * (4 * 2**20 + 1), "limit of 4 MiB"),
        (".env", b"#" * (2**20 + 1), "limit of 1 MiB"),
        (".env", b"A=1\nKEY=s3cret\xe9", "line 2 is not UTF-8"),
    ],
    ids=["utf-16", "huge", "huge-env", "cp1252-env"],
)
def test_a_file_that_cannot_be_read(folder, name, content, told):
    (folder / "note").write_text("Hi")
    (folder / name).write_bytes(content)
    message = fails(2, "run", "agents.py:echo", "--file", "note")
    assert told in message
    assert "s3cret" not in message


def test_no_model_and_no_key():
    assert "Pass --model" in fails(1, "run", "agents.py:hosted", "Hi")
    assert "Set OPENAI_API_KEY" in fails(1, "run", "agents.py:hosted", "Hi", "--model", "openai:x")


def test_a_refused_key_is_not_repeated(provider, monkeypatch):
    provider.key = "sk-the-right-one"
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-0123456789abcdef")
    message = fails(1, "run", "agents.py:hosted", "Hi")
    assert "401" in message
    assert "OPENAI_API_KEY" in message
    assert "0123456789abcdef" not in message


def test_an_unreachable_server(folder):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        model = f"ChatCompletionsModel('m', base_url='http://{address}', retries=0)"
        (folder / "far.py").write_text(f"{HEAD}agent = LlmAgent(name='far', model={model})")
        assert address in fails(1, "run", "far.py", "Hi")


def test_a_missing_extra_names_its_install_command(folder):
    hide = "import sys\nsys.modules['xllamacpp'] = None\n"
    (folder / "bare.py").write_text(f"{HEAD}{hide}agent = LlmAgent(name='bare')")
    assert "[local]" in fails(1, "run", "bare.py", "Hi", "--model", "local:absent.gguf")


def test_a_traceback_comes_only_with_debug_and_has_no_locals(folder):
    assert f"KeyError: 15 ({folder / 'agents.py'}, line" in fails(1, "run", "agents:echo", "fail")
    told = retinue("run", "agents:echo", "fail", "--debug").stderr
    assert "Traceback" in told
    assert "raise KeyError(len(secret))" in told
    assert "a local's value" not in told


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs a device that is full.")
def test_a_full_disk_loses_no_reply():
    with open("/dev/full", "w") as full:
        told = fails(1, "run", "agents:echo", "Hi", "--db", "s.db", stdout=full)
    assert "Free some space" in told
    assert succeeds(*advised(told, "To go on")) == "Hi\n"


@pytest.mark.skipif(os.name != "posix", reason="Windows has another error for it.")
def test_a_closed_pipe_stops_the_run():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        told = fails(141, "run", "agents:echo", "wait", "--json", stdout=pipe)
    assert "cut short" in told
