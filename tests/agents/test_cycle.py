"""What a cycle's `until` reads, and how a cycle says that it only ran out of rounds."""

import asyncio

import pytest

from retinue import (
    AgentError,
    Answer,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    Runner,
    SessionService,
    exit_loop,
)
from retinue.testing import call
from tests.support.parts import always, llm, of_kind, run, started, writes


def judge(verdict: str, tool_context):
    tool_context.state["verdict"] = verdict
    tool_context.actions.skip_summarization = True


def critic_of(kind, verdicts):
    """A critic that gives `verdicts` in turn. For an empty one it writes nothing."""
    if kind == "output_key":
        return llm("critic", *verdicts, output_key="verdict", allow_silence=True)
    if kind == "tool":
        script = [call("judge", verdict=verdict) if verdict else "Hm" for verdict in verdicts]
        return llm("critic", *script, tools=[judge])
    left = iter(verdicts)

    async def critic(ctx):
        if verdict := next(left):
            ctx.state["verdict"] = verdict

    return FunctionAgent(critic)


def cycle_of(critic, until=lambda state: state.get("verdict") == "good", rounds=3):
    agents = [always("writer", "Draft"), critic]
    return CycleAgent("cycle", sub_agents=agents, until=until, max_iterations=rounds)


def ends(result):
    return [(event.reason, event.iterations) for event in of_kind(result, "cycle_end")]


KINDS = pytest.mark.parametrize("kind", ["output_key", "tool", "function"])


@KINDS
@pytest.mark.parametrize(
    ("verdicts", "end"),
    [(["good"], ("until", 1)), (["bad", "good"], ("until", 2)), ([""] * 3, ("max_iterations", 3))],
)
async def test_until_never_reads_an_earlier_turns_verdict(kind, verdicts, end):
    runner = Runner(cycle_of(critic_of(kind, ["good", *verdicts])))
    await runner.run("One", session_id="s")
    result = await runner.run("Two", session_id="s")
    assert (ends(result), started(result).count("critic")) == ([end], len(verdicts))
    assert result.state == {"verdict": "good"}


@KINDS
async def test_nor_that_of_an_earlier_activation(kind):
    inner = cycle_of(critic_of(kind, ["good", "bad", "good"]))
    result = await run(CycleAgent("outer", sub_agents=[inner], max_iterations=2))
    assert ends(result) == [("until", 1), ("until", 2), ("max_iterations", 2)]


@pytest.mark.parametrize(
    "until",
    [
        lambda state: state["verdict"] == "good",
        lambda state: state.get("verdict") != "bad",
        lambda state: "bad" not in state.values(),
    ],
)
async def test_a_withheld_verdict_neither_fails_nor_passes(until):
    runner = Runner(cycle_of(critic_of("function", ["good", "bad", "good"]), until))
    await runner.run("One", session_id="s", state={"verdict": "bad"})
    assert ends(await runner.run("Two", session_id="s")) == [("until", 2)]


@pytest.mark.parametrize(
    ("kind", "until"),
    [
        ("output_key", lambda state: state.get("verdict") != "bad"),
        ("output_key", lambda state: state["verdict"] == "good"),
        ("function", lambda state: state["verdict"] == "good"),
        ("tool", lambda state: state.get("verdict") != "bad"),
    ],
)
async def test_nor_does_a_verdict_that_the_first_round_has_yet_to_write(kind, until):
    assert ends(await run(cycle_of(critic_of(kind, ["bad", "good"]), until))) == [("until", 2)]


async def test_nor_a_verdict_that_an_agent_outside_the_cycle_wrote_in_an_earlier_turn():
    service, cycle = SessionService(), cycle_of(critic_of("tool", ["bad", "good"]))
    await Runner(writes("other", verdict="good"), session_service=service).run("1", session_id="s")
    result = await Runner(cycle, session_service=service).run("2", session_id="s")
    assert ends(result) == [("until", 2)]


@pytest.mark.parametrize("when", ["this turn", "an earlier turn"])
async def test_a_condition_on_a_setting_that_another_agent_wrote_ends_the_cycle(when):
    service, planner, mended = SessionService(), writes("planner", file="a.py"), set()
    mender = FunctionAgent(lambda ctx: mended.add(ctx.state["file"]), name="mender")
    root = CycleAgent("c", sub_agents=[mender], until=lambda state: state["file"] in mended)
    if when == "this turn":
        root = ChainAgent("all", sub_agents=[planner, root])
    else:
        await Runner(planner, session_service=service).run("1", session_id="s")
    result = await Runner(root, session_service=service).run("2", session_id="s")
    assert ends(result) == [("until", 1)]


async def test_an_earlier_turns_verdict_beside_a_new_draft_waits_for_the_critic():
    service = SessionService()
    await Runner(writes("other", verdict="good"), session_service=service).run("1", session_id="s")
    agents = [writes("writer", draft="Text"), critic_of("tool", ["bad", "good"])]
    cycle = CycleAgent(
        "c", sub_agents=agents, until=lambda s: s["draft"] and s["verdict"] == "good"
    )
    result = await Runner(cycle, session_service=service).run("2", session_id="s")
    assert ends(result) == [("until", 2)]


async def test_a_setting_of_the_caller_may_end_the_cycle_at_once():
    cycle = cycle_of(critic_of("tool", []), lambda state: state["quick"])
    assert started(await Runner(cycle).run("Go", state={"quick": True})) == ["cycle", "writer"]


async def test_a_key_that_nobody_wrote_is_still_an_error():
    with pytest.raises(AgentError, match="KeyError: 'verdcit'"):
        await run(cycle_of(critic_of("function", ["good"]), lambda state: state["verdcit"]))


async def test_settings_stay_visible_and_the_cycle_ends_in_mid_round():
    def until(state):
        return state.get("score", 0) >= state["bar"] + state["extra"]

    agents = [always("writer", "Draft"), writes("critic", score=9), always("editor", "More")]
    cycle = CycleAgent("cycle", sub_agents=agents, until=until, max_iterations=2)
    runner = Runner(ChainAgent("all", sub_agents=[writes("setup", extra=1), cycle]))
    await runner.run("One", session_id="s", state={"bar": 7})
    result = await runner.run("Two", session_id="s")
    assert started(result) == ["all", "setup", "cycle", "writer", "critic"]


@pytest.mark.parametrize("how", ["failed", "interrupted"])
async def test_a_verdict_of_a_turn_that_never_finished_is_not_read(how):
    stops, reached = [how], asyncio.Event()

    async def stop(ctx):
        if stops and stops.pop() == "failed":
            raise OSError("down")
        if not reached.is_set() and how == "interrupted":
            reached.set()
            await asyncio.Event().wait()

    critic = critic_of("function", ["good", "bad", "good"])
    runner = Runner(cycle_of(ChainAgent("review", sub_agents=[critic, FunctionAgent(stop)])))
    first = asyncio.create_task(runner.run("One", session_id="s"))
    if how == "interrupted":
        await reached.wait()
        first.cancel()
    await asyncio.gather(first, return_exceptions=True)
    assert ends(await runner.run("Two", session_id="s")) == [("until", 2)]


async def test_a_verdict_of_an_agent_that_then_failed_is_not_read():
    verdicts = iter(["good", "", "good"])

    async def critic(ctx):
        if verdict := next(verdicts):
            ctx.state["verdict"] = verdict
        assert ctx.message != "One"

    runner = Runner(cycle_of(FunctionAgent(critic)))
    with pytest.raises(AgentError):
        await runner.run("One", session_id="s")
    assert ends(await runner.run("Two", session_id="s")) == [("until", 2)]


async def test_a_resumed_cycle_reads_what_it_wrote_before_the_pause():
    async def editor(ctx):
        ctx.state["signed"] = await ctx.ask("Sign?")

    agents = [critic_of("tool", ["good", "good"]), FunctionAgent(editor)]
    cycle = CycleAgent("c", sub_agents=agents, until=lambda s: s.get("verdict") and s.get("signed"))
    runner = Runner(cycle)
    for message in "One", "Two":
        (question,) = (await runner.run(message, session_id="s")).pending
        assert ends(await runner.resume("s", {question.id: Answer(True)})) == [("until", 1)]


async def test_a_verdict_from_before_the_cycle_had_an_until_is_not_read():
    cycle = cycle_of(critic_of("tool", ["good", "", "good"]), None, rounds=1)
    runner = Runner(cycle)
    await runner.run("One", session_id="s")
    cycle.until, cycle.max_iterations = lambda state: state.get("verdict") == "good", 3
    assert ends(await runner.run("Two", session_id="s")) == [("until", 2)]


def search(query: str):
    return "Nothing"


@pytest.mark.parametrize(
    ("critic", "until", "warns"),
    [
        (always("critic", "No"), lambda state: False, True),
        (always("critic", "No", tools=[exit_loop]), None, True),
        (ChainAgent("inner", sub_agents=[always("critic", "No", tools=[judge])]), None, True),
        (writes("critic"), None, True),
        (always("critic", call("exit_loop"), tools=[exit_loop]), None, False),
        (always("critic", "No"), None, False),
        (always("critic", "No", tools=[search]), None, False),
        (
            CycleAgent("i", sub_agents=[always("c", call("exit_loop"), tools=[exit_loop])]),
            None,
            False,
        ),
    ],
)
async def test_a_cycle_that_could_have_ended_otherwise_warns_at_its_cap(critic, until, warns):
    result = await run(cycle_of(critic, until, rounds=2))
    assert ["max_iterations=2" in event.text for event in of_kind(result, "warning")] == [
        True
    ] * warns
