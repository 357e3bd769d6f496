"""A wrong result does not read as ok, and a failed turn does not spoil the next."""

import pytest
from pydantic import BaseModel

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    BaseFilter,
    ChainAgent,
    ContextOverflow,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LimitExceeded,
    Limits,
    LlmAgent,
    Media,
    ModelError,
    ModelResponse,
    ParallelAgent,
    Priced,
    Reply,
    ReplyCutOff,
    Runner,
    SessionService,
    Usage,
    events,
)
from retinue.testing import FunctionModel, call
from tests.kernel.bank import PAY, Bank
from tests.support.parts import always, llm, of_kind, read, results, run

IMAGE = Media.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30), "chart.png")


class Score(BaseModel):
    points: int


def hook(name, fn):
    async def method(self, ctx, request, call_next):
        return await fn(request, call_next)

    return type("Hook", (BaseFilter,), {name: method})()


def editing(edit):
    async def edited(request, call_next):
        return edit(await call_next(request))

    return hook("agent", edited)


@pytest.mark.parametrize("finish", ["length", "aborted", "content_filter"])
@pytest.mark.parametrize("calls", [(), (PAY,)])
async def test_a_reply_that_did_not_end_normally_fails_is_counted_and_runs_nothing(finish, calls):
    bank = Bank()
    cut = ModelResponse("Do not take them with", calls, Usage(1, 9, 5), finish)
    runner = Runner(llm("a", cut, "Whole", tools=[bank.tool()], output_key="k"))
    with pytest.raises(ReplyCutOff) as caught:
        await runner.run("Go", session_id="s")
    failed = caught.value.result
    assert (failed.state, len(failed.messages), failed.usage.output_tokens) == ({}, 1, 5)
    assert ((await runner.resume("s")).text, bank.keys) == ("Whole", [])


@pytest.mark.parametrize(
    "edit",
    [
        lambda reply: reply.replace(text='{"points": 9}'),
        lambda reply: reply.replace(output=Score(points=9)),
        lambda reply: '```json\n{"points": 9}\n```',
        lambda reply: {"points": "9"},
        lambda reply: Reply(output=Score(points=9)),
    ],
)
@pytest.mark.parametrize("outer", [[], [editing(lambda reply: reply)]])
async def test_the_schema_applies_to_what_a_hook_gives(edit, outer):
    filters = [*outer, editing(edit)]
    agent = llm("a", '{"points": 1}', output_schema=Score, output_key="k", filters=filters)
    result = await run(agent)
    assert (result.output, result.state) == (Score(points=9), {"k": {"points": 9}})
    assert "9" in result.text


async def test_what_a_hook_gives_fails_if_it_does_not_fit():
    agent = llm("a", '{"points": 1}', output_schema=Score, filters=[editing(lambda _: "Sorry")])
    with pytest.raises(AgentError, match="not valid"):
        await run(agent)


@pytest.mark.parametrize("pattern", [ChainAgent, ParallelAgent])
async def test_new_text_replaces_the_output_of_any_pattern(pattern):
    inner = llm("a", '{"points": 1}', output_schema=Score)
    hide = editing(lambda reply: reply.replace(text="Hidden"))
    result = await run(pattern("p", sub_agents=[inner], output_key="k", filters=[hide]))
    assert result.text == result.output == result.state["k"] == result.messages[-1].text == "Hidden"


async def test_a_tool_that_a_model_hook_removed_does_not_run_nor_after_a_pause():
    bank, other = Bank(), FunctionTool(lambda: "Sent", name="send", requires_approval=True)
    narrow = hook("model", lambda request, go: go(request.replace(tools=request.tools[1:])))
    agent = llm("a", [call("send"), PAY], "Done", tools=[bank.tool(), other], filters=[narrow])
    runner = Runner(agent)
    (asked,) = (await runner.run("Go", session_id="s")).pending
    await runner.resume("s", {asked.id: Allow()})
    assert (bank.keys, results(agent)[0]) == ([], "Sent")
    assert "no tool 'pay'" in results(agent)[1]


@pytest.mark.parametrize(
    ("read_only", "advice"), [(False, "The call did run"), (True, "Ask for less")]
)
@pytest.mark.parametrize("whole", ["x" * 99 + "end", {"rows": list(range(99))}])
async def test_a_cut_result_is_stored_whole(read_only, advice, whole, tmp_path):
    tool = FunctionTool(lambda: whole, name="big", max_result=20, read_only=read_only)
    agent = llm("a", call("big"), "Done", tools=[tool])
    async with Runner(agent, session_service=tmp_path / "s.db") as runner:
        await runner.run("Go", session_id="s")
        async with runner.session_service.follow(session_id="s") as feed:
            (stored,) = [event async for event in feed.events() if event.kind == "tool_executed"]
    assert (stored.output, stored.text) == (whole, results(agent)[0])
    assert "[Cut after 20 of" in stored.text and advice in stored.text


@pytest.mark.parametrize("limits", [Limits(tokens=1000), Limits(cost=0.01)])
@pytest.mark.parametrize("text", ["word " * 300, "字" * 500])
async def test_a_budget_counts_a_model_that_reports_no_usage(limits, text):
    model = Priced(FunctionModel(lambda request: text), input=10, output=10)
    with pytest.raises(LimitExceeded) as caught:
        await run(CycleAgent("c", sub_agents=[LlmAgent("a", model=model)]), limits=limits)
    usage = caught.value.result.usage
    assert usage.estimated and usage.requests <= 3
    assert 300 <= usage.output_tokens / usage.requests <= 600


async def test_reported_usage_is_not_marked_as_estimated():
    result = await run(llm("a", ModelResponse("Hi", usage=Usage(1, 7, 2))))
    assert (result.usage.input_tokens, result.usage.estimated) == (7, False)


async def test_tool_calls_are_limited_over_the_tree_and_its_resumes():
    bank = Bank()
    clerk = llm("clerk", [call("pay", euros=n) for n in range(5)], "Paid", tools=[bank.tool()])
    boss = llm("boss", call("clerk", request="Pay"), "Done", tools=[AgentTool(clerk)])
    runner = Runner(boss, limits=Limits(tool_calls=3))
    for attempt in runner.run("Go", session_id="s"), runner.resume("s"):
        with pytest.raises(LimitExceeded) as caught:
            await attempt
        assert (caught.value.details, len(bank.keys)) == ({"limit": "tool_calls", "value": 3}, 2)
    assert (await runner.resume("s", limits=Limits(tool_calls=6))).text == "Done"
    assert Limits().tool_calls == 10_000


async def test_warnings_are_stored_with_the_run_once_each(tmp_path):
    async def worried(ctx):
        ctx.emit(events.Warned("Low stock"))
        await ctx.ask("Go on?")

    async with Runner(FunctionAgent(worried), session_service=tmp_path / "s.db") as runner:
        paused, again = await runner.run("Go", session_id="s"), await runner.resume("s")
        stored = await runner.result("s")
    assert paused.warnings == again.warnings == stored.warnings == ["worried: Low stock"]
    assert (len(of_kind(paused, "warning")), of_kind(again, "warning")) == (1, [])


def fussy(error, objects, then=lambda request: "ok"):
    """A model that refuses a request if it `objects` to any of its messages."""

    def answer(request):
        if any(map(objects, request.messages)):
            raise error
        return then(request)

    return FunctionModel(answer)


def fetches(request):
    return call("fetch") if request.messages[-1].text == "Fetch" else "ok"


@pytest.mark.parametrize("store", [None, "s.db"])
@pytest.mark.parametrize("error", [ContextOverflow("Too long"), ModelError("No", status=400)])
@pytest.mark.parametrize(
    ("message", "media", "fetched"),
    [("x" * 9000, (), ""), ("Look", [IMAGE], ""), ("Fetch", (), "x" * 9000), ("Fetch", (), IMAGE)],
    ids=["paste", "image", "result", "screenshot"],
)
async def test_what_was_refused_is_a_note_from_the_next_turn_on(
    store, error, message, media, fetched, tmp_path
):
    model = fussy(error, lambda m: len(m.text) > 8000 or m.media, fetches)
    agent = LlmAgent("a", model=model, tools=[FunctionTool(lambda: fetched, name="fetch")])
    service = SessionService(store and tmp_path / store)
    runner = Runner(agent, session_service=service)
    await runner.run("y" * 3000, session_id="s")
    for attempt in runner.run(message, session_id="s", media=media), runner.resume("s"):
        with pytest.raises(ModelError):
            await attempt

    for text in "Never mind", "Hello":
        result = await Runner(agent, session_service=service).run(text, session_id="s")

    sent = "\n".join(text for _, text in read(agent))
    assert sent.count("refused it") == 1 and "y" * 3000 in sent
    assert ("The call did run" in sent) == (message == "Fetch")
    assert any(len(m.text) > 8000 or m.media for m in result.messages), "The session lost it."
    await service.close()


@pytest.mark.parametrize("status", [401, 429, 500, None])
async def test_a_failure_that_is_no_refusal_leaves_the_conversation_alone(status):
    runner = Runner(agent := llm("a", ModelError("Down", status=status), "ok"))
    with pytest.raises(ModelError):
        await runner.run("x" * 9000, session_id="s", media=[IMAGE])
    await runner.run("Try again", session_id="s")
    assert agent.model.requests[1].messages[0].media and "x" * 9000 in read(agent)[0][1]


async def test_a_short_text_goes_only_when_a_second_turn_is_refused_as_well():
    model = fussy(ModelError("Filtered", status=400), lambda m: "forbidden" in m.text)
    runner = Runner(agent := LlmAgent("a", model=model))
    await runner.run("Hello", session_id="s")
    for text in "A forbidden word", "Sorry":
        with pytest.raises(ModelError):
            await runner.run(text, session_id="s")
    assert (await runner.run("Hello again", session_id="s")).text == "ok"
    assert read(agent)[0] == ("user", "Hello")


async def test_a_delegates_refusal_takes_nothing_from_its_caller():
    helper = LlmAgent("helper", model=fussy(ContextOverflow("Too long"), lambda m: True))
    boss = llm("boss", call("helper", request="Hi"), ModelError("Down"), "ok")
    boss = boss.with_tools([AgentTool(helper)])
    runner = Runner(ChainAgent("c", sub_agents=[always("first", "x" * 9000), boss]))
    with pytest.raises(ModelError):
        await runner.run("Go", session_id="s")
    await runner.run("Again", session_id="s")
    assert "refused it" not in str(read(boss))
