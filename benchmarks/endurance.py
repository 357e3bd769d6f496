"""One runner's memory over many runs: python benchmarks/endurance.py [RUNS]"""

import asyncio
import resource
import sys
import tempfile
from pathlib import Path

from retinue import LlmAgent, Model, ModelResponse, Runner
from retinue.sessions import MemoryStore

AT_ONCE = 50


class Instant(Model):
    async def generate(self, request, ctx):
        return ModelResponse("The parcel left this morning and should arrive by Friday. " * 4)


def peak_mib():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


async def serve(name, store, runs):
    peaks = []
    async with Runner(LlmAgent("chat"), model=Instant(), session_service=store) as runner:
        for done in range(AT_ONCE, runs + 1, AT_ONCE):
            # Each session has two runs, so that the cache of sessions is at work too.
            ids = [f"s{done // (2 * AT_ONCE)}-{n}" for n in range(AT_ONCE)]
            await asyncio.gather(*(runner.run("Has it left yet?", session_id=id) for id in ids))
            if not done % (runs // 5):
                peaks.append(f"{peak_mib():.1f}")
    print(f"{name}: peak MiB after each fifth of {runs:,} runs: {', '.join(peaks)}", flush=True)


async def main(runs):
    await serve("MemoryStore(max_sessions=1000)", MemoryStore(max_sessions=1000), runs)
    with tempfile.TemporaryDirectory() as folder:
        await serve("SQLite", Path(folder, "sessions.db"), runs)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000))
