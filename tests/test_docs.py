"""The manual's code and the examples run, and the manual's links lead somewhere."""

import ast
import asyncio
import json
import re
import runpy
from pathlib import Path

import pytest

from retinue import Runner, ToolCall
from tests.provider import Provider

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
    assert not provider.refused


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, provider):
    text, names = page.read_text(), {"__name__": "__main__"}
    with asyncio.Runner() as loop:
        for block in BLOCK.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if (waiting := eval(code, names)) is not None:
                loop.run(waiting)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def sample(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: sample(field) for name, field in schema.get("properties", {}).items()}
    if schema.get("type") == "array":
        return [sample(schema["items"])] * 2
    return {"integer": 7, "number": 80, "boolean": True}.get(schema.get("type"), "some words")


def try_the_first_tool(body):
    """Use the first tool once, unless the conversation has been passed on already."""
    system, last = body["messages"][0]["content"], body["messages"][-1]
    if schema := re.search(r"JSON Schema:\n(.*)", system):
        return json.dumps(sample(json.loads(schema[1])))
    if "tools" not in body or last["role"] == "tool":
        return "Some words"
    tool = body["tools"][0]["function"]
    if tool["name"].startswith("transfer") and "transferred the conv" in str(body["messages"]):
        return "Some words"
    return ToolCall(tool["name"], sample(tool["parameters"]))


EXAMPLES = {
    "agent_as_tool": ("cook", 3),
    "chain": ("writer", 2),
    "composition": ("planner", 3),
    "cycle": ("writer", 2),
    "graph": ("report", 3),
    "handoffs": ("support", 2),
    "parallel": ("panel", 3),
    "refund": ("refunds", 1),
    "sub_agents": ("catalogue", 3),
    "team": ("titler", 5),
    "transfer_proxy": ("gardener", 2),
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
async def test_an_example_runs(path, provider):
    provider.script = try_the_first_tool
    result = await Runner(runpy.run_path(str(path))["agent"]).run("Hello")

    assert (result.agent, result.usage.requests) == EXAMPLES[path.stem]
    assert result.status == ("paused" if path.stem == "refund" else "ok")
    assert not [e for e in result.events if e.kind == "warning" or getattr(e, "is_error", False)]


def test_the_handoff_example_prints_its_conversation(provider, capsys):
    provider.script = try_the_first_tool
    runpy.run_path(str(ROOT / "examples/handoffs.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines[3:]] == ["sales", "support", "user", "support"]


def debate(body):
    return re.search(r"@\w+", body["messages"][0]["content"])[0] + " I disagree."


@pytest.mark.parametrize(
    ("name", "script", "printed"),
    [
        ("coordinator", try_the_first_tool, "coordinator > researcher used fs_read"),
        ("pipeline", None, "OK\n\nOK"),
        ("debate", debate, "Pro: @Con I disagree.\n\nCon: @Pro I disagree.\n\n" * 2),
    ],
)
def test_a_pool_example_runs(name, script, printed, provider, capsys, monkeypatch):
    provider.script = script
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(ROOT / f"examples/pool/{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
