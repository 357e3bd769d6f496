from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import datetime
import functools
import inspect
import itertools
import math
import sys
import threading
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    ChainAgent,
    FunctionTool,
    InvocationContext,
    LlmAgent,
    Permission,
    Runner,
    ToolError,
    UsageError,
    Workspace,
    tool,
)
from retinue.testing import call
from tests.support.parts import llm, read, results, run, writes


class Guest(pydantic.BaseModel):
    title: str


def book(
    day: datetime.date,
    /,
    guest: Guest,
    ctx: InvocationContext,
    schema: Literal["in", "out"] = "in",
    _seats: Annotated[int, pydantic.Field(ge=1, description="How many")] = 2,
):
    """Book a table.

    Args:
        day: When to come.
    """
    ctx.state["booked"] = day
    return [day.year, guest.title, schema, _seats]


async def told(tool, /, **arguments):
    """What the model reads after it calls `tool`."""
    tool = tool if isinstance(tool, FunctionTool) else FunctionTool(tool)
    await run(agent := llm("a", call(tool.name, **arguments), "Done", tools=[tool]))
    return results(agent)[0]


def test_the_schema_comes_from_the_signature_and_the_docstring():
    spec = FunctionTool(book).spec
    fields = spec.parameters["properties"]

    assert (spec.name, spec.description) == ("book", "Book a table.")
    assert (list(fields), spec.parameters["required"]) == (
        ["day", "guest", "schema", "_seats"],
        ["day", "guest"],
    )
    assert fields["day"] == {"description": "When to come.", "format": "date", "type": "string"}
    assert fields["_seats"]["description"] == "How many"
    assert list(spec.parameters["$defs"]["Guest"]["properties"]) == ["title"]


async def test_arguments_arrive_typed():
    assert await told(book, day="2030-01-02", guest={"title": "Dr"}) == '[2030, "Dr", "in", 2]'


async def test_bad_arguments_are_each_explained_and_nothing_runs():
    text = await told(book, day="soon", _seats=0, table=4)
    for problem in "day: Input should be", "guest: Field required", "_seats: Input", "table: Extra":
        assert problem in text


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (False, "false"),
        (None, "null"),
        ([], "[]"),
        (float("nan"), "nan"),
        ("\udc80", "\ufffd"),
    ],
    ids=ascii,
)
async def test_every_result_reaches_the_model(value, text):
    assert await told(lambda: value) == text


async def test_a_tools_errors_go_to_the_model_and_are_never_malformed_replies():
    def pay(n: int):
        raise ToolError("The card has expired") if n else KeyError("card")

    agent = llm("a", *[call("pay", n=n) for n in range(6)], "Sorry", tools=[pay])
    assert (await run(agent)).text == "Sorry"
    assert results(agent)[:2] == ["KeyError: 'card'", "The card has expired"]


async def test_partials_objects_and_open_signatures():
    def greet(name: str, key: str, tool_context, **more):
        return [name, key, more, isinstance(tool_context, InvocationContext)]

    class Counter:
        async def __call__(self, n: int):
            return n + 1

    fixed = functools.partial(greet, key="mine")
    text = await told(fixed, name="x", key="theirs", tool_context="theirs", mood=1)
    assert text == '["x", "mine", {"mood": 1}, true]'
    assert await told(Counter(), n=1) == "2"


async def test_sync_tools_run_in_threads_with_the_callers_context():
    request_id, barrier = contextvars.ContextVar("id"), threading.Barrier(40)

    def meet():
        barrier.wait(10)
        return request_id.get()

    request_id.set("r1")
    agent = llm("a", [call("meet")] * 40, "Done", tools=[FunctionTool(meet, read_only=True)])
    await run(agent)
    assert results(agent) == ["r1"] * 40


@pytest.mark.parametrize(("at_once", "order"), [(False, "aAbcBCdD"), (True, "abcdABCD")])
async def test_neighbouring_read_only_calls_run_at_once(at_once, order):
    log = []

    async def work(name: str):
        log.append(name)
        await asyncio.sleep(0.01)
        log.append(name.upper())

    tools = [FunctionTool(work, name="write"), FunctionTool(work, name="read", read_only=True)]
    calls = [
        call(tool, name=n)
        for tool, n in zip(["write", "read", "read", "write"], "abcd", strict=True)
    ]
    await run(llm("a", calls, "Done", tools=tools, parallel_tool_calls=at_once))
    if at_once:  # Every call starts before any ends, in no promised order.
        log[:4], log[4:] = sorted(log[:4]), sorted(log[4:])
    assert "".join(log) == order


async def test_return_direct_ends_only_its_own_agent():
    total = FunctionTool(lambda: {"total": 3}, name="total", return_direct=True)
    first = llm("first", call("total"), tools=[total], output_key="k")
    second = llm("second", call("x"), "Done", tools=[FunctionTool(lambda: 1, name="x")])

    result = await run(ChainAgent("c", sub_agents=[first, second]))
    assert (result.text, result.state) == ("Done", {"k": {"total": 3}})


async def test_only_a_reentrant_tool_may_use_verbs():
    async def consult(tool_context):
        return (await tool_context.call(writes("expert"), "Help")).text

    assert "reentrant=True" in await told(consult)
    assert await told(FunctionTool(consult, reentrant=True)) == "expert"


@pytest.mark.parametrize("skip", [False, True])
async def test_an_agent_tool_shares_state_but_no_history(skip):
    inner = llm("翻译 agent", "Olá", instruction="Into {language}", output_key="done")
    tool = AgentTool(agent=inner, skip_summarization=skip)
    outer = llm("outer", call(tool.name, request="Hi"), "It is Olá", tools=[tool])

    result = await run(outer, state={"language": "pt"})

    assert tool.name.isascii() and " " not in tool.name
    assert (inner.model.requests[0].instruction, read(inner)) == ("Into pt", [("user", "Hi")])
    assert (result.text, result.state["done"]) == ("Olá" if skip else "It is Olá", "Olá")


async def test_tools_that_cannot_work_are_refused():
    def opaque(lock: threading.Event): ...

    with pytest.raises(AgentError, match="tool opaque has no JSON Schema"):
        await told(opaque)
    with pytest.raises(UsageError, match="two tools named 'book'"):
        LlmAgent("a", tools=[book, book])
    with pytest.raises(UsageError, match="function of an idempotency key"):
        FunctionTool(book, reconcile=True)


async def test_sys_exit_in_a_tool_is_its_error():
    assert "sys.exit(2)" in await told(lambda: sys.exit(2))


async def test_a_rule_with_a_mistyped_parameter_runs_nothing():
    tool = FunctionTool(lambda env: "Ran", requires_approval=lambda stage: stage == "prod")
    assert "Name its parameter after one of them: env" in await told(tool, env="prod")


def test_what_is_not_a_tool_is_refused_with_its_own_fix(tmp_path):
    workspace = Workspace(tmp_path)
    for wrong, fix in [
        (workspace, r"\*workspace\.tools\(\)"),
        (workspace.tools(), "Unpack it"),
        ("fs_read", "Only a pool's template takes tools by name"),
    ]:
        with pytest.raises(UsageError, match=fix):
            LlmAgent("coder", tools=[wrong])


@dataclasses.dataclass
class Leg:
    km: float
    most: float = math.inf


class Trip(pydantic.BaseModel):
    legs: dict[str, list[Leg]] = {}
    fare: Decimal = pydantic.Field(Decimal(1), allow_inf_nan=True)
    most: float = math.inf


def travel(
    euros: float | None = None,
    trip: Trip | None = None,
    stops: Iterable[float] = (),
    rates: dict[float, int] | None = None,
    most: float = math.inf,
    name: str = "",
):
    return "Ran"


@pytest.mark.parametrize("number", ["NaN", "nan", "inf", "-Infinity", "1e999"])
async def test_nan_and_infinity_are_refused_at_any_depth(number):
    for place, arguments in {
        "euros": {"euros": number},
        "trip.legs.out.0.km": {"trip": {"legs": {"out": [{"km": number}]}}},
        "trip.fare": {"trip": {"fare": number.replace("1e999", "sNaN")}},
        "stops.1": {"stops": [1, number]},
        "rates": {"rates": {number: 1}},
    }.items():
        assert f"{place}: Input should be a finite number" in await told(travel, **arguments)


async def test_infinite_defaults_and_text_that_spells_nan_are_no_fault():
    assert await told(travel, trip={"legs": {"out": [{"km": 1}]}}, name="NaN") == "Ran"


async def test_nan_is_refused_by_input_and_output_schemas():
    replies = '{"km": NaN}', '{"km": 1e999}', '{"km": 2, "most": 3}'
    inner = llm("inner", *replies, output_schema=Leg)
    assert (await run(inner)).output.km == 2

    inner = llm("inner", input_schema=Leg)
    await run(outer := llm("a", call("inner", km="inf"), "Oh", tools=[AgentTool(inner)]))
    assert "km: Input should be a finite number" in results(outer)[0]


Context = InvocationContext


async def test_a_decorated_function_is_a_tool_and_still_a_function():
    @tool
    def double(n: int) -> int:
        """Double a number."""
        return 2 * n

    @tool(read_only=True, name="who")
    async def whoami(one: InvocationContext[dict], other: Context, third: Context | None = None):
        return [one.user_id == other.user_id == third.user_id]

    assert (double(2), double.__name__, double.__doc__) == (4, "double", "Double a number.")
    assert list(inspect.signature(double).parameters) == ["n"]
    assert (double.read_only, whoami.read_only, whoami.name) == (False, True, "who")
    assert (await told(double, n="3"), await told(whoami)) == ("6", "[true]")
    with pytest.raises(TypeError, match="read_onyl"):
        tool(read_onyl=True)(book)


async def test_a_decorated_method_is_a_tool_of_its_instance():
    @dataclasses.dataclass
    class Till:
        cash: int

        @tool(requires_approval=lambda euros: euros > 9)
        def add(self, euros: int) -> int:
            return self.cash + euros

    assert (Till(1).add(2), await told(Till(10).add, euros=2)) == (3, "12")


@pytest.mark.filterwarnings("ignore::pydantic.json_schema.PydanticJsonSchemaWarning")
async def test_the_approver_sees_every_default_and_no_live_one_is_consumed():
    class Order(pydantic.BaseModel):
        note: bytes
        most: float = math.inf

    ids = itertools.count()

    def order(what, ids=ids, lock=threading.Lock(), day=datetime.date(2030, 1, 2)):  # noqa: B008
        return next(ids)

    order.__annotations__["what"] = Order
    tools = [FunctionTool(order, requires_approval=True)]
    runner = Runner(agent := llm("a", call("order", what={"note": "Hi"}), "Done", tools=tools))
    (asked,) = (await runner.run("Go", session_id="s")).pending
    await runner.resume("s", {asked.id: Allow()})

    what = {"note": "Hi", "most": "inf"}
    assert asked.arguments == {
        "what": what,
        "ids": "<count>",
        "lock": "<lock>",
        "day": "2030-01-02",
    }
    assert results(agent) == ["0"]


async def test_the_approver_sees_the_defaults_of_an_input_schema():
    class Refund(pydantic.BaseModel):
        euros: int
        everyone: bool = True

    tools = [AgentTool(llm("clerk", input_schema=Refund))]
    rule = Permission(require_approval_tools=["clerk"])
    result = await run(llm("a", call("clerk", euros="5"), tools=tools, permission=rule))
    assert result.pending[0].arguments == {"euros": 5, "everyone": True}


async def test_a_call_whose_result_was_endless_is_settled_by_its_check():
    keys = []

    @tool(reconcile=lambda key: Answer(key == keys[0]))
    def ship(ctx: InvocationContext):
        keys.append(ctx.idempotency_key)
        yield from itertools.repeat("x" * 2**20)

    tools = [FunctionTool(ship, timeout=60)]
    await run(agent := llm("a", call("ship"), call("ship"), "Done", tools=tools))
    assert "ship ran, but" in results(agent)[0]
    assert (results(agent)[1], len(keys)) == ("true", 1)
