"""What a workspace keeps from a model, and one user's files from another."""

import pytest

from retinue import Allow, Runner, Workspace
from retinue.testing import call
from retinue.tools.workspace import has_one_folder
from tests.support.parts import llm, results

pytestmark = pytest.mark.usefixtures("system_programs")


async def use(workspace, *calls, **options):
    agent = llm("a", list(calls), "Done", tools=workspace.tools())
    await Runner(agent).run("Go", **options)
    return results(agent)


def sandboxed(root):
    workspace = Workspace(root)
    if problem := workspace.sandbox_problem():
        pytest.skip(problem)
    return workspace


@pytest.fixture
def project(tmp_path):
    for name in ".env", "app/.env.local", ".git/config":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("SECRET=1\n" if "env" in name else "old")
    (tmp_path / ".env.example").write_text("SAMPLE=\n")
    (tmp_path / "link").symlink_to(".env")
    (tmp_path / "dot").symlink_to(".git")
    return tmp_path


async def test_no_file_tool_touches_an_env_file(project):
    found = await use(
        Workspace(project),
        call("fs_grep", pattern="="),
        call("fs_glob", pattern="**/.en*"),
        *(call("fs_read", path=path) for path in (".env", "app/../app/.env.local", "link")),
        call("fs_write", path=".env", content=""),
        call("fs_edit", path="link", old_string="1", new_string="2"),
    )
    assert found[:2] == [".env.example:1:SAMPLE=", ".env.example"]
    assert all("is for keys" in text for text in found[2:])
    assert (project / ".env").read_text() == "SECRET=1\n"


async def test_a_command_reads_no_env_file_and_leaves_git_alone(project):
    commands = [
        "mv app moved; mv .env x; echo new > dot/config; mv .git y",
        "grep -r = . ; cat link",
    ]
    found = await use(sandboxed(project), *(call("bash_run", command=c) for c in commands))
    assert "SAMPLE=" in found[1]
    assert "SECRET" not in found[1]
    assert (project / ".git/config").read_text() == "old"


@pytest.mark.parametrize(
    "write",
    [
        call("fs_write", path="dot/config", content="new"),
        call("fs_edit", path=".git/config", old_string="old", new_string="new"),
        call("bash_run", command="git commit; printf new > .git/config"),
    ],
)
async def test_a_write_under_git_is_asked_for(project, write):
    workspace = sandboxed(project) if write.name == "bash_run" else Workspace(project)
    runner = Runner(llm("a", write, "Done", tools=workspace.tools()))
    (item,) = (await runner.run("Go", session_id="s")).pending
    assert (project / ".git/config").read_text() == "old"
    await runner.resume("s", {item.id: Allow()})
    assert (project / ".git/config").read_text() == "new"


async def test_each_user_has_a_folder(tmp_path):
    workspace = Workspace(lambda ctx: tmp_path / ctx.user_id)
    await use(workspace, call("fs_write", path="notes", content="Ann's"), user_id="ann")
    assert (tmp_path / "ann/notes").read_text() == "Ann's"
    for user in "bob", ".", "bob/../ann", str(tmp_path / "ann"):
        assert "Ann's" not in (await use(workspace, call("fs_grep", pattern="."), user_id=user))[0]
    if not workspace.sandbox_problem():
        cat = call("bash_run", command="cat notes ../ann/notes")
        assert (await use(workspace, cat, user_id="ann"))[0] == "Ann'sAnn's"
        assert "Ann's" not in (await use(workspace, cat, user_id="bob"))[0]


def test_only_a_fixed_folder_that_is_not_shared_is_listed():
    all_three = Workspace("w"), Workspace("w", shared=True), Workspace(lambda ctx: "w")
    assert [has_one_folder(w.tools()[0]) for w in all_three] == [True, False, False]
