"""What an agent reads, typed output and malformed replies."""

import dataclasses
from functools import partial

import pydantic
import pytest

from retinue import (
    AgentError,
    AgentTool,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ModelResponse,
    ParallelAgent,
    ReplyCutOff,
    Runner,
    TeamAgent,
    ToolCall,
    exit_loop,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import always, fails, llm, read, results, run
from tests.support.provider import Provider, Say


def look_up(city: str):
    return "Sunny"


async def test_others_turns_and_calls_are_labelled_user_text():
    first = llm("first", ["Checking", call("look_up", city="Faro")], "Warm", tools=[look_up])
    await run(ChainAgent("c", sub_agents=[first, second := llm("second", "Done")]))

    assert read(second)[0][1].split("\n\n") == [
        "Hello",
        "[first]: Checking",
        '[first] called look_up with {"city": "Faro"}, which returned: Sunny',
        "[first]: Warm",
    ]


async def test_roles_alternate_when_an_agent_follows_itself():
    agent = llm("a", "One", "Two", "Three")
    await run(CycleAgent("c", sub_agents=[agent], max_iterations=3))
    assert [text for _, text in read(agent)] == ["Hello", "One", "Go on.", "Two", "Go on."]
    assert read(agent)[:3] == read(agent, 1)


async def test_without_previous_history_it_reads_the_message_and_its_own_calls():
    script = [call("look_up", city="Faro"), "Warm"] * 2
    agent = llm("a", *script, tools=[look_up], include_previous_history=False)
    runner = Runner(ChainAgent("c", sub_agents=[always("other", "Noise"), agent]))
    for message in "One", "Two":
        await runner.run(message, session_id="s")
    assert read(agent) == [("user", "Two"), ("assistant", ""), ("tool", "Sunny")]


async def test_opaque_data_reaches_only_its_author():
    signed = ModelResponse("Hi", opaque={"vendor": "signature"})
    author, other = always("author", signed), always("other", "Hm")
    await run(CycleAgent("c", sub_agents=[author, other], max_iterations=2))

    assert author.model.requests[1].messages[1].opaque == {"vendor": "signature"}
    assert "signature" not in repr(other.model.requests)


class Verdict(pydantic.BaseModel):
    score: int
    note: str = "none"


@dataclasses.dataclass
class Tag:
    word: str


@pytest.mark.parametrize("text", ['{"score": 7}', '```json\n{"score": 7}\n```'])
async def test_output_is_an_instance_and_state_holds_its_json_form(text):
    agent = llm("a", text, output_schema=Verdict, output_key="verdict")
    result = await run(agent)

    assert result.output == Verdict(score=7)
    assert result.state == {"verdict": {"score": 7, "note": "none"}}
    assert agent.model.requests[0].output_schema["required"] == ["score"]


async def test_invalid_output_goes_back_to_its_author_alone():
    agent, after = (
        llm("a", '{"score": "high"}', '{"score": 9}', output_schema=Verdict),
        llm("b", "Ok"),
    )
    await run(ChainAgent("c", sub_agents=[agent, after]))

    assert "score: Input should be a valid integer" in read(agent)[-1][1]
    assert "not accepted" not in read(after)[0][1]


@pytest.mark.parametrize(
    ("schema", "arguments", "output"),
    [
        (Verdict, {"score": 3}, Verdict(score=3)),
        (list[Tag], {"value": [{"word": "w"}]}, [Tag("w")]),
    ],
)
async def test_with_tools_output_comes_through_a_finishing_tool(schema, arguments, output):
    script = [call("look_up", city="Faro"), "It is warm", call("final_answer", **arguments)]
    with Provider(script) as provider:
        agent = always("a", "", tools=[look_up], output_schema=schema)
        agent.model = provider.model()
        assert (await run(agent)).output == output
    assert "by calling final_answer" in provider.requests[-1]["messages"][-1]["content"]


async def test_types_survive_nesting_and_replay():
    judge = ChainAgent("c", sub_agents=[llm("judge", '{"score": 1}', output_schema=Verdict)])
    tagger = llm("tagger", '[{"word": "w"}]', output_schema=list[Tag])
    panel, last, seen = ParallelAgent("p", sub_agents=[judge, tagger]), fails("last", 1), []

    async def top(ctx):
        seen.append((reply := await ctx.call(panel)).output)
        await ctx.call(last)
        return reply

    runner = Runner(FunctionAgent(top))
    with pytest.raises(AgentError):
        await runner.run("Go", session_id="s")
    seen.append((await runner.resume("s")).output)

    assert seen == [{"c": Verdict(score=1), "tagger": [Tag("w")]}] * 3


async def test_an_agent_tool_takes_its_agents_input_schema():
    inner = llm("inner", "Seen", input_schema=Verdict)
    outer = llm(
        "outer", call("inner", score="x"), call("inner", score=2), "Ok", tools=[AgentTool(inner)]
    )
    await run(outer)

    assert read(inner) == [("user", '{"score": 2, "note": "none"}')]
    assert "score: Input should be" in results(outer)[0]


MALFORMED = [
    call("lookup", city="Faro"),
    call("look_up", town="Faro"),
    ToolCall("look_up", raw='{"city": "Fa'),
    ModelResponse(finish="malformed"),
]


@pytest.mark.parametrize("bad", MALFORMED)
async def test_three_malformed_replies_are_forgiven_and_the_fourth_fails(bad):
    good = call("look_up", city="Faro")
    assert (await run(llm("a", *[bad] * 3, good, *[bad] * 3, "Ok", tools=[look_up]))).text == "Ok"

    runner = Runner(llm("a", *[bad] * 4, "Better", tools=[look_up]))
    with pytest.raises(AgentError, match="4 malformed replies in a row"):
        await runner.run("Go", session_id="s")
    assert (await runner.resume("s")).text == "Better"


async def test_broken_arguments_are_kept_and_explained_but_never_run_or_sent():
    ran = []
    cut = Say(calls=[ToolCall("note", raw='{"text": "unfini')])
    with Provider([cut, "Sorry"]) as provider:
        agent = always("a", "", tools=[FunctionTool(lambda text: ran.append(text), name="note")])
        agent.model = provider.model()
        result = await run(agent)

    assert (ran, provider.refused) == ([], [])
    assert result.messages[1].tool_calls[0].raw == '{"text": "unfini'
    assert "not one whole JSON object" in result.messages[2].text


async def test_an_empty_reply_is_an_end_and_leaves_the_key_alone():
    agent = llm("a", call("look_up", city="Faro"), "", tools=[look_up], output_key="k")
    result = await run(agent, state={"k": "kept"})
    assert (result.status, result.text, result.state) == ("ok", "", {"k": "kept"})


async def test_a_refusal_fails():
    with pytest.raises(AgentError, match="refused to answer"):
        await run(llm("a", ModelResponse(finish="refusal")))


CUT = ModelResponse("Do not take them with", finish="length")


async def test_a_cut_reply_fails_and_a_resume_asks_again():
    runner = Runner(llm("a", CUT, "Whole", output_key="k"))
    with pytest.raises(ReplyCutOff, match="allow_cutoff") as caught:
        await runner.run("Dose?", session_id="s")
    assert (caught.value.result.state, len(caught.value.result.messages)) == ({}, 1)
    assert (await runner.resume("s")).text == "Whole"


@pytest.mark.parametrize("kind", [LlmAgent, partial(TeamAgent, members=[llm("member")])])
async def test_cut_text_is_kept_with_a_warning_if_that_is_allowed(kind):
    result = await run(kind("a", model=ScriptedModel([CUT]), allow_cutoff=True))
    assert result.text == CUT.text and "cut short" in result.warnings[0]


@pytest.mark.parametrize(
    ("cut", "options"),
    [
        (CUT.replace(text="12"), {"output_schema": int}),
        (CUT.replace(text=" "), {}),
        (CUT.replace(tool_calls=[call("look_up", city="Faro")]), {"tools": [look_up]}),
    ],
)
async def test_only_text_may_be_cut(cut, options):
    with pytest.raises(ReplyCutOff):
        await run(llm("a", cut, "Whole", allow_cutoff=True, **options))


class Price(pydantic.BaseModel, extra="forbid"):
    cents: int = pydantic.Field(serialization_alias="amount")

    @pydantic.field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


async def test_output_is_validated_from_the_models_own_text_at_any_depth():
    inner = ChainAgent("inner", sub_agents=[llm("a", '{"cents": 3}', output_schema=Price)])
    result = await run(ChainAgent("outer", sub_agents=[inner], output_key="k"))
    assert (result.output.cents, result.state) == (300, {"k": {"amount": 300}})


@pytest.mark.parametrize(
    ("schema", "text", "output"),
    [(Verdict, '{"score": 1}', Verdict(score=1)), (list[Tag], '[{"word": "w"}]', [Tag("w")])],
)
async def test_output_stays_typed_when_its_agent_is_no_sub_agent(schema, text, output):
    async def top(ctx):
        return await ctx.call(llm("made", text, output_schema=schema))

    runner = Runner(FunctionAgent(top))
    await runner.run("Go", session_id="s")
    assert (await runner.resume("s")).output == output


async def test_only_typed_output_reaches_a_typed_agents_key():
    prose = AgentTool(llm("prose", "Quite good"), skip_summarization=True)
    script = [call("prose", request="Rate"), '{"score": 2}', ["Looks good", call("exit_loop")]]
    agent = llm("a", *script, tools=[prose, exit_loop], output_schema=Verdict, output_key="k")
    result = await run(CycleAgent("c", sub_agents=[agent]))
    assert result.state == {"k": {"score": 2, "note": "none"}}
