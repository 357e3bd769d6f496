"""Seeded random trees of every kind of agent."""

import re
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from pydantic import BaseModel

from retinue import (
    END,
    START,
    AgentTool,
    BaseAgent,
    BaseFilter,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    RoomAgent,
    StateGraph,
    Summary,
    TeamAgent,
    TransferAgent,
    Window,
    handoff_graph,
)
from retinue.pool import AgentTemplate, task_run
from tests.systems import moves, tools
from tests.systems.model import FRAGILE, SHELTERED
from tests.systems.validity import SUMMARISE
from tests.systems.world import token

PATTERNS = [
    "llm",
    "typed",
    "summary",
    "remote",
    "custom",
    "function",
    "chain",
    "parallel",
    "cycle",
    "transfer",
    "agent_tool",
    "team",
    "proxy",
    "graph",
    "handoffs",
    "task_run",
]
LEAVES = ["llm", "llm", "llm", "typed", "summary", "function"] * 3 + ["remote", "custom"]
BRANCHES = PATTERNS[5:]


def from_the_manual(page: str, name: str) -> Any:
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"))
    exec(next(block for block in blocks if f"class {name}(" in block), found := {})
    return found[name]


DOCS = Path(__file__).parents[2] / "docs"
Decisive = from_the_manual("patterns.md", "Decisive")


class Verdict(BaseModel):
    tag: str
    score: int


class Dawdle(BaseFilter):
    async def agent(self, ctx, request, call_next):
        await ctx.deps.delay()
        reply = await call_next(request)
        await ctx.deps.delay()
        return reply

    async def tool(self, ctx, request, call_next):
        await ctx.deps.delay()
        return await call_next(request)


def grow(seed: int, depth: int, pattern: str | None = None) -> BaseAgent:
    """A tree with `pattern` at its root. Each agent's name starts with that of its pattern."""
    return Place(Random(f"{pattern} {seed}"), [], depth, False).grow(pattern)


class Place:
    """Where an agent grows. It is `sheltered` if an ancestor handles its failure."""

    def __init__(self, random: Random, names: list[str], depth: int, sheltered: bool) -> None:
        self.random = random
        self.names = names
        self.depth = depth
        self.sheltered = sheltered

    def grow(self, pattern: str | None = None) -> BaseAgent:
        pattern = pattern or self.random.choice(BRANCHES if self.depth else LEAVES)
        name = f"{pattern}{len(self.names)}{SHELTERED * self.sheltered}"
        self.names.append(name)
        options = {"output_key": self.maybe("draft"), "filters": [Dawdle()] * self.chance(0.2)}
        return getattr(self, pattern)(name, **options)

    def child(self, pattern: str | None = None, *, shelter: bool = False) -> BaseAgent:
        depth = self.random.choice([0, self.depth - 1, self.depth - 1])
        return Place(self.random, self.names, depth, self.sheltered or shelter).grow(pattern)

    def children(self, *, shelter: bool = False) -> list[BaseAgent]:
        return [self.child(shelter=shelter) for _ in range(self.random.choice([2, 2, 3]))]

    def chance(self, odds: float) -> bool:
        return self.random.random() < odds

    def maybe(self, value: Any, odds: float = 0.5) -> Any:
        return value if self.chance(odds) else None

    def llm(self, name: str, *, kind=LlmAgent, extra=(), **options: Any) -> BaseAgent:
        random = self.random
        own = random.sample(tools.READS, random.randint(0, 2))
        if self.chance(0.8):  # The rest only read, so delegations to them run at once.
            own += [
                random.choice(tools.EFFECTS),
                *random.sample(tools.OTHERS, random.randint(0, 2)),
            ]
        text = f"You are {name}. {FRAGILE * (self.sheltered and self.chance(0.5))}"
        options.setdefault("history", self.maybe(Window(random.randint(1, 4)), 0.2))
        options["include_previous_history"] = self.chance(0.85)
        if options["history"] or not options["include_previous_history"]:
            # It must never send one request twice, or two of its effects would share a tag.
            options["instruction"] = lambda ctx: f"{text} {tools.glance(ctx)}"
        else:
            options["instruction"] = text + " {draft?} {notes?} {last?} {user:last?} {temp:last?}"
        return kind(name, tools=[*own, *extra], parallel_tool_calls=self.chance(0.3), **options)

    def custom(self, name: str, **options: Any) -> BaseAgent:
        effects = [tool for tool in tools.EFFECTS if not tool.return_direct]
        return Decisive(name, [*self.random.sample(effects, 2), *tools.READS], **options)

    def typed(self, name: str, **options: Any) -> BaseAgent:
        agent = self.llm(name, output_schema=Verdict, **options)
        if any(tool.return_direct for tool in agent.tools):  # Its text would not be a Verdict.
            return LlmAgent(name, instruction=agent.instruction, output_schema=Verdict, **options)
        return agent

    def summary(self, name: str, **options: Any) -> BaseAgent:
        return self.llm(name, history=Summary(after=2, keep=1, instruction=SUMMARISE), **options)

    def transfer(self, name: str, **options: Any) -> BaseAgent:
        next_turn = self.random.choice(["head", "last_agent"])
        return self.llm(name, sub_agents=self.children(), next_turn=next_turn, **options)

    def agent_tool(self, name: str, **options: Any) -> BaseAgent:
        agents = self.children(shelter=True)
        extra = [AgentTool(agent, skip_summarization=self.chance(0.2)) for agent in agents]
        return self.llm(name, extra=extra, **options)

    def team(self, name: str, **options: Any) -> BaseAgent:
        return self.llm(name, kind=TeamAgent, members=self.children(shelter=True), **options)

    def task_run(self, name: str, **options: Any) -> BaseAgent:
        templates = []
        for _ in range(self.random.choice([1, 2])):
            self.names.append(id := f"child{len(self.names)}{SHELTERED}")
            own = [self.random.choice(tools.EFFECTS), *self.random.sample(tools.READS, 1)]
            templates.append(AgentTemplate(id=id, system_prompt=f"You are {id}.", tools=own))
        return self.llm(name, extra=[task_run(templates)], **options)

    def proxy(self, name: str, **options: Any) -> BaseAgent:
        target = self.child()
        while isinstance(target, TransferAgent):
            target = self.child()
        return TransferAgent(target, sub_agents=self.maybe([self.child()], 0.8), **options)

    def handoffs(self, name: str, **options: Any) -> BaseAgent:
        agents = [self.child("llm"), self.child("llm"), *[self.child()] * self.chance(0.5)]
        return handoff_graph(agents, name=name, state_key=f"{name}_active", **options)

    def chain(self, name: str, **options: Any) -> BaseAgent:
        return ChainAgent(name, sub_agents=self.children(), **options)

    def parallel(self, name: str, **options: Any) -> BaseAgent:
        forgiving = self.chance(0.4)
        return ParallelAgent(
            name,
            sub_agents=self.children(shelter=forgiving),
            max_concurrency=self.maybe(self.random.randint(1, 2), 0.3),
            on_error="continue" if forgiving else "raise",
            reducers=self.maybe(moves.REDUCERS),
            **options,
        )

    def cycle(self, name: str, **options: Any) -> BaseAgent:
        until = self.maybe(lambda state: Random(token(dict(state))).random() < 0.2)
        return CycleAgent(
            name, sub_agents=self.children(), max_iterations=2, until=until, **options
        )

    def room(self, name: str, **options: Any) -> BaseAgent:
        speaker = self.random.choice(["mention", "model"])
        return RoomAgent(name, sub_agents=self.children(), speaker=speaker, max_turns=3, **options)

    def function(self, name: str, **options: Any) -> BaseAgent:
        if not self.depth and self.chance(0.15):
            return FunctionAgent(moves.think, name=name, **options)
        random, careful = self.random, self.depth > 0 and self.chance(0.5)
        agents = self.children(shelter=careful) if self.depth else []
        script = [partial(random.choice([moves.join, moves.delegate]), agent) for agent in agents]
        script += random.sample(moves.SIMPLE, random.randint(1, 3))
        if self.sheltered or careful:
            script += random.choice([[], [moves.stumble], [moves.give_up] * self.sheltered])
        random.shuffle(script)
        if self.chance(0.5):
            script[-3:] = [partial(moves.fan_out, script[-3:])]
        if careful:
            script = [partial(moves.survive, move) for move in script]
        return FunctionAgent(
            partial(moves.perform, script), name=name, sub_agents=agents, **options
        )

    def remote(self, name: str, **options: Any) -> BaseAgent:
        script = [moves.pay_remotely, self.random.choice(moves.SIMPLE)]
        return FunctionAgent(partial(moves.perform, script), name=name, **options)

    def graph(self, name: str, **options: Any) -> BaseAgent:
        """Nodes with random forward edges and a router, and a last one that may lead back."""
        random, graph = self.random, StateGraph(reducers=self.maybe(moves.REDUCERS))
        script, last = random.sample(moves.SIMPLE, 2), f"{name}_last"

        async def work(state, ctx):
            return {"notes": [await moves.perform(script, ctx)]}

        nodes = [*((agent.name, agent) for agent in self.children()), (f"{name}_work", work)]
        random.shuffle(nodes)
        names = [node_name for node_name, _ in nodes]
        for number, (node_name, node) in enumerate(nodes):
            graph.add_node(node_name, node).add_edge(node_name, last)
            for source in random.sample([START, *names[:number]], min(number + 1, 2)):
                if number < 2 or source == START:
                    graph.add_edge(source, node_name)
                else:
                    router = partial(_toss, node_name)
                    graph.add_conditional_edges(source, router, {True: node_name, False: END})
        graph.add_node(last, lambda state: {last: state.get(last, 0) + 1})
        graph.add_conditional_edges(last, lambda s: s[last] == 1, {True: names[-1], False: END})
        return graph.compile(name, **options)


def _toss(salt: str, state: Any) -> bool:
    return Random(token(salt, dict(state))).random() < 0.7
