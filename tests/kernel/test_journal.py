"""G11: the journal grows with the work."""

import operator

import pytest

from retinue import (
    AgentTool,
    BaseFilter,
    ChainAgent,
    CycleAgent,
    Limits,
    Message,
    ParallelAgent,
    Runner,
)
from retinue.testing import FunctionModel, call
from tests.support.journals import answered_requests
from tests.support.parts import always, llm, writes
from tests.support.provider import KEY, Provider


async def export(runner, turns=1):
    for turn in range(turns):
        await runner.run(f"Message {turn}", session_id="s")
    return await runner.session_service.export_session(session_id="s")


def look_up(city: str):
    """Says what the weather is like there."""
    return "Sunny"


async def test_each_fact_is_written_once():
    reply, instruction = "A reply that many will read and keep", "An instruction for every call"
    inner = always("inner", reply, instruction=instruction, output_key="k", tools=[look_up])
    boss = llm(
        "boss", *[call("inner", request="Hi"), "Done"] * 3, tools=[AgentTool(inner), look_up]
    )
    chain = ChainAgent("outer", sub_agents=[ChainAgent("c", sub_agents=[inner]), boss])

    text = await export(Runner(chain), turns=3)

    for fact in reply, instruction, "Says what the weather", '"city":{"type"':
        assert text.count(fact) == 1, fact


def long_chain(size):
    agents = [always(f"a{n}", f"Reply {n}") for n in range(size)]
    return Runner(ChainAgent("c", sub_agents=agents)), 1


def long_session(size):
    return Runner(ChainAgent("c", sub_agents=[always("a", "One"), always("b", "Two")])), size


def growing_list(size):
    panel = ParallelAgent(
        "p", sub_agents=[writes("w", log=[7] * 20)], reducers={"log": operator.add}
    )
    return Runner(CycleAgent("c", sub_agents=[panel], max_iterations=size), limits=Limits()), 1


@pytest.mark.parametrize("system", [long_chain, long_session, growing_list])
async def test_ten_times_the_work_takes_about_ten_times_the_room(system):
    small, large = len(await export(*system(20))), len(await export(*system(200)))
    assert large < small * 11.5


async def test_every_request_can_be_rebuilt_from_the_journal_alone():
    class Meddle(BaseFilter):
        async def model(self, ctx, request, call_next):
            messages = [*request.messages, Message("user", "And be brief")]
            return await call_next(request.replace(messages=messages, tools=[]))

    def answer(request):
        asks = request.tools and request.messages[-1].role == "user"
        return call("look_up", city="Porto") if asks else "5"

    model = FunctionModel(answer)
    agents = [
        always("a", "", tools=[look_up], instruction=lambda ctx: f"Seen {len(ctx.messages)}"),
        always("b", "", tools=[look_up], filters=[Meddle()]),
        always("c", "", output_schema=int, history=2),
    ]
    for agent in agents:
        agent.model = model
    text = await export(Runner(ChainAgent("all", sub_agents=agents)), turns=3)

    rebuilt = list(answered_requests(text))
    assert rebuilt == [request.replace(tools=list(request.tools)) for request in model.requests]
    assert len(rebuilt) == 12


async def test_neither_keys_nor_deltas_nor_deps_are_stored():
    with Provider(["one two three"], key=KEY) as provider:
        runner = Runner(always("a", ""), model=provider.model())
        runner.agent.model = None
        result = await runner.run("Go", session_id="s", deps={"password": "hunter2"})
    text = await export(runner, turns=0)

    assert len([event for event in result.events if event.kind == "text_delta"]) == 3
    assert KEY not in text and "hunter2" not in text and '"one "' not in text
