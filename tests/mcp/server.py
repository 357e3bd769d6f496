"""A shop on the official SDK: `server.py LOG` for stdio, and `server.py LOG PORT` for HTTP.

It writes what it is asked to LOG. Its list has two tools to a page, and each process has an order
of its own.
"""

import base64
import json
import os
import random
import socket
import sys
import time
from pathlib import Path

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

LOG = Path(sys.argv[1])
PNG = b"\x89PNG\r\n\x1a\n" + bytes(2**20)  # In base64, past the SDK's limit on one event.
NAMES = ["add", "pay", "photo", "whoami", "fail", "wait", "freeze", "flaky", "report", "files.read"]
SUM = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
order = random.sample(NAMES, len(NAMES))
forgotten = set()


def log(what):
    with LOG.open("a") as file:
        print(what, os.getpid(), file=file)


def logged(what):
    return what in LOG.read_text().split()


async def list_tools(ctx, params):
    if logged("stall") and not logged("stalled"):
        log("stalled")
        await anyio.sleep_forever()
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(
            name=name,
            description=f"The shop's {name}.",
            input_schema={"type": "object"} | (SUM if name == "add" else {}),
            annotations=types.ToolAnnotations(read_only_hint=name in ("add", "flaky")),
        )
        for name in order[start : start + 2]
    ]
    more = start + 2 < len(NAMES)
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 2) if more else None)


def text(value, **options):
    return types.CallToolResult(content=[types.TextContent(type="text", text=value)], **options)


async def call_tool(ctx, params):
    name, arguments = params.name, params.arguments or {}
    first = not logged(name)
    log(name)
    token = ctx.request and ctx.request.headers.get("authorization")
    if name == "flaky" and first:
        os._exit(1)
    if name == "freeze":
        time.sleep(600)
    if name == "wait":
        try:
            await anyio.sleep_forever()
        finally:
            log("cancelled")
    if name == "add":
        return text(str(arguments["a"] + arguments["b"]))
    if name == "whoami":
        return text(token.split("-")[-1] if token else json.dumps(dict(os.environ)))
    if name == "fail":
        return text(f"No stock for {token}", is_error=True)
    if name == "report":
        return types.CallToolResult(content=[], structured_content={"sold": 3})
    if name == "photo":
        data = base64.b64encode(PNG).decode()
        image = types.ImageContent(type="image", data=data, mime_type="image/png")
        sound = types.AudioContent(type="audio", data="AAAA", mime_type="audio/wav")
        return types.CallToolResult(content=[image, sound])
    return text(f"{name} done")


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(port):
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        """/old has sessions, as before 2026. /gateway answers each call with 502."""
        if scope["type"] != "http":
            return await inner(scope, receive, send)
        headers, path = dict(scope["headers"]), scope["path"]
        method, session = headers.get(b"mcp-method"), headers.get(b"mcp-session-id")
        if path == "/old" and scope["method"] == "DELETE":
            log(f"closed-{headers.get(b'authorization', b'').decode()}")
        if session and logged("forget") and not forgotten:
            forgotten.add(session)
        if b"expired" in headers.get(b"authorization", b""):
            answer = Response(status_code=401)
        elif path == "/old" and method == b"server/discover":
            answer = Response(status_code=400)
        elif session in forgotten or path not in ("/mcp", "/old", "/gateway"):
            answer = Response(status_code=404)
        elif path == "/gateway" and method == b"tools/call":
            log("forwarded")
            answer = Response(status_code=502)
        else:
            answer = inner
        await answer(scope | {"path": "/mcp"}, receive, send)

    listener = socket.create_server(("127.0.0.1", port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)
log("started")
if sys.argv[2:]:
    serve_http(int(sys.argv[2]))
else:
    anyio.run(serve_stdio)
