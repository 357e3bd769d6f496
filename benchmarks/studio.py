"""Whether a long run stays smooth in the Studio: python benchmarks/studio.py [EVENTS]

A real server, in a process of its own, streams the run to headless Chromium. The page notes the
time between its frames, and how much of it the browser's main thread was busy.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from retinue import FunctionAgent, FunctionTool, LlmAgent, Model, ModelResponse, ToolCall, Usage

TEXT = "Order **{}** is on its way:\n\n- packed in `hall 4`\n- due on Friday, before noon"
STORED = 12  # Events of one round below that are stored: two clerks, with six each.

WATCH = """() => {
    const gaps = (window.gaps = []);
    let last = performance.now();
    requestAnimationFrame(function note() {
        gaps.push(performance.now() - last);
        last = performance.now();
        if (window.gaps === gaps) requestAnimationFrame(note);
    });
}"""
SCROLL = """async (selector) => {
    const box = document.querySelector(selector);
    const step = box.scrollTop ? -120 : 120;
    for (let frame = 0; frame < 180; frame++) {
        box.scrollTop += step;
        await new Promise(requestAnimationFrame);
    }
}"""


class Clerk(Model):
    name = "scripted"

    async def generate(self, request, ctx):
        await asyncio.sleep(0.005)
        if request.messages[-1].role != "tool":
            return ModelResponse("", [ToolCall("find", {"order": ctx.message})], Usage(1, 200, 9))
        text = TEXT.format(ctx.message)
        for word in text.split(" "):
            ctx.emit(f"{word} ")
        return ModelResponse(text, usage=Usage(1, 230, 20))


async def find(order: str) -> str:
    return f"Order {order} has left."


clerks = [
    LlmAgent(name=name, model=Clerk(), tools=[FunctionTool(find, read_only=True)])
    for name in ("north", "south")
]


async def rounds(ctx):
    for number in range(-(-int(ctx.message) // STORED)):
        await ctx.parallel([(clerk, str(number)) for clerk in clerks])
    return "All are answered."


agent = FunctionAgent(rounds, sub_agents=clerks)


@contextmanager
def measured(page, what):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.evaluate(WATCH)
    began, before = time.perf_counter(), busy()
    yield
    seconds, used = time.perf_counter() - began, busy() - before
    gaps = sorted(page.evaluate("gaps"))
    print(
        f"{what:20} {seconds:5.1f} s   between frames: median {statistics.median(gaps):3.0f} ms, "
        f"95% {gaps[int(len(gaps) * 0.95)]:3.0f}, longest {gaps[-1]:4.0f}   "
        f"main thread {1000 * used / len(gaps):4.1f} ms a frame"
    )


def ended(page):
    """Waits in the page, since a locator that searches all of it would be what is measured."""
    page.evaluate(
        """async () => {
            const turn = document.getElementsByClassName("turn");
            while (turn[0]?.dataset.status !== "ok") await new Promise(requestAnimationFrame);
        }"""
    )


def main(wanted):
    from tests.server.harness import Command, events
    from tests.studio.browser import chromium, say

    arguments = Path(__file__).resolve(), "--limit", "model_calls=1000000"
    with (
        tempfile.TemporaryDirectory() as folder,
        Command(*arguments, cwd=folder) as server,
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.goto(server.url)
        page.get_by_role("textbox", name="Message").wait_for()
        with measured(page, "live"):
            say(page, str(wanted))
            ended(page)
        page.wait_for_timeout(3000)
        for what, selector in ("scroll the chat", ".chat"), ("scroll the timeline", ".tree"):
            with measured(page, what):
                page.evaluate(SCROLL, selector)
        address = page.url
        page.goto(f"{server.url}/#inbox")
        with measured(page, "open it again"):
            page.goto(address)
            ended(page)

        session = address.rpartition("=")[2]
        with server.http.stream("GET", f"/api/sessions/{session}/events") as response:
            stored = list(events(response))
        said = sum(event["kind"] == "model_end" and bool(event["text"]) for event in stored)
        assert page.locator(".prose").count() == said + 1, "The page lost a reply."
        deltas = said * len(TEXT.split(" "))
        print(f"{len(stored):,} stored events and {deltas:,} deltas; Chromium {browser.version}")
        if hasattr(os, "getloadavg"):
            print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
