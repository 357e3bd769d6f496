"""The agents that wrote these samples. They stand for a user's program, so never change them.

Every pattern has `payer` inside, so that a run stops in the pattern's own code, which a resume must
then follow again. Each model call and each effect goes through `work`.
"""

import asyncio
import operator
import socket
from contextlib import asynccontextmanager, suppress
from datetime import date, timedelta
from decimal import Decimal

from pydantic import BaseModel

from retinue import (
    END,
    START,
    AgentError,
    AgentTool,
    Allow,
    Answer,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    Model,
    ModelResponse,
    ParallelAgent,
    RemoteA2aAgent,
    Retry,
    Runner,
    StateGraph,
    Summary,
    TeamAgent,
    TransferAgent,
    Usage,
    exit_loop,
    handoff_graph,
)
from retinue.pool import AgentPool, AgentTemplate, Subagents
from retinue.testing import call

MESSAGE = "Refund order 7, s'il vous plaît 🙏"
STATE = {"tier": "gold", "user:name": "Inês", "app:currency": "EUR"}
DECISIONS = {"approval": Allow(), "in_doubt": Retry(), "question": Answer({"note": "Sorry"})}

done = []


def work(what):
    done.append(what)


class Rote(Model):
    """Gives the first answer, or after a tool's result, the one for what that result says."""

    def __init__(self, name, first, **after):
        self.name, self.first, self.after = name, first, after

    async def generate(self, request, ctx):
        last = request.messages[-1]
        cue = next((cue for cue in self.after if last.role == "tool" and cue in last.text), None)
        work(f"{self.name} after {cue}" if cue else self.name)
        answer, usage = self.after.get(cue, self.first), Usage(1, 10, 2)
        if isinstance(answer, str):
            return ModelResponse(answer, usage=usage)
        return ModelResponse("", [answer], usage=usage)


def llm(name, first, *, after=None, **options):
    return LlmAgent(name, model=Rote(name, first, **after or {}), **options)


class Order(BaseModel):
    number: int
    placed: date


def look(number: int) -> str:
    """Look an order up."""
    work("look")
    return "Found a teapot"


def pay(amount: int, tool_context) -> str:
    """Pay money back."""
    work("pay")
    tool_context.state["paid"] = [amount]
    return f"Paid {amount}"


TOOLS = [FunctionTool(look, read_only=True), FunctionTool(pay, requires_approval=True)]
LOOK, PAY = call("look", number=7), {"Found": call("pay", amount=5), "Paid": "Paid back."}

payer = llm("payer", LOOK, after=PAY, tools=TOOLS, instruction="The customer is {tier}.")
reader = llm(
    "reader", '{"number": 7, "placed": "2026-01-31"}', output_schema=Order, output_key="order"
)
closer = llm("closer", "Goodbye.", output_key="farewell")
critic = llm("critic", call("exit_loop"), tools=[exit_loop])


def broken():
    work("broken")
    raise OSError("The printer is out of paper.")


async def custom(ctx):
    order = (await ctx.call(reader, ctx.message)).output
    with suppress(AgentError):
        await ctx.step("print", broken)
    await ctx.step("reserve", work, "reserve")
    note = await ctx.ask("Any note?")
    await ctx.call(payer)
    return f"{note['note']} about order {order.number} of {order.placed:%B}."


def graph():
    graph = StateGraph(reducers={"paid": operator.add})
    graph.add_node("read", reader)
    graph.add_node("pay", payer)
    graph.add_node("voucher", lambda state: {"paid": [1]})
    graph.add_node("sum", lambda state: f"Paid {sum(state['paid'])} in all.")
    graph.add_edge(START, "read")
    graph.add_conditional_edges("read", lambda state: ["voucher", "pay"], ["voucher", "pay"])
    graph.add_edge("voucher", "sum")
    graph.add_edge("pay", "sum")
    graph.add_edge("sum", END)
    return graph.compile(name="graph")


async def stamp(ctx):
    ctx.state["log"] = [*ctx.state["log"], "stamped"]


async def settle(ctx):
    await ctx.call(payer)
    ctx.state["log"] = [*ctx.state["log"], "settled"]


def quote():
    work("quote")
    return {7: Decimal("19.90"), "due": timedelta(days=3)}


async def ledger(ctx):
    """Has each kind of change to the state made, and not yet published, when the run stops."""
    ctx.state["temp:code"] = "4711"
    ctx.state["log"], ctx.state["lines"] = ["opened"], [{"item": "teapot"}, {"item": "cup"}]
    ctx.state["note"] = f"For {ctx.state['user:name']}"
    ctx.state.add("user:visits", 1)
    prices = ctx.state["prices"] = await ctx.step("quote", quote)
    ctx.state["note"] += ", with thanks"
    ctx.state["lines"][1]["price"] = prices[7]
    await ctx.parallel([stamp, settle])
    visits = ctx.state.pop("user:visits")  # So that no other session's state has the key.
    return f"Visit {visits}, code {ctx.state['temp:code']}: {prices[7] * 2} by {prices['due']}."


THANKS = {"Paid": "Thank you."}
PATTERNS = {
    "chain": ChainAgent("chain", sub_agents=[reader, payer, closer]),
    "parallel": ParallelAgent("parallel", sub_agents=[reader, payer]),
    "cycle": CycleAgent("cycle", sub_agents=[closer, payer, critic], max_iterations=3),
    "graph": graph(),
    "custom": FunctionAgent(custom, sub_agents=[reader, payer]),
    "ledger": FunctionAgent(ledger, sub_agents=[payer]),
    "transfer": llm("triage", call("transfer_to_agent", agent_name="payer"), sub_agents=[payer]),
    "proxy": TransferAgent(
        reader,
        model=Rote("proxy", call("transfer_to_agent", agent_name="payer")),
        sub_agents=[payer],
    ),
    "handoffs": handoff_graph([llm("sales", call("transfer_to_payer")), payer]),
    "tool": llm("boss", call("payer", request="Pay 7"), after=THANKS, tools=[AgentTool(payer)]),
    "team": TeamAgent(
        "team",
        members=[payer],
        model=Rote("team", call("delegate_to_member", member_name="payer", task="Pay 7"), **THANKS),
    ),
    "typed": llm(
        "typed",
        LOOK,
        after=PAY | {"Paid": call("final_answer", number=7, placed="2026-01-31")},
        tools=TOOLS,
        output_schema=Order,
    ),
    "summary": llm(
        "forgetful",
        LOOK,
        after=PAY,
        tools=TOOLS,
        history=Summary(after=2, keep=1, model=Rote("summary", "They want a refund.")),
    ),
}

TASK = call("task_run", description="Refund", prompt="Pay 7", agent_template_id="cashier")
TEMPLATES = [
    AgentTemplate(
        id="lead",
        model=Rote("lead", TASK, **THANKS),
        tools=["task_run"],
        subagents=Subagents(templates=["cashier"]),
    ),
    AgentTemplate(id="cashier", model=Rote("cashier", LOOK, **PAY), tools=TOOLS),
]


async def tour(ctx):
    """What was recorded."""
    return [(await ctx.call(agent, ctx.message)).text for agent in PATTERNS.values()]


everything = FunctionAgent(tour, sub_agents=PATTERNS.values())


async def supplier(ctx):
    await ctx.step("reserve", work, "reserve")
    await ctx.ask("Any note?")
    await ctx.step("ship", work, "ship")
    return "Shipped."


@asynccontextmanager
async def remote(store):
    """A remote agent whose server keeps its sessions in the same store."""
    import uvicorn

    from retinue.server import create_app

    app = create_app(FunctionAgent(supplier), app_name="supplier", session_service=store)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            yield RemoteA2aAgent("supplier", agent_base_url=url, connect_timeout=120)
        finally:
            server.should_exit = True
            await serving


@asynccontextmanager
async def opened(store, session_id, *, new=False):
    """The functions that send a message to a session, and resume it. Its id names its pattern."""
    pattern = session_id.partition("-")[0]
    if pattern == "pool":
        async with AgentPool(TEMPLATES, session_service=store) as pool:
            if new:
                await pool.create(session_id, template_id="lead", metadata=STATE, user_id="user")
            agent = await pool.resume(session_id)
            yield agent.send, agent.resume
    elif pattern == "remote":
        async with remote(store) as agent:
            yield _verbs(Runner(agent, session_service=store), session_id)
    else:
        yield _verbs(Runner(PATTERNS[pattern], session_service=store), session_id)


def _verbs(runner, session_id):
    return (
        lambda message: runner.run(message, session_id=session_id, state=STATE),
        lambda decisions: runner.resume(session_id, decisions),
    )


async def finish(result, resume):
    while result.pending:
        result = await resume({item.id: DECISIONS[item.kind] for item in result.pending})
    return result
