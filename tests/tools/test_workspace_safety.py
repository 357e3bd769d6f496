"""The workspace erases no change that its session has not seen, and leaves stores alone."""

import json
import os
import select
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from retinue import LlmAgent, ParallelAgent, Runner, Workspace
from retinue.testing import FunctionModel, call
from tests.support.parts import llm, results, run
from tests.support.processes import eventually

REFUSED = "has changed since you read it"


def obey(request):
    """Make the call that the user's message spells, and reply with its result."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    name, arguments = json.loads(last.text)
    return call(name, **arguments)


def runner_in(root, store, **options):
    agent = LlmAgent("a", model=FunctionModel(obey), tools=Workspace(root, **options).tools())
    return Runner(agent, session_service=store)


async def do(runner, name, session="s", **arguments):
    result = await runner.run(json.dumps([name, arguments]), session_id=session)
    assert result.state == {}
    return result.text


@pytest.fixture
def file(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/f").write_text("one\ntwo\nthree\n")
    return tmp_path / "work/f"


@pytest.fixture
def turn(file, tmp_path):
    """One call on the file, in a turn of its own, through a new runner on the same store."""

    async def turn(name, path="f", **arguments):
        async with runner_in(file.parent, tmp_path / "s.db", max_output=100) as runner:
            return await do(runner, name, path=path, **arguments)

    return turn


async def test_a_change_of_the_same_size_and_time_is_kept_until_it_is_read(file, turn):
    (file.parent / "link").symlink_to("f")
    await turn("fs_read", path="link")
    before = file.stat()
    file.write_text("ONE\ntwo\nthree\n")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    for _ in range(2):
        assert REFUSED in await turn("fs_write", content="mine")
    await turn("fs_read", session="another")
    assert REFUSED in await turn("fs_write", content="mine")
    assert file.read_text().startswith("ONE") and len(os.listdir(file.parent)) == 2

    await turn("fs_read")
    file.touch()
    assert "Wrote" in await turn("fs_write", content="mine")


async def test_own_writes_and_edits_count_as_reads(file, turn):
    assert "Wrote" in await turn("fs_write", content="a")
    await turn("fs_edit", old_string="a", new_string="b")
    assert "Wrote" in await turn("fs_write", content="c")
    file.write_text("c theirs")
    await turn("fs_edit", old_string="c", new_string="d")
    assert REFUSED in await turn("fs_write", content="e")
    assert "Wrote" in await turn("fs_write", content="d theirs")  # As a retry after a crash does.


async def test_a_changed_file_must_be_read_to_its_end(file, turn):
    await turn("fs_read", limit=1)
    assert "Wrote" in await turn("fs_write", content="1\n2\n3\n")
    file.write_text("1\ntheirs\n" + "x" * 200)

    for page, line in ({"offset": 3}, 1), ({"limit": 1}, 2), ({"offset": 2}, 3), ({"offset": 3}, 4):
        await turn("fs_read", **page)
        assert f"from line {line} " in await turn("fs_write", content="mine")
    await turn("fs_read", offset=4)
    assert "Wrote" in await turn("fs_write", content="mine")


async def test_a_deleted_file_is_made_again_and_one_that_appeared_is_kept(file, turn):
    await turn("fs_read")
    file.unlink()
    assert "Wrote" in await turn("fs_write", content="again")

    assert "does not exist" in await turn("fs_read", path="new")
    (file.parent / "new").write_text("theirs")
    assert REFUSED in await turn("fs_write", path="new", content="mine")


async def test_a_file_too_large_to_hash_is_guarded_too(file, turn):
    file.write_text("line\n" * 2_100_000)
    await turn("fs_read")
    with file.open("a") as more:
        more.write("theirs")
    assert REFUSED in await turn("fs_write", content="mine")


async def test_reads_that_run_at_once_all_count(file):
    def change():
        file.write_text("theirs")

    tools = [*Workspace(file.parent).tools(), change]
    reads = [call("fs_read", path="f", offset=n) for n in (1, 2, 3)]
    readers = [llm(f"r{n}", reads, "Read", tools=tools) for n in range(3)]
    writer = llm("w", call("change"), call("fs_write", path="f", content=""), "Oh", tools=tools)
    runner = Runner(ParallelAgent("all", sub_agents=readers))
    await runner.run("Go", session_id="s")
    await Runner(writer, session_service=runner.session_service).run("Go", session_id="s")
    assert REFUSED in results(writer)[-1]


def is_locked(path):
    """Whether another process finds SQLite's lock on the database."""
    code = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return bool(subprocess.run([sys.executable, "-c", code, path], capture_output=True).returncode)


async def test_no_tool_opens_a_store_under_any_name(tmp_path):
    (tmp_path / "notes").write_text("word")
    async with runner_in(tmp_path, tmp_path / "s.db") as runner:
        await do(runner, "fs_glob", pattern="*")
        (tmp_path / "soft").symlink_to("s.db")
        os.link(tmp_path / "s.db", tmp_path / "hard")
        os.link(tmp_path / "s.db-shm", tmp_path / "hard.txt")

        for path in "s.db", "s.db-wal", "s.db-shm", "soft", "hard", "hard.txt":
            for name, arguments in {
                "fs_read": {},
                "fs_grep": {"pattern": "word"},
                "fs_edit": {"old_string": "S", "new_string": "s"},
                "fs_write": {"content": ""},
            }.items():
                assert "part of a database" in await do(runner, name, path=path, **arguments)
        for path in "s.db-journal", "S.DB-JOURNAL":
            assert "part of a database" in await do(runner, "fs_write", path=path, content="")
        assert (await do(runner, "fs_grep", pattern="word")).startswith("notes:1:word\n[Not text")
        assert is_locked(tmp_path / "s.db") and is_locked(tmp_path / "s.db-shm")
    assert not is_locked(tmp_path / "s.db")


async def test_a_database_that_is_no_store_of_this_process_is_left_alone_too(tmp_path):
    runner, path = runner_in(tmp_path, None), tmp_path / "other"
    with closing(sqlite3.connect(path)) as db:
        db.executescript("pragma journal_mode = wal; create table t (x)")
        await do(runner, "fs_grep", pattern="x")
        assert "part of a database" in await do(runner, "fs_write", path="other-wal", content="")
        assert is_locked(path)
    for name in "other", "other-wal":
        assert "part of a database" in await do(runner, "fs_write", path=name, content="")
    for name in "travel", "travel-journal":
        assert "Wrote" in await do(runner, "fs_write", path=name, content="Day one")


@pytest.mark.usefixtures("system_programs")
async def test_a_sandboxed_command_cannot_reach_a_store(tmp_path):
    if problem := Workspace(tmp_path).sandbox_problem():
        pytest.skip(problem)
    code = "import retinue as r; r.Runner(r.FunctionAgent(lambda ctx: 'secret', name='a'), "
    code += "session_service='theirs').run_sync('Hi')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    theirs = (tmp_path / "theirs").read_bytes()
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/deep").write_bytes(theirs)
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.execute("create table t (x)")
    (tmp_path / "data").mkdir()

    async with runner_in(tmp_path, tmp_path / "data/s.db") as runner:
        await do(runner, "fs_glob", pattern="*")
        os.link(tmp_path / "data/s.db", tmp_path / "hard")
        os.link(tmp_path / "data/s.db-wal", tmp_path / "a/b/hard")
        command = "for f in theirs hard data/* a/b/*; do cat $f; echo >$f; done; "
        command += "mv data x; mv a y; rm -rf *"
        said = await do(runner, "bash_run", command=command)
        assert "SQLite" not in said and not (tmp_path / "app.db").exists()
        assert len(os.listdir(tmp_path / "data")) == 3
    async with runner_in(tmp_path, tmp_path / "data/s.db") as runner:
        assert len((await runner.session_service.get_session(session_id="s")).messages) == 8
    assert (tmp_path / "theirs").read_bytes() == (tmp_path / "a/b/deep").read_bytes() == theirs


@pytest.mark.usefixtures("system_programs")
def test_an_unconfined_command_ends_when_its_process_is_killed(tmp_path):
    os.mkfifo(tmp_path / "held")
    code = """
import retinue as r, retinue.testing as t
model = t.ScriptedModel([t.call("bash_run", command="(sleep 0.3; echo up; sleep 30) >held")])
r.Runner(r.LlmAgent("a", model=model, tools=r.Workspace(".", sandbox=False).tools())).run_sync("Go")
"""
    process = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path)
    with process, open(tmp_path / "held") as held:
        assert held.readline() == "up\n"
        process.kill()
        assert select.select([held], [], [], 20)[0] and held.read() == ""


@pytest.mark.usefixtures("system_programs")
async def test_what_a_running_command_may_have_made_is_covered_and_not_mounted(tmp_path):
    if problem := (workspace := Workspace(tmp_path)).sandbox_problem():
        pytest.skip(problem)
    start = call(
        "bash_run",
        command="mkdir -p a/.git; echo x >a/.git/HEAD; touch up; sleep 60",
        background=True,
    )
    look = call("bash_run", command="ls a/.git; touch a/.git/hook")
    agent = llm(
        "a",
        start,
        "Begun",
        look,
        "Seen",
        look,
        "Seen",
        tools=workspace.tools("bash_run", "bash_kill"),
    )
    await Runner(agent).run("Go")
    await eventually((tmp_path / "up").exists)
    await Runner(agent).run("Look")
    assert "HEAD" not in results(agent)[0] and "Read-only" in results(agent)[0]
    workspace.kill_commands()
    await Runner(agent).run("Look")
    assert "HEAD" in results(agent)[0] and "Read-only" in results(agent)[0]


async def test_no_file_is_edited_unless_all_can_be_saved(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("old")
    (tmp_path / "b").chmod(0o444)
    edits = [{"path": name, "old_string": "old", "new_string": "new"} for name in "ab"]
    agent = llm(
        "a",
        call("fs_multi_edit", edits=edits),
        "No",
        tools=Workspace(tmp_path).tools("fs_multi_edit"),
    )
    await Runner(agent).run("Go")
    assert "Edit 2 of 2 failed, so none was made. b is read-only" in results(agent)[0]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old", "b": "old"}


@pytest.mark.usefixtures("system_programs")
async def test_a_command_that_was_stopped_is_not_run_again_unasked(tmp_path):
    slow = call("bash_run", command="echo paid >> ledger; sleep 600", timeout=0.5)
    agent = llm("a", slow, slow, tools=Workspace(tmp_path, sandbox=False).tools())
    assert [item.kind for item in (await run(agent)).pending] == ["in_doubt"]
    assert (tmp_path / "ledger").read_text() == "paid\n"
