"""A saved test passes on unchanged code, and fails on each kind of change."""

import importlib
import sys

import pytest

from retinue import Allow, Runner
from retinue.server.studio.saving import as_test
from retinue.testing import call
from tests.studio.parts import run_pytest

SYSTEM = """
from __future__ import annotations

from dataclasses import dataclass

from retinue import ChainAgent, FunctionAgent, FunctionTool, LlmAgent

@dataclass
class Review:
    first: Point

@dataclass
class Point:
    text: str

def refund(order: int) -> str:
    return "Paid"

def greet(ctx):
    return "Hello there" if ctx.message == "Hi" else "Bye"

tools = [FunctionTool(refund, requires_approval=True)]
critic = LlmAgent("critic", tools=tools, output_schema=Review)
quiet = FunctionAgent(lambda ctx: None, name="quiet")

async def desk(ctx):
    await ctx.call(critic, "Judge")
    return greet(ctx)

agent = ChainAgent("top", sub_agents=[FunctionAgent(desk)])
"""
CHANGES = {
    "same": ("", ""),
    "reply": ("Hello there", "Go away"),
    "route": ("sub_agents=[", "sub_agents=[quiet, "),
    "approval": ("requires_approval=True", ""),
}


@pytest.mark.slow
async def test_each_change_fails_the_saved_test(tmp_path, monkeypatch, provider):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "saved_desk.py").write_text(SYSTEM)
    runner = Runner(importlib.import_module("saved_desk").agent)
    provider.script = [call("refund", order=7), *['{"first": {"text": "Fine"}}'] * 2]
    paused = await runner.run("Hi", session_id="s")
    await runner.resume("s", {paused.pending[0].id: Allow()})
    await runner.run("Thanks", session_id="s")
    del sys.modules["saved_desk"]
    header = await runner.session_service.require("app", "user", "s")
    log = await runner.session_service.read(header)

    for name, change in CHANGES.items():
        (tmp_path / f"{name}.py").write_text(SYSTEM.replace(*change))
        _, text = as_test({"top": f"{name}.py:agent"}, header, log, 1)
        (tmp_path / f"test_{name}.py").write_text(text, encoding="utf-8")
    printed = run_pytest(tmp_path).stdout
    assert "3 failed, 1 passed" in printed and "FAILED test_same" not in printed, printed
