import asyncio
from functools import partial

import pytest

from retinue import ChainAgent, FunctionAgent, FunctionTool, LlmAgent, ParallelAgent, UsageError
from retinue.testing import FunctionModel, ScriptedModel, call
from retinue.testing.explore import run_explore

explore = partial(run_explore, patience=60)


def panel(agents, name="panel", **options):
    return ParallelAgent(name, sub_agents=agents, **options)


def noting(log, names):
    async def note(ctx):
        log.append(ctx.agent.name)

    return [FunctionAgent(note, name=name) for name in names]


def orders_of(build, **options):
    """Each order in which the agents of a system ran, and the report."""
    logs = []

    def rebuild():
        logs.append([])
        return build(partial(noting, logs[-1]))

    report = explore(rebuild(), rebuild=rebuild, **options)
    return {"".join(log) for log in logs[1:]}, report


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda new: ChainAgent("chain", sub_agents=new("ab")), "ab"),
        (lambda new: panel(new("abc")), "abc acb bac bca cab cba"),
        (lambda new: panel(new("abc"), max_concurrency=1), "abc"),
        (lambda new: panel(new("abc"), max_concurrency=2), "abc acb bac bca"),
        (lambda new: panel([ChainAgent("ab", sub_agents=new("ab")), *new("c")]), "abc acb cab"),
        (lambda new: panel([panel(new("ab"), "ab"), *new("c")]), "abc acb bac bca cab cba"),
    ],
)
def test_every_order_is_tried(build, expected):
    seen, report = orders_of(build)
    assert seen == set(expected.split())
    assert (report.verdict, report.complete, report.notes) == ("healthy", True, [])


def test_beyond_the_bound_the_seed_draws_orders():
    def sample(seed):
        return orders_of(lambda new: panel(new("abcde")), max_orders=3, samples=5, seed=seed)

    seen, report = sample(1)
    assert seen == sample(1)[0] != sample(2)[0]
    assert 3 < len(seen) == report.orders <= 8 and not report.complete


def test_scripts_answer_by_place_and_so_make_no_race():
    poet = LlmAgent("poet")

    async def twice(ctx):
        return [reply.text for reply in await ctx.parallel([(poet, "A verse")] * 2)]

    agent, lines = FunctionAgent(twice, sub_agents=[poet]), ["Rain", "Snow"]
    for report in (
        explore(agent, model=ScriptedModel(lines)),
        explore(agent, {"poet": {"script": lines}}),
    ):
        assert report.healthy and report.orders > 1 and report.notes == []


def test_tool_calls_that_run_at_once_are_ordered_too():
    def build():
        tickets = iter(range(2))

        def draw(who: str) -> int:
            return next(tickets)

        def act(request):
            results = [message.text for message in request.messages if message.role == "tool"]
            return str(results) if results else [call("draw", who=who) for who in "ab"]

        return LlmAgent(
            "desk", model=FunctionModel(act), tools=[FunctionTool(draw, read_only=True)]
        )

    found = explore(build(), rebuild=build).disagreement
    assert (found.a.outcome, found.b.outcome) == (
        {"output": "['0', '1']"},
        {"output": "['1', '0']"},
    )
    assert found.difference.a.what == "the tool draw ends"


def test_a_race_between_two_gates_shows_in_the_run_that_is_not_held():
    def build():
        shared = []

        async def echo(ctx):
            shared.append(ctx.agent.name)
            for _ in range(20):
                await asyncio.sleep(0)
            return shared[-1]

        return panel([FunctionAgent(echo, name=name) for name in "ab"])

    found = explore(build(), rebuild=build).disagreement
    assert (found.b.id, found.b.outcome) == ("free", {"output": {"a": "b", "b": "b"}})
    assert explore(build(), rebuild=build, orders=[found.a.id, "free"]).disagreement == found


def test_a_branch_that_waits_for_another_does_not_hang_the_search():
    def build():
        ready = asyncio.Event()

        async def waits(ctx):
            await ready.wait()

        async def sets(ctx):
            ready.set()

        return panel([FunctionAgent(waits), FunctionAgent(sets)])

    report = run_explore(build(), rebuild=build, patience=0.01)
    assert report.healthy and "some orders may not have been tried" in report.notes[0]


def test_a_failing_branch_fails_alike_in_every_order():
    report = explore(panel([FunctionAgent(lambda ctx: 1 / 0, name="bad"), *noting([], "a")]))
    assert (report.verdict, report.disagreement, report.orders) == ("broken", None, 2)


@pytest.mark.parametrize("options", [{"orders": ["0;1"]}, {"samples": -1}, {"patience": 0}])
def test_bad_options(options):
    with pytest.raises(UsageError, match="Give"):
        run_explore(LlmAgent("a"), **options)


def test_a_report_prints_the_orders_that_disagree():
    def build():
        seats = ["14C"]
        return panel([FunctionAgent(lambda ctx: seats and seats.pop(), name=n) for n in "ab"])

    first, second, tally = str(explore(build(), rebuild=build)).splitlines()
    assert "(a, b) gives" in first and "'a': '14C'" in first
    assert "(b, a) gives" in second and "'b': '14C'" in second
    assert tally == "explore: 2 order(s) tried -> BROKEN"
