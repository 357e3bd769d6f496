"""The protocol's reference servers, from npm. No tool that reaches the network is called."""

import shutil
import subprocess

import pytest

from retinue import McpServer
from retinue.testing import call
from tests.mcp.test_tools import offered
from tests.support.parts import llm, of_kind, results, run

pytestmark = pytest.mark.slow

VERSION = "2026.8.31"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(70_000)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    node, npm = shutil.which("node"), shutil.which("npm")
    if not (node and npm):
        pytest.skip("needs node and npm")
    folder = tmp_path_factory.mktemp("npm")
    names = [f"@modelcontextprotocol/server-{name}" for name in ("everything", "filesystem")]
    install = [npm, "install", "--prefix", folder, "--ignore-scripts", "--no-audit"]
    subprocess.run([*install, *(f"{name}@{VERSION}" for name in names)], check=True, timeout=600)
    return lambda name, *args: [node, folder / "node_modules/.bin" / f"mcp-server-{name}", *args]


async def test_everything(command):
    calls = [
        call("echo", message="Olá"),
        call("get-sum", a=2, b=3),
        call("get-tiny-image"),
        call("get-structured-content", location="Chicago"),
        call("get-resource-reference", resourceType="Blob", resourceId=1),
        call("get-resource-links", count=2),
        call("trigger-long-running-operation", duration=0.4, steps=2),
    ]
    async with McpServer("all", command=command("everything", "stdio")) as server:
        result = await run(agent := llm("a", calls, "Done", tools=[server]))

    assert not any(message.is_error for message in result.messages)
    echo, total, _, weather, *_ = results(agent)
    assert "Olá" in echo and "5" in total and weather.count("temperature") == 1
    assert [media.mime_type for media in result.media] == ["image/png", "text/plain"]
    assert (1, 2) in [(event.done, event.total) for event in of_kind(result, "progress")]
    assert "simulate-research-query" not in offered(agent)
    assert "'all' says this about its tools" in agent.model.requests[0].instruction


async def test_filesystem(command, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "photo.png").write_bytes(PNG)
    (allowed / "empty.txt").touch()
    (tmp_path / "outside.txt").write_text("Private")
    note = str(allowed / "note.txt")
    calls = [
        call("write_file", path=note, content="Olá"),
        call("read_text_file", path=note),
        call("read_text_file", path=str(allowed / "empty.txt")),
        call("read_media_file", path=str(allowed / "photo.png")),
        call("list_directory", path=str(allowed)),
        call("read_text_file", path=str(tmp_path / "outside.txt")),
    ]
    async with McpServer("files", command=command("filesystem", allowed)) as server:
        result = await run(agent := llm("a", calls, "Done", tools=[server]))

    _, text, empty, photo, names, outside = results(agent)
    assert (text, empty, names.count("note.txt")) == ("Olá", "", 1) and "denied" in outside
    assert [media.content for media in result.media] == [PNG] and len(photo) < 100
