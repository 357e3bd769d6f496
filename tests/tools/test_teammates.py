"""The tools that an agent is given by name: to-do lists, several edits, background commands."""

import json
import os
import sys

import pytest

from retinue import AgentTool, Allow, LlmAgent, Permission, Runner, Workspace, todo_write
from retinue.pool import AgentPool, AgentTemplate, Subagents
from retinue.testing import ScriptedModel, call
from tests.support.processes import eventually

needs_a_shell = pytest.mark.skipif(sys.platform == "win32", reason="It needs a shell.")
SYSTEM_PATH = {"PATH": os.defpath}  # The tests' own PATH may have no `sleep`.


async def use(tools, tool_call, session_id="s", **options):
    """The message that answers one call."""
    agent = LlmAgent("coder", model=ScriptedModel([tool_call, "Done"]), tools=tools, **options)
    return (await Runner(agent).run("Go", session_id=session_id)).messages[2]


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


async def test_a_todo_list_is_kept_by_agent_even_by_one_that_may_only_read():
    todos = [{"content": "Read", "status": "completed"}, {"id": "2", "title": "Fix"}]
    bad = call("todo_write", todos=[{"content": "Fix", "status": "soon"}])
    model = ScriptedModel([call("todo_write", todos=todos), bad, "Done"])
    agent = LlmAgent("lead", model=model, tools=[todo_write], permission=Permission("readonly"))
    result = await Runner(agent).run("Plan")
    assert result.messages[2].text == "[x] Read\n[ ] Fix" and result.messages[4].is_error
    assert result.state["todos"]["lead"][1] == {"content": "Fix", "status": "pending"}


async def test_several_edits_are_all_made_or_none(tmp_path):
    (tmp_path / "a").write_bytes(b"one\r\ntwo\r\n")
    (tmp_path / "b").write_bytes(b"x x")
    tools = Workspace(tmp_path).tools("fs_multi_edit")
    edits = [
        {"path": "a", "old_string": "one\ntwo", "new_string": "1\n2"},
        {"path": "b", "find": "x", "replace": "y", "replace_all": True},
        {"path": "./a", "old_string": "2", "new_string": "3"},
    ]
    for path in "b", "../outside", ".env":
        bad = {"path": path, "old_string": "z", "new_string": "w"}
        assert (await use(tools, call("fs_multi_edit", edits=[*edits, bad]))).is_error
        assert (tmp_path / "a").read_bytes() == b"one\r\ntwo\r\n"
    answer = await use(tools, call("fs_multi_edit", edits=edits))
    assert answer.text == "Replaced 2 matches in a.\nReplaced 2 matches in b."
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"1\r\n3\r\n", b"y y"]


async def test_several_edits_under_git_need_approval(tmp_path):
    edit = call("fs_multi_edit", path=".git/config", edits=[{"find": "a", "replace": "b"}])
    tools = Workspace(tmp_path).tools("fs_multi_edit")
    result = await Runner(LlmAgent("coder", model=ScriptedModel([edit]), tools=tools)).run("Go")
    assert result.pending[0].arguments["edits"][0]["path"] == ".git/config"


@needs_a_shell
async def test_a_background_command_is_read_and_killed_by_its_own_session(tmp_path):
    workspace = Workspace(tmp_path, sandbox=False, env=SYSTEM_PATH, command_timeout=0.01)
    assert "background" not in workspace.tools("bash_run")[0].spec.parameters["properties"]
    tools = workspace.tools("bash_run", "bash_logs", "bash_kill")
    assert "background" in tools[0].spec.parameters["properties"]
    started = await use(tools, call("bash_run", command="echo $$; exec sleep 60", background=True))
    id = {"shell_id": json.loads(started.text)["shell_id"]}
    while not (logs := (await use(tools, call("bash_logs", **id))).text)[0].isdigit():
        pass
    pid = int(logs.split()[0])
    assert (await use(tools, call("bash_kill", **id), session_id="other")).is_error
    assert "still running" in logs and not is_gone(pid)
    assert "It was killed" in (await use(tools, call("bash_kill", **id))).text
    assert is_gone(pid)


@needs_a_shell
async def test_background_commands_are_capped(tmp_path):
    workspace = Workspace(tmp_path, sandbox=False, env=SYSTEM_PATH)
    tools = workspace.tools("bash_run", "bash_kill")
    start = call("bash_run", command="sleep 60", background=True)
    assert [(await use(tools, start)).is_error for _ in range(9)] == [False] * 8 + [True]
    workspace.kill_commands()


async def test_a_task_works_in_its_parents_folder(tmp_path):
    tools = Workspace(lambda ctx: tmp_path / ctx.session_id).tools()
    writing = ScriptedModel([call("fs_write", path="a", content="b"), "Done"])
    mate = AgentTool(LlmAgent("mate", model=writing, tools=tools), background=True)
    await use([mate], call("mate", request="Write"))
    await eventually((tmp_path / "s" / "a").exists)


@needs_a_shell
async def test_a_pools_tasks_report_by_themselves_and_its_commands_end_with_it(tmp_path):
    serve = call("bash_run", command="echo $$ > pid; exec sleep 60", background=True)
    names = ["bash_run", "bash_logs", "bash_kill", "fs_multi_edit", "todo_write"]
    script, asks = ScriptedModel([serve, "Serving"]), Permission("approval")
    mate = AgentTemplate(id="mate", tools=names, model=script, permission=asks)
    task = call("task_run", description="a", prompt="b", agent_template_id="mate", background=True)
    model = ScriptedModel([task, "Started", "Thanks"])
    lead = AgentTemplate(
        id="lead", tools=["task_run"], model=model, subagents=Subagents(background=True)
    )
    async with AgentPool(
        [lead, mate], workspace=Workspace(tmp_path, sandbox=False, env=SYSTEM_PATH)
    ) as pool:
        agent = await pool.create("lead", template_id="lead")
        assert (await agent.send("Go")).text == "Started"
        await pool.wait()
        status = await agent.status()
        assert status.state == "READY"
        await agent.decide(status.pending[0].id, Allow())
        await pool.wait()
        assert "Serving" in model.requests[2].messages[-1].text
        assert [each.id for each in await pool.resume_all()] == ["lead"]
        await eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        assert not is_gone(pid := int((tmp_path / "pid").read_text()))
    assert is_gone(pid)
