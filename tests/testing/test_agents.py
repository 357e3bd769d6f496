"""Agents as the orchestrator: personas in each pattern, the message graph, and the notes."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from retinue import (
    AgentTool,
    Answer,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    RemoteA2aAgent,
    Runner,
    TeamAgent,
    TransferAgent,
    UsageError,
    handoff,
    handoff_graph,
)
from retinue.pool import AgentPool, AgentTemplate, Room, task_run
from retinue.testing import ScriptedModel, call, run_multiagent
from tests.support.processes import python

a, b, c = (LlmAgent(name=name) for name in "abc")
TEMPLATES = [AgentTemplate(id="a"), AgentTemplate(id="b")]


def edges(report):
    return " ".join(f"{m.frm}>{'!' * m.unknown}{m.to}" for m in report.messages)


def task(to):
    return call("task_run", description="Job", prompt="go", agent_template_id=to)


# How to build an orchestrator, and how its model asks for an agent by name.
PATTERNS = {
    "transfer": (
        lambda: LlmAgent(name="top", sub_agents=[a]),
        lambda to: call("transfer_to_agent", agent_name=to),
    ),
    "team": (
        lambda: TeamAgent(name="top", members=[a]),
        lambda to: call("delegate_to_member", member_name=to, task="go"),
    ),
    "tool": (lambda: LlmAgent(name="top", tools=[AgentTool(a)]), lambda to: call(to, request="go")),
    "task_run": (lambda: LlmAgent(name="top", tools=[task_run(TEMPLATES)]), task),
    "handoff": (
        lambda: handoff_graph([LlmAgent(name="top"), a]),
        lambda to: call(f"transfer_to_{to}"),
    ),
    "proxy": (
        lambda: TransferAgent(FunctionAgent(lambda ctx: "", name="top"), sub_agents=[a]),
        lambda to: call("transfer_to_agent", agent_name=to),
    ),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_persona_answers_and_a_wrong_name_is_caught_even_if_it_is_put_right(pattern):
    build, ask = PATTERNS[pattern]
    crew = {"a": {"facts": {"go": "went"}}}

    good = run_multiagent(build(), crew, input="go", model=ScriptedModel([ask("a"), "Done"]))
    last = good.assert_healthy().messages[-1]
    assert (last.frm.removeprefix("transfer_"), last.to, last.reply) == ("top", "a", "went")
    assert not good.notes

    model = ScriptedModel([ask("o'x"), ask("a"), "Done"])
    bad = run_multiagent(build(), crew, input="go", model=model).assert_reached("a")
    assert (bad.verdict, bad.unknown_agents, bad.error) == ("broken", ["o'x"], None)


def test_code_that_names_an_unknown_agent():
    async def lost(ctx):
        return await ctx.call("nobody")

    inner = FunctionAgent(lost)
    assert edges(run_multiagent(ChainAgent(name="top", sub_agents=[inner]))).endswith(
        "lost>!nobody"
    )
    forgiving = ParallelAgent(name="top", sub_agents=[inner], on_error="continue")
    report = run_multiagent(ChainAgent(name="all", sub_agents=[forgiving]))
    assert (report.error, report.unknown_agents) == (None, ["nobody"])
    persona = {"a": {"default": {"transfer": "nobody"}}}
    assert run_multiagent(ChainAgent(name="top", sub_agents=[a]), persona).unknown_agents == [
        "nobody"
    ]


def test_a_handoff_that_leads_nowhere():
    model = ScriptedModel([call("transfer_to_suport")])
    report = run_multiagent(LlmAgent(name="top", tools=[handoff("suport")]), model=model)
    assert (report.verdict, edges(report)) == ("broken", "top>!suport")


def test_a_malformed_call_to_a_real_member_is_no_unknown_agent():
    model = ScriptedModel([call("delegate_to_member", member_name="a"), "Done"])
    assert run_multiagent(TeamAgent(name="top", members=[a]), model=model).healthy


def test_the_graph_has_the_true_sender_at_any_depth_in_declared_order():
    async def slow(ctx):
        await asyncio.sleep(0.01)
        return await ctx.call(c, "deep")

    desk = LlmAgent(name="desk", sub_agents=[a, b])
    top = ParallelAgent(name="top", sub_agents=[FunctionAgent(slow), desk])
    crew = {"desk": {"default": {"transfer": "a"}}, "a": {"default": {"transfer": "b"}}}
    report = run_multiagent(top, {**crew, "b": None, "c": None}).assert_healthy()
    assert edges(report) == "top>slow slow>c top>desk desk>a a>b"
    kinds = [m.kind for m in report.messages]
    assert kinds == ["call", "delegation", "call", "transfer", "transfer"]


def test_facts_hear_the_latest_reply_first_and_the_users_message_last():
    top = ChainAgent(name="top", sub_agents=[a, b, c])
    facts = {"question": "heard the user", "first": "heard a", "second": "heard b"}

    def heard(from_a, from_b):
        crew = {"a": {"default": from_a}, "b": {"default": from_b}, "c": {"facts": facts}}
        return run_multiagent(top, crew, input="question").final_output

    assert heard("first", "second") == "heard b"
    assert heard("first", "-") == "heard a"
    assert heard("-", "-") == "heard the user"


def test_a_persona_writes_state_escalates_and_gives_typed_output():
    class Score(BaseModel):
        stars: int

    async def double(ctx):
        return (await ctx.call(judge)).output.stars * 2

    judge = LlmAgent(name="judge", output_schema=Score, output_key="score")
    loop = CycleAgent(name="top", sub_agents=[FunctionAgent(double), a])
    stop = {"text": "Fine", "state": {"seen": [1]}, "escalate": True}

    report = run_multiagent(loop, {"judge": {"default": {"stars": 2}}, "a": {"default": stop}})
    assert (report.final_output, report.state) == (4, {"score": {"stars": 2}, "seen": [1]})
    assert "fits the schema" in run_multiagent(loop, {"judge": {"default": "Good"}}).error


def test_a_persona_keeps_the_conversation_as_its_agent_would():
    desk = LlmAgent(name="desk", sub_agents=[a], next_turn="last_agent")
    model = ScriptedModel([call("transfer_to_agent", agent_name="a")])
    report = run_multiagent(desk, {"a": None}, input=["one", "two"], model=model)
    assert edges(report.assert_healthy()) == "desk>a user>a"


def test_a_remote_agent_is_simulated_and_never_called_unasked():
    far = RemoteA2aAgent(name="far", agent_base_url="http://127.0.0.1:9")
    top = ChainAgent(name="top", sub_agents=[far])
    assert run_multiagent(top, {"far": {"default": "Hello"}}).final_output == "Hello"
    assert "the remote agent 'far'" in run_multiagent(top).error


def test_members_of_a_room_are_simulated_by_id_or_by_template():
    async def run():
        async with AgentPool(TEMPLATES) as pool:
            room = Room(pool)
            for name, template in ("Pro", "a"), ("Con", "b"):
                await pool.create(name, template_id=template)
                room.join(name, name)
            await room.say("Con", "@Pro begin", relay=1)
            return [line.text for line in room.transcript]

    report = run_multiagent(run, {"Pro": {"script": ["@Con yes"]}, "b": {"script": ["no"]}})
    assert report.final_output == ["@Pro begin", "@Con yes", "no"]
    assert (edges(report), report.messages[1].message) == ("Con>Pro Pro>b", "@Con yes")
    assert run_multiagent(run, {"Pro": {"script": ["@Con yes"]}}).error.startswith("ReplayMiss")


def test_a_pause_is_broken_unless_it_is_decided():
    async def asks(ctx):
        return await ctx.ask("Which city?")

    assert "asks 'Which city?'" in run_multiagent(FunctionAgent(asks)).error
    report = run_multiagent(FunctionAgent(asks), decide=lambda pending: Answer("Porto"))
    assert report.final_output == "Porto"


def test_an_agent_that_hangs_times_out():
    async def waits(ctx):
        await asyncio.Event().wait()

    assert run_multiagent(FunctionAgent(waits), timeout=0.05).error.startswith("TimeoutError")


def test_an_agent_that_blocks_the_loop_times_out(monkeypatch):
    release = threading.Event()

    async def blocks(ctx):
        release.wait()

    monkeypatch.setattr("retinue.testing.system.run.GRACE", 0.05)
    report = run_multiagent(FunctionAgent(blocks), timeout=0.05)
    release.set()
    assert report.error.startswith("TimeoutError")


def kinds_of_note(report):
    return [note.partition(":")[0] for note in report.assert_healthy().notes]


def test_notes_on_a_cycle():
    loop = CycleAgent(name="top", sub_agents=[a], max_iterations=2)
    assert kinds_of_note(run_multiagent(loop, {"a": None})) == ["no progress", "at its cap"]
    ends = {"a": {"script": ["one", {"text": "two", "escalate": True}]}}
    assert kinds_of_note(run_multiagent(loop, ends)) == []


def test_a_note_on_work_passed_back_and_forth():
    def notes(returns):
        to_b, to_a = {"transfer": "b"}, {"transfer": "a"}
        crew = {"a": {"script": [to_b] * returns}, "b": {"default": to_a}}
        return kinds_of_note(run_multiagent(handoff_graph([a, b]), crew))

    assert (notes(1), notes(2)) == ([], ["back and forth"])


def test_a_note_on_a_tool_called_again_for_nothing():
    def look() -> str:
        return "Nothing"

    model = ScriptedModel([call("look"), call("look"), "Done"])
    report = run_multiagent(LlmAgent(name="top", tools=[look]), model=model, live_tools=True)
    assert kinds_of_note(report) == ["no progress"]


def test_a_note_on_a_persona_that_names_no_agent():
    report = run_multiagent(FunctionAgent(lambda ctx: "", name="writer"), {"writter": None})
    assert "Did you mean 'writer'?" in report.notes[0]


def test_an_assertion_that_fails_shows_the_messages():
    top = ChainAgent(name="top", sub_agents=[a, b, a])
    report = run_multiagent(top, dict.fromkeys("abc"), input="Hello", expect="bye")
    report.assert_reached("a", times=2, by="top", containing="hello")
    report.assert_order("b", "a").assert_not_reached("c")

    for check in (
        report.assert_healthy,
        lambda: report.assert_reached("c"),
        lambda: report.assert_reached("a", times=1),
        lambda: report.assert_reached("a", by="b"),
        lambda: report.assert_reached("a", containing="bye"),
        lambda: report.assert_not_reached("b"),
        lambda: report.assert_order("b", "b"),
    ):
        with pytest.raises(AssertionError, match=r"-> b +'Hello' => 'I am not sure\.'"):
            check()


def test_text_stays_text_in_mermaid():
    name, text = 'end; "x" %%', "<b>hi</b>\n    note over a0: #1; \x1b`$$"
    top = ChainAgent(name="top", sub_agents=[LlmAgent(name=name)])
    lines = run_multiagent(top, {name: {"default": text}}, input=text).to_mermaid().splitlines()
    assert len(lines) == 5
    for line in lines[1:]:
        label = re.fullmatch(r" +(?:participant a\d as|a\d-+>>a\d:) (.*)", line)[1]
        assert not set(re.sub(r"#\d+;", "", label)) & set('<>#;:"%`$\x1b')


def test_importing_it_loads_no_heavy_library():
    heavy = "{'pytest', 'yaml', 'pydantic', 'typer', 'rich', 'aiohttp'}"
    code = f"import sys; from retinue.testing import *; print({heavy} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_the_plugin_loads_none_of_the_kit():
    code = (
        "import sys, retinue.testing.plugin; print(*(m for m in sys.modules if '.testing.' in m))"
    )
    assert python(code).stdout.split() == ["retinue.testing.plugin"]


def test_a_room_that_refuses_a_name_breaks_the_test():
    async def host(ctx):
        async with AgentPool(TEMPLATES) as pool:
            await Room(pool).say("Ana", "@Nobody hello")

    assert edges(run_multiagent(FunctionAgent(host))) == "host>!Nobody"


def test_a_runner_in_an_agents_worker_thread_is_in_the_test(provider):
    def fan_out(ctx):
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: Runner(a).run_sync("Hi").text).result()

    report = run_multiagent(FunctionAgent(fan_out), {"a": {"default": "A persona"}}, input="Go")
    assert (report.final_output, provider.requests) == ("A persona", [])


def test_an_unknown_name_breaks_even_if_the_caller_catches_it():
    async def top(ctx):
        try:
            return await ctx.call("typo", "Go")
        except UsageError:
            return "Never mind"

    report = run_multiagent(FunctionAgent(top, sub_agents=[a]), input="Go")
    assert (report.verdict, report.error, edges(report)) == ("broken", None, "top>!typo")


def test_a_key_in_json_text_meets_no_expectation():
    crew = {"a": {"default": {"draft": 'Say "hi"'}}}
    report = run_multiagent(a, crew, input="Go", expect=["draft", 'say "hi"'])
    assert report.missed == ["draft"]
