import asyncio

import pytest

from retinue import Allow, FunctionTool, UsageError
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.testing import FunctionModel, ScriptedModel, call

NAMES = ["Alice", "Bob", "code-rev", "code", "Dr Who", "小明", "Straße"]
PAY = FunctionTool(lambda: "Paid", name="pay", requires_approval=True)


@pytest.fixture
async def pool():
    async with AgentPool([AgentTemplate(id="member", tools=[PAY])]) as pool:
        yield pool


async def seat(pool, **models):
    room = Room(pool)
    for name, model in models.items():
        await pool.create(name.lower(), template_id="member", model=model)
        room.join(name, name.lower())
    return room


def saying(text):
    return FunctionModel(lambda request: text)


def heard(model):
    return [(m.role, m.text) for m in model.requests[-1].messages]


@pytest.mark.parametrize(
    ("text", "reached"),
    [
        ("Hello everyone!", NAMES[1:]),
        ("@Bob what now?", ["Bob"]),
        ("@code, @bob and @BOB.", ["code", "Bob"]),
        ("Ask @code-rev.", ["code-rev"]),
        ("(@dr who's turn)", ["Dr Who"]),
        ("请@小明看看", ["小明"]),
        ("\uff20Bob你好", ["Bob"]),
        ("@STRASSE@Bob", ["Straße", "Bob"]),
        ("@Alice @Bob", ["Bob"]),
        ("Write to help@bob.com or 小@code.cn", NAMES[1:]),
        ("Use `@property`, 2 @ 5, example.com/@bob", NAMES[1:]),
    ],
)
async def test_who_is_reached(pool, text, reached):
    models = {name: saying("Hi") for name in NAMES}
    replies = await (await seat(pool, **models)).say("Alice", text)

    assert (list(replies), replies.unknown) == (reached, [])
    assert {name for name, model in models.items() if model.requests} == set(reached)
    assert [len(models[name].requests) for name in reached] == [1] * len(reached)
    assert heard(models[reached[0]]) == [("user", f"[from:Alice] {text}")]


async def test_an_unknown_name_is_reported(pool, caplog):
    room = await seat(pool, Bob=saying("Hi"))
    with pytest.raises(UsageError, match=r"called 'Bobby'.*Did you mean 'Bob'"):
        await room.say("Moderator", "@Bobby, a secret")
    assert room.transcript == []

    replies = await room.say("Moderator", "@Bob and @Carol")
    assert (list(replies), replies.unknown, "Carol" in caplog.text) == (["Bob"], ["Carol"], True)
    assert list(await room.say("Moderator", "@dataclass", to=["bob"])) == ["Bob"]


async def test_recipients_run_at_once_and_the_room_keeps_a_transcript(pool):
    barrier = asyncio.Barrier(2)

    async def meet(request):
        await asyncio.wait_for(barrier.wait(), 10)
        return "Here"

    room = await seat(pool, A=FunctionModel(meet), B=FunctionModel(meet))
    await room.say("Moderator", "Who is here?")
    assert room.transcript == [
        ("Moderator", "Who is here?", ("A", "B")),
        ("A", "Here", ()),
        ("B", "Here", ()),
    ]


async def test_a_member_knows_what_was_said_in_its_name(pool):
    alice = saying("As I said")
    room = await seat(pool, Alice=alice, Bob=saying("Why?"))
    await room.say("alice", "@Bob I like tea")
    assert alice.requests == []

    await pool.destroy("alice")
    await pool.resume("alice", model=alice)
    await room.say("Bob", "Why?")
    assert heard(alice)[1:] == [("assistant", "@Bob I like tea"), ("user", "[from:Bob] Why?")]


async def test_a_member_that_pauses_or_fails_stops_nobody_and_misses_nothing(pool):
    payer = ScriptedModel([call("pay"), "Paid", "Caught up", "Heard"])
    room = await seat(
        pool, Payer=payer, Broken=saying(OSError("down")), Gone=saying(""), Fine=saying("Hi")
    )
    await pool.destroy("gone")

    first = await room.say("Moderator", "One")
    second = await room.say("Moderator", "@Payer Two")
    await room.say("Payer", "@Fine Wait")
    await pool.get("payer").decide(second["Payer"].pending[0].id, Allow())
    await room.say("Moderator", "@Payer Three")

    assert [result.status for result in first.values()] == ["paused", "failed", "failed", "ok"]
    assert "down" in first["Broken"].error and "left the pool" in first["Gone"].error
    assert heard(payer)[-6:] == [
        ("assistant", "Paid"),
        ("user", "[from:Moderator] @Payer Two"),
        ("assistant", "Caught up"),
        ("user", "You have the floor."),
        ("assistant", "@Fine Wait"),
        ("user", "[from:Moderator] @Payer Three"),
    ]


@pytest.mark.parametrize(("relay", "speakers"), [(0, "A"), (1, "AB"), (4, "ABABA")])
async def test_a_relay_is_opt_in_and_bounded(pool, relay, speakers):
    room = await seat(pool, A=saying("@B yes"), B=saying("@A no, and @Nobody"), C=saying(""))
    await room.say("Moderator", "@A begin", relay=relay)
    assert "".join(line.sender for line in room.transcript[1:]) == speakers


async def test_a_relay_gives_one_run_for_all_that_a_member_is_sent_and_ends_by_itself(pool):
    judge = saying("B wins")
    room = await seat(pool, A=saying("@Judge me"), B=saying("@Judge no, me"), Judge=judge)
    replies = await room.say("Moderator", "@A @B", relay=9)

    assert (replies["Judge"].text, len(judge.requests)) == ("B wins", 1)
    assert heard(judge) == [("user", "[from:A] @Judge me\n\n[from:B] @Judge no, me")]


async def test_joining_and_leaving(pool):
    room = await seat(pool, Alice=saying("Hi"), Bob=saying("Hi"))
    room.leave("Bob")
    assert [member._asdict() for member in room.get_members()] == [
        {"name": "Alice", "agent_id": "alice"}
    ]
    for mistake, told in [
        (lambda: room.join("Carol", "carol"), "no agent 'carol' in the pool"),
        (lambda: room.join("ALICE", "bob"), "in the room already"),
        (lambda: room.join("Twin", "alice"), "in the room already"),
        (lambda: room.join("a] [from:b", "bob"), "cannot be a name"),
        (lambda: room.leave("Bob"), "Nobody in the room"),
    ]:
        with pytest.raises(UsageError, match=told):
            mistake()
