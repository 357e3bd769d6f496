"""Databases that are served over HTTP, and the calls that reach them."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from retinue import FunctionAgent, RetinueError, Runner
from retinue.server import create_app

from .desk import desk, numbers, said
from .measuring import Place, expect

ROOT = Path(__file__).parents[2]
DESK = "benchmarks.interfaces.desk:desk"
PAUSED = 20


class Served(Place):
    """The app and its client run in this process, with no socket between them."""

    async def open(self):
        enter = self.stack.enter_async_context
        self.runner = await enter(Runner(desk, session_service=self.db))
        self.service = self.runner.session_service
        await self.fill()
        transport = httpx.ASGITransport(await enter(create_app(self.runner, studio=True)))
        self.http = await enter(httpx.AsyncClient(transport=transport, base_url="http://localhost"))

    async def get(self, path, **query):
        return (await self.http.get(path, params=query)).raise_for_status()

    async def post(self, path, body, success, headers=None):
        """`success` is text that only a good answer has."""
        response = (await self.http.post(path, json=body, headers=headers)).raise_for_status()
        if success not in response.text:
            raise RuntimeError(f"{path} failed: {response.text[-500:]}")
        return response

    async def a2a(self, method, success="TASK_STATE_COMPLETED", **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await self.post("/a2a/desk", body, success, {"A2A-Version": "1.0"})

    def command(self, *words):
        return [sys.executable, "-m", "retinue", *words, "--db", self.db]

    async def cli(self, *words):
        options = {"cwd": ROOT, "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, self.command(*words), **options)
        if done.returncode:
            raise RuntimeError(f"retinue {words[0]} failed: {done.stderr}")


class LongSession(Served):
    """The session `self.id` has `n` turns."""

    async def fill(self):
        self.id = "long"
        self.runs = [(await self.runner.run(said(), session_id=self.id)) for _ in range(self.n)]
        self.runs = [result.run_id for result in self.runs]
        async with self.service.follow(session_id=self.id) as feed:
            self.last_event = feed.last


class GrowingSession(LongSession):
    """Rows add turns, so a session that has grown by a fifth gives way to a fork of the first."""

    added = None
    mcp = None

    async def refresh(self):
        if self.added is None or self.added > self.n / 5:
            self.id, self.added = (await self.service.fork_session(session_id="long")).id, 0

    def said(self, tool="book"):
        self.added += 1
        return said(tool)

    async def call_mcp(self, **arguments):
        if self.mcp is None:
            await self._start_mcp()
        return await self._ask_mcp("tools/call", name="desk", arguments=arguments)

    async def _start_mcp(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = self.command("mcp", DESK)
        self.mcp = await asyncio.create_subprocess_exec(*command, cwd=ROOT, **pipes)
        self.stack.push_async_callback(self.mcp.wait)
        self.stack.callback(self.mcp.stdin.close)
        self.children.append(self.mcp.pid)
        hello = {"capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
        await self._ask_mcp("initialize", protocolVersion="2025-06-18", **hello)
        self._tell_mcp(method="notifications/initialized")

    async def _ask_mcp(self, method, **params):
        self._tell_mcp(id=next(numbers), method=method, params=params)
        return json.loads(await self.mcp.stdout.readline())["result"]

    def _tell_mcp(self, **message):
        self.mcp.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


class ManySessions(Served):
    """A few sessions that await approval, and then `n` others, of which half have failed."""

    async def fill(self):
        async def down(ctx):
            raise ValueError("The provider is down.")

        async def fail():
            with suppress(RetinueError):
                await failing.run(said())

        failing = Runner(FunctionAgent(down, name="desk"), session_service=self.service)
        for _ in range(PAUSED):
            expect((await self.runner.run(said("refund"))).status, "paused")
        for _ in range(self.n // 10):
            answered = (self.runner.run(f"{said()} My booking.") for _ in range(5))
            await asyncio.gather(*answered, *(fail() for _ in range(5)))
