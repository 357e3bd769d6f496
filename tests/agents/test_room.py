import pytest

from retinue import (
    AgentError,
    Answer,
    ChainAgent,
    FunctionAgent,
    LlmAgent,
    RoomAgent,
    Runner,
    UsageError,
    exit_loop,
)
from retinue.analysis import Diagram, check
from retinue.testing import ScriptedModel, call


def member(name, *script, **options):
    return LlmAgent(name, model=ScriptedModel(script or ["Hm"] * 20), **options)


async def speakers(room, message="Talk"):
    result = await Runner(room).run(message)
    return [m.agent for m in result.messages if m.role == "assistant" and m.text]


async def test_each_mention_gets_a_turn_and_else_the_next_in_order():
    lead = member("Lead", "@Lead is me", "Bye")
    tester = member("Lead_Tester", "**@Docs** and @lead, not `@Ops` or a@ops.com", "Done")
    room = RoomAgent("room", sub_agents=[lead, tester, member("Ops"), member("Docs")], max_turns=5)
    turns = await speakers(room, r"@Lead\_Tester start")
    assert turns == ["Lead_Tester", "Docs", "Lead", "Lead_Tester", "Ops"]
    assert "[Docs]: Hm" in lead.model.requests[0].messages[-1].text


async def test_round_robin_ignores_mentions_and_has_ten_turns():
    room = RoomAgent("room", sub_agents=[member("a"), member("b")], speaker="round_robin")
    assert await speakers(room, "@b first") == ["a", "b"] * 5


async def test_a_model_picks_in_private_and_a_bad_pick_is_the_next_in_order():
    picks = ["Ann Lee", "I think **Ann** should.", "`Bob`", "nobody", "Not Ann, but @Bob"]
    members = [member("Ann"), member("Ann Lee"), member("Bob")]
    room = RoomAgent(
        "room", sub_agents=members, speaker="model", model=ScriptedModel(picks), max_turns=5
    )
    assert await speakers(room) == ["Ann Lee", "Ann", "Bob", "Ann", "Bob"]


async def test_a_function_picks_or_ends():
    a, b = member("a"), member("b")

    async def speaker(ctx):
        return {1: b, 2: "a"}.get(len(ctx.messages))

    assert await speakers(RoomAgent("room", sub_agents=[a, b], speaker=speaker)) == ["b", "a"]
    with pytest.raises((UsageError, AgentError), match="'c', which is no member"):
        await speakers(RoomAgent("room", sub_agents=[a, b], speaker=lambda ctx: "c"))


async def test_until_does_not_see_the_last_chats_verdict():
    judge = member("judge", "no", "yes", "yes", output_key="verdict")
    room = RoomAgent(
        "r", sub_agents=[member("a"), judge], until=lambda s: s.get("verdict") == "yes"
    )
    runner = Runner(room)
    assert len((await runner.run("One", session_id="s")).messages) == 1 + 4
    assert len((await runner.run("Two", session_id="s")).messages) == 5 + 1 + 2


async def test_until_may_read_the_conversation_and_warns_if_it_never_holds():
    def agreed(state, ctx):
        return ctx.messages[-1].text == "Agreed"

    members = [member("a"), member("b", "Agreed", "No")]
    runner = Runner(RoomAgent("room", sub_agents=members, until=agreed, max_turns=3))
    assert (await runner.run("Talk")).text == "Agreed"
    assert "max_turns=3" in (await runner.run("Talk")).warnings[0]


async def test_it_nests_pauses_and_ends_at_an_escalation():
    async def human(ctx):
        return await ctx.ask("Well?")

    closer = member("closer", call("exit_loop"), tools=[exit_loop])
    room = RoomAgent(
        "room", sub_agents=[member("a", "Hi"), FunctionAgent(human), member("b"), closer]
    )
    runner = Runner(ChainAgent("chain", sub_agents=[room, member("scribe", "Minutes")]))
    paused = await runner.run("Talk")
    result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer("@closer")})
    assert [m.text for m in result.messages if m.role == "assistant" and m.text] == [
        "Hi",
        "@closer",
        "Minutes",
    ]


@pytest.mark.parametrize(
    "options", [{"speaker": "random"}, {"max_turns": 0}, {"until": "DONE"}, {"sub_agents": []}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        RoomAgent("room", **{"sub_agents": [member("a")], **options})


def test_check_and_graph_know_a_room():
    members = [member("a", instruction="{notes}"), member("b", output_key="notes")]
    assert check(room := RoomAgent("talk", sub_agents=members)) == []
    assert Diagram(room).tree().splitlines()[:2] == [
        "talk (room; speaker: mention; at most 10 turns)",
        "├─ speaker: a (llm)",
    ]
    endless = RoomAgent("talk", sub_agents=members, speaker="model", max_turns=None)
    assert [f.rule for f in check(endless)] == ["endless-cycle", *["no-description"] * 2]
