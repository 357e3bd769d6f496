"""`retinue mcp` serves an agent."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client

from retinue import SessionService
from tests.support.processes import eventually

SERVE = ["-m", "retinue", "mcp", str(Path(__file__).with_name("desk.py"))]


async def test_the_official_client_talks_to_an_agent(tmp_path, caplog):
    db, errors = tmp_path / "desk.db", tmp_path / "errors"
    server = StdioServerParameters(command=sys.executable, args=[*SERVE, "--db", str(db)])
    reports = []
    with errors.open("w") as errlog:
        async with Client(stdio_client(server, errlog)) as client:

            async def report(progress, total, message):
                reports.append((progress, message))

            async def ask(**arguments):
                result = await client.call_tool("front_desk", arguments, progress_callback=report)
                status = result.structured_content["status"]
                assert result.is_error == (status != "ok")
                return status, result.content[0].text, result.structured_content["session_id"]

            (tool,) = (await client.list_tools()).tools
            assert (tool.name, tool.description) == ("front_desk", "Handles refunds.")
            assert tool.output_schema["required"] == ["status", "session_id", "text"]
            status, text, session = await ask(message="Olá")
            assert (status, text) == ("ok", "1: Olá")
            assert await ask(message="More", session_id=session) == ("ok", "3: More", session)

            said, warning, _ = (await client.call_tool("front_desk", {"message": "Ramble"})).content
            assert said.text == "Half a" and warning.text.startswith("warning: front desk: ")

            _, image, table, _ = (
                await client.call_tool("front_desk", {"message": "Export"})
            ).content
            assert (image.type, image.mime_type) == ("image", "image/png")
            assert (table.resource.uri, table.resource.blob) == (
                "attachment:///my%20stock.csv",
                "YSxi",
            )

            status, text, _ = await ask(message="Break")
            assert status == "failed" and "It broke" in text
            paused = await ask(message="Refund", session_id=session)
            assert paused[0] == "paused" and "needs approval to call refund" in paused[1]
            assert await ask(message="I approve", session_id=session) == paused
            assert (await ask(message="Go", session_id=session, allow="all"))[0] == "refused"
            assert (await ask(message=" "))[0] == "refused"
            assert (await ask(message="Hi", session_id="\0" * 5000))[0] == "failed"
            assert (await client.call_tool("refund", {"message": "Hi"})).is_error

            assert (await ask(message="x" * (2**22 + 1)))[0] == "refused"
            with pytest.raises(MCPError, match="over 32 MiB"):
                await ask(message="x" * 2**25)

            dawdling = asyncio.create_task(ask(message="Dawdle", session_id="slow"))
            await eventually(lambda: "Dawdling" in errors.read_text())
            await eventually(lambda: (1, "front desk") in reports)
            dawdling.cancel()
            await eventually(lambda: "Tidied up" in errors.read_text())
            assert (await ask(message="Hi", session_id="slow"))[0] == "ok"

    assert not caplog.records  # The client logs each line that is not a message.
    service = SessionService(db)
    stored = await service.get_session(app_name="app", user_id="user", session_id=session)
    await service.close()
    (pending,) = stored.pending
    said = errors.read_text()
    assert "Loading" in said and f"--allow {pending.id}" in said
    assert pending.id not in paused[1]


@pytest.mark.skipif(os.name == "nt", reason="it sends a signal")
def test_an_older_client_is_answered_and_ctrl_c_ends_the_server():
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)

    def heed_ctrl_c():  # A shell's background job inherits it as ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, *SERVE]
    with subprocess.Popen(command, text=True, preexec_fn=heed_ctrl_c, **pipes) as server:
        print(json.dumps(request), file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "front desk"
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 130
        assert server.stderr.read() == "Loading\nInterrupted.\n"
