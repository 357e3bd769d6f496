import re
from pathlib import Path

from retinue import END, START, AgentTool, BaseAgent, ChainAgent, LlmAgent, StateGraph
from retinue.analysis import Diagram
from retinue.pool import AgentTemplate, Subagents, task_run
from tests.support.in_process import retinue

EXAMPLES = Path(__file__).parents[2] / "examples"
AWKWARD = 'a"] --> b[<img src=x> `c` \\N &lt; %% $$x$$ fa:fa-car direction TB _d_'


def awkward():
    graph = StateGraph().add_node("two\nlines\x1b[2J", LlmAgent(AWKWARD, output_key="\u202e"))
    graph.add_conditional_edges(START, len, {'|"\\': "two\nlines\x1b[2J", "": END})
    return graph.add_edge("two\nlines\x1b[2J", END).compile("end")


def test_a_graph_as_a_tree():
    assert retinue("graph", EXAMPLES / "graph.py").out.splitlines() == [
        "packer (graph; starts at list)",
        "├─ list: lister (llm; writes packing) -> advise [True], decline [False]",
        "├─ advise (function) -> report",
        "│  └─ code: adviser (llm)",
        "├─ report (function) -> END",
        "└─ decline (function) -> END",
    ]


def test_the_other_forms():
    path = EXAMPLES / "agent_as_tool.py"
    assert retinue("graph", path, "--format", "mermaid").out.splitlines() == [
        "flowchart TD",
        '  n0["cook<br>llm"]',
        '  n1["substitutes<br>llm"]',
        '  n0 -.->|"tool"| n1',
    ]
    assert 'n0 -> n1 [label="tool", style=dashed];' in retinue("graph", path, "--format=dot").out
    assert retinue("graph", path, "--json").json()["edges"] == [
        {"source": "n0", "target": "n1", "kind": "tool", "label": "tool"}
    ]
    wrong = retinue("graph", path, "--format", "mermiad")
    assert wrong.code == 2 and "Did you mean 'mermaid'?" in wrong.err


def test_an_agent_of_your_own_and_one_in_two_places():
    class Vote(BaseAgent):
        async def run(self, ctx):
            return await ctx.call(self.sub_agents[0])

    judge = LlmAgent("judge", tools=[AgentTool(LlmAgent("clerk"))])
    system = ChainAgent("court", sub_agents=[Vote("vote", sub_agents=[judge]), judge])
    assert Diagram(system).tree().splitlines() == [
        "court (chain)",
        "├─ 1. vote (Vote)",
        "│  └─ calls: judge (llm)",
        "│     └─ tool: clerk (llm)",
        "└─ 2. judge (see above)",
    ]


def test_templates_in_a_cycle_are_drawn_once_and_only_where_allowed():
    templates = [
        AgentTemplate(id="a", tools=["task_run"], subagents=Subagents(templates=["b"])),
        AgentTemplate(id="b", tools=["task_run"], subagents=Subagents(templates=["a"])),
        AgentTemplate(id="unused"),
    ]
    lead = LlmAgent("lead", tools=[task_run(templates, subagents=Subagents(templates=["a"]))])
    assert Diagram(lead).tree().splitlines() == [
        "lead (llm)",
        "└─ task: a (llm)",
        "   └─ task: b (llm)",
        "      └─ task: a (see above)",
    ]


def test_names_stay_text():
    diagram = Diagram(awkward())
    assert [line.isprintable() for line in diagram.tree().split("\n")] == [True, True]

    labels = re.findall(r'"(.*)"', diagram.mermaid())
    assert all(re.fullmatch(r"([\w ]|#\d+;|<br>)+", label) for label in labels)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), labels[1]).startswith(AWKWARD)
    assert "direction TB" not in diagram.mermaid()

    bare = re.sub(r'"([^"\\]|\\["\\n])*"', "TEXT", diagram.dot()).splitlines()[2:-1]
    line = r"  \w+( -> \w+)? \[label=TEXT(, \w+=\w+)?\];"
    assert len(bare) == 6 and all(re.fullmatch(line, each) for each in bare)
