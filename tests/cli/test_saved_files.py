"""Each file that is read gives one result however it was saved, or an error with the cause."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from retinue import LlmAgent, Runner, SessionService, StoreError, UsageError
from retinue.testing import ScriptedModel, delegate, run_multiagent
from tests.support.command import COMMAND, fails, start, succeeds
from tests.support.processes import PATIENCE
from tests.tools.test_workspace import use

WORDS = "crème 日本語 Привет 🙂"
AGENT = f"""\
import os
from retinue import FunctionAgent
agent = FunctionAgent(lambda ctx: f"{{ctx.message}}|{{os.getenv('SAID')}}|{WORDS}", name="echo")
"""
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
# The mark, the encoding, the line end, and the blank lines around the text.
FORMS = {
    "notepad": ("\ufeff", "utf-8", "\r\n", ""),
    "powershell": ("\ufeff", "utf-16-le", "\r\n", ""),
    "utf-16-be": ("\ufeff", "utf-16-be", "\n", ""),
    "cr-and-blank-lines": ("", "utf-8", "\r", "\n  \n"),
}
every_form = pytest.mark.parametrize("form", FORMS)
UNREADABLE = {
    "cp1252": ("A=1\nB=é\n".encode("cp1252"), "line 2 is not UTF-8"),
    "unmarked": ("A=1\n".encode("utf-16-le"), "UTF-16 with no mark"),
    "appended": (b"A=1\n" + "B=2\n".encode("utf-16-le"), "NUL bytes"),
    "cut": ("A=1\n".encode("utf-16")[:-1], "line 1 is not UTF-16"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0\0\r", "line 1 is not UTF-8"),
}


def saved(text, form):
    mark, encoding, end, blank = FORMS[form]
    return (mark + blank + text + blank).replace("\n", end).encode(encoding)


def save(name, content):
    path = Path("mes données", name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return str(path)


def piped(*args, stdin=b"", locale=ASCII):
    """The output, by default in a locale that has nothing but ASCII."""
    done = subprocess.run(
        [*COMMAND, *args],
        input=stdin,
        env=os.environ | locale,
        capture_output=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


async def exported():
    async with Runner(LlmAgent(name="cook"), model=ScriptedModel([WORDS])) as runner:
        await runner.run("café", session_id="s")
        return await runner.session_service.export_session(
            app_name="app", user_id="user", session_id="s"
        )


@every_form
def test_an_agent_its_env_and_a_message(form):
    Path(".env").write_bytes(saved(f'# Clés\nSAID="{WORDS}\nagain"\n', form))
    agent = save("mon agent.PY", saved(AGENT, "notepad"))
    note = save("note à lire.txt", saved(f"  {WORDS}\nagain\n", form))
    reply = piped("run", agent, "--file", note, locale={"LC_ALL": "C"})
    assert reply == f"  {WORDS}\nagain|{WORDS}\nagain|{WORDS}\n"


@pytest.mark.parametrize("form", ["notepad", "powershell", "cr-and-blank-lines"])
def test_standard_input(form):
    stdin = saved(f"{WORDS}\n\n\u010a\u0a01 hold a newline's byte\n", form)
    lines = [WORDS, "\u010a\u0a01 hold a newline's byte"]
    assert piped("run", "agents.py:echo", stdin=stdin) == "\n\n".join(lines) + "\n"
    assert piped("chat", "agents.py:echo", stdin=stdin).splitlines() == [lines[0], "+".join(lines)]


def test_chat_answers_a_line_that_is_shorter_than_a_mark_at_once():
    with start("chat", "agents.py:echo") as process:
        print("y", file=process.stdin, flush=True)
        assert process.stdout.readline() == "y\n"
        process.communicate(timeout=PATIENCE)


def test_chat_answers_the_lines_before_one_that_is_not_text():
    done = subprocess.run(
        [*COMMAND, "chat", "agents.py:echo"], input=b"one\n\ncaf\xe9\n", capture_output=True
    )
    assert (done.returncode, done.stdout) == (2, b"one\n")
    assert b"line 3 is not UTF-8" in done.stderr


def test_a_message_keeps_its_accents_in_an_ascii_locale():
    assert piped("run", "agents.py:echo", WORDS) == f"{WORDS}\n"


@every_form
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("crew.json", f'{{"cook":\n {{"facts": {{"café": "{WORDS}"}}}}}}\n'),
        ("crew.yaml", f"cook:\n  facts:\n    café: {WORDS}\n"),
    ],
    ids=["json", "yaml"],
)
def test_a_crew_file(form, name, text):
    report = run_multiagent(lambda: delegate("cook", "Un café"), save(name, saved(text, form)))
    assert report.final_output == WORDS


@every_form
async def test_an_export_as_an_import_and_as_a_recording(form):
    data = saved((await exported()).replace("\n", " \n"), form)
    session = await SessionService().import_session(data)
    assert [message.text for message in session.messages] == ["café", WORDS]
    report = run_multiagent(LlmAgent(name="cook"), recording=save("run.jsonl", data))
    assert report.final_output == WORDS


async def test_an_import_from_powershell():
    data = saved(await exported(), "powershell")
    assert piped("sessions", "import", "-", "--db", "s.db", stdin=data) == "s\n"
    assert WORDS in piped("sessions", "show", "s", "--db", "s.db")


@every_form
async def test_a_workspace_file(form, folder):
    path = save("note à lire.txt", saved(f"{WORDS}\nagain\n", form))
    assert (await use(folder, "fs_read", path=path)).strip() == f"{WORDS}\nagain"
    assert (await use(folder, "fs_grep", pattern="🙂$", path=path)).endswith(f":{WORDS}")
    await use(folder, "fs_edit", path=path, old_string="🙂\nagain", new_string="é\nonce")
    assert Path(path).read_bytes() == saved(f"{WORDS[:-1]}é\nonce\n", form)


@pytest.mark.parametrize("kind", UNREADABLE)
async def test_what_is_not_text_is_refused_with_its_cause(kind):
    content, cause = UNREADABLE[kind]
    path = save("file", content)
    for option in "counterparties", "recording":
        with pytest.raises(UsageError, match=cause):
            run_multiagent(lambda: None, **{option: path})
    with pytest.raises(StoreError, match=cause):
        await SessionService().import_session(content)


@pytest.mark.parametrize("line", ["KEY='s3cret", "BASE_URL http://s3cret", "s3cret"])
def test_an_env_line_that_would_be_skipped_is_named_but_not_quoted(line):
    Path(".env").write_text(f"A=1\n\n{line}\n")
    message = fails(2, "run", "agents.py:echo", "Hi")
    assert "Line 3" in message and "s3cret" not in message


def test_an_env_value_that_the_locale_lacks_is_refused():
    Path(".env").write_text("KEY=s3crét\n", "utf-8")
    message = fails(2, "run", "agents.py:echo", "Hi", env=os.environ | ASCII)
    assert "PYTHONUTF8=1" in message
    assert "s3cr" not in message


def test_env_files_that_were_joined():
    Path(".env").write_bytes(saved("A=1\n", "notepad") + saved(r"SAID='C:\temp'", "notepad"))
    assert piped("run", save("a.py", AGENT.encode()), "Hi") == f"Hi|C:\\temp|{WORDS}\n"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("named", ["a.py", "words.py"])
def test_a_file_that_python_cannot_read(named, encoding):
    Path("words.py").write_text("word = 'café'", encoding)
    Path("a.py").write_text("import words")
    assert "save it as UTF-8" in fails(2, "run", named, "Hi")


def test_a_coding_line_holds():
    code = "# coding: cp1252\n" + AGENT.replace(WORDS, "crème")
    assert succeeds("run", save("a.py", code.encode("cp1252")), "Hi") == "Hi|None|crème\n"


@pytest.mark.parametrize(
    "content",
    [b"", b"\n", b"Some notes\n", "CREATE TABLE theirs (a)", "PRAGMA journal_mode = WAL"],
)
def test_listing_writes_nothing_to_a_file_that_is_not_ours(content):
    path = Path(save("file", content if isinstance(content, bytes) else b""))
    if isinstance(content, str):
        with closing(sqlite3.connect(path)) as db:
            db.execute(content)
    before = path.read_bytes()
    assert path.name in fails(1 if before else 2, "sessions", "list", "--db", str(path))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_base_url_that_expands_to_nothing_is_refused():
    Path(".env").write_text("GROQ_BASE_URL=${NO_SUCH_GATEWAY}\n")
    assert "GROQ_BASE_URL in '.env' expands to nothing" in fails(2, "run", "agents.py:echo", "Hi")
