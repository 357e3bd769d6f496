"""Patterns, pools, the test kit and the workspace, each at the size of its own work."""

import asyncio
import itertools
import shutil
import subprocess
import sysconfig
from pathlib import Path

from retinue import (
    END,
    START,
    Answer,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    Limits,
    LlmAgent,
    ParallelAgent,
    Runner,
    SessionService,
    StateGraph,
    testing,
)
from retinue.analysis import check
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.tools import Workspace

from .desk import Clerk, desk, look_up, numbers, said, text
from .measuring import Group, Place, expect

UNLIMITED = Limits(model_calls=None, calls=None)
PATTERN = r"def +\w+_booking\("
SOURCES = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))


def stages(count):
    options = {"instruction": "Improve: {text?}", "include_previous_history": False}
    return [LlmAgent(f"stage{n}", output_key="text", **options) for n in range(count)]


def chain(n):
    return ChainAgent("chain", sub_agents=stages(n))


def panel(n):
    branches = ParallelAgent("panel", sub_agents=[LlmAgent(f"expert{i}") for i in range(n)])
    return ChainAgent("review", sub_agents=[branches, LlmAgent("judge")])


def cycle(n):
    return CycleAgent("cycle", sub_agents=stages(2), max_iterations=n)


def graph(n):
    async def count(state):
        return {"count": state.get("count", 0) + 1}

    line, names = StateGraph(), [f"node{i}" for i in range(n)]
    for name in names:
        line.add_node(name, count)
    for edge in itertools.pairwise([START, *names, END]):
        line.add_edge(*edge)
    return line.compile()


class Systems(Place):
    async def open(self):
        self.service, self.runners = SessionService(self.db), {}
        self.stack.push_async_callback(self.service.close)

    async def run(self, build):
        if build not in self.runners:
            options = {"model": Clerk(), "session_service": self.service, "limits": UNLIMITED}
            self.runners[build] = Runner(build(self.n), **options)
        expect((await self.runners[build].run(text("user", next(numbers)))).status, "ok")


class Paused(Place):
    """A run that has made `n` steps, and pauses again at every answer."""

    async def open(self):
        async with self.runner() as runner:
            self.result = await runner.run("Begin")

    def runner(self):
        return Runner(FunctionAgent(self.interview), session_service=self.db, limits=UNLIMITED)

    async def interview(self, ctx):
        for number in range(self.n):
            await ctx.step("look_up", look_up, number, idempotent=True)
        while True:
            await ctx.ask("Go on?")

    async def resume(self):
        """With a new runner, which has to read the run."""
        async with self.runner() as runner:
            decisions = {self.result.pending[0].id: Answer("Yes")}
            self.result = await runner.resume(self.result.session_id, decisions)
        expect(self.result.status, "paused")


class Meeting(Clerk):
    """Answers once `count` calls are under way."""

    def __init__(self, count):
        self.barrier = asyncio.Barrier(count)

    async def generate(self, request, ctx):
        await self.barrier.wait()
        return await super().generate(request, ctx)


async def at_once(at):
    agent = LlmAgent("desk", tools=[look_up], model=Meeting(at.n))
    async with Runner(agent, session_service=at.db) as runner:
        results = await asyncio.gather(*(runner.run(said()) for _ in range(at.n)))
    expect({result.status for result in results}, {"ok"})


async def evaluate(at):
    cases = [testing.Case(id=str(n), input=said(), expect=["("]) for n in range(at.n)]
    report = await testing.evaluate_async(desk, cases, live_tools=True, db=at.service)
    expect(report.pass_rate, 1)


async def chaos(at):
    async def steps(ctx):
        for number in range(at.n):
            await ctx.step("look_up", look_up, number, idempotent=True)
        return "Done."

    report = await asyncio.to_thread(testing.run_chaos, FunctionAgent(steps), live_tools=True)
    expect(report.healthy, True)


async def explore(at):
    options = {"max_orders": at.n, "samples": at.n}
    experts = {
        agent: {"default": "Agreed."} for agent in ("judge", *map("expert{}".format, "01234"))
    }
    expect(
        (await asyncio.to_thread(testing.run_explore, panel(5), experts, **options)).healthy, True
    )


class Team(Place):
    """A pool of `n` agents, all in one room."""

    async def open(self):
        template = AgentTemplate(id="member", system_prompt="Argue your case.", tools=["task_run"])
        pool = AgentPool([template], session_service=self.db, model=Clerk(), limits=UNLIMITED)
        self.room, self.agents = Room(await self.stack.enter_async_context(pool)), []
        for number in range(self.n):
            self.agents.append(await pool.create(f"agent{number}", template_id="member"))
            self.room.join(f"M{number}", f"agent{number}")

    async def say(self, **options):
        replies = await self.room.say("Chair", f"Point {next(numbers)}, please.", **options)
        expect({reply.status for reply in replies.values()}, {"ok"})


class SourceTree(Systems):
    """Python's own library, copied until there are `n` MiB of it."""

    async def open(self):
        await super().open()
        self.root, left = self.folder / str(next(numbers)), self.n * 2**20
        for number, source in enumerate(itertools.cycle(SOURCES)):
            (folder := self.root / str(number // len(SOURCES))).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder)
            if (left := left - source.stat().st_size) < 0:
                return


async def fs_grep(at):
    def answer(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else testing.call("fs_grep", pattern=PATTERN)

    agent = LlmAgent("a", tools=Workspace(at.root).tools(), model=testing.FunctionModel(answer))
    result = await Runner(agent, session_service=at.service).run("Search.")
    expect(result.text[:10], "No matches")


async def grep(at):
    done = await asyncio.to_thread(subprocess.run, ["grep", "-rnE", PATTERN, at.root])
    expect(done.returncode, 1)


CROWD, FS_GREP, GREP = "Runs at once, in memory", "`fs_grep`", "`grep -rnE`, for scale"
PATTERNS = {
    "A chain": lambda at: at.run(chain),
    "Branches and a join": lambda at: at.run(panel),
    "A cycle of two agents": lambda at: at.run(cycle),
    "A graph": lambda at: at.run(graph),
}
TEAM = {
    "Turn of a pooled agent": lambda at: at.agents[0].send(text("user", next(numbers))),
    "A room's message to one": lambda at: at.say(to=["M1"]),
    "A room's message to all": Team.say,
}

GROUPS = [
    Group(Systems, (10, 100), "steps", PATTERNS, calls=3),
    Group(Paused, (100, 1000), "steps", {"Resuming a run": Paused.resume}, calls=3),
    Group(Team, (5, 50), "agents", TEAM, calls=3),
    Group(Place, (100, 1000), "runs", {"Runs at once": at_once}),
    Group(Place, (1000, 10_000), "runs", {CROWD: at_once}, stored=False),
    Group(Systems, (10, 100), "cases", {"Evaluate": evaluate}),
    Group(Place, (3, 30), "steps", {"Chaos": chaos}, stored=False),
    Group(Place, (10, 100), "orders", {"Explore": explore}, stored=False),
    Group(
        Place,
        (10, 100),
        "agents",
        {"Check": lambda at: asyncio.to_thread(check, chain(at.n))},
        calls=3,
        stored=False,
    ),
    Group(SourceTree, (10, 100), "MiB", {FS_GREP: fs_grep, GREP: grep}),
]
