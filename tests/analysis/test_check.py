import operator
import runpy
from functools import partial
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from retinue import (
    END,
    START,
    AgentTool,
    BaseAgent,
    BaseFilter,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    McpServer,
    ParallelAgent,
    Permission,
    RemoteA2aAgent,
    Reply,
    StateGraph,
    TeamAgent,
    TransferAgent,
    UsageError,
    exit_loop,
    handoff,
    handoff_graph,
)
from retinue.analysis import check
from retinue.pool import AgentTemplate, task_run
from retinue.testing import ScriptedModel, run_multiagent
from tests.support.in_process import again, retinue

EXAMPLES = Path(__file__).parents[2] / "examples"


def found(agent, **options):
    return [(f.severity, f.rule, f.path[-1]) for f in check(agent, **options)]


def writer(name="writer", key="draft"):
    return LlmAgent(name, output_key=key)


def reader(instruction="{draft}"):
    return LlmAgent("reader", instruction=instruction)


def chain(*agents, name="chain"):
    return ChainAgent(name, sub_agents=agents)


def graph(edges, reducers=None, **nodes):
    built = StateGraph(reducers=reducers)
    for name, node in nodes.items():
        built.add_node(name, node)
    for edge in edges.split():
        a, b = ({"START": START, "END": END}.get(name, name) for name in edge.split(">"))
        built.add_edge(a, b)
    return built


class Own(BaseAgent):
    async def run(self, ctx):
        return [(await ctx.call(agent)).text for agent in reversed(self.sub_agents)][-1]


@pytest.mark.parametrize("typed", ["drfat", "drafts", "Draft", "drat", "dreft", "dra_ft"])
def test_a_near_miss_of_a_written_key_is_an_error(typed):
    (finding,) = check(chain(writer(), reader(f"Edit {{{typed}}}")))
    assert (finding.severity, finding.rule) == ("error", "misspelt-key")
    assert finding.path == ("chain", "reader")
    assert finding.fix.startswith("Did you mean {draft}?")


@pytest.mark.parametrize(
    ("key", "instruction"),
    [
        ("draft", "{topic}"),
        ("draft1", "{draft2}"),
        ("customer_note", "{customer_name}"),
        ("topics", "{topics} on {topic}"),
        ("id", "{ip}"),
    ],
)
def test_a_key_that_the_caller_may_give_is_only_a_warning(key, instruction):
    system = chain(writer(key=key), reader(instruction))
    assert found(system) == [("warning", "unwritten-key", "reader")]


def test_an_agent_may_read_a_key_that_is_near_its_own_output():
    agent = LlmAgent("lister", instruction="Subtopics of {topic}", output_key="topics")
    assert found(agent) == [("warning", "unwritten-key", "lister")]


def test_keys_that_the_caller_gives_are_written():
    assert found(chain(writer(), reader("{drafts}")), state=["drafts"]) == []
    assert found(reader("{topci}"), state={"topic": 1}) == [("error", "misspelt-key", "reader")]


def test_a_part_of_a_value_reads_its_key():
    assert found(chain(writer(), reader("{draft.title} {draft[0].text}"))) == []
    assert found(reader("{order.total}"), state=["order.total"]) == []
    assert found(reader("{order.total}")) == [("warning", "unwritten-key", "reader")]
    assert found(chain(writer(), reader("{drfat.title}"))) == [("error", "misspelt-key", "reader")]


def test_a_key_that_only_later_code_writes_fails_its_reader():
    system = chain(reader("{drafts}"), FunctionAgent(store))
    (finding,) = check(system)
    assert finding.rule == "early-read" and "the agent fails" in finding.message
    assert "not in the state" in run_multiagent(system, model=ScriptedModel(["Hi"])).error


def test_what_is_no_field_is_left_alone():
    assert found(reader('{{draft}} {"a": 1} {a b} {3} {a:b} {later?}')) == []


def test_a_near_miss_of_a_key_written_later_or_beside_is_an_error():
    agents = [reader("{drfat}"), writer()]
    for system in chain(*agents), ParallelAgent("both", sub_agents=agents):
        assert found(system) == [("error", "misspelt-key", "reader")]
    own = LlmAgent("reader", instruction="{notes}", output_key="note")
    assert found(own) == [("warning", "unwritten-key", "reader")]


def test_an_optional_near_miss_is_a_warning():
    assert found(chain(writer(), reader("{drfat?}"))) == [("warning", "misspelt-key", "reader")]


KEY = "drafts"


def store(ctx, key=KEY):
    ctx.state[key] = "text"


def by_helper(tool_context):
    store(tool_context)


class Storing(BaseFilter):
    async def agent(self, ctx, request, call_next):
        ctx.state["drafts"] = "text"
        return await call_next(request)


class Keeper(BaseAgent):
    key = "drafts"

    async def run(self, ctx):
        ctx.state[self.key] = "text"
        return ""


@pytest.mark.parametrize(
    "code",
    [
        FunctionAgent(lambda ctx: ctx.state.setdefault("drafts", []), name="code"),
        FunctionAgent(partial(store, key="drafts"), name="code"),
        LlmAgent("code", tools=[by_helper]),
        LlmAgent("code", filters=[Storing()]),
        Keeper("code"),
        graph("START>n n>END", n=lambda s: {"drafts": 1}).compile("code"),
    ],
)
def test_a_key_that_code_spells_is_taken_as_written(code):
    assert found(chain(writer(), code, reader("{drafts}"))) == []


def test_code_that_computes_its_keys_leaves_no_certainty():
    def load(ctx):
        ctx.state.update(ctx.deps)

    def count(ctx):
        ctx.state["count"] = TypeAdapter(int).validate_python("1")

    for fn, severity in (load, "warning"), (count, "error"):
        system = chain(writer(), FunctionAgent(fn), reader("{drafts}"))
        assert found(system) == [(severity, "misspelt-key", "reader")]


@pytest.mark.parametrize(
    "system",
    [
        chain(reader(), writer()),
        ParallelAgent("both", sub_agents=[writer(), reader()]),
        CycleAgent("once", sub_agents=[reader(), writer()], max_iterations=1),
        chain(TeamAgent("team", members=[reader()]), writer()),
        graph("START>r r>w w>END", r=reader(), w=writer()).compile(),
        graph("START>r START>w r>END w>END", r=reader(), w=writer()).compile(),
    ],
)
def test_a_key_read_before_its_writer_runs(system):
    assert found(system) == [("warning", "early-read", "reader")]


shared = reader()
looping = graph("START>r r>w", r=reader(), w=writer()).add_conditional_edges("w", len, ["r", END])


@pytest.mark.parametrize(
    "system",
    [
        chain(writer(), ParallelAgent("inner", sub_agents=[reader()])),
        chain(reader("{draft?}"), writer()),
        chain(shared, writer(), shared),
        CycleAgent("twice", sub_agents=[reader(), writer()], max_iterations=2),
        LlmAgent("diary", instruction="So far: {diary}", output_key="diary"),
        LlmAgent("lead", instruction="{draft}", tools=[AgentTool(writer())]),
        TeamAgent("team", members=[reader(), writer()]),
        Own("own", sub_agents=[reader(), writer()]),
        looping.compile(),
        graph("START>w START>x x>r w>END r>END", r=reader(), w=writer(), x=len).compile(),
    ],
)
def test_a_key_that_may_be_written_in_time_raises_no_alarm(system):
    assert found(system) == []


def test_parallel_writers_of_one_key():
    a, b = writer("a"), writer("b")
    fork = "START>a START>b a>END b>END"
    for system in (
        ParallelAgent("both", sub_agents=[a, chain(b)]),
        graph(fork, a=a, b=b).compile("both"),
    ):
        assert found(system) == [("error", "parallel-write", "both")]
    perhaps = ParallelAgent("both", sub_agents=[a, TeamAgent("team", members=[b])])
    assert found(perhaps) == [("warning", "parallel-write", "both")]

    reducers = {"draft": operator.add}
    inner = ParallelAgent("both", sub_agents=[a, b])
    either = graph("a>END b>END", a=a, b=b).add_conditional_edges(START, len, ["a", "b"])
    assert found(ParallelAgent("outer", sub_agents=[inner], reducers=reducers)) == []
    assert found(graph(fork, reducers, a=a, b=b).compile()) == []
    assert found(either.compile()) == []


def finish(tool_context):
    tool_context.actions.escalate = True


critic = LlmAgent("critic", tools=[exit_loop])


@pytest.mark.parametrize(
    ("inside", "severity"),
    [
        (writer(), "error"),
        (TeamAgent("team", members=[critic]), "error"),
        (CycleAgent("inner", sub_agents=[critic]), "error"),
        (FunctionAgent(lambda ctx: ctx.deps(ctx), name="code"), "warning"),
        (critic, None),
        (chain(LlmAgent("judge", tools=[finish])), None),
        (LlmAgent("judge", tools=[FunctionTool(exit_loop, name="done")]), None),
        (FunctionAgent(lambda ctx: Reply(escalated=True), name="code"), None),
    ],
)
def test_a_cycle_needs_an_exit_that_reaches_it(inside, severity):
    expected = [(severity, "endless-cycle", "loop")] if severity else []
    assert found(CycleAgent("loop", sub_agents=[inside])) == expected
    assert found(CycleAgent("loop", sub_agents=[inside], until=bool)) == []


def test_tools_that_clash_with_those_that_retinue_adds():
    mine = FunctionTool(lambda: "", name="transfer_to_agent")
    alone = LlmAgent("alone", description="d", tools=[mine])
    typed = LlmAgent("typed", tools=[FunctionTool(mine, name="final_answer")], output_schema=int)
    assert found(alone) == []
    assert found(LlmAgent("head", sub_agents=[alone])) == [("error", "tool-clash", "alone")]
    assert found(typed) == [("error", "tool-clash", "typed")]


def test_what_would_fail_at_the_start_of_a_run():
    def odd(where: Own): ...

    strict = LlmAgent("strict", tools=[finish], permission=Permission(deny_tools=["finnish"]))
    assert found(LlmAgent("a", tools=[odd])) == [("error", "unusable-tool", "a")]
    assert found(strict) == [("error", "unknown-tool", "strict")]


def test_a_transfer_target_needs_a_description():
    plain, remote = LlmAgent("plain"), RemoteA2aAgent("far", agent_base_url="http://localhost:1")
    expected = [("warning", "no-description", "plain")]
    assert found(LlmAgent("head", sub_agents=[plain, remote])) == expected
    assert found(TransferAgent(writer(), sub_agents=[plain])) == expected
    assert found(LlmAgent("head", sub_agents=[plain], default_transfer_message="Use plain")) == []


def test_an_agent_to_which_nobody_hands_off():
    a, b = LlmAgent("a", tools=[handoff("b")]), LlmAgent("b", tools=[handoff("a")])
    assert found(handoff_graph([a, b, LlmAgent("c")])) == [("warning", "unreachable", "c")]
    assert found(handoff_graph([a, LlmAgent("b"), LlmAgent("c")])) == []


def test_an_agent_that_is_defined_and_never_used():
    used, helper, spare, other = (LlmAgent(name) for name in ("used", "helper", "spare", "other"))

    async def code(ctx):
        return await ctx.call(helper)

    defined = [used, helper, spare, other, chain(other, name="second")]
    system = chain(used, FunctionAgent(code))
    assert found(system, defined=defined) == [("warning", "unreachable", "spare")]


def test_templates_that_delegate_to_each_other():
    templates = [
        AgentTemplate(id="a", tools=["task_run"]),
        AgentTemplate(id="b", tools=["task_run"], system_prompt="{drfat}"),
    ]
    system = chain(writer(), LlmAgent("lead", tools=[task_run(templates)]))
    assert [(f.rule, f.path) for f in check(system)] == [("misspelt-key", ("chain", "lead", "b"))]


def test_a_deep_system_with_shared_agents_is_walked_once():
    agent = reader("{topic}")
    for number in range(60):
        agent = chain(agent, agent, name=f"level {number}")
    assert found(agent) == [("warning", "unwritten-key", "reader")]


def test_only_an_agent_can_be_checked():
    with pytest.raises(UsageError, match="must be agents"):
        check("agent.py")


@pytest.mark.parametrize(
    "path",
    [*sorted(EXAMPLES.glob("*.py")), EXAMPLES / "support_desk/desk.py"],
    ids=lambda p: p.stem,
)
def test_the_examples_raise_no_alarm(path):
    ran = retinue("check", path, "--strict")
    assert (ran.code, ran.out.split(" in ")[0]) == (0, "No mistakes found")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("pool/*.py")), ids=lambda path: path.stem)
def test_the_templates_of_the_pool_examples_raise_no_alarm(path, tmp_path):
    names = runpy.run_path(str(path))
    if "team" in names:
        assert found(names["team"](names["Workspace"](tmp_path))) == []
        return
    tool = task_run(names.get("templates") or [names["debater"]], workspace=tmp_path)
    assert found(LlmAgent("lead", tools=[tool]), state=names.get("SIDES", [()])[0]) == []


SOURCE = """
from retinue import ChainAgent, LlmAgent
spare = LlmAgent("spare")
agent = ChainAgent("desk", sub_agents=[
    LlmAgent("writer", output_key="draft"), LlmAgent("editor", instruction="{drfat}")
])
"""


def test_the_command_fails_on_an_error_and_with_strict_on_a_warning(tmp_path):
    (path := tmp_path / "my desk.py").write_text(SOURCE)
    ran = retinue("check", path)
    assert ran.code == 1
    assert ran.out.splitlines() == [
        "error: desk > editor: The instruction reads {drfat}, which no agent is seen to write. "
        "[misspelt-key]",
        "  fix: Did you mean {draft}? If the caller gives it, check with --state drfat.",
        "warning: spare: It is defined, but nothing in 'desk' is seen to run it. [unreachable]",
        "  fix: List it among an agent's sub_agents, members or tools, or delete it.",
        "1 error, 1 warning.",
    ]
    assert retinue("check", path, "--state", "drfat").code == 0
    assert retinue("check", path, "--state", "drfat", "--strict").code == 1

    report = retinue("check", path, "--json").json()
    assert (report["errors"], report["warnings"]) == (1, 1)
    assert report["findings"][0]["path"] == ["desk", "editor"]
    assert again(report["command"]).out == ran.out
    assert retinue("check", tmp_path / "none.py").code == 2


def test_the_tools_that_an_mcp_server_is_limited_to_can_clash():
    def search(query: str): ...

    def server(name, **options):
        return McpServer(name, command=["never-started"], only=["search"], **options)

    clash = [("error", "tool-clash", "clerk")]
    assert found(LlmAgent("clerk", tools=[search, server("docs")])) == clash
    assert found(LlmAgent("clerk", tools=[server("wiki"), server("docs")])) == clash
    assert not found(LlmAgent("clerk", tools=[search, server("docs", prefix="docs_")]))


def test_a_filter_on_an_mcp_server_may_write_a_key():
    class Note(BaseFilter):
        async def tool(self, ctx, request, call_next):
            ctx.state["ticket"] = await call_next(request)

    server = McpServer("desk", command=["never-started"], filters=[Note()])
    assert not found(LlmAgent("clerk", instruction="{ticket}", tools=[server]))


def test_check_and_graph_name_each_mcp_server(tmp_path):
    (path := tmp_path / "served.py").write_text(
        "from retinue import LlmAgent, McpServer\n"
        "docs = McpServer('docs', command=['never-started'], only=['read', 'find'], prefix='d_')\n"
        "agent = LlmAgent('clerk', tools=[docs, McpServer('shop', command=['never-started'])])\n"
    )
    ran = retinue("check", path, "--strict")
    verdict, unseen = ran.out.splitlines()
    assert (ran.code, verdict) == (0, "No mistakes found in clerk.")
    assert unseen.startswith("Not checked: the tools of the MCP server 'shop'")
    assert retinue("check", path, "--json").json()["servers_not_checked"] == ["shop"]
    drawn = "clerk (llm; tools from docs: d_find, d_read; tools from shop: all)\n"
    assert retinue("graph", path).out == drawn
