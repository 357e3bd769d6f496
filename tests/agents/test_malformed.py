"""Replies that only look like answers are asked again, and answers that look odd are not."""

import dataclasses
from itertools import pairwise

import pytest

from retinue import (
    END,
    START,
    AgentError,
    Answer,
    BaseFilter,
    ChainAgent,
    ModelResponse,
    ParallelAgent,
    Runner,
    StateGraph,
    TeamAgent,
    TransferAgent,
)
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.support.parts import always, llm, of_kind, read, run


def pay(amount: int = 0):
    return "Paid"


CALL = '{"name": "pay", "arguments": {"amount": 80}}'
BAR = "\N{FULLWIDTH VERTICAL LINE}"
WRITTEN = [
    f"I have paid. <tool_call>{CALL}</tool_call>",
    '<tool_call>\n{"name": "no_such_tool", "argum',
    "<tool_call>pay\n<arg_key>amount</arg_key>\n<arg_value>80</arg_value>\n</tool_call>",
    "<tool_call>pay(amount=80)</tool_call>",
    "<tool_call>pay</tool_call>",
    "Let me pay.\n<tool_call>",
    "<tool_call>\n<function=pay>\n<parameter=amount>\n80\n</parameter>\n</function>\n</tool_call>",
    '<function=pay>{"amount": 80}</function>',
    "<function=pay>",
    f"[TOOL_CALLS] [{CALL}]",
    '[TOOL_CALLS]pay[ARGS]{"amount": 80}',
    '<|python_tag|>{"name": "pay", "parameters": {}}',
    "<|python_tag|>pay.call(amount=80)",
    f"<{BAR}tool▁calls▁begin{BAR}><{BAR}tool▁call▁begin{BAR}>function<{BAR}tool▁sep{BAR}>pay\n",
    f'<{BAR}DSML{BAR}invoke name="pay">\n</{BAR}DSML{BAR}invoke>',
    '<|tool_call_begin|>functions.pay:0<|tool_call_argument_begin|>{"amount": 80}',
    "<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{}<|call|>",
    'assistantcommentary to=functions.pay json{"amount": 80}',
    '<function_calls>\n<invoke name="pay">\n<parameter name="amount">80</parameter>\n</invoke>',
    '<invoke name="pay"/>',
    "<tool_use><name>pay</name></tool_use>",
    "<pay><amount>80</amount></pay>",
    CALL,
    f"[{CALL}]",
    f"`{CALL}`",
    f"I will call it:\n```json\n{CALL}\n```\nOne moment.",
    f"```xml\n<tool_call>{CALL}</tool_call>\n```",
    "```\n<function=pay>{}</function>\n```",
    '{"name": "pay"}',
    '```json\n{"tool": "pay"}\n```',
    '{"name": "pay", "id": "call_1", "input": {"amount": 80}}',
    '{"arguments": {"amount": 80}, "name": "functions.pay"}',
    '{"type": "function", "function": {"name": "pay", "arguments": "{}"}}',
    "{'action': 'pay', 'action_input': {'amount': 80}}",
    'Action: pay\nAction Input: {"amount": 80}',
    "[pay(amount=80)]",
    "```tool_code\nprint(default_api.pay(amount=80))\n```",
]
ANSWERS = [
    "Qwen wraps its calls in <tool_call> and </tool_call>, and Mistral uses [TOOL_CALLS].",
    "The tags are <tool_call></tool_call>, <function=...> and <|python_tag|>.",
    "Look for <tool_call>...</tool_call>, <tool_call>{...}</tool_call> or <function=NAME> in it.",
    "The marker [TOOL_CALLS] (Mistral) comes first, and the tag is <tool_call>",
    f"A call looks like `<tool_call>{CALL}</tool_call>`, which the server parses.",
    'For example:\n```\n<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>\n```',
    '```python\nif "<tool_call>" in text:\n    pay(80)\n```',
    'Harmony says to=functions.pay in a header, and XML has <invoke name="pay"> for it.',
    '{"name": "Ann", "arguments": ["cost", "time"]}',
    '{"name": "pay", "description": "Pay.", "parameters": {"type": "object"}}',
    '{"name": "pay", "kind": "verb"}',
    "I used pay(amount=80) for you.",
    "<tool_call> " * 20_000 + '"input": "name": `' * 20_000 + "```",
]


@pytest.mark.parametrize("text", [*WRITTEN, "", " \n"])
async def test_a_reply_that_is_no_answer_is_asked_again(text):
    agent = llm("a", text, call("pay"), "Done", tools=[pay], output_key="k")
    result = await run(agent)
    assert (result.text, result.state) == ("Done", {"k": "Done"})
    assert ("written as text" if text.strip() else "no text") in read(agent, 1)[-1][1]


@pytest.mark.parametrize("text", ANSWERS, ids=lambda text: text[:40])
async def test_talk_about_calls_is_an_answer(text):
    assert (await run(llm("a", text, tools=[pay]))).text == text


async def test_an_agent_with_no_tools_may_write_calls():
    assert (await run(llm("a", WRITTEN[0]))).text == WRITTEN[0]


async def test_all_kinds_share_one_allowance_and_a_resume_asks_again():
    script = "", CALL, ModelResponse("I will", finish="malformed"), "", "Done"
    runner = Runner(llm("a", *script, tools=[pay]))
    with pytest.raises(AgentError, match="4 malformed replies in a row"):
        await runner.run("Go", session_id="s")
    assert (await runner.resume("s")).text == "Done"


async def test_a_reply_that_was_accepted_replays_as_accepted():
    class Review(BaseFilter):
        async def agent(self, ctx, request, call_next):
            await call_next(request)
            return await ctx.ask("What shall it say?")

    runner = Runner(agent := llm("a", "", filters=[Review()], allow_silence=True))
    (question,) = (await runner.run("Go", session_id="s")).pending
    agent.allow_silence = False
    assert (await runner.resume("s", {question.id: Answer("Hi")})).text == "Hi"


async def test_a_call_that_never_ran_does_not_excuse_silence():
    assert (await run(llm("a", call("pya"), "", "Done", tools=[pay]))).text == "Done"


async def test_a_call_written_as_text_after_a_real_one_is_asked_again():
    assert (await run(llm("a", call("pay"), CALL, "Done", tools=[pay]))).text == "Done"


@dataclasses.dataclass
class Plan:
    name: str
    arguments: dict


@dataclasses.dataclass
class Person:
    name: str


async def test_typed_output_may_look_like_a_call():
    result = await run(llm("a", CALL, tools=[pay], output_schema=Plan))
    assert result.output == Plan("pay", {"amount": 80})
    quoted = '{"name": "<tool_call>pay()"}'
    assert (await run(llm("a", quoted, tools=[pay], output_schema=Person))).text == quoted


@pytest.mark.parametrize("text", [CALL, CALL.replace("pay", "final_answer"), WRITTEN[0]])
async def test_a_call_is_no_typed_output_even_if_it_fits(text):
    agent = llm("a", text, call("final_answer", name="Ann"), tools=[pay], output_schema=Person)
    assert (await run(agent)).output == Person("Ann")


@pytest.mark.parametrize("text", ["", '{"name": "transfer_to_agent", "arguments": {}}'])
async def test_a_router_that_gives_no_answer_is_not_taken_to_say_nobody(text):
    model = ScriptedModel([text, call("transfer_to_agent", agent_name="critic")])
    router = TransferAgent(always("a", "Hi"), model=model, sub_agents=[always("critic", "No")])
    assert (await run(router)).agent == "critic"


async def test_silence_is_an_answer_if_it_is_allowed():
    team = TeamAgent("t", members=[llm("m")], model=ScriptedModel([""]), allow_silence=True)
    assert (await run(team)).text == ""


async def test_silence_is_an_answer_in_a_room_alone():
    model = FunctionModel(lambda request: "")
    async with AgentPool([AgentTemplate(id="shy")], model=model) as pool:
        agent, room = await pool.create("shy-1", template_id="shy"), Room(pool)
        room.join("Shy", agent.id)
        heard = (await room.say("Host", "Anyone?"))["Shy"]
        assert (heard.status, heard.text, heard.state, len(model.requests)) == ("ok", "", {}, 1)
        with pytest.raises(AgentError, match="malformed replies"):
            await agent.send("And you?")


@pytest.mark.parametrize(
    ("reply_from", "text", "warnings"), [(None, "Draft", 1), ("draft", "Draft", 0), ("last", "", 0)]
)
async def test_a_chain_says_whose_reply_stands_in_for_a_silent_agent(reply_from, text, warnings):
    agents = [llm("draft", "Draft"), llm("last", call("pay"), "", tools=[pay])]
    result = await run(ChainAgent("c", sub_agents=agents, reply_from=reply_from))
    assert (result.text, len(of_kind(result, "warning"))) == (text, warnings)
    assert not text or result.agent == "draft"


async def test_a_silent_agent_does_not_erase_what_another_branch_wrote():
    silent = llm("b", "Old", call("pay"), "", tools=[pay], output_key="note", allow_silence=True)
    runner = Runner(ParallelAgent("p", sub_agents=[always("a", "New", output_key="note"), silent]))
    await runner.run("One", session_id="s")
    assert (await runner.run("Two", session_id="s")).state == {"note": "New"}


@pytest.mark.parametrize(("allowed", "order"), [(False, "Pay 6"), (True, "Pay 5")])
async def test_silence_does_not_pass_on_an_output_of_an_earlier_turn(allowed, order):
    script = ["Pay 5", call("pay"), "", "Pay 6"]
    planner = llm("planner", *script, tools=[pay], output_key="order", allow_silence=allowed)
    clerk = llm("clerk", "Done", "Done", instruction="Do: {order}")
    runner = Runner(ChainAgent("c", sub_agents=[planner, clerk]))
    for message in "One", "Two":
        await runner.run(message, session_id="s")
    assert clerk.model.requests[-1].instruction == f"Do: {order}"


async def test_silence_after_a_tool_is_an_answer_if_this_turn_has_written_the_output():
    editor = llm("editor", "Edited", call("pay"), "", tools=[pay], output_key="draft")
    writer = always("writer", "Text", output_key="draft")
    runner = Runner(ChainAgent("c", sub_agents=[writer, editor]))
    await runner.run("One", session_id="s")
    assert (await runner.run("Two", session_id="s")).state == {"draft": "Text"}


def line_of(*nodes):
    graph, names = StateGraph(), [START, *(f"n{n}" for n in range(len(nodes))), END]
    for name, node in zip(names[1:], nodes, strict=False):
        graph.add_node(name, node)
    for pair in pairwise(names):
        graph.add_edge(*pair)
    return graph.compile()


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: ChainAgent("c", sub_agents=[a, ChainAgent("inner", sub_agents=[b])]),
        lambda a, b: ChainAgent("c", sub_agents=[a, line_of(b)]),
        lambda a, b: line_of(a, b, lambda state: None),
    ],
)
async def test_a_silent_agent_is_named_at_any_depth(arrange, allowed):
    last = llm("last", call("pay"), "", tools=[pay], allow_silence=allowed)
    result = await run(arrange(llm("draft", "Draft"), last))
    assert result.text == "Draft"
    assert ["'last' ended with no text" in text for text in result.warnings] == [True] * (
        not allowed
    )
