"""Systems to look at, and a way to run a saved test."""

import asyncio
import os
import subprocess
import sys
import threading

from retinue import Model, ModelResponse, Usage
from tests.support.processes import PATIENCE

DESK = '''
from pathlib import Path

from retinue import FunctionTool, LlmAgent


def refund(order: int) -> str:
    """Pay an order back."""
    with Path("paid.log").open("a") as ledger:
        print(order, file=ledger)
    return f"Paid order {order}."


billing = LlmAgent(
    name="billing", instruction="Be brief.", tools=[FunctionTool(refund, requires_approval=True)]
)
agent = LlmAgent(name="triage", sub_agents=[billing])
'''


class Halting(Model):
    """Says `start`, and `end` only once the test lets it `go`."""

    name = "halting"

    def __init__(self, start, end):
        self.start, self.end, self.go = start, end, threading.Event()

    async def generate(self, request, ctx):
        ctx.emit(self.start)
        while not self.go.is_set():
            await asyncio.sleep(0.01)
        ctx.emit(self.end)
        return ModelResponse(self.start + self.end, usage=Usage(1, 1200, 34, cost=0.0125))


def run_pytest(folder, *paths):
    """With no model's name, key or address in the environment."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-q", "-p", "retinue.testing.plugin", *paths],
        cwd=folder,
        env=env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE * 2,
    )
