"""G5 and G10: state is data, and branches merge the same way whatever the timing."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import datetime
import decimal
import operator
import random
import uuid
from functools import partial

import pydantic
import pytest

from retinue import (
    AgentError,
    Answer,
    ChainAgent,
    FunctionAgent,
    ParallelAgent,
    Runner,
    StateConflict,
    StateError,
)
from retinue.kernel import MAX_PARTS
from tests.support.parts import llm, of_kind, read, run, runner_of, writes


@dataclasses.dataclass
class Point:
    x: int


class Order(pydantic.BaseModel):
    day: datetime.date


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return None if request.param == "memory" else tmp_path / "test.db"


async def stored(runner, result):
    return (await runner.session_service.get_session(session_id=result.session_id)).state


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (Point(decimal.Decimal("1.10")), {"x": decimal.Decimal("1.10")}),
        ([Order(day="2030-01-02")], [{"day": datetime.date(2030, 1, 2)}]),
        ({1: (True, None)}, {1: [True, None]}),
        ({10, 9}, [9, 10]),
        (2**80, 2**80),
        ("@1 \udc80", "@1 \ufffd"),
    ],
    ids=ascii,
)
async def test_a_value_becomes_its_json_form_at_the_write(store, value, form):
    async def agent(ctx):
        ctx.state["k"] = value
        assert ctx.state["k"] == form

    async with runner_of(agent, session_service=store) as runner:
        assert await stored(runner, await runner.run("Go")) == {"k": form}


def contains_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "value",
    [object(), float("nan"), b"raw", {"f": print}, {(1, 2): 3}, {1: 1, "1": 2}, contains_itself()],
)
async def test_a_bad_value_is_refused_with_its_key(value):
    with pytest.raises(AgentError, match="State key 'bad' cannot be stored"):
        await run(writes("w", bad=value))
    with pytest.raises(StateError, match="State key 'bad'"):
        await run(writes("w"), state={"bad": value})


async def test_changes_in_place_are_recorded(store):
    async def agent(ctx):
        items = ctx.state["items"]
        items.append(1)
        ctx.state.setdefault("made", {})["deep"] = []
        await ctx.ask("Go on?")
        items.append(2)
        ctx.state["made"]["deep"].append(3)
        ctx.state["flags"][0] = True
        del ctx.state["old"]

    given = {"items": [], "flags": [1], "old": 0}
    async with runner_of(agent, session_service=store) as runner:
        paused = await runner.run("Go", state=given)
        assert paused.state["items"] == (await stored(runner, paused))["items"] == [1]
        result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer(1)})
        expected = "{'items': [1, 2], 'flags': [True], 'made': {'deep': [3]}}"
        assert repr(result.state) == repr(await stored(runner, result)) == expected
    assert given["items"] == []


async def test_a_change_to_an_outdated_copy_is_refused_rather_than_lost():
    async def agent(ctx):
        items = ctx.state["items"]
        await ctx.call(writes("other", items=[9]))
        items.append(1)

    with pytest.raises(AgentError, match="Read it from the state again"):
        await run(agent, state={"items": []})


async def test_changing_a_result_changes_nothing_stored():
    runner = Runner(FunctionAgent(lambda ctx: ctx.state["items"], name="a"))
    first = await runner.run("Go", state={"items": [1]})
    first.state["items"].append(2)
    first.output.append(3)
    first.messages.clear()

    again = await runner.resume(first.session_id)
    assert (again.state, again.output, len(again.messages)) == ({"items": [1]}, [1], 2)


async def test_a_context_that_has_ended_takes_no_writes():
    kept = []

    async def agent(ctx):
        await ctx.call(FunctionAgent(kept.append, name="keeper"))
        kept[0].state["late"] = 1

    with pytest.raises(AgentError, match="context has ended"):
        await run(agent)


async def test_branches_are_isolated_and_merge_in_declared_order():
    later_done, saw = asyncio.Event(), {}

    async def earlier(ctx):
        await later_done.wait()
        saw.update(ctx.state, messages=len(ctx.messages))
        ctx.state["k"] = "earlier"
        return "First"

    async def later(ctx):
        ctx.state["k"] = "later"
        ctx.state["items"].append(1)
        ctx.say("Second")
        later_done.set()

    panel = ParallelAgent("p", sub_agents=[FunctionAgent(earlier), FunctionAgent(later)])
    reader = llm("reader", "Done")
    result = await run(ChainAgent("c", sub_agents=[panel, reader]), state={"items": []})

    assert saw == {"items": [], "messages": 1}
    assert result.state == {"items": [1], "k": "later"}
    assert read(reader) == [("user", "Hello\n\n[earlier]: First\n\n[later]: Second")]
    (warning,) = of_kind(result, "warning")
    assert "(earlier) and branch 2 (later) both wrote 'k'" in warning.text


async def test_a_reducer_folds_each_update_once_through_nested_branches(store):
    add = {"log": operator.add}
    twice = ChainAgent("twice", sub_agents=[writes("a", log=["a"]), writes("b", log=["b"])])
    inner = ParallelAgent("inner", sub_agents=[twice, writes("c", log=["c"])], reducers=add)
    outer = ParallelAgent("outer", sub_agents=[inner, writes("d", log=["d"])], reducers=add)

    async with Runner(outer, session_service=store) as runner:
        result = await runner.run("Go", state={"log": ["start"], "input": 1})
        expected = {"log": ["start", "a", "b", "c", "d"], "input": 1}
        assert result.state == await stored(runner, result) == expected
    assert not of_kind(result, "warning")


async def test_an_output_key_under_a_reducer_is_an_update():
    agents = [llm(name, name.upper(), output_key="all") for name in "ab"]
    panel = ParallelAgent("p", sub_agents=agents, reducers={"all": operator.add})
    assert (await run(panel)).state == {"all": "AB"}


async def test_a_change_in_place_under_a_reducer_is_refused():
    changer = FunctionAgent(lambda ctx: ctx.state["log"].append(1), name="changer")
    panel = ParallelAgent("p", sub_agents=[changer], reducers={"log": operator.add})
    with pytest.raises(AgentError, match="'log' was changed in place, but it has a reducer"):
        await run(panel, state={"log": []})


async def test_what_a_step_changed_in_place_is_there_on_replay(store):
    async def agent(ctx):
        cart = ctx.state["cart"]
        items = cart["items"]
        await ctx.step("reserve", lambda: items.append("kettle"))
        await ctx.ask("Go on?")
        items.append("cup")
        return cart

    async with runner_of(agent, session_service=store) as runner:
        paused = await runner.run("Go", state={"cart": {"items": []}})
        result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer(1)})
    assert result.output == result.state["cart"] == {"items": ["kettle", "cup"]}


async def test_a_reducer_that_changes_its_arguments_harms_no_branch():
    def gather(current, update):
        current[0].extend(update)
        return current

    seen = FunctionAgent(lambda ctx: ctx.state["k"], name="seen")
    agents = [writes("a", k=[1]), writes("b", k=[2]), seen]
    panel = ParallelAgent("p", sub_agents=agents, reducers={"k": gather})
    result = await run(panel, state={"k": [[]]})
    assert (result.state, result.output["seen"]) == ({"k": [[1, 2]]}, [[]])


async def test_branches_given_as_a_dict_are_refused_rather_than_run_without_their_messages():
    async def fan(ctx):
        return await ctx.parallel({"reader": "Read this"})

    with pytest.raises(AgentError, match=r"list of \(agent, message\) pairs"):
        await run(FunctionAgent(fan, sub_agents=[llm("reader", "Read")]))


def branch(change, name="branch"):
    async def act(ctx):
        change(ctx.state)

    return FunctionAgent(act, name=name)


def side_by_side(*changes, **options):
    agents = [branch(change, f"b{number}") for number, change in enumerate(changes)]
    return ParallelAgent("p", sub_agents=agents, **options)


def tick(number):
    return lambda state: state["todo"][number].update(done=True)


def append_and_tick(state):
    state["todo"].append({"done": False})
    state.flush()
    state["todo"][-1]["done"] = True


def assign(key, make):
    return lambda state: state.update({key: make(state)})


OPEN, DONE = {"done": False}, {"done": True}


@pytest.mark.parametrize(
    ("given", "changes", "expected"),
    [
        ({"todo": [OPEN, OPEN]}, [tick(1), tick(0)], {"todo": [DONE, DONE]}),
        ({"todo": []}, [lambda s: s["todo"].append(OPEN), append_and_tick], {"todo": [OPEN, DONE]}),
        ({}, [assign("k", lambda s, n=n: [*s.get("k", []), n]) for n in (1, 2)], {"k": [1, 2]}),
        ({}, [assign("k", lambda s, t=t: s.get("k", "") + t) for t in "ab"], {"k": "ab"}),
        (
            {},
            [lambda s, n=n: s.setdefault("k", {}).update({n: 0}) for n in (1, 2)],
            {"k": {1: 0, 2: 0}},
        ),
        ({"k": [0]}, [assign("k", lambda s: [1]), lambda s: s["k"].append(2)], {"k": [1, 2]}),
        ({"n": 9}, [lambda s: s.add("n", 1), assign("n", lambda s: s["n"] * 2)], {"n": 19}),
        ({}, [lambda s: s.add("n", decimal.Decimal("0.1"))] * 3, {"n": decimal.Decimal("0.3")}),
        ({"n": 1}, [assign("n", lambda s: s["n"] + 1), assign("n", lambda s: 7)], {"n": 7}),
        (
            {"a": 1, "b": 1},
            [lambda s: s.update({**s, "a": 2}), lambda s: s.update({**s, "b": 3})],
            {"a": 2, "b": 3},
        ),
    ],
)
async def test_changes_of_branches_merge(store, given, changes, expected):
    async with Runner(side_by_side(*changes), session_service=store) as runner:
        result = await runner.run("Go", state=given)
        assert result.state == await stored(runner, result) == expected


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({"todo": 0}, [assign("todo", lambda s: s["todo"] + 1)] * 2),
        ({"todo": [OPEN]}, [tick(0), tick(0)]),
        ({"todo": [DONE, OPEN]}, [lambda s: s["todo"].pop(0), tick(1)]),
        ({"todo": [OPEN]}, [assign("todo", lambda s: [1, 2]), tick(0)]),
        ({"todo": 1}, [lambda s: s.pop("todo")] * 2),
        ({}, [lambda s, name=name: "todo" in s or s.update(todo=name) for name in "ab"]),
    ],
)
async def test_changes_to_one_part_conflict_and_the_session_goes_on(store, given, changes):
    async def agent(ctx):
        if ctx.message == "Go":
            with contextlib.suppress(Exception):
                await ctx.call(side_by_side(*changes))

    async with runner_of(agent, session_service=store) as runner:
        for attempt in runner.run("Go", session_id="s", state=given), runner.resume("s"):
            with pytest.raises(StateConflict, match=r"\['todo'\].*state\.add.*reducers=") as caught:
                await attempt
            assert (caught.value.details, caught.value.result.status) == ({"key": "todo"}, "failed")
        assert (await runner.run("And now?", session_id="s")).state == given


async def test_an_output_key_replaces_a_key_that_its_instruction_read():
    agents = [llm(name, name, instruction="Improve {draft}", output_key="draft") for name in "ab"]
    result = await run(ParallelAgent("p", sub_agents=agents), state={"draft": ""})
    assert result.state == {"draft": "b"}


async def test_what_a_step_read_is_still_read_on_replay():
    async def spend(ctx):
        left = await ctx.step("look", lambda: ctx.state["credit"])
        await ctx.ask("Go on?")
        ctx.state["credit"] = left - 1

    runner = runner_of(lambda ctx: ctx.parallel([spend, spend]))
    paused = await runner.run("Go", state={"credit": 5})
    with pytest.raises(StateConflict):
        await runner.resume(paused.session_id, {item.id: Answer(1) for item in paused.pending})


async def test_add_counts_every_thread_once_across_replays(store):
    def count(state):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: state.add("user:n", 1), range(200)))

    async def agent(ctx):
        ctx.state.add("user:n", 1000)
        await ctx.step("count", count, ctx.state)
        await ctx.ask("Go on?")

    async with runner_of(agent, session_service=store) as runner:
        paused = await runner.run("Go")
        await runner.resume(paused.session_id)
        result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer(1)})
        assert result.state == await stored(runner, result) == {"user:n": 1200}


@pytest.mark.parametrize(
    ("held", "amount"), [("1", 1), (1, "1"), (1, True), (1.5, decimal.Decimal(1)), (1e308, 1e308)]
)
async def test_add_takes_only_numbers_that_can_be_added(held, amount):
    with pytest.raises(AgentError, match=r"StateError: .*'n'"):
        await run(branch(lambda state: state.add("n", amount)), state={"n": held})


async def crashed_copy(flow, reached, store, **options):
    """A runner whose session "s" is as if the process had died once `reached` was set."""
    async with runner_of(flow, session_service=store) as runner:
        await runner.submit("Go", session_id="s", **options)
        await reached.wait()
        await asyncio.sleep(0.1)  # For the commit of what finished last.
        export = await runner.session_service.export_session(session_id="s")
    elsewhere = runner_of(flow)
    await elsewhere.session_service.import_session(export)
    return elsewhere


async def test_a_crash_keeps_the_declared_order_of_many_appends(store):
    order = random.Random(1).sample(range(100), 100)
    turns = [asyncio.Event() for _ in range(101)]

    async def append(number, ctx):
        await turns[order[number]].wait()
        ctx.state["items"] = [number, -number]
        turns[order[number] + 1].set()

    async def flow(ctx):
        if ctx.message == "Go":
            turns[0].set()
            branches = [*(partial(append, n) for n in range(100)), lambda _: asyncio.Event().wait()]
            await ctx.parallel(branches, reducers={"items": operator.add})

    runner = await crashed_copy(flow, turns[-1], store)
    expected = [item for number in range(100) for item in (number, -number)]
    assert (await runner.run("And?", session_id="s")).state["items"] == expected


async def test_a_message_that_closes_a_crashed_run_reports_its_branches_conflict(store):
    reached = asyncio.Event()

    async def hang(ctx):
        reached.set()
        await asyncio.Event().wait()

    async def flow(ctx):
        if ctx.message == "Go":
            await ctx.parallel([*[branch(assign("n", lambda s: s["n"] + 1))] * 2, hang])

    runner = await crashed_copy(flow, reached, store, state={"n": 0})
    result = await runner.run("And?", session_id="s")
    assert result.state == {"n": 0} and "'n': two of its branches" in result.warnings[0]


@pytest.mark.parametrize("reducer", [operator.add, lambda old, new: [*new, *old]])
async def test_finished_work_outlives_a_crash_and_a_new_message(store, reducer):
    ended = [asyncio.Event(), asyncio.Event()]

    def book(number):
        async def booking(ctx):
            if number == 0:
                await ended[1].wait()
            ctx.state["booked"] = [number]
            ctx.state["notes"].append(number)
            await ctx.step("wait", asyncio.sleep, 0, idempotent=True)
            ended[number].set()

        return booking

    async def hang(ctx):
        await asyncio.Event().wait()

    async def trip(ctx):
        if ctx.message == "Book":
            ctx.state["notes"] = ["planned"]
            inner = lambda ctx: ctx.parallel([book(1), hang])  # noqa: E731
            await ctx.parallel([book(0), inner], reducers={"booked": reducer})

    expected = {"booked": reducer(reducer(["train"], [0]), [1]), "notes": ["planned", 0, 1]}
    async with runner_of(trip, session_service=store) as runner, runner_of(trip) as elsewhere:
        job = await runner.submit("Book", session_id="s", state={"booked": ["train"]})
        await ended[0].wait()
        crashed = await runner.session_service.export_session(session_id="s")
        await job.stop()
        await elsewhere.session_service.import_session(crashed)
        for each in runner, elsewhere:
            assert (await each.run("And?", session_id="s")).state == expected


async def test_typed_values_are_the_same_live_on_replay_and_after_an_export(store):
    value = {1: decimal.Decimal("19.0"), "at": [datetime.timedelta(1), uuid.UUID(int=1)]}
    seen = []

    async def agent(ctx):
        ctx.state["user:kept"] = await ctx.step("look", lambda: value)
        seen.append(ctx.state["user:kept"])
        seen.append(await ctx.ask("What else?"))
        await ctx.ask("Sure?")

    async with runner_of(agent, session_service=store) as runner, runner_of(agent) as elsewhere:
        paused = await runner.run("Go", session_id="s", state={"given": value})
        paused = await runner.resume("s", {paused.pending[0].id: Answer(value)})
        export = await runner.session_service.export_session(session_id="s")
        await elsewhere.session_service.import_session(export)
        for each in runner, elsewhere:
            result = await each.resume("s", {paused.pending[0].id: Answer(1)})
            seen += [*result.state.values(), *(await stored(each, result)).values()]
    assert {*map(repr, seen)} == {repr(value)}


async def test_a_template_shows_typed_values_as_text():
    agent = llm("a", "Done", instruction="{price} {by_day}")
    await run(
        agent, state={"price": decimal.Decimal("1.10"), "by_day": {datetime.date(2030, 1, 2): 1}}
    )
    assert '1.10 {"2030-01-02": 1}' in agent.model.requests[0].instruction


async def test_a_value_cannot_grow_past_the_limit_on_parts():
    async def agent(ctx):
        ctx.state["k"].append(0)

    with pytest.raises(AgentError, match=r"'k' cannot be stored: it has more than 500,000 parts"):
        await run(agent, state={"k": [0] * MAX_PARTS})
    with pytest.raises(StateError, match="all in all"):
        await run(agent, state=dict.fromkeys("ab", [0] * (MAX_PARTS // 2 + 1)))


ITEM = {"note": "thirty characters or so of text", "done": False}
GROWTH = {
    "append": lambda s, n: s["k"].append(ITEM | {"n": n}),
    "unpack": lambda s, n: s.update(k=[*s["k"], ITEM | {"n": n}]),
    "queue": lambda s, n: s.update(k=[*s["k"][1:], ITEM | {"n": n}]),
    "tick": lambda s, n: s["k"][n].update(done=True),
    "text": lambda s, n: s.update(text=s["text"] + f"note {n}"),
    "shared": lambda s, n: s["user:k"].append(n),
    "blind": lambda s, n: s.update(k=[ITEM | {"n": -n} for n in range(400 + n)]),
}


@pytest.mark.parametrize("change", GROWTH.values(), ids=GROWTH)
async def test_the_journal_grows_with_the_change_and_not_with_the_value(change):
    items = [ITEM | {"n": -n} for n in range(400)]
    runner = Runner(branch(lambda state: change(state, len(sizes))))
    sizes, given = [], {"k": items, "user:k": items, "text": "x" * 10_000}
    for state in given, None, None, None:
        await runner.run("Go", session_id="s", state=state)
        export = await runner.session_service.export_session(session_id="s")
        sizes.append(len(export.partition("\n")[2]))
    assert sizes[-1] - sizes[0] < 3000


@pytest.mark.parametrize("size", [0, 995, 2000])
async def test_every_alias_into_a_value_stays_live_across_verbs(store, size):
    async def agent(ctx):
        kept = []
        for number in range(8):
            kept.append({"n": number, "tags": []})
            ctx.state["k"]["items"].append(kept[-1])
            kept[-1] = kept[-1]["tags"] if number % 2 else []
            await ctx.step("wait", asyncio.sleep, 0, idempotent=True)
        for item in ctx.state["k"]["items"][:70]:
            await ctx.step("mark", lambda item=item: item.update(seen=True), idempotent=True)
        await ctx.ask("Go on?")
        for tags in kept:
            tags.append("late")
        for number, item in enumerate(ctx.state["k"]["items"]):
            if number < 3:
                await ctx.step("wait", asyncio.sleep, 0, idempotent=True)
            item["last"] = True

    items = [{} for _ in range(size)]
    async with runner_of(agent, session_service=store) as runner:
        paused = await runner.run("Go", state={"k": {"items": items}})
        result = await runner.resume(paused.session_id, {paused.pending[0].id: Answer(1)})
        items += [{"n": number, "tags": ["late"] * (number % 2)} for number in range(8)]
        items = [
            item | ({"seen": True} if n < 70 else {}) | {"last": True}
            for n, item in enumerate(items)
        ]
        assert result.state == await stored(runner, result) == {"k": {"items": items}}
