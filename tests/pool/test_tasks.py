import json

import pytest

from retinue import AgentError, Allow, ChatCompletionsModel, FunctionTool, Throttled, UsageError
from retinue.pool import AgentPool, AgentTemplate, Permission, Subagents, task_run
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.support.parts import llm, results, run
from tests.support.provider import Provider

WRITE = call("fs_write", path="out.txt", content="Written")


def task(template, **more):
    return call(
        "task_run", description="Do it", prompt="Please", agent_template_id=template, **more
    )


def template(id, *script, **options):
    return AgentTemplate(id=id, model=ScriptedModel(script) if script else None, **options)


async def send(*templates, **options):
    async with AgentPool(templates, **options) as pool:
        return await (await pool.create("a", template_id=templates[0].id)).send("Go")


async def test_a_plain_agent_delegates_and_reads_status_template_and_text():
    coder = template("coder", "Coded", when_to_use="Writes code", system_prompt="In {language}")
    arguments = {"description": "Sort", "prompt": "Sort it", "context": "Fast"}
    boss = llm(
        "boss",
        call("task_run", agentTemplateId="coder", **arguments),
        "Done",
        tools=[task_run([coder])],
    )

    result = await run(boss, state={"language": "C"})

    (request,) = coder.model.requests
    assert [m.text for m in request.messages] == [
        "# Task: Sort\n\nSort it\n\n# Additional Context\nFast"
    ]
    assert request.instruction == "In C"
    assert "- coder: Writes code" in boss.model.requests[0].tools[0].description
    assert json.loads(results(boss)[0]) == {"status": "ok", "template": "coder", "text": "Coded"}
    assert result.usage.requests == 3


async def test_only_allowed_templates_are_offered_and_run():
    subagents = Subagents(templates=["reader"])
    boss = template("boss", task("writer"), "Sorry", tools=["task_run"], subagents=subagents)
    await send(boss, template("reader"), writer := template("writer", "Ran"))

    offered = boss.model.requests[0].tools[0].parameters["properties"]["agent_template_id"]
    assert (offered["enum"], writer.model.requests) == (["reader"], [])
    assert "Choose from: reader." in results(boss)[0]
    with pytest.raises(UsageError, match="Did you mean 'boss'"):
        AgentPool([template("boss", subagents=Subagents(templates=["bos"]))])


@pytest.mark.parametrize("inherit", [True, False])
@pytest.mark.parametrize("depth", [0, 1, 3])
async def test_no_descendant_can_raise_the_depth(depth, inherit):
    def dig(request):
        return task("digger") if len(request.messages) == 1 else "Done"

    top = Subagents(depth=depth, inherit_config=inherit)
    result = await send(
        template("top", tools=["task_run"], subagents=top),
        template("digger", tools=["task_run"], subagents=Subagents(depth=9, inherit_config=False)),
        model=FunctionModel(dig),
    )
    assert max(len(event.path) for event in result.events) == depth + 1


@pytest.mark.parametrize(("inherit", "offered"), [(True, ["mid", "x"]), (False, ["y"])])
async def test_inherit_config_says_whose_settings_a_child_delegates_under(inherit, offered):
    subagents = Subagents(depth=2, templates=["mid", "x"], inherit_config=inherit)
    mid = template("mid", "Done", tools=["task_run"], subagents=Subagents(templates=["y"]))
    top = template("top", task("mid"), "Done", tools=["task_run"], subagents=subagents)
    await send(top, mid, template("x"), template("y"))
    assert (
        mid.model.requests[0].tools[0].parameters["properties"]["agent_template_id"]["enum"]
        == offered
    )


@pytest.mark.parametrize(
    ("parent", "override", "own", "outcome"),
    [
        (Permission(deny_tools=["fs_write"]), Permission("auto"), None, "denied"),
        (Permission("readonly"), Permission("auto"), None, "denied"),
        (Permission("approval"), None, Permission("auto"), "paused"),
        (Permission("approval"), Permission("auto"), None, "written"),
        (Permission("approval"), Permission(deny_tools=["bash_run"]), None, "paused"),
        (None, Permission("approval"), None, "paused"),
        (None, Permission("auto"), Permission("approval"), "paused"),
        (None, Permission(allow_tools=["fs_read"]), None, "denied"),
    ],
)
async def test_a_child_gets_no_more_than_its_parent_grants(
    tmp_path, parent, override, own, outcome
):
    options = {
        "tools": ["task_run"],
        "permission": parent,
        "subagents": Subagents(permission=override),
    }
    child = template("child", WRITE, "Done", tools=["fs_write"], permission=own)

    result = await send(
        template("top", task("child"), "Done", **options), child, workspace=tmp_path
    )

    assert (tmp_path / "out.txt").exists() == (outcome == "written")
    assert [item.tool for item in result.pending] == ["fs_write"] * (outcome == "paused")
    assert outcome != "denied" or "Permission denied" in results(child)[0]


@pytest.mark.parametrize("from_code", [False, True])
async def test_a_childs_approval_pauses_the_parent_and_survives_a_restart(tmp_path, from_code):
    def pool(top, child):
        gate = Subagents(permission=Permission("approval"))
        templates = [
            template("top", *top, tools=["task_run"], subagents=gate),
            template("child", *child, tools=["fs_write"]),
        ]
        return AgentPool(templates, session_service=tmp_path / "pool.db", workspace=tmp_path)

    async with pool([task("child")], [WRITE]) as first:
        agent = await first.create("a", template_id="top")
        paused = await (
            agent.delegate_task("Do it", "Please", "child") if from_code else agent.send("Go")
        )
        assert (paused.status, paused.pending[0].path) == ("paused", ("top", "child"))

    async with pool(["All done"], ["Wrote it"]) as second:
        agent, seen = await second.resume("a"), []
        agent.on("tool_executed", lambda event: seen.append((event.agent, event.tool)))
        result = await agent.decide(paused.pending[0].id, Allow())
        assert [header.id for header in await second.session_service.list_sessions()] == ["a"]

    assert result.text == ("Wrote it" if from_code else "All done")
    assert seen == [("child", "fs_write"), ("top", "task_run")][: 2 - from_code]
    assert (tmp_path / "out.txt").read_text() == "Written"


async def test_delegate_task_keeps_the_same_limits_and_the_parent_hears_of_it():
    top = template("top", "Noted", subagents=Subagents(templates=["child"]))
    async with AgentPool([top, template("child", "Found it"), template("other")]) as pool:
        agent = await pool.create("a", template_id="top")
        result = await agent.delegate_task("Find", "Look", "child")
        with pytest.raises(UsageError, match="Choose from: child"):
            await agent.delegate_task("Find", "Look", "other")
        await agent.send("Well?")

    assert (result.status, result.template, result.text, result.state) == (
        "ok",
        "child",
        "Found it",
        {},
    )
    assert "[child]: Found it" in top.model.requests[0].messages[0].text


@pytest.mark.parametrize(
    ("given", "own", "asked"),
    [
        (None, None, ("parent", "big")),
        (None, "tiny", ("parent", "tiny")),
        ("small", "tiny", ("parent", "small")),
        ("qwen3:8b", None, ("parent", "qwen3:8b")),
        ({"provider": "openai", "model": "small"}, None, ("parent", "small")),
        ({"provider": "deepseek", "model": "chat"}, None, ("other", "chat")),
        ("object", "tiny", ("other", "object")),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, Throttled])
async def test_the_ways_to_give_a_child_its_model(given, own, asked, wrap, monkeypatch):
    with Provider(key="sk-parent-key") as parent, Provider(key="sk-other-key") as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv("DEEPSEEK_BASE_URL", other.url)
        monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-other-key")
        model = ChatCompletionsModel("big", base_url=parent.url, api_key="sk-parent-key")
        async with AgentPool([template("top"), AgentTemplate(id="child", model=own)]) as pool:
            agent = await pool.create("a", template_id="top", model=wrap(model))
            choice = other.model("object") if given == "object" else given
            await agent.delegate_task("Do it", "Please", "child", model=choice)

    servers = {"parent": parent, "other": other}
    assert [(name, r["model"]) for name, server in servers.items() for r in server.requests] == [
        asked
    ]


@pytest.mark.parametrize(
    ("spec", "vendor"), [("qwen3:8b", "OPENAI"), ("deepseek-chat", "DEEPSEEK")]
)
async def test_a_bare_name_keeps_the_provider_of_a_wrapped_string(spec, vendor, monkeypatch):
    with Provider(key="sk-parent-key") as parent, Provider() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv(f"{vendor}_BASE_URL", parent.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "sk-parent-key")
        async with AgentPool([template("top"), template("child")], model=Throttled(spec)) as pool:
            agent = await pool.create("a", template_id="top")
            await agent.delegate_task("Do it", "Please", "child", model="small")

    assert [request["model"] for request in parent.requests] == ["small"]


async def test_a_model_cannot_start_a_download():
    boss = llm(
        "boss",
        task("child", model="local:some/model"),
        "Sorry",
        tools=[task_run([template("child")])],
    )
    await run(boss)
    assert "may not choose a local model" in results(boss)[0]


@pytest.mark.parametrize("listed", [[], ["deepseek:other"]])
async def test_a_model_reaches_another_provider_only_if_it_is_listed(listed, monkeypatch):
    with Provider(key="sk-other-key") as other:
        monkeypatch.setenv("DEEPSEEK_BASE_URL", other.url)
        monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-other-key")
        tool = task_run([template("child")], subagents=Subagents(models=listed))
        boss = llm("boss", task("child", model="deepseek:other"), "ok", tools=[tool])
        await run(boss)
    assert len(other.requests) == len(listed)
    assert ("may not choose another provider" in results(boss)[0]) != bool(listed)


async def test_a_childs_failure_is_a_tool_error():
    child = template("child", OSError("down"), tools=[FunctionTool(lambda: 1, name="f")])
    await run(boss := llm("boss", task("child"), "Sorry", tools=[task_run([child])]))
    assert results(boss) == ["boss > child failed with OSError: down"]


@pytest.mark.parametrize(("own", "status"), [("readonly", "ok"), ("auto", "paused")])
async def test_a_child_that_inherits_may_still_only_add_to_its_childrens_rules(
    tmp_path, own, status
):
    gate = Subagents(depth=2, permission=Permission("approval"))
    below = Subagents(permission=Permission(own))
    result = await send(
        template("top", task("mid"), "Done", tools=["task_run"], subagents=gate),
        template("mid", task("low"), "Done", tools=["task_run"], subagents=below),
        template("low", WRITE, "Done", tools=["fs_write"]),
        workspace=tmp_path,
    )
    assert (result.status, (tmp_path / "out.txt").exists()) == (status, False)


async def test_delegate_task_is_denied_where_task_run_is():
    top = template("top", permission=Permission(deny_tools=["task_run"]))
    async with AgentPool([top, template("child", "Ran")]) as pool:
        agent = await pool.create("a", template_id="top")
        with pytest.raises(AgentError, match="Permission denied"):
            await agent.delegate_task("Do it", "Please", "child")
