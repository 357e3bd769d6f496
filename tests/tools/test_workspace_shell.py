"""Commands, in the sandbox and without one."""

import asyncio
import os
import select
import shutil
import socket
import subprocess

import pytest

from retinue import Allow, Deny, FunctionTool, Permission, Runner
from retinue.testing import call, run_multiagent
from retinue.tools.workspace import Workspace
from tests.support.parts import llm, results
from tests.tools.test_workspace_files import under

pytestmark = pytest.mark.usefixtures("system_programs")


@pytest.fixture(scope="module")
def permitted(system_programs):
    """Whether this machine runs bubblewrap, found without the code under test."""
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return bool(shutil.which("bwrap")) and not subprocess.run(trial, capture_output=True).returncode


@pytest.fixture(params=[True, False], ids=["default", "opted_out"])
def workspace(request, tmp_path):
    return Workspace(tmp_path, sandbox=request.param, env={"COLOUR": "red"}, max_output=200)


async def shell(workspace, command, **arguments):
    """What the model reads after a command, which is approved if it has to be."""
    tools = workspace.tools("bash_run")
    agent = llm("worker", call("bash_run", command=command, **arguments), "Done", tools=tools)
    async with Runner(agent) as runner:
        result = await runner.run("Go")
        if result.pending:
            await runner.resume(result.session_id, {result.pending[0].id: Allow()})
    return results(agent)[0]


@pytest.fixture
def lifeline(tmp_path):
    """A pipe for a command's processes to hold. It reads as ended once they all have."""
    os.mkfifo(tmp_path / "lifeline")
    with open(os.open(tmp_path / "lifeline", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
        yield lambda: select.select([pipe], [], [], 30)[0] and pipe.read(100)


STUBBORN = "exec 3>lifeline; trap '' TERM; sleep 600 & echo started >&3; "


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("echo one; echo two >&2; exit 3", "one\ntwo\n[Exit status 3.]"),
        ("cat", "[Exit status 0, with no output.]"),
        ("kill -9 $$", "[Exit status 137.]"),
        (r"printf 'a\0\377'", "a\ufffd\ufffd"),
        ("exec >&- 2>&-; sleep 0.1; exit 4", "[Exit status 4.]"),
        ("a\0", "A command cannot hold a NUL character."),
    ],
)
async def test_a_command_gives_its_output_and_status(workspace, command, said):
    assert await shell(workspace, command) == said


async def test_a_command_works_in_the_workspace_without_our_keys(workspace, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-made-up-key")
    assert await shell(workspace, "env > seen; pwd") == f"{workspace.root}\n"
    seen = (workspace.root / "seen").read_text()
    assert "COLOUR=red" in seen
    assert "a-made-up-key" not in seen


async def test_long_output_keeps_its_start_and_end(workspace):
    said = await shell(workspace, "seq 10000")
    assert said.startswith("1\n2\n") and said.endswith("9999\n10000\n")
    assert "[Cut: 48694 bytes are left out here. For all of it, send the output to a file" in said


async def test_a_flood_is_stopped_in_little_memory(workspace):
    await shell(workspace, "true")
    with under(megabytes=5):
        said = await shell(workspace, "yes")
    assert said.endswith("[The command was stopped: it wrote over 50 MB.]")


async def test_a_timeout_ends_every_process(workspace, lifeline):
    said = await shell(workspace, STUBBORN + "echo waiting; wait", timeout=1)
    assert said == "waiting\n[The command was stopped: it did not end within 1 s.]"
    assert (lifeline(), lifeline()) == (b"started\n", b"")


async def test_a_model_cannot_raise_the_timeout(tmp_path):
    workspace = Workspace(tmp_path, command_timeout=0.05)
    assert "within 0.05 s" in await shell(workspace, "sleep 600", timeout=1000)
    assert "must be above 0" in await shell(workspace, "true", timeout=-1)


async def test_background_jobs_end_with_their_command(workspace, lifeline):
    assert await shell(workspace, STUBBORN + "echo done") == "done\n"
    assert (lifeline(), lifeline()) == (b"started\n", b"")


async def test_cancelling_the_run_ends_every_process(workspace, lifeline):
    before = asyncio.all_tasks()
    running = asyncio.create_task(shell(workspace, STUBBORN + "wait"))
    assert await asyncio.to_thread(lifeline) == b"started\n"
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert lifeline() == b""
    assert asyncio.all_tasks() == before


async def assert_it_asks_first(workspace):
    for decision in (Deny("No."), Allow()):
        agent = llm("worker", call("bash_run", command=">made"), "Done", tools=workspace.tools())
        runner = Runner(agent)
        result = await runner.run("Go")
        [pending] = result.pending
        assert (pending.kind, pending.arguments) == (
            "approval",
            {"command": ">made", "timeout": None},
        )
        assert pending.prompt.startswith("Allow bash_run? It runs unconfined")
        assert pending.prompt.endswith(workspace.sandbox_problem())
        await runner.resume(result.session_id, {pending.id: decision})
        assert (workspace.root / "made").exists() == isinstance(decision, Allow)


async def test_the_sandbox_holds_or_else_commands_need_approval(tmp_path, monkeypatch, permitted):
    home = tmp_path / "home"
    (home / "kit").mkdir(parents=True)
    (home / "kit/manual").write_text("lent\n")
    (home / "diary").write_text("private")
    monkeypatch.setenv("HOME", str(home))
    workspace = Workspace("~/work", readable=["~/kit"])
    assert (workspace.sandbox_problem() is None) == permitted
    if not permitted:
        return await assert_it_asks_first(workspace)

    agent = llm("worker", call("bash_run", command=">made"), "Done", tools=workspace.tools())
    assert (await Runner(agent).run("Go")).status == "ok"
    assert await shell(workspace, "cat ../kit/manual") == "lent\n"
    assert "No such file" in await shell(workspace, f"cat {home}/diary")
    assert "Read-only" in await shell(workspace, "touch ../kit/new")
    await shell(workspace, "touch ../new")
    assert {path.name for path in home.rglob("*")} == {"diary", "kit", "manual", "work", "made"}
    assert await shell(workspace, "test -w /usr || test -w /etc") == "[Exit status 1.]"
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in await shell(workspace, connect)
        assert "status 0" in await shell(Workspace(tmp_path, sandbox=False), connect)


async def test_a_readable_link_in_the_workspace_keeps_its_first_target(tmp_path, permitted):
    for name in ("work", "kit", "private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").touch()
    (tmp_path / "work/tools").symlink_to("../kit")
    workspace = Workspace(tmp_path / "work", readable=[tmp_path / "work/tools", tmp_path])
    assert await shell(workspace, ">made; ls tools/") == "kit.txt\n"

    workspace = Workspace(tmp_path / "work", readable=[tmp_path / "work/tools"])
    assert await shell(workspace, "ls tools/; ln -sfn ../private tools") == "kit.txt\n"
    assert ("private.txt" not in await shell(workspace, "ls tools/")) == permitted


def stand_in_for_bwrap(folder, monkeypatch, script):
    folder.mkdir(parents=True)
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr("sys.platform", "linux")


async def test_where_bubblewrap_is_forbidden_commands_need_approval(tmp_path, monkeypatch):
    stand_in_for_bwrap(tmp_path / "bin", monkeypatch, "echo No namespaces >&2; exit 1")
    workspace = Workspace(tmp_path / "work")
    await assert_it_asks_first(workspace)
    assert workspace.sandbox_problem() == "bubblewrap does not work here: No namespaces"


async def test_a_bwrap_in_the_workspace_counts_as_none(tmp_path, monkeypatch):
    stand_in_for_bwrap(tmp_path / ".venv/bin", monkeypatch, "exit 0")
    workspace = Workspace(tmp_path)
    await assert_it_asks_first(workspace)
    assert "not installed" in workspace.sandbox_problem()


async def test_opting_out_asks_nobody(tmp_path):
    workspace = Workspace(tmp_path, sandbox=False)
    agent = llm("worker", call("bash_run", command="echo hi"), "Done", tools=workspace.tools())
    assert (await Runner(agent).run("Go")).status == "ok"
    assert results(agent) == ["hi\n"]
    assert "sandbox=False" in workspace.sandbox_problem()


def asking_worker(workspace):
    [bash] = workspace.tools("bash_run")
    script = call("bash_run", command="echo hi"), "Done"
    tools = [FunctionTool(bash, timeout=60)]
    return llm("worker", *script, tools=tools, permission=Permission("approval"))


@pytest.mark.parametrize("sandbox", [True, False])
async def test_an_approval_that_a_permission_asks_for_says_if_it_is_unconfined(
    tmp_path, permitted, sandbox
):
    [pending] = (
        await Runner(asking_worker(Workspace(tmp_path, sandbox=sandbox))).run("Go")
    ).pending
    assert ("unconfined" not in pending.prompt) == (sandbox and permitted)


def test_a_recorded_approval_holds_on_a_machine_with_another_sandbox(tmp_path):
    here, there = Workspace(tmp_path, sandbox=False), Workspace(tmp_path)
    file = tmp_path / "run.jsonl"
    run_multiagent(
        asking_worker(here), input="Go", record=file, live_tools=True, decide=lambda _: Allow()
    )
    run_multiagent(asking_worker(there), recording=file).assert_healthy()
