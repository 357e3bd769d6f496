import operator
import random

import pytest

from retinue import (
    END,
    START,
    AgentError,
    Answer,
    CycleAgent,
    LimitExceeded,
    Limits,
    Runner,
    StateGraph,
    UsageError,
    exit_loop,
    handoff,
    handoff_graph,
)
from retinue.testing import call
from tests.support.parts import always, llm, of_kind, read, results, run, started, writes


def graph(edges, nodes=None):
    """A graph from text such as "^a ab b$", whose nodes log their names."""
    built = StateGraph(reducers={"log": operator.add})
    for name in nodes or sorted(set(edges) - set("^$ ")):
        built.add_node(name, lambda state, name=name: {"log": name})
    for a, b in edges.split():
        built.add_edge(START if a == "^" else a, END if b == "$" else b)
    return built


async def log(built, **state):
    return (await run(built.compile(), state=state)).state["log"]


async def test_agents_functions_and_graphs_are_nodes():
    async def ask(state, ctx):
        return {"name": await ctx.ask(f"Who wrote {state['draft']}?")}

    inner = StateGraph().add_node("ask", ask).add_edge(START, "ask").add_edge("ask", END)
    outer = StateGraph().add_node("write", llm("writer", "Poem", output_key="draft"))
    outer.add_node("inner", inner.compile()).add_node("ask", lambda state: None)
    for edge in (START, "write"), ("write", "inner"), ("inner", "ask"), ("ask", END):
        outer.add_edge(*edge)
    runner = Runner(outer.compile(name="g", output_key="last"))

    (pending,) = (await runner.run("Go", session_id="s")).pending
    result = await runner.resume("s", {pending.id: Answer("Me")})

    assert (pending.path, pending.prompt) == (("g", "inner", "ask"), "Who wrote Poem?")
    assert (result.agent, result.state) == (
        "writer",
        {"draft": "Poem", "name": "Me", "last": "Poem"},
    )


async def test_a_join_runs_once_after_uneven_branches():
    assert await log(graph("^a ^b bc aj cj j$", "jabc")) == "abcj"


@pytest.mark.parametrize("mapping", [None, ["a", "b"]])
@pytest.mark.parametrize(("taken", "expected"), [("a", "aj"), (["a", "b"], "abcj"), ([], "")])
async def test_a_join_does_not_wait_for_a_branch_not_taken(mapping, taken, expected):
    built = graph("bc aj cj j$", "abcj").add_conditional_edges(START, lambda s: taken, mapping)
    assert await log(built, log="") == expected


async def test_a_join_in_a_cycle_runs_once_a_lap():
    built = graph("^s sa sb bc aj cj", "jsabc")
    built.add_conditional_edges("j", lambda s: len(s["log"]) < 10, {True: "s", False: END})
    assert await log(built) == "sabcj" * 2


async def test_when_all_live_nodes_wait_the_earliest_added_runs():
    built = graph("^b ^a", "ab")
    for name in "ab":
        built.add_conditional_edges(name, lambda state: END)
    assert await log(built) == "ab"


@pytest.mark.parametrize("seed", range(25))
async def test_in_any_acyclic_graph_each_node_runs_once_after_its_sources(seed):
    rng, names = random.Random(seed), "abcdefghij"
    edges = {rng.choice("^" + names[:n]) + b for n, b in enumerate(names) for _ in range(2)}
    text = " ".join([*sorted(edges), *(name + "$" for name in names)])

    order = "^" + await log(graph(text, rng.sample(names, len(names))))

    assert sorted(order[1:]) == list(names)
    assert all(order.index(a) < order.index(b) for a, b in edges)


async def test_parallel_subgraphs_hand_back_only_their_writes():
    outer = StateGraph(reducers={"log": operator.add})
    for name in "xy":
        outer.add_node(name, graph("^a ab b$").compile()).add_edge(START, name).add_edge(name, END)
    result = await run(outer.compile(), state={"log": "_", "input": 1})
    assert (result.state, of_kind(result, "warning")) == ({"log": "_abab", "input": 1}, [])


async def test_a_graph_in_a_cycle_stops_and_passes_an_escalation_up():
    built = graph("^e ea a$", "a").add_node("e", llm("exits", call("exit_loop"), tools=[exit_loop]))
    assert started(await run(CycleAgent("c", sub_agents=[built.compile()])))[2:] == ["exits"]


@pytest.mark.parametrize(
    ("edges", "nodes", "told"),
    [
        ("^a ax", "a", "from 'a' leads to 'x', which is not a node"),
        ("^a a$ x$", "a", "starts at 'x', which is not a node"),
        ("^a a$", "aa", "'a' was added twice"),
        ("a$", "a", "graph has no way in"),
        ("^a a$ b$", "ab", "'b' has no way in"),
        ("^a ab", "ab", "'b' has no way out"),
        ("^a ab bc cb", "abc", "leave the cycle b -> c -> b"),
        ("^a ab ba b$", "ab", "leave the cycle a -> b -> a"),
    ],
)
def test_compile_names_the_place_of_a_mistake(edges, nodes, told):
    with pytest.raises(UsageError, match=told):
        graph(edges, nodes).compile()


@pytest.mark.parametrize(("mapping", "valid"), [(None, "a, END"), ({"stop": END}, "stop")])
@pytest.mark.parametrize("label", ["stpo", None, {"a": 1}])
async def test_an_unknown_label_lists_the_valid_ones(mapping, valid, label):
    built = graph("^a").add_conditional_edges("a", lambda state: label, mapping)
    with pytest.raises(AgentError, match=f"router after 'a' returned .* Choose from: {valid}."):
        await log(built)


async def test_an_endless_router_meets_the_limit():
    built = graph("^a ab").add_conditional_edges("b", lambda state: "a")
    with pytest.raises(LimitExceeded, match="b -> a -> b"):
        await run(built.compile(), limits=Limits(calls=10))


def by_hand(sales, support):
    def after(other):
        return lambda state: other if state.get("active_agent") == other else END

    built = StateGraph()
    built.add_node("sales", sales.with_tools([handoff("support")]))
    built.add_node("support", support.with_tools([handoff("sales")]))
    built.add_conditional_edges(START, lambda state: state.get("active_agent", "sales"))
    built.add_conditional_edges("sales", after("support"))
    built.add_conditional_edges("support", after("sales"))
    return built.compile()


def in_one_call(sales, support):
    return handoff_graph([sales, support])


@pytest.mark.parametrize("build", [by_hand, in_one_call])
async def test_a_handoff_keeps_the_agent_for_its_own_session(build):
    sales = llm("sales", call("transfer_to_support"), "It costs 5")
    support = llm("support", "Reset it", "Look in spam")
    runner = Runner(build(sales, support))

    first = await runner.run("I can't log in", session_id="s")
    second = await runner.run("No email came", session_id="s")
    other = await runner.run("How much?", session_id="other")

    assert (first.text, first.state) == ("Reset it", {"active_agent": "support"})
    assert first.usage.requests == 2
    assert read(support) == [
        ("user", "I can't log in\n\n[sales] transferred the conversation to support."),
        ("assistant", "Reset it"),
        ("user", "No email came"),
    ]
    assert (started(second)[1:], other.agent) == (["support"], "sales")


@pytest.mark.parametrize("build", [by_hand, in_one_call])
async def test_endless_handoffs_show_their_loop(build):
    agents = (
        always("sales", call("transfer_to_support")),
        always("support", call("transfer_to_sales")),
    )
    with pytest.raises(LimitExceeded, match=r"transfers=20.*support -> sales -> support"):
        await run(build(*agents))


async def test_of_two_handoffs_beside_a_call_the_first_wins():
    def note():
        return "Noted"

    script = [[call("transfer_to_b"), call("transfer_to_c"), call("note")], "Back"]
    a = llm("a", *script, tools=[note])
    result = await run(handoff_graph([a, llm("b", call("transfer_to_a")), llm("c")]))

    assert started(result)[1:] == ["a", "b", "a"]
    assert "not carried out" in results(a)[1]


async def test_a_handoff_graph_ignores_junk_and_lets_the_caller_choose():
    agent = handoff_graph([writes("a"), writes("b")])
    assert (await run(agent, state={"active_agent": ["junk"]})).agent == "a"
    assert (await run(agent, state={"active_agent": "b"})).agent == "b"
    with pytest.raises(UsageError, match="Did you mean 'support'"):
        handoff_graph([llm("sales", tools=[handoff("suport")]), llm("support")])


def test_a_function_node_with_an_agents_name_is_refused_before_any_run():
    with pytest.raises(UsageError, match="named 'a'"):
        CycleAgent("c", sub_agents=[graph("^a a$").compile(), llm("a")])
