"""`tokens=`: requests are cut before they are refused, and what was cut can be read again."""

import json
import re

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    ContextOverflow,
    FunctionTool,
    LlmAgent,
    Media,
    ModelResponse,
    ParallelAgent,
    Permission,
    Runner,
    Summary,
    Usage,
    UsageError,
    Window,
)
from retinue.testing import FunctionModel, call
from tests.support.parts import llm, of_kind, results, run
from tests.support.provider import Provider, Say, error

POINTER = re.compile(r'with id "(\w+)" and offset (\d+)')


def page(number: int, size: int = 50_000):
    return "".join(f"{number}.{line:06} ".ljust(20, "x") for line in range(size // 20))


async def converse(history, turns, db, *, bytes_per_token=4, size=50_000):
    """Each turn fetches a page, on a provider that refuses over 32,000 tokens.

    Returns how many requests it refused, and the size of the journal at half time and at the end.
    """
    refused, sizes = [], []

    def reply(body):
        tokens, last = len(json.dumps(body)) // bytes_per_token, body["messages"][-1]
        provider.received.clear()
        if tokens > 32_000:
            refused.append(tokens)
            return error(400, "This model's maximum context length is 32000 tokens.")
        if "tools" not in body:
            return Say("Pages were read.", input_tokens=tokens)
        if last["role"] == "tool":
            return Say(f"It starts {last['content'].split()[0]}", input_tokens=tokens)
        number = int(last["content"].split()[-1])
        return Say(calls=[call("page", number=number, size=size)], input_tokens=tokens)

    with Provider(reply) as provider:
        agent = LlmAgent("a", model=provider.model(), tools=[page], history=history)
        async with Runner(agent, session_service=db) as runner:
            for turn in range(1, turns + 1):
                result = await runner.run(f"Fetch {turn}", session_id="s")
                assert result.text == f"It starts {turn}.000000"
                if turn in (turns // 2, turns):
                    sizes.append(len(await runner.session_service.export_session(session_id="s")))
    assert not provider.refused
    return len(refused), *sizes


@pytest.mark.parametrize(
    ("history", "bytes_per_token", "refusals"),
    [(Window(tokens=30_000), 4, 0), (Summary(tokens=30_000), 2, 0), (Window(tokens=99_000), 4, 1)],
)
async def test_a_long_conversation_fits(history, bytes_per_token, refusals, tmp_path):
    found = await converse(history, 24, tmp_path / "a.db", bytes_per_token=bytes_per_token)
    assert found[0] == refusals and found[2] < 2.5 * found[1] < 2.5 * 12 * 60_000


def reader(**options):
    """An agent that fetches the page it is told to, or reads the first shortened one again."""

    def answer(request):
        last = request.messages[-1]
        if last.text == "Again":
            pointer = POINTER.search("".join(message.text for message in request.messages))
            return call("read_tool_result", id=pointer[1])
        if last.role == "user":
            return call("page", number=int(last.text), size=6000)
        if "[Characters" in last.text:
            pieces.append(last.text.rpartition("\n")[0])
            if pointer := POINTER.search(last.text):
                return call("read_tool_result", id=pointer[1], offset=pointer[2])
        return "Done"

    pieces = []
    return LlmAgent("a", model=FunctionModel(answer), **options), pieces


@pytest.mark.parametrize("max_result", [None, 4000])
async def test_old_results_go_first_and_can_be_read_again_whole(max_result, tmp_path):
    tools, only = [FunctionTool(page, max_result=max_result)], Permission(allow_tools=["page"])
    agent, pieces = reader(tools=tools, history=Window(tokens=2500), permission=only)
    done = []
    for message in "1", "2", "3", "Again":
        async with Runner(agent, session_service=tmp_path / "a.db") as runner:
            done.append(await runner.run(message, session_id="s"))

    assert len(pieces) == 3 and "".join(pieces) == page(1, 6000)
    event, *_ = [event for result in done for event in of_kind(result, "history_shortened")]
    assert event.results[0] == done[0].messages[2].call_id and event.dropped == 0
    assert event.tokens_before > 2500 > event.tokens_after
    assert done[-1].messages[2].text.startswith(page(1, 4000)) and done[-1].state == {}


async def test_a_result_larger_than_the_limit_is_cut_to_fit_and_the_past_is_kept():
    script = ["Hi Ann", call("page", number=1), "Done"]
    runner = Runner(agent := llm("a", *script, tools=[page], history=Window(tokens=2000)))
    for message in "I am Ann", "Fetch":
        await runner.run(message, session_id="s")
    first, *_, last = agent.model.requests[-1].messages
    assert first.text == "I am Ann" and 6000 < len(last.text) < 8000
    assert last.text.startswith(page(1)[: int(POINTER.search(last.text)[2])] + "\n[Shortened")


@pytest.mark.parametrize("kind", [Window, Summary])
async def test_talk_is_cut_by_the_providers_count_and_the_event_says_how_much(kind):
    def answer(request):  # Its tokens are four times as many as an estimate has.
        counts.append(sum(len(message.text) for message in request.messages))
        return ModelResponse("Hm", usage=Usage(1, counts[-1], 1))

    counts = []
    runner = Runner(agent := LlmAgent("a", model=FunctionModel(answer), history=kind(tokens=9000)))
    done = [await runner.run(f"{turn} " + "x" * 999, session_id="s") for turn in range(20)]

    events = [event for result in done for event in of_kind(result, "history_shortened")]
    gone = sum(event.dropped if kind is Window else event.summarised for event in events)
    assert 8000 < max(counts) < 9200 and 2 <= len(events) <= 6
    assert len(agent.model.requests[-1].messages) in (39 - gone, 40 - gone)
    assert not agent.model.requests[-1].tools


async def test_a_pause_after_a_refusal_and_a_summary_replays(tmp_path):
    def answer(request):
        if sum(len(message.text) for message in request.messages) > 6000:
            return ContextOverflow("Too long")
        return call("pay") if request.messages[-1].text.endswith("Pay") else "Ok"

    pay = FunctionTool(lambda: "Paid", name="pay", requires_approval=True)
    model = FunctionModel(answer)
    agent = LlmAgent("a", model=model, tools=[pay], history=Summary(tokens=2000))
    async with Runner(agent, session_service=tmp_path / "a.db") as runner:
        await runner.run("x" * 4000, session_id="s")
        paused = await runner.run("y" * 2500 + "Pay", session_id="s")
    asked = len(model.requests)
    async with Runner(agent, session_service=tmp_path / "a.db") as runner:
        result = await runner.resume("s", {paused.pending[0].id: Allow()})
    assert of_kind(paused, "history_shortened")[0].summarised
    assert (result.text, len(model.requests)) == ("Ok", asked + 1)


async def test_what_cannot_fit_fails_and_leaves_the_limit_as_it_was():
    def answer(request):
        return ContextOverflow("Too long") if request.messages[-1].text == "No" else "Ok"

    agent = LlmAgent("a", model=FunctionModel(answer), history=Window(tokens=1000))
    runner = Runner(agent)
    with pytest.raises(AgentError, match=r"Too long.*Shorten"):
        await runner.run("No", session_id="s")
    for message in "One", "Two":
        await runner.run(message, session_id="s")
    assert len(agent.model.requests[-1].messages) == 3


async def test_a_delegates_results_and_bad_offsets_are_not_read():
    def answer(request):
        if len(request.messages) == 1:
            return call("clerk", request="Go")
        if len(request.messages) > 3:
            return "Done"
        theirs, own = clerk.model.requests[1].messages[-1], request.messages[-1]
        asks = [(theirs.call_id, 0), (own.call_id, 99), (own.call_id, -1)]
        return [call("read_tool_result", id=id, offset=offset) for id, offset in asks]

    clerk = llm("clerk", call("page", number=1), "Ok", tools=[FunctionTool(page, max_result=50)])
    options = {"tools": [AgentTool(clerk)], "history": Window(tokens=900)}
    await run(agent := LlmAgent("a", model=FunctionModel(answer), **options))
    _, private, *offsets = results(agent)
    assert "No result has the id" in private and all("has 2 characters" in o for o in offsets)


async def test_branches_are_fitted_apart():
    def worker(name):
        script = [call("page", number=number, size=3000) for number in range(4)]
        return llm(name, *script, "Done", tools=[page], history=Window(tokens=1500))

    result = await run(ParallelAgent("p", sub_agents=[worker("a"), worker("b")]))
    assert {event.agent for event in of_kind(result, "history_shortened")} == {"a", "b"}
    assert not result.warnings


@pytest.mark.parametrize(("size", "kept"), [(4000, [0, 1]), (40_000, [0, 0])])
async def test_a_text_file_counts_by_its_size_and_goes_if_there_is_no_room(size, kept):
    export = FunctionTool(lambda: Media.from_bytes(b"a" * size, "t.csv"), name="export")
    script = [call("export"), call("export"), "Done"]
    result = await run(agent := llm("a", *script, tools=[export], history=Window(tokens=3400)))
    seen = [message for message in agent.model.requests[-1].messages if message.role == "tool"]
    assert [len(message.media) for message in seen] == kept and len(result.media) == 1
    assert "t.csv" in seen[0].text and "files are left out" in seen[0].text


async def test_mistakes():
    for build in Window, lambda: Window(tokens=0), lambda: Summary(tokens="8k"):
        with pytest.raises(UsageError, match="whole number"):
            build()
    with pytest.raises(AgentError, match="to history= itself"):
        await run(llm("a", history=lambda messages: Window(tokens=9)(messages)))


async def test_a_resume_after_refusals_sends_what_was_about_to_be_sent():
    refusal = ContextOverflow("Too long")
    script = [call("page", number=1), refusal, refusal, OSError("down"), "Done"]
    runner = Runner(agent := llm("a", *script, tools=[page], history=Window(tokens=4000)))
    with pytest.raises(AgentError, match="down"):
        await runner.run("Go", session_id="s")
    await runner.resume("s")
    sizes = [len(request.messages[-1].text) for request in agent.model.requests[1:]]
    assert sizes[0] > sizes[1] > sizes[2] == sizes[3]
