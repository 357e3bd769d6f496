"""Whatever is recorded reads back the same, however the rows share their facts."""

import random

import pytest

from retinue import FunctionAgent, Message, Runner, ToolCall, Usage
from retinue.kernel import Codec, Done, Operation, Requested, RunStart, RunStop, Seed, Write

TEXTS = ["", "@", "@0", "@@1", "set", "role", "ação 🙂\n\0\x1e\x1f", "x" * 23, "x" * 24, "@" * 30]
ATOMS = [*TEXTS, None, True, False, 0, 1, 1.0, 0.0, -0.0, 1e300, -(2**63), 2**64, 10**40]


def value(rng, depth=3):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(ATOMS)
    items = [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {rng.choice(TEXTS): item for item in items}


def write(rng, state):
    """Often the key's last value with more added, which is stored as the addition alone."""
    key, new = rng.choice(["a", "@1", "k" * 30]), value(rng)
    old = state.get(key)
    if type(old) is list and rng.random() < 0.7:
        new = [*rng.choice([old, old, old[::-1]]), new]
    elif type(old) is dict and rng.random() < 0.7:
        new = {**old, rng.choice(TEXTS): new}
    state[key] = new
    return Write(key, new, rng.choice(["set", "set", "set", "update", "delete"]))


def message(rng):
    calls = (ToolCall("tool", {"x": value(rng)}, "id"),) * rng.randrange(2)
    return Message("assistant", rng.choice(TEXTS), "agent", tool_calls=calls)


def record(rng, state):
    writes = [write(rng, state) for _ in range(rng.randrange(4))]
    effects = rng.sample([*writes, message(rng), 0], len(writes) + 2)
    return rng.choice(
        [
            Seed(writes),
            RunStart("id", rng.choice(TEXTS), 1.5, writes[:1], writes[1:]),
            Done("0.1", Operation("step", rng.choice(TEXTS)), value(rng), tuple(effects)),
            Requested("0.1", "agent", Usage(), messages=(message(rng),), instruction=TEXTS[-1]),
            RunStop("ok", 0.5, effects),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_records_round_trip_while_writers_take_turns(seed):
    rng, state = random.Random(seed), {}
    codecs, alone = [Codec(), Codec()], Codec()
    rows, reprs = [], []
    for number in range(200):
        rng.shuffle(codecs)
        original = record(rng, state)
        before = repr(original)  # `==` would take 1, 1.0 and True for one value.
        row = codecs[0].encode(original, number)
        assert row == alone.encode(original, number)
        assert b"\n" not in row
        assert repr(codecs[1].decode(row, number)[0]) == before == repr(original)
        rows.append(row)
        reprs.append(before)
    for number in rng.sample(range(200), 20):  # Any row can be decoded without those before it.
        assert repr(Codec(rows).decode(rows[number], number)[0]) == reprs[number]


async def test_state_round_trips_through_a_store(service):
    rng, state = random.Random(0), {}
    runner = Runner(FunctionAgent(lambda ctx: "", name="idle"), session_service=service)
    for _ in range(60):
        key, new, _ = write(rng, state)
        await runner.run("Go", session_id="s", state={key: new})
    assert repr((await service.get_session(session_id="s")).state) == repr(state)


async def test_a_growing_list_is_stored_once(service):
    @FunctionAgent
    async def collector(ctx):
        ctx.state.setdefault("seen", []).append(ctx.message)

    runner = Runner(collector, session_service=service)
    for number in range(20):
        await runner.run(f"<{number}>", session_id="s")
    export = await service.export_session(session_id="s")
    assert export.count("<1>") == export.count("<19>")
