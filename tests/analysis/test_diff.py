import asyncio

import pytest

from retinue import (
    AgentError,
    ChainAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    Runner,
    SessionError,
    StoreError,
)
from retinue.analysis import diff
from retinue.testing import ScriptedModel, call
from tests.support.in_process import retinue


def desk(price=5, instruction="Be brief."):
    def look_up(item: str) -> int:
        return price

    clerk = LlmAgent("clerk", instruction=instruction, tools=[look_up])
    return ChainAgent("desk", sub_agents=[clerk])


SCRIPT = [call("look_up", item="tea"), "It is cheap."]


async def exported(agent, script=SCRIPT, message="Tea?", **options):
    runner = Runner(agent, model=ScriptedModel(script))
    await runner.run(message, session_id="s", **options)
    return await runner.session_service.export_session(session_id="s")


@pytest.mark.parametrize(
    ("change", "what", "key", "path"),
    [
        ({"message": "Coffee?"}, "the run starts", "", "message"),
        ({"state": {"tier": 1}}, "the run starts", "", "state"),
        ({"agent": desk(instruction="Be kind.")}, "the model is asked", "0.0.0", "instruction"),
        ({"script": ["No idea."]}, "the model answers", "0.0.0", "said[0].calls"),
        ({"agent": desk(price=6)}, "the tool look_up ends", "0.0.1", "said[0].text"),
    ],
)
async def test_the_first_step_that_differs_is_the_cause(change, what, key, path):
    found = diff(await exported(desk()), await exported(**{"agent": desk(), **change}))
    assert (found.a.what, found.a.key, found.b.what, found.path) == (what, key, what, path)
    assert found.a.path == (("desk", "clerk") if key else ())


async def test_timing_is_no_difference():
    def panel(slow):
        async def speak(ctx):
            for _ in range(20 * (ctx.agent.name == slow)):
                await asyncio.sleep(0)
            return ctx.agent.name

        return ParallelAgent("panel", sub_agents=[FunctionAgent(speak, name=n) for n in "ab"])

    assert diff(await exported(panel("a")), await exported(panel("b"))) is None


async def test_a_failure_differs_until_it_is_resumed():
    runner = Runner(desk(), model=ScriptedModel([SCRIPT[0], OSError("down"), SCRIPT[1]]))
    with pytest.raises(AgentError):
        await runner.run("Tea?", session_id="s")
    whole = await exported(desk())
    found = diff(whole, await runner.session_service.export_session(session_id="s"))
    assert found.b.facts["status"] == "failed"

    await runner.resume("s")
    assert diff(whole, await runner.session_service.export_session(session_id="s")) is None


async def test_bad_input():
    whole = await exported(desk())
    with pytest.raises(SessionError, match="no run 'x'"):
        diff(whole, whole, run_b="x")
    with pytest.raises(StoreError, match="not an exported session"):
        diff(whole, "Hello")


def test_the_command(tmp_path):
    db = tmp_path / "desk.db"

    async def store():
        model = ScriptedModel(["It is cheap.", "It is \x1b[2Jdear.", "Yes.", "It is cheap."])
        async with Runner(desk(), model=model, session_service=db) as runner:
            return [(await runner.run("Tea?", session_id=id)).run_id for id in "abcc"]

    runs = asyncio.run(store())
    assert retinue("sessions", "diff", "a", "b", "--db", db).out.splitlines() == [
        "They part after 4 equal steps.",
        "Turn 1, at 0.0.0 in desk > clerk: the model answers.",
        "  said[0].text:",
        '    A "It is cheap."',
        '    B "It is \\u001b[2Jdear."',
    ]
    same = retinue("sessions", "diff", "a", "a", "--db", db, "--json")
    assert same.json() == {"same": True, "difference": None}
    turns = retinue(
        "sessions", "diff", "c", "c", "--db", db, "--run-a", runs[2], "--run-b", runs[3]
    )
    assert "the model is asked.\n  messages[1]:\n    A (none)" in turns.out
    longer = retinue("sessions", "diff", "c", "c", "--db", db, "--run-a", runs[2])
    assert "A: There is no more.\nB: Turn 2: the run starts." in longer.out
    assert retinue("sessions", "diff", "a", "nobody", "--db", db).code == 1
