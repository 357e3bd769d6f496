"""What a guard or a hook replaces or blocks is seen by nobody afterwards."""

import asyncio

import pytest
from pydantic import BaseModel

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    Blocked,
    Caller,
    ChainAgent,
    Deny,
    FunctionAgent,
    FunctionTool,
    Guard,
    ParallelAgent,
    Runner,
    SessionService,
    ToolSpec,
    UsageError,
    ask_user,
)
from retinue.events import ReasoningDelta
from retinue.testing import FunctionModel, call, run_multiagent
from tests.support.parts import llm

CARD = "4111111111111111"
SAYS = f"The card is {CARD}."
MASKED = "The card is ****."


def mask(text, ctx):
    return text.replace(CARD, "****") if CARD in text else None


async def block(text, ctx):
    if CARD in text:
        raise Blocked("No cards.")


def look() -> str:
    return "Found"


def deltas(result):
    return "".join(event.text for event in result.events if event.kind == "text_delta")


class Card(BaseModel):
    number: str
    kind: str = "visa"


@pytest.fixture(params=["memory", "sqlite"])
async def service(request, tmp_path):
    service = SessionService(tmp_path / "s.db" if request.param == "sqlite" else None)
    yield service
    await service.close()


async def followed(runner, message, **options):
    """The result of a run, and the events that a follower of its session got meanwhile."""
    async with runner.session_service.follow(session_id="s") as feed:
        job = await runner.submit(message, session_id="s", **options)
        events = [event async for event in feed.events(after=feed.last, until=job.result())]
    return await job.result(), events


async def assert_gone(service, tmp_path, result, *more):
    log = await service.read(await service.require("app", "user", "s"))
    model = FunctionModel(lambda _: "ok")
    session = await service.get_session(session_id="s")
    assert session.messages == result.messages
    assert session.state == result.state
    await Runner(llm("next"), session_service=service).fork("s")
    later = llm("later")
    later.model = model
    await Runner(later, session_service=service).run("And?", session_id="s")
    places = {
        "result": (result.text, result.output, result.messages, result.state, result.events),
        "events": list(log.events()),
        "export": await service.export_session(session_id="s"),
        "file": [file.read_bytes() for file in tmp_path.glob("s.db*")],
        "later request": model.requests,
        "more": more,
    }
    assert [name for name, found in places.items() if CARD in repr(found)] == []


def parrot(ctx):
    ctx.emit(SAYS)
    ctx.state["user:last"] = [SAYS]
    return SAYS


SYSTEMS = {
    "plain": lambda: llm("a", SAYS, output_key="out"),
    "remark": lambda: llm("a", [f"Checking {CARD}", call("look")], SAYS, tools=[look]),
    "chain": lambda: ChainAgent(
        name="c", sub_agents=[llm("a", SAYS, output_key="draft"), llm("b", SAYS, output_key="out")]
    ),
    "branches": lambda: ParallelAgent(
        name="p", sub_agents=[llm("a", SAYS, output_key="one"), llm("b", "Fine")]
    ),
    "transfer": lambda: llm(
        "a", call("transfer_to_agent", agent_name="b"), sub_agents=[llm("b", SAYS)]
    ),
    "direct": lambda: llm(
        "a",
        call("b", request="Go"),
        tools=[AgentTool(llm("b", SAYS, output_key="out"), skip_summarization=True)],
    ),
    "function": lambda: FunctionAgent(parrot),
    "typed": lambda: llm("a", f'{{"number": "{CARD}"}}', output_schema=Card, output_key="out"),
    "typed by a tool": lambda: llm(
        "a", call("final_answer", number=CARD), tools=[look], output_schema=Card, output_key="out"
    ),
}


@pytest.mark.parametrize("check", [mask, block])
@pytest.mark.parametrize("system", SYSTEMS)
async def test_a_reply_that_is_replaced_or_blocked_is_nowhere(system, check, service, tmp_path):
    runner = Runner(SYSTEMS[system](), session_service=service, filters=[Guard(output=check)])
    result, events = await followed(runner, "Go", state={"temp:x": 1})

    assert result.status == events[-1].status == ("ok" if check is mask else "blocked")
    assert ("****" if check is mask else "No cards.") in result.text == events[-1].text
    assert (await runner.result("s")).text == result.text
    await assert_gone(service, tmp_path, result, events)


REMARKS = {
    "beside a call": lambda: llm("a", [SAYS, call("look")], "Done", tools=[look]),
    "earlier stage": lambda: ChainAgent(
        name="c", sub_agents=[llm("a", SAYS, output_key="draft"), llm("b", "Done")]
    ),
}


@pytest.mark.parametrize("check", [mask, block])
@pytest.mark.parametrize("system", REMARKS)
async def test_a_remark_is_checked_though_the_reply_passes(system, check, service, tmp_path):
    runner = Runner(REMARKS[system](), session_service=service, filters=[Guard(output=check)])
    result, events = await followed(runner, "Go")

    expected = ("Done", MASKED + "Done") if check is mask else ("No cards.", "")
    assert (result.text, deltas(result)) == expected
    assert check is block or result.messages[1].text == MASKED
    await assert_gone(service, tmp_path, result, events)


async def test_a_remark_that_was_dropped_before_a_pause_still_resumes(service):
    drop = Guard(output=lambda text, ctx: "" if CARD in text else None)
    first = llm("a", [SAYS, call("look")], "Done", tools=[look], filters=[drop])

    async def confirm(ctx):
        return await ctx.ask("Sure?")

    chain = ChainAgent(name="c", sub_agents=[first, FunctionAgent(confirm)])
    runner = Runner(chain, session_service=service)
    paused = await runner.run("Go", session_id="s")
    result = await runner.resume("s", {paused.pending[0].id: Answer("Yes")})
    assert [m.text for m in result.messages] == ["Go", "", "Found", "Done", "Yes"]


@pytest.mark.parametrize("check", [mask, block])
@pytest.mark.parametrize("owner", ["runner", "root", "step"])
async def test_a_message_that_is_replaced_or_blocked_is_nowhere(owner, check, service, tmp_path):
    def guard(wanted):
        return [Guard(input=check)] * (owner == wanted)

    first, second = llm("a", "One", filters=guard("step")), llm("b", "Two")
    chain = ChainAgent(name="c", sub_agents=[first, second], filters=guard("root"))
    runner = Runner(chain, session_service=service, filters=guard("runner"))
    result, events = await followed(runner, SAYS)

    requests = first.model.requests + second.model.requests
    assert (result.text, len(requests)) == (("Two", 2) if check is mask else ("No cards.", 0))
    assert check is block or result.messages[0].text == MASKED
    assert events[0].kind == "run_start"
    await assert_gone(service, tmp_path, result, requests, events[owner == "step" :])


async def test_a_runners_guard_checks_the_message_and_the_reply_once():
    seen = []
    guard = Guard(input=lambda text, _: seen.append(text), output=lambda text, _: seen.append(text))
    desk = llm("b", call("c", request="Help"), "Reply", tools=[AgentTool(llm("c", "Private"))])
    root = llm("a", call("transfer_to_agent", agent_name="b"), sub_agents=[desk])
    result = await Runner(root, filters=[guard]).run("Go")
    assert (seen, deltas(result)) == (["Go", "Reply"], "PrivateReply")
    assert [e.text for e in result.events if e.kind == "model_end" and e.text][-1] == "Reply"


async def test_an_agents_guard_covers_those_that_it_transfers_to():
    agent = llm(
        "a",
        call("transfer_to_agent", agent_name="b"),
        sub_agents=[llm("b", "Hello", SAYS)],
        next_turn="last_agent",
        filters=[Guard(input=block, output=mask)],
    )
    runner = Runner(agent)
    results = [await runner.run(message, session_id="s") for message in ("Hi", "Card?", SAYS)]
    assert [result.text for result in results] == ["Hello", MASKED, "No cards."]


@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_judge_is_neither_guarded_nor_streamed(side, service, tmp_path):
    judge = llm("judge", f"UNSAFE, for {CARD}", filters=[Guard(output=mask)])

    async def ask(text, ctx):
        assert (await ctx.call(judge, f"Is this safe? {text}")).text == f"UNSAFE, for {CARD}"
        raise Blocked("No.")

    runner = Runner(llm("a", SAYS), session_service=service, filters=[Guard(**{side: ask})])
    result, events = await followed(runner, SAYS if side == "input" else "Go")
    assert (result.status, result.text) == ("blocked", "No.")
    assert "judge" not in repr(events)
    await assert_gone(service, tmp_path, result, events)


async def test_a_guard_around_a_pause_checks_once_and_another_process_goes_on(tmp_path):
    checked = []

    def prefix(text, ctx):
        checked.append(text)
        return f"> {mask(text, ctx) or text}"

    def runner(*script):
        agent = llm("a", *script, tools=[FunctionTool(look, requires_approval=True)])
        guard = Guard(input=prefix, output=mask)
        return Runner(agent, session_service=tmp_path / "s.db", filters=[guard])

    async with runner("Hello", [f"Checking {CARD}", call("look")], SAYS) as first:
        await first.run("Hi", session_id="s")
        paused, events = await followed(first, SAYS)
        async with runner(SAYS) as second:
            result = await second.resume("s", {paused.pending[0].id: Allow()})
            assert (checked, result.text) == (["Hi", SAYS], MASKED)
            await assert_gone(second.session_service, tmp_path, result, events, paused.events)
        # The first process had cached the session before its rows were rewritten.
        await Runner(first.agent, session_service=first.session_service).run(SAYS, session_id="s")
        session = await first.session_service.get_session(session_id="s")
    assert [message.text for message in session.messages[-2:]] == [SAYS, SAYS]


async def test_code_that_used_the_message_before_a_later_guard_replaced_it_still_resumes():
    inner = llm(
        "a",
        call("look"),
        "Done",
        tools=[FunctionTool(look, requires_approval=True)],
        filters=[Guard(input=mask)],
    )

    async def flow(ctx):
        await ctx.step("measure", len, ctx.message)
        return await ctx.call(inner)

    runner = Runner(FunctionAgent(flow, sub_agents=[inner]))
    (item,) = (await runner.run(SAYS, session_id="s")).pending
    assert (await runner.resume("s", {item.id: Allow()})).text == "Done"
    assert CARD not in repr(inner.model.requests)


async def test_a_block_in_a_branch_ends_the_run(service, tmp_path):
    async def slowly(request):
        await asyncio.sleep(0.02)
        return "Late"

    other = llm("b")
    other.model = FunctionModel(slowly)
    both = ParallelAgent(name="p", sub_agents=[other, llm("a", filters=[Guard(input=block)])])
    result = await Runner(both, session_service=service).run(SAYS, session_id="s")
    assert result.status == "blocked"
    await assert_gone(service, tmp_path, result)


async def test_a_message_whose_check_failed_goes_with_its_run(service, tmp_path):
    agent, guard = llm("a", "Hello"), Guard(input=judged(lambda text, _: CARD in text or None))
    runner = Runner(agent, session_service=service, filters=[guard])
    with pytest.raises(AgentError, match="returned a bool"):
        await runner.run(SAYS, session_id="s")
    result = await runner.run("Hi", session_id="s")
    await assert_gone(service, tmp_path, result, agent.model.requests)


async def test_a_reply_whose_check_failed_is_not_shown_until_it_passes():
    verdicts = [True, None]
    runner = Runner(llm("a", SAYS), filters=[Guard(output=lambda *_: verdicts.pop(0))])
    with pytest.raises(AgentError) as failed:
        await runner.run("Go", session_id="s")
    session = await runner.session_service.get_session(session_id="s")
    assert CARD not in repr([session, failed.value.result.messages, failed.value.result.events])
    assert (await runner.resume("s")).messages[-1].text == SAYS


@pytest.mark.parametrize("ending", ["message", "cancel", "live cancel"])
@pytest.mark.parametrize("first", ["plain", "typed", "typed by a tool"])
async def test_a_draft_that_no_guard_saw_is_erased_with_its_run(first, ending, service, tmp_path):
    reached = asyncio.Event()

    async def hang(ctx):
        reached.set()
        await asyncio.Event().wait()

    chain = ChainAgent(name="c", sub_agents=[SYSTEMS[first](), FunctionAgent(hang)])
    runner = Runner(chain, session_service=service, filters=[Guard(output=mask)])
    job = await runner.submit("Go", session_id="s")
    await reached.wait()
    if ending != "live cancel":
        await job.stop()
    if ending == "message":
        await Runner(llm("next", "Hello"), session_service=service).run("Hi", session_id="s")
    else:
        await runner.cancel("s")
    await assert_gone(service, tmp_path, await runner.result("s"))


async def test_erasing_drafts_spares_a_short_text_that_a_tool_wrote():
    def agree(tool_context) -> str:
        tool_context.state["user:agreed"] = "yes"
        return "Noted"

    second = llm("b", call("agree"), call("ask_user", question="More?"), tools=[agree, ask_user])
    chain = ChainAgent(name="c", sub_agents=[llm("a", "yes", output_key="draft"), second])
    runner = Runner(chain, filters=[Guard(output=mask)])
    await runner.run("Go", session_id="s")
    await runner.cancel("s")
    assert (await runner.result("s")).state == {"draft": "", "user:agreed": "yes"}


def judged(check):
    """`check`, behind a judge that quotes the text."""
    judge = llm("judge")
    judge.model = FunctionModel(lambda request: f"I read: {request.messages[-1].text[3:]}")

    async def ask(text, ctx):
        await ctx.call(judge, text)
        return await check(text, ctx) if check is block else check(text, ctx)

    return ask


@pytest.mark.parametrize("check", [mask, block])
@pytest.mark.parametrize("owner", ["runner", "agent", "later agent"])
async def test_a_steering_message_passes_the_guard(owner, check, service, tmp_path):
    def guard(wanted):
        return [Guard(input=judged(check))] * (owner == wanted)

    async def wait() -> str:
        jobs.append(await runner.enqueue(SAYS, session_id="s", steer=True))
        return "Done"

    jobs, first = [], llm("a", call("wait"), "One", "One", tools=[wait], filters=guard("agent"))
    last = llm("b", "Two", "Two", filters=guard("later agent"))
    chain = ChainAgent(name="c", sub_agents=[first, last])
    async with Runner(chain, session_service=service, filters=guard("runner")) as runner:
        steered = await runner.run("Hi", session_id="s")
        result = await jobs[0].result()
        assert await runner.advance("s") is None
    assert result.status == ("ok" if check is mask else "blocked")
    assert result.run_id == steered.run_id
    assert check is block or MASKED in repr(last.model.requests)
    await assert_gone(service, tmp_path, result, first.model.requests, last.model.requests)


@pytest.mark.parametrize("check", [mask, block])
@pytest.mark.parametrize(
    ("answer", "read"),
    [(Answer(SAYS), MASKED), (Answer({"card": CARD}), '{"card": "****"}'), (Deny(SAYS), MASKED)],
)
async def test_the_users_answer_passes_the_guard(answer, read, check, service, tmp_path):
    script = call("ask_user", question="Card?"), call("ask_user", question="Sure?"), "Done"
    agent = llm("a", *script, tools=[ask_user])
    runner = Runner(agent, session_service=service, filters=[Guard(input=judged(check))])
    (item,) = (await runner.run("Pay", session_id="s")).pending
    result = await runner.resume("s", {item.id: answer})
    if check is mask:
        result = await runner.resume("s", {result.pending[0].id: Answer(True)})
        assert result.messages[2].text.endswith(read)
    assert result.text == ("Done" if check is mask else "No cards.")
    await assert_gone(service, tmp_path, result, agent.model.requests)


@pytest.mark.parametrize("check", [mask, block, lambda text, _: "No" if CARD in text else None])
async def test_a_clients_tools_pass_the_guard(check, service, tmp_path):
    agent = llm("a", call("show"), "Done")
    runner = Runner(agent, session_service=service, filters=[Guard(input=judged(check))])
    caller = Caller(tools=(ToolSpec("show", SAYS, {"type": "object"}),))
    result = await runner.run("Hi", session_id="s", caller=caller)
    if check is mask:
        result = await runner.resume("s", {result.pending[0].id: Answer("Shown")})
        assert [request.tools[0].description for request in agent.model.requests] == [MASKED] * 2
    assert result.status == ("ok" if check is mask else "blocked")
    await assert_gone(service, tmp_path, result, agent.model.requests)


class Edit(BaseFilter):
    def __init__(self, hook, edit):
        async def run(ctx, request, call_next):
            self.seen_before = list(self.seen)
            result = await call_next(request)
            await asyncio.sleep(0.01)
            self.seen_before = list(self.seen)
            return result.replace(text=edit(result.text))

        self.seen = []
        setattr(self, hook, run)


@pytest.mark.parametrize("hook", ["agent", "model"])
@pytest.mark.parametrize("edit", [str, lambda text: mask(text, None), lambda text: text + " Bye"])
async def test_deltas_wait_for_a_hook_and_only_its_text_stays(hook, edit):
    class Thinks(FunctionModel):
        async def generate(self, request, ctx):
            ctx.emit(ReasoningDelta(SAYS))
            return await super().generate(request, ctx)

    filter = Edit(hook, edit)
    agent = llm("a", filters=[filter])
    agent.model = Thinks(lambda _: SAYS)
    async with Runner(agent).stream("Go") as stream:
        async for event in stream:
            filter.seen.append(event)
    result = stream.result

    assert [event.kind for event in filter.seen_before] == ["agent_start", "model_start"]
    assert [message.text for message in result.messages] == ["Go", edit(SAYS)]
    assert deltas(result) == edit(SAYS)
    assert {e.text for e in result.events if e.kind in ("model_end", "agent_end")} == {edit(SAYS)}
    assert ("reasoning_delta" in [event.kind for event in result.events]) == (edit is str)


async def test_a_filter_that_only_watches_keeps_live_deltas():
    arrived = asyncio.Event()

    class Watch(BaseFilter):
        observes_only = True

        async def agent(self, ctx, request, call_next):
            result = await call_next(request)
            await asyncio.wait_for(arrived.wait(), 5)
            return result

        model = agent

    async with Runner(llm("a", "Hello"), filters=[Watch()]).stream("Go") as stream:
        async for event in stream:
            if event.kind == "text_delta":
                arrived.set()
    assert stream.result.text == "Hello"


def test_a_guard_that_could_check_nothing_is_refused():
    with pytest.raises(UsageError, match="input=, output= or both"):
        Guard()
    with pytest.raises(UsageError, match="Give it to an agent"):
        FunctionTool(look, filters=[Guard(input=mask)])


def test_a_recording_replays_through_guards_a_judge_and_an_edit(tmp_path):
    def system(judge_says, *script):
        judge = llm("judge", *judge_says)

        async def judged(text, ctx):
            return mask(text, ctx) if (await ctx.call(judge, text)).text == "UNSAFE" else None

        tool = FunctionTool(lambda euros: "Paid", name="pay", requires_approval=True)
        return llm("a", *script, tools=[tool], filters=[Guard(input=mask, output=judged)])

    file, edit = tmp_path / "recording.jsonl", Allow(arguments={"euros": 9})
    first = system(["UNSAFE"], call("pay", euros=900), SAYS)
    run_multiagent(first, input=SAYS, record=file, live_tools=True, decide=lambda _: edit)
    second = system(["UNSAFE"])
    second.model = None  # A scripted model would answer in place of the recording.
    report = run_multiagent(second, recording=file)
    assert (report.error, report.misses, report.final_output) == (None, [], MASKED)


def test_a_recording_replays_a_guarded_answer(tmp_path):
    def system(*script):
        return llm("a", *script, tools=[ask_user], filters=[Guard(input=mask)])

    file, first = tmp_path / "recording.jsonl", system(call("ask_user", question="Card?"), "Paid")
    run_multiagent(first, input="Pay", record=file, decide=lambda _: Answer(SAYS))
    second = system()
    second.model = None
    report = run_multiagent(second, recording=file)
    assert (report.error, report.misses, report.final_output) == (None, [], "Paid")


async def test_checked_steering_outlives_a_failed_request_and_is_not_checked_again(service):
    async def wait() -> str:
        await runner.enqueue(SAYS, session_id="s", steer=True)
        return "Done"

    def check(text, ctx):
        checked.append(text)
        return mask(text, ctx)

    checked, agent = [], llm("a", call("wait"), RuntimeError("down"), "Hello", tools=[wait])
    async with Runner(agent, session_service=service, filters=[Guard(input=check)]) as runner:
        with pytest.raises(AgentError):
            await runner.run("Hi", session_id="s")
        result = await runner.resume("s")
    assert [m.text for m in result.messages if m.role == "user"] == ["Hi", MASKED]
    assert checked == ["Hi", SAYS]


async def test_a_steering_message_that_a_guard_has_checked_is_not_withdrawn(service):
    async def wait() -> str:
        for text in "First", SAYS:
            jobs.append(await runner.enqueue(text, session_id="s", steer=True))
        return "Done"

    jobs, agent = [], llm("a", call("wait"), RuntimeError("down"), "Hello", tools=[wait])
    async with Runner(agent, session_service=service, filters=[Guard(input=mask)]) as runner:
        with pytest.raises(AgentError):
            await runner.run("Hi", session_id="s")
        await jobs[0].stop()
        result = await runner.resume("s")
        assert (await jobs[0].result()).text == "Hello"
    assert [m.text for m in result.messages if m.role == "user"] == ["Hi", "First", MASKED]
