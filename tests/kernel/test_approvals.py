"""The approver sees what will run, a decision counts once, and a drain starts no effect."""

import asyncio
import itertools
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from retinue import (
    Allow,
    FunctionTool,
    ParallelAgent,
    ReplayMismatch,
    RunCancelled,
    RunExists,
    Runner,
    SessionService,
)
from retinue.testing import call
from tests.kernel.bank import PAY, Bank
from tests.support.parts import llm

numbers = itertools.count()
LOCK = asyncio.Lock()


class Line(BaseModel):
    item: str
    count: int = 1
    id: int = Field(default_factory=lambda: next(numbers))


def desk(fn, service, *script):
    tool = FunctionTool(fn, name="order", requires_approval=True)
    return Runner(llm("a", *script, tools=[tool]), session_service=service)


async def test_nested_defaults_are_shown_and_those_that_were_shown_run():
    ran = []

    def order(lines: list[Line], cents: Annotated[int, AfterValidator(lambda n: n * 100)]):
        ran.append({"lines": [line.model_dump() for line in lines], "cents": cents})

    runner = desk(order, None, call("order", lines=[{"item": "tea"}], cents="3"), "Done")
    (asked,) = (await runner.run("Go", session_id="s")).pending
    await runner.resume("s", {asked.id: Allow()})

    assert (asked.arguments["cents"], asked.arguments["lines"][0]["count"]) == (300, 1)
    assert ran == [asked.arguments]


async def test_new_code_runs_what_was_approved_or_nothing():
    ran, service = [], SessionService()

    def before(euros: int, everyone: bool = False): ...

    def new_validator(euros: Annotated[int, AfterValidator(abs)], everyone: bool = False):
        ran.append(euros)

    def new_default(euros: int, everyone: bool = True):
        ran.append((euros, everyone))

    paused = await desk(before, service, call("order", euros=-5)).run("Go", session_id="s")
    with pytest.raises(ReplayMismatch, match="arguments differ"):
        await desk(new_validator, service).resume("s", {paused.pending[0].id: Allow()})
    await desk(new_default, service, "Done").resume("s", {paused.pending[0].id: Allow()})
    assert ran == [(-5, False)]


@pytest.mark.filterwarnings("ignore:Default value")  # Said by pydantic, of the schema.
async def test_a_default_that_is_a_live_object_is_shown_by_its_type():
    def order(item: str, lock=LOCK): ...

    paused = await desk(order, None, call("order", item="tea")).run("Go")
    assert paused.pending[0].arguments == {"item": "tea", "lock": "<Lock>"}


async def test_a_request_id_is_taken_once_by_any_process(tmp_path):
    bank = Bank()
    agent = llm("a", PAY, call("pay", euros=9000), tools=[bank.tool(requires_approval=True)])
    async with Runner(agent, session_service=tmp_path / "s.db") as runner:
        (first,) = (await runner.run("Go", session_id="s")).pending
        (second,) = (await runner.resume("s", {first.id: Allow()}, request_id="yes-1")).pending
    async with Runner(agent, session_service=tmp_path / "s.db") as runner:
        with pytest.raises(RunExists):
            await runner.resume("s", {second.id: Allow()}, request_id="yes-1")
        assert ((await runner.result("s")).pending, len(bank.keys)) == ([second], 1)


async def test_a_drain_lets_an_effect_finish_and_starts_no_other():
    release, done = asyncio.Event(), []

    async def slow():
        entered.set()
        await release.wait()
        done.append("slow")

    async def look():
        await entered.wait()

    entered, bank = asyncio.Event(), Bank()
    branches = [
        llm("a", call("slow"), PAY, "A", tools=[slow, bank.tool()]),
        llm("b", call("look"), PAY, "B", tools=[FunctionTool(look, read_only=True), bank.tool()]),
    ]
    runner = Runner(ParallelAgent("p", sub_agents=branches))
    job = await runner.submit("Go", session_id="s")
    await entered.wait()
    job.drain(reason="Going down", code="shutdown")
    asyncio.get_running_loop().call_later(0.05, release.set)

    with pytest.raises(RunCancelled, match="Going down"):
        await job.result()
    stopped = await runner.result("s")
    assert (stopped.status, stopped.error_code, stopped.pending) == ("interrupted", "shutdown", [])
    assert (done, bank.keys) == (["slow"], [])
    assert ((await runner.resume("s")).status, done, len(bank.keys)) == ("ok", ["slow"], 2)


async def test_a_drained_run_with_no_effect_left_ends_as_usual():
    job = await Runner(llm("a", "Hello")).submit("Go")
    job.drain()
    assert (await job.result()).text == "Hello"
