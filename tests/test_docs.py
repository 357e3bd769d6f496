"""The manual's code, its commands and the examples run, and its links lead somewhere."""

import ast
import asyncio
import json
import re
import runpy
import shutil
from pathlib import Path

import pytest

from retinue import Runner, ToolCall
from tests.support.manual import FENCE, Shell, commands, faults

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def provider(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return provider


def run_page(page, shell=None):
    """Go through the blocks in order. One that starts with a file's name is saved as that file."""
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    with asyncio.Runner() as loop:
        for block in FENCE.finditer(text):
            language, body = block.groups()
            if language == "python" and (file := re.match(r"# (\S+\.py)\n", body)):
                compile(body, file[1], "exec")
                if shell:
                    Path(file[1]).write_text(body, "utf-8")
            elif language == "python":
                source = "\n" * text.count("\n", 0, block.start(2)) + body
                code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if (waiting := eval(code, names)) is not None:
                    loop.run(waiting)
            elif language == "json":
                json.loads(body)
            elif language == "diff" and shell:
                patch(body)
            elif shell:
                for line, shown in commands(language, body):
                    shell.run(line, shown)


def patch(diff):
    head, *hunks = diff.split("@@\n")
    file = Path(head.removeprefix("--- ").strip())
    for hunk in hunks:
        lines, text = hunk.splitlines(keepends=True), file.read_text("utf-8")
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        file.write_text(text.replace(old, new), "utf-8")


def pages_with(*languages):
    having = [p for p in PAGES if any(f"```{name}\n" in p.read_text("utf-8") for name in languages)]
    return pytest.mark.parametrize("page", having, ids=lambda page: page.name)


@pages_with("python", "json")
def test_the_code_on_a_page_runs(page, provider):
    run_page(page)


@pytest.mark.slow
@pages_with("sh", "console")
def test_the_commands_on_a_page_run(page, provider):
    for folder in "examples", "tests/gallery":
        shutil.copytree(ROOT / folder, folder)
    provider.script = try_the_first_tool
    with Shell() as shell:
        run_page(page, shell)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_on_a_page_exist(page):
    """This covers those that cannot be run, and those in running text."""
    text = page.read_text("utf-8")
    lines = [line for block in FENCE.findall(text) for line, _ in commands(*block)]
    lines += re.findall(r"`([^`]+)`", FENCE.sub("", text))
    assert [fault for line in lines for fault in faults(line)] == []


def test_a_wrong_command_is_noticed():
    for line in (
        "retinue walk",
        "A=1 retinue sessions erase s1",
        "retinue run a.py | retinue sessions import - --to b.db",
        "retinue run examples/gone.py",
        "make tea",
        "pip install '.[server,tea]'",
    ):
        assert len(list(faults(line))) == 1, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", target.read_text("utf-8")))
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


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


def delegate_once(body):
    return "Noted." if "[Background task" in str(body["messages"]) else try_the_first_tool(body)


def debate(body):
    return re.search(r"@\w+", body["messages"][0]["content"])[0] + " I disagree."


@pytest.mark.parametrize(
    ("name", "script", "printed"),
    [
        ("coordinator", try_the_first_tool, "coordinator > researcher used fs_read"),
        ("repair", delegate_once, "] prices_fixer finished: "),
        ("pipeline", None, "OK\n\nOK"),
        ("debate", debate, "Allow: @Toll I disagree.\n\n"),
    ],
)
def test_a_pool_example_runs(name, script, printed, provider, capsys, monkeypatch):
    provider.script = script
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(ROOT / f"examples/pool/{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
