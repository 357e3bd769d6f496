"""`retinue mcp`: an agent as the one tool of an MCP server, on standard input and output."""

import asyncio
import os
import re
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal
from urllib.parse import quote

import msgspec

from retinue._util.extras import needs_extra
from retinue.cli.commands.background import finish_tasks
from retinue.cli.commands.launch import Launch
from retinue.cli.loading.files import MAX_MESSAGE
from retinue.cli.render import output, pauses
from retinue.kernel import Media, Pending, RetinueError, SessionPaused, identifier, to_jsonable
from retinue.runner import RunResult
from retinue.sessions.names import new_id

if TYPE_CHECKING:
    from mcp import types

MAX_LINE = 8 * MAX_MESSAGE  # Bytes. JSON may spell one character with six.
HEARTBEAT = 1.0  # Seconds. Clients give up on a call that reports no progress for long.

# A request's id, where clients put it: before the parameters, or after them.
_ID = rb'"id"\s*:\s*(0|-?[1-9]\d{0,17}|"[\w.:-]{0,100}")'
_LEADING_ID, _TRAILING_ID = re.compile(rb"\s*\{[^{]*?" + _ID), re.compile(_ID + rb"[^}]*\}\s*$")


class ToolInput(msgspec.Struct, forbid_unknown_fields=True):
    message: Annotated[
        str, msgspec.Meta(pattern=r"\S", description="The whole task: it sees nothing else.")
    ]
    session_id: Annotated[
        str | None,
        msgspec.Meta(description="From an earlier result, to go on with that conversation."),
    ] = None


class ToolOutput(msgspec.Struct):
    status: Literal["ok", "paused", "waiting", "failed", "refused"]
    session_id: str
    text: str
    output: Annotated[Any, msgspec.Meta(description="The reply as data, if the run finished.")] = (
        msgspec.UNSET
    )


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
        _, schemas = msgspec.json.schema_components([ToolInput, ToolOutput])
        tool = types.Tool(
            name=self._name,
            description=description,
            input_schema=schemas["ToolInput"],
            output_schema=schemas["ToolOutput"],
        )
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        self, request: Any, call: "types.CallToolRequestParams"
    ) -> "types.CallToolResult":
        if call.name != self._name:
            return _result("refused", f"There is no tool {call.name!r}. Call {self._name!r}.")
        try:
            given = msgspec.convert(call.arguments or {}, ToolInput)
        except msgspec.ValidationError as error:
            return _result("refused", f"{error}. Give a message, and optionally a session_id.")
        if len(given.message) > MAX_MESSAGE:
            return _result("refused", f"The message is over {MAX_MESSAGE:,} characters. Send less.")
        session_id = given.session_id or new_id()
        try:
            results = await self._run(given.message, session_id, request.session)
        except SessionPaused as error:
            return _result("paused", self._paused(session_id, error.pending), session_id)
        except RetinueError as error:
            output.tell(f"Error: {error}")
            return _result("failed", str(error), session_id)
        last = next((each for each in results if each.status != "ok"), results[-1])
        text = "\n\n".join(filter(None, map(self._text, results)))
        more = {"output": to_jsonable(last.output)} if last.status in ("ok", "blocked") else {}
        answer = _result(last.status, text, session_id, **more)
        # Warnings go in the result, since standard error does not reach the client's model.
        warnings = [f"warning: {text}" for result in results for text in result.warnings]
        answer.content[1:1] = [answer.content[0].model_copy(update={"text": w}) for w in warnings]
        answer.content[-1:-1] = [_file(media) for result in results for media in result.media]
        return answer

    async def _run(self, message: str, session_id: str, client: Any) -> list[RunResult]:
        """The run, and what its background tasks lead to. The client hears who is at work."""
        doing, reports = self.runner.agent.name, count()

        async def report() -> None:
            while True:
                await client.report_progress(next(reports), message=doing)
                await asyncio.sleep(HEARTBEAT)

        reporter = asyncio.create_task(report())
        try:
            stream = self.runner.stream(message, session_id=session_id, user_id=self._launch.user)
            async with stream:
                async for event in stream:
                    if event.kind == "tool_call":
                        doing = f"{event.agent}: {event.tool}"
                    elif event.kind in ("agent_start", "model_start"):
                        doing = event.agent
            result, doing = stream.result, "background tasks"
            user = self._launch.user
            return [result, *await finish_tasks(self.runner, session_id, user, result.run_id)]
        finally:
            reporter.cancel()
            await asyncio.gather(reporter, return_exceptions=True)

    def _text(self, result: RunResult) -> str:
        if result.status == "paused":
            return self._paused(result.session_id, result.pending)
        if result.status == "waiting":
            return f"The run is not finished: it waits for {' and '.join(map(str, result.waits))}."
        return str(result.error) if result.status == "failed" else result.text

    def _paused(self, session_id: str, pending: list[Pending]) -> str:
        if self._launch.durable:
            how = "Whoever runs the server can decide, with `retinue resume`. You cannot."
            resume = partial(self._launch.resume_command, session_id)
            output.tell(pauses.instructions(pending, resume))
        else:
            how = "Nobody can decide, since the server was started without --db."
        parts = ["The run is not finished: it waits for a person.", *map(pauses.describe, pending)]
        return "\n\n".join([*parts, how])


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


def _file(media: Media) -> "types.ContentBlock":
    from mcp import types

    if media.mime_type.startswith("image/"):
        return types.ImageContent(type="image", data=media.data, mime_type=media.mime_type)
    uri = f"attachment:///{quote(media.name, safe='')}"
    blob = types.BlobResourceContents(uri=uri, blob=media.data, mime_type=media.mime_type)
    return types.EmbeddedResource(type="resource", resource=blob)


async def _serve(service: AgentServer, requests: BinaryIO) -> None:
    from importlib.metadata import version

    import anyio
    from mcp import types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
    from mcp.shared.message import SessionMessage

    async def lines() -> AsyncIterator[str]:
        async for line in _lines(requests):
            if isinstance(line, str):
                yield line
                continue
            text = f"The request is over {MAX_LINE >> 20} MiB. Send a shorter message."
            error = types.ErrorData(code=types.INVALID_REQUEST, message=text)
            await writing.send(
                SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=line.id, error=error))
            )

    server = Server(
        service.runner.agent.name,
        version=version("retinue"),
        on_list_tools=service.list_tools,
        on_call_tool=service.call_tool,
    )
    incoming: Any = lines()
    async with service.runner, stdio_server(incoming, anyio.wrap_file(output.stdout)) as streams:
        reading, writing = streams
        await server.run(reading, writing, server.create_initialization_options())


class OversizedLine(msgspec.Struct):
    id: int | str | None


def _read_lines(file: BinaryIO) -> Iterator[str | OversizedLine]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) <= MAX_LINE:
            yield line.decode(errors="replace")
            continue
        head, tail = line[:256], line[-256:]
        while not tail.endswith(b"\n") and (line := file.readline(2**20)):
            tail = (tail + line)[-256:]
        found = _LEADING_ID.match(head) or _TRAILING_ID.search(tail)
        yield OversizedLine(msgspec.json.decode(found[1]) if found else None)


async def _lines(file: BinaryIO) -> AsyncIterator[str | OversizedLine]:
    """The SDK's own reader cannot be stopped, so Ctrl-C would wait for one more line."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str | OversizedLine]()

    def read() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError):
                for line in _read_lines(file):
                    loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        yield line


def _reserve_input() -> BinaryIO:
    """Take standard input for ourselves. Agents and their child processes find it empty."""
    number = sys.stdin.fileno()
    ours = os.fdopen(os.dup(number), "rb", closefd=False)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), number)
    return ours
