"""How often the support desk's triage picks the right specialist.

    python benchmarks/routing.py [--model local] [--set test]

The messages in routing.json are model-written and model-labelled. The prompts were tuned on the
set "tuning". The set "test" was written afterwards.
"""

import argparse
import asyncio
import json
import runpy
import statistics
import time
from pathlib import Path

from retinue import BaseFilter, Reply, Runner

HERE = Path(__file__).parent
SETS = json.loads((HERE / "routing.json").read_text(encoding="utf-8"))


class OnlyTriage(BaseFilter):
    """Ends the run at the specialist's door."""

    async def agent(self, ctx, request, call_next):
        if ctx.agent.name == "triage":
            return await call_next(request)
        return Reply("Received.")


async def main(model, labelled):
    triage = runpy.run_path(str(HERE.parent / "examples/support_desk/desk.py"))["agent"]
    right, seconds = 0, []
    async with Runner(triage, model=model, filters=[OnlyTriage()]) as runner:
        for message, label in labelled.items():
            began = time.perf_counter()
            chosen = (await runner.run(message)).agent
            seconds.append(time.perf_counter() - began)
            right += chosen == label
            verdict = "right" if chosen == label else f"WRONG, not {label}"
            print(f"{seconds[-1]:5.1f} s  {chosen:8}  {verdict:19}  {message}", flush=True)
    print(f"{right} of {len(labelled)} right; median {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="local")
    parser.add_argument("--set", default="test", choices=SETS)
    options = parser.parse_args()
    asyncio.run(main(options.model, SETS[options.set]))
