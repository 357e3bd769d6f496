"""Runs that go on without their caller, and following a session's events."""

import asyncio

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    BaseAgent,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    Model,
    ModelResponse,
    ParallelAgent,
    RunCancelled,
    RunExists,
    Runner,
    SessionError,
    SessionPaused,
    UsageError,
)
from retinue.testing import call
from tests.support.parts import always, fails, llm


class Speller(Model):
    def __init__(self, text, gate=None):
        self.text, self.gate = text, gate

    async def generate(self, request, ctx):
        for letter in self.text:
            ctx.emit(letter)
            await asyncio.sleep(0)
        if self.gate:
            await self.gate.wait()
        return ModelResponse(self.text)


def refund(order: int) -> str:
    return f"refunded {order}"


def desk(approval=False):
    tool = FunctionTool(refund, requires_approval=approval)
    ask = [call("policy", request="May I?"), call("refund", order=7), "Done"]
    billing = llm("billing", *ask, tools=[AgentTool(always("policy", "Yes")), tool])
    triage = llm("triage", call("transfer_to_agent", agent_name="billing"), sub_agents=[billing])
    panel = ParallelAgent("panel", sub_agents=[always("a", "A"), always("b #1", "B")])
    return ChainAgent("desk", sub_agents=[panel, triage])


async def told(service, session_id="s", user_id="user", **options):
    async with service.follow(session_id=session_id, user_id=user_id) as feed:
        return [event async for event in feed.events(**options)]


async def test_the_stored_events_are_those_that_the_run_gave(service):
    result = await Runner(desk(), session_service=service).run("Refund 7", session_id="s")
    stored = await told(service)

    def facts(events):
        fields = "kind", "path", "text", "message", "parallel", "target", "tool", "call_id", "usage"
        kept = [e for e in events if not e.kind.startswith(("run_", "model_start", "text_"))]
        return sorted(repr([getattr(event, name, None) for name in fields]) for event in kept)

    assert facts(stored) == facts(result.events)
    assert [event.seq for event in stored] == list(range(1, len(stored) + 1))
    assert (stored[0].message, stored[-1].status, stored[-1].text) == ("Refund 7", "ok", "Done")
    assert await told(service, after=5) == stored[5:]
    assert await told(service, user_id="another") == []


async def test_deltas_come_between_the_stored_events_around_them(service):
    chain = ChainAgent("chain", sub_agents=[LlmAgent(n, model=Speller(n * 3)) for n in "ab"])
    runner = Runner(chain, session_service=service)
    for _ in range(2):
        async with service.follow(session_id="s") as feed:
            job = await runner.submit("Go", session_id="s")
            events = feed.events(after=feed.last, run_id=job.run_id, until=job.result())
            seen = [event async for event in events]
        each = ["agent_start", "model_start", *["text_delta"] * 3, "model_end", "agent_end"]
        expected = ["run_start", "agent_start", *each, *each, "agent_end", "run_end"]
        assert [event.kind for event in seen] == expected
        assert "".join(e.text for e in seen if e.kind == "text_delta" and not e.seq) == "aaabbb"


async def test_a_pause_and_its_resume_open_and_close_every_agent(service):
    runner = Runner(desk(approval=True), session_service=service)
    paused = await (await runner.submit("Refund 7", session_id="s")).result()
    with pytest.raises(SessionPaused):
        await runner.submit("And 8", session_id="s")
    job = await runner.submit_resume("s", {paused.pending[0].id: Allow()})
    assert (job.run_id, (await job.result()).text) == (paused.run_id, "Done")
    events = await told(service)
    assert [e.pending for e in events if e.kind == "pending"] == paused.pending
    assert [e.status for e in events if e.kind == "run_end"] == ["paused", "ok"]
    billing = [e for e in events if e.agent == "billing" and e.kind.startswith("agent_")]
    assert [getattr(e, "status", "start") for e in billing] == ["start", "paused", "start", "ok"]


async def test_a_run_that_announces_nothing_is_followed_to_its_end(service):
    gate = asyncio.Event()
    runner = Runner(LlmAgent("slow", model=Speller("hi", gate)), session_service=service)
    async with runner.stream("Go", session_id="s") as run:
        await anext(run)
        async with service.follow(session_id="s") as feed:
            events = feed.events()
            assert (await anext(events)).kind == "run_start"
            gate.set()
            assert [event.kind async for event in events][-2:] == ["agent_end", "run_end"]


async def test_a_reader_that_is_far_behind_misses_only_passing_events(service):
    async def talk(ctx):
        for _ in range(60):
            ctx.emit("x" * 100_000)
            await ctx.step("breath", asyncio.sleep, 0, idempotent=True)
        return "Said"

    runner = Runner(FunctionAgent(talk), session_service=service)
    async with service.follow(session_id="s") as feed:
        await (await runner.submit("Go", session_id="s")).result()
        seen = [event async for event in feed.events()]
    assert 0 < sum(event.kind == "text_delta" for event in seen) < 30
    assert [event for event in seen if event.seq] == await told(service)


async def test_a_job_outlives_its_waiter_and_ends_with_its_runner(service):
    runner = Runner(LlmAgent("slow", model=Speller("", asyncio.Event())), session_service=service)
    job = await runner.submit("Go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(job.result(), 0.01)
    assert (await runner.result(job.session_id)).status == "running"
    await runner.close()
    assert (await runner.result(job.session_id)).status == "interrupted"


async def test_a_run_id_is_taken_once_and_any_run_can_be_read(service):
    runner = Runner(fails("flaky", times=1), session_service=service)
    with pytest.raises(AgentError):
        await runner.run("One", session_id="s", run_id="first")
    await runner.run("Two", session_id="s", run_id="second")
    with pytest.raises(RunExists):
        await runner.submit("Two", session_id="s", run_id="second")
    first, latest = await runner.result("s", "first"), await runner.result("s")
    assert (first.status, len(first.messages)) == ("failed", 1) and "flaky broke" in first.error
    assert (latest.run_id, latest.text, len(latest.messages)) == ("second", "flaky works", 3)
    assert (await service.get_session(session_id="s")).agent == "flaky"
    with pytest.raises(SessionError, match="has no run 'third'"):
        await runner.result("s", "third")
    with pytest.raises(UsageError, match="cannot be a run_id"):
        await runner.run("Four", run_id="")


async def test_two_sessions_with_one_run_id_share_no_idempotency_key(service):
    runner = Runner(
        FunctionAgent(lambda ctx: ctx.idempotency_key, name="key"), session_service=service
    )
    assert (await runner.run("Go", run_id="1")).text != (await runner.run("Go", run_id="1")).text


async def test_an_agent_that_exits_fails_its_job_and_not_the_process(service):
    class Quitter(BaseAgent):
        async def run(self, ctx):
            raise SystemExit(3)

    panel = ParallelAgent("panel", sub_agents=[Quitter("quitter"), always("other", "Hi")])
    with pytest.raises(AgentError, match="SystemExit: 3"):
        await (await Runner(panel, session_service=service).submit("Go")).result()


async def test_a_feed_hears_nothing_of_a_later_session_with_the_same_id(service):
    runner = Runner(LlmAgent("chat", model=Speller("secret")), session_service=service)
    await service.create_session(session_id="s")
    async with service.follow(session_id="s") as feed:
        await service.delete_session(session_id="s")
        job = await runner.submit("Go", session_id="s", user_id="another")
        assert [event async for event in feed.events(until=job.result())] == []


async def test_closing_a_runner_stops_a_submit_that_waits_for_its_session(service):
    runner = Runner(LlmAgent("slow", model=Speller("", asyncio.Event())), session_service=service)
    first = await runner.submit("One", session_id="s")
    second = asyncio.create_task(runner.submit("Two", session_id="s"))
    await asyncio.sleep(0)
    await runner.close()
    with pytest.raises(RunCancelled):
        await second
    assert (await service.get_session(session_id="s")).runs == [first.run_id]
