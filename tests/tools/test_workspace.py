"""A workspace's options, and the walls that all of its file tools share."""

import os

import pytest

from retinue import UsageError
from retinue.testing import call
from retinue.tools.workspace import Workspace
from tests.support.parts import llm, of_kind, run


async def use(workspace, tool, /, **arguments):
    """What a model reads after one call. An error starts with "Error: "."""
    if not isinstance(workspace, Workspace):
        workspace = Workspace(workspace)
    agent = llm("worker", call(tool, **arguments), "Done", tools=workspace.tools())
    [event] = of_kind(await run(agent), "tool_executed")
    [message] = [m for m in agent.model.requests[-1].messages if m.role == "tool"]
    return "Error: " * event.is_error + message.text


def test_the_tools_say_what_they_do(tmp_path):
    workspace = Workspace(tmp_path / "new")
    tools = workspace.tools()

    assert tuple(tool.name for tool in tools) == Workspace.NAMES
    assert [tool.name for tool in tools if tool.read_only] == ["fs_read", "fs_glob", "fs_grep"]
    assert [tool.name for tool in tools if tool.idempotent] == ["fs_write"]
    assert [tool.spec.parameters["required"] for tool in tools] == [
        ["path"],
        ["path", "content"],
        ["path", "old_string", "new_string"],
        ["pattern"],
        ["pattern"],
        ["command"],
    ]
    assert workspace.tools("bash_run", "fs_read") == [tools[5], tools[0]]
    assert not workspace.root.exists()


def test_an_unknown_tool_is_refused_with_the_valid_ones(tmp_path):
    with pytest.raises(UsageError, match=r"Did you mean 'fs_read'\? Choose from: fs_read, fs_w"):
        Workspace(tmp_path).tools("fs_raed")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"root": None}, "path of a folder"),
        ({"root": ""}, "path of a folder"),
        ({"root": __file__}, "is a file"),
        ({"sandbox": None}, "True or False"),
        ({"command_timeout": 0}, "command_timeout is 0"),
        ({"search_timeout": "5"}, "search_timeout is '5'"),
        ({"max_output": 5}, "100 or more"),
        ({"readable": "tools"}, "a list of paths"),
        ({"readable": ["no-such-folder"]}, "does not exist"),
        ({"env": {"PORT": 80}}, "are text"),
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        Workspace(**{"root": tmp_path} | options)


@pytest.fixture
def root(tmp_path):
    """A workspace with links to a folder beside it, whose name starts like its own."""
    root, beside = tmp_path / "work", tmp_path / "work-private"
    root.mkdir()
    beside.mkdir()
    (root / "notes.txt").write_text("a public word\n")
    (beside / "diary.txt").write_text("a private word\n")
    (root / "file-link").symlink_to(beside / "diary.txt")
    (root / "folder-link").symlink_to(beside)
    (root / "dangling").symlink_to(beside / "new.txt")
    yield root
    assert {p.name: p.read_text() for p in beside.iterdir()} == {"diary.txt": "a private word\n"}


def every_use(path):
    return [
        ("fs_read", {"path": path}),
        ("fs_write", {"path": path, "content": "changed"}),
        ("fs_edit", {"path": path, "old_string": "word", "new_string": "deed"}),
        ("fs_grep", {"pattern": "word", "path": path}),
        ("fs_glob", {"pattern": path}),
    ]


@pytest.mark.parametrize(
    "path",
    ["../work-private/diary.txt", "{}-private/diary.txt", "file-link", "folder-link/*", "dangling"],
)
async def test_no_tool_leaves_the_workspace(root, path):
    for tool, arguments in every_use(path.format(root)):
        assert "leads outside the workspace" in await use(root, tool, **arguments)


async def test_a_search_passes_over_links_that_lead_outside(root):
    assert await use(root, "fs_glob", pattern="**") == "notes.txt"
    assert await use(root, "fs_glob", pattern="*/*") == "No matches."
    assert await use(root, "fs_grep", pattern="word") == "notes.txt:1:a public word"
    assert "cannot have .." in await use(root, "fs_glob", pattern="*/../../*")


async def test_a_link_that_loops_hides_no_way_out(root):
    (root / "loop").symlink_to("loop")
    for tool, arguments in every_use("loop/../folder-link/diary.txt"):
        assert (await use(root, tool, **arguments)).startswith("Error: ")
    assert "link that loops" in await use(root, "fs_read", path="loop")


async def test_a_folder_that_becomes_a_link_after_the_check_is_not_followed(root, monkeypatch):
    workspace, realpath = Workspace(root), os.path.realpath

    def look_then_swap(path):
        (root / "folder-link").rename(root / "aside")
        real = realpath(path)
        (root / "aside").rename(root / "folder-link")
        return real

    monkeypatch.setattr(os.path, "realpath", look_then_swap)
    for tool, arguments in every_use("folder-link/diary.txt")[:4]:
        assert (await use(workspace, tool, **arguments)).startswith("Error: Cannot ")


async def test_paths_and_links_that_stay_inside_work(root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    (root / "latest").symlink_to("notes.txt")
    workspace = Workspace(tmp_path / "alias")

    await use(workspace, "fs_edit", path="latest", old_string="word", new_string="deed")
    assert (root / "latest").is_symlink()
    for path in ("latest", "./sub/../notes.txt", str(tmp_path / "alias/notes.txt")):
        assert await use(workspace, "fs_read", path=path) == "a public deed\n"


async def test_no_tool_waits_on_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for tool, arguments in every_use("pipe")[:4]:
        assert "Error: pipe is no ordinary file" in await use(tmp_path, tool, **arguments)
    assert "not searched: pipe." in await use(tmp_path, "fs_grep", pattern="x")


@pytest.mark.parametrize(("path", "words"), [("a\0b", "NUL"), ("n" * 300, "name too long")])
async def test_an_impossible_path_is_explained(tmp_path, path, words):
    for tool, arguments in every_use(path):
        assert words in await use(tmp_path, tool, **arguments)


async def test_the_tools_work_where_folders_have_no_descriptors(root, monkeypatch):
    monkeypatch.setattr("retinue.tools.workspace.root.HAS_DIR_FD", False)  # As on Windows.
    await use(root, "fs_write", path="a/b.txt", content="one")
    await use(root, "fs_edit", path="a/b.txt", old_string="one", new_string="two")

    assert await use(root, "fs_grep", pattern="two") == "a/b.txt:1:two"
    assert "leads outside" in await use(root, "fs_read", path="file-link")
