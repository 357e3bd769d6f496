"""The least that does the job: aiohttp, json, and a commit for each message. It cannot resume."""

import asyncio
import json
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing

import aiohttp

SCHEMA = "CREATE TABLE messages (session text, seq int, body text, PRIMARY KEY (session, seq))"
JSON_TYPES = {str: "string", int: "integer", float: "number", list: "array", dict: "object"}
CONNECTIONS = 10


def describe(tool):
    kinds = {name: kind for name, kind in tool.__annotations__.items() if name != "return"}
    fields = {n: {"type": JSON_TYPES[k]} if k in JSON_TYPES else {} for n, k in kinds.items()}
    function = {"name": tool.__name__, "description": tool.__doc__}
    function["parameters"] = {"type": "object", "properties": fields}
    return {"type": "function", "function": function}


async def on_sqlite(stack, path):
    db = stack.enter_context(closing(sqlite3.connect(path, isolation_level=None)))
    for statement in "PRAGMA journal_mode = WAL", "PRAGMA synchronous = NORMAL", SCHEMA:
        db.execute(statement)

    async def save(row):
        db.execute("INSERT INTO messages VALUES (?, ?, ?)", row)

    return save


async def on_postgres(stack, url):
    from psycopg import AsyncConnection

    free = asyncio.Queue()
    for _ in range(CONNECTIONS):
        db = await stack.enter_async_context(await AsyncConnection.connect(url, autocommit=True))
        free.put_nowait(db)
    await db.execute(SCHEMA)

    async def save(row):
        db = await free.get()
        await db.execute("INSERT INTO messages VALUES (%s, %s, %s)", row)
        free.put_nowait(db)

    return save


async def read_stream(response, answer):
    """Yields the text, and fills `answer` in."""
    async for line in response.content:
        if not line.startswith(b"data: {") or not (choices := json.loads(line[6:])["choices"]):
            continue
        delta = choices[0]["delta"]
        if text := delta.get("content"):
            answer["content"] += text
            yield text
        for part in delta.get("tool_calls", ()):
            if part["index"] == len(answer["tool_calls"]):
                answer["tool_calls"].append(part)
            else:
                function = answer["tool_calls"][part["index"]]["function"]
                function["arguments"] += part["function"]["arguments"]


@asynccontextmanager
async def agent(script, url, db):
    tools, sessions = {tool.__name__: tool for tool in script.tools}, {}
    fixed = {"model": "gpt-4o", "stream": True, "tools": [*map(describe, script.tools)]}

    async def reply(session, text):
        history = sessions.setdefault(session, [{"role": "system", "content": script.instruction}])

        async def keep(**message):
            history.append(message)
            await save((session, len(history), json.dumps(message)))

        await keep(role="user", content=text)
        while history[-1]["role"] != "assistant":
            answer, body = {"content": "", "tool_calls": []}, fixed | {"messages": history}
            async with http.post(f"{url}/chat/completions", json=body) as response:
                async for piece in read_stream(response, answer):
                    yield piece
            await keep(role="assistant", **answer)
            for call in answer["tool_calls"]:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                result = await tools[name](**json.loads(arguments))
                await keep(role="tool", tool_call_id=call["id"], content=result)

    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        save = await (on_postgres if "://" in db else on_sqlite)(stack, db)
        yield reply
