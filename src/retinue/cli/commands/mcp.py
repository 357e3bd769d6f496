"""`retinue mcp`: an agent as the one tool of an MCP server, on standard input and output."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import msgspec

from retinue._util.extras import needs_extra
from retinue.cli.commands.driver import Launch
from retinue.cli.render import output, pauses
from retinue.kernel import Pending, RetinueError, SessionPaused, identifier, to_jsonable
from retinue.sessions.service import new_id

if TYPE_CHECKING:
    from mcp import types


class ToolInput(msgspec.Struct, forbid_unknown_fields=True):
    message: Annotated[
        str, msgspec.Meta(pattern=r"\S", description="The whole task: it sees nothing else.")
    ]
    session_id: Annotated[
        str | None,
        msgspec.Meta(description="From an earlier result, to go on with that conversation."),
    ] = None


def mcp(launch: Launch) -> None:
    """Serve an agent as an MCP tool, on standard input and output."""
    with needs_extra("mcp", "`retinue mcp`"):
        from mcp import Client  # noqa: F401  Version 1 of the SDK has none.
    # Before the user's code is loaded, so that none of it can read or write the protocol.
    output.reserve()
    requests = _reserve_input()
    asyncio.run(_serve(AgentServer(launch), requests))


class AgentServer:
    """The tool takes messages and no decisions, so a client cannot approve what it asked for."""

    def __init__(self, launch: Launch) -> None:
        self.runner = launch.runner()
        self._launch = launch
        self._name = identifier(self.runner.agent.name)

    async def list_tools(self, *_: object) -> "types.ListToolsResult":
        from mcp import types

        agent = self.runner.agent
        description = agent.description or f"Ask {agent.name}."
        schema = msgspec.json.schema(ToolInput)["$defs"]["ToolInput"]
        tool = types.Tool(name=self._name, description=description, input_schema=schema)
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        self, _: object, call: "types.CallToolRequestParams"
    ) -> "types.CallToolResult":
        if call.name != self._name:
            return _result("refused", f"There is no tool {call.name!r}. Call {self._name!r}.")
        try:
            given = msgspec.convert(call.arguments or {}, ToolInput)
        except msgspec.ValidationError as error:
            return _result("refused", f"{error}. Give a message, and optionally a session_id.")
        session_id = given.session_id or new_id()
        try:
            result = await self.runner.run(
                given.message, session_id=session_id, user_id=self._launch.user
            )
        except SessionPaused as error:
            return self._paused(session_id, error.pending)
        except RetinueError as error:
            output.tell(f"Error: {error}")
            return _result("failed", str(error), session_id)
        if result.status == "paused":
            return self._paused(session_id, result.pending)
        answer = _result("ok", result.text, session_id, output=to_jsonable(result.output))
        # Warnings go in the result, since standard error does not reach the client's model.
        warnings = [f"warning: {text}" for text in result.warnings]
        answer.content[1:1] = [answer.content[0].model_copy(update={"text": w}) for w in warnings]
        return answer

    def _paused(self, session_id: str, pending: list[Pending]) -> "types.CallToolResult":
        if self._launch.durable:
            how = "Whoever runs the server can decide, with `retinue resume`. You cannot."
            resume = partial(self._launch.resume_command, session_id)
            output.tell(pauses.instructions(pending, resume))
        else:
            how = "Nobody can decide, since the server was started without --db."
        parts = ["The run is not finished: it waits for a person.", *map(pauses.describe, pending)]
        return _result("paused", "\n\n".join([*parts, how]), session_id)


def _result(status: str, text: str, session_id: str = "", **more: Any) -> "types.CallToolResult":
    from mcp import types

    # Many clients show their model the text alone, so the session is named there too.
    texts = [text, f"session_id: {session_id}"] if session_id else [text]
    return types.CallToolResult(
        content=[types.TextContent(type="text", text=to_jsonable(text)) for text in texts],
        structured_content=to_jsonable({"status": status, "session_id": session_id, "text": text})
        | more,
        is_error=status != "ok",
    )


async def _serve(service: AgentServer, requests: TextIO) -> None:
    from importlib.metadata import version

    import anyio
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

    server = Server(
        service.runner.agent.name,
        version=version("retinue"),
        on_list_tools=service.list_tools,
        on_call_tool=service.call_tool,
    )
    incoming: Any = _lines(requests)
    async with service.runner, stdio_server(incoming, anyio.wrap_file(output.stdout)) as streams:
        reading, writing = streams
        await server.run(reading, writing, server.create_initialization_options())


async def _lines(file: TextIO) -> AsyncIterator[str]:
    """The SDK's own reader cannot be stopped, so Ctrl-C would wait for one more line."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError):
                for line in file:
                    loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        yield line


def _reserve_input() -> TextIO:
    """Take standard input for ourselves. Agents and their child processes find it empty."""
    number = sys.stdin.fileno()
    ours = os.fdopen(os.dup(number), encoding="utf-8", errors="replace", closefd=False)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), number)
    return ours
