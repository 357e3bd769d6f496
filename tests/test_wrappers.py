"""Fallbacks, throttles and cost."""

import asyncio
import threading

import pytest

from retinue import (
    AgentError,
    ChainAgent,
    ContextOverflow,
    Fallback,
    LimitExceeded,
    Limits,
    LlmAgent,
    ModelError,
    ModelResponse,
    ParallelAgent,
    Priced,
    ReplyCutOff,
    Runner,
    Throttled,
    Usage,
    UsageError,
)
from retinue.models import prices, wrappers
from retinue.testing import FunctionModel, ScriptedModel
from tests.support.parts import fails, of_kind, run
from tests.support.provider import Provider, Raw, Say, delta


async def test_a_fallback_drops_the_partial_text_and_names_who_answered():
    with Provider([Raw(delta(content="Half"), then="drop")]) as down, Provider(["Whole"]) as up:
        result = await run(LlmAgent("a", model=Fallback(down.model("x", retries=0), up.model("y"))))

    kinds = [(e.kind, getattr(e, "text", "")) for e in result.events[2:5]]
    assert kinds == [("text_delta", "Half"), ("model_retry", ""), ("text_delta", "Whole")]
    assert (result.text, list(result.usage_by_model)) == ("Whole", ["x", "y"])


async def test_when_every_model_fails_each_reason_is_given():
    models = ScriptedModel([ContextOverflow("Too long")]), ScriptedModel([ModelError("Busy")])
    with pytest.raises(AgentError, match=r"(?s)ContextOverflow.*- Too long\n- Busy"):
        await run(LlmAgent("a", model=Fallback(*models)))


async def test_a_missing_key_is_not_passed_over():
    with pytest.raises(AgentError, match="no API key"):
        await run(LlmAgent("a", model=Fallback("openai:gpt-5", ScriptedModel(["Hi"]))))


def panel(model, size):
    return ParallelAgent("p", sub_agents=[LlmAgent(f"a{n}", model=model) for n in range(size)])


async def test_agents_loops_and_threads_share_a_limit_on_concurrency():
    running, peaks, lock = set(), [], threading.Lock()

    async def answer(request):
        with lock:
            running.add(token := object())
            peaks.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(token)
        return "Hi"

    runner = Runner(panel(Throttled(FunctionModel(answer), max_concurrency=2), 6))
    await asyncio.gather(runner.run("Go"), asyncio.to_thread(runner.run_sync, "Go"))
    assert (len(peaks), max(peaks)) == (12, 2)


async def test_a_cancelled_or_failed_request_gives_its_place_back():
    entered, answers = asyncio.Event(), iter([None, OSError("down"), "Hi"])

    async def answer(request):
        entered.set()
        return next(answers) or await asyncio.Event().wait()

    model = Throttled(FunctionModel(answer), max_concurrency=1)
    async with Runner(panel(model, 3)).stream("Go"):
        await entered.wait()
    with pytest.raises(AgentError, match="down"):
        await run(LlmAgent("a", model=model))
    assert (await run(LlmAgent("a", model=model))).text == "Hi"


async def test_requests_past_the_rate_wait_for_the_next_minute(monkeypatch):
    now = [0]
    monkeypatch.setattr(wrappers, "monotonic", lambda: now[0])
    inner = FunctionModel(lambda request: "Hi")
    model = Throttled(inner, requests_per_minute=2)

    async with Runner(panel(model, 3)).stream("Go") as stream:
        ended = 0
        async for event in stream:
            if (ended := ended + (event.kind == "agent_end")) == 2:
                break
        await asyncio.sleep(0.05)
    assert len(inner.requests) == 2

    now[0] = 121
    await run(panel(model, 2))
    assert len(inner.requests) == 4


MILLION = Say("Hi", input_tokens=1_000_000, output_tokens=100_000)


async def test_cost_is_given_by_run_agent_and_model_and_survives_a_resume(monkeypatch):
    with Provider(lambda body: MILLION) as provider:
        big, small = provider.model("gpt-4o"), provider.model("gpt-4o-mini")
        agents = [LlmAgent("a", model=big), LlmAgent("b", model=small), LlmAgent("c", model=big)]
        runner = Runner(ChainAgent("all", sub_agents=[*agents, fails("last", times=1)]))
        with pytest.raises(AgentError):
            await runner.run("Go", session_id="s")
    monkeypatch.setattr(prices, "price", None)  # A resume prices nothing again.
    result = await runner.resume("s")

    by_agent = {name: usage.cost for name, usage in result.usage_by_agent.items()}
    by_model = {name: usage.cost for name, usage in result.usage_by_model.items()}
    assert by_agent == pytest.approx({"a": 3.5, "b": 0.21, "c": 3.5})
    assert by_model == pytest.approx({"gpt-4o": 7, "gpt-4o-mini": 0.21})
    assert result.usage.cost == pytest.approx(7.21)


async def test_an_unpriced_model_is_unknown_and_not_free():
    with Provider() as provider:
        known, unknown = (LlmAgent(n, model=provider.model(n)) for n in ("gpt-4o", "homemade"))
        result = await run(ChainAgent("c", sub_agents=[unknown, known]))
    assert result.usage.cost is result.usage_by_agent["homemade"].cost is None
    assert result.usage_by_agent["gpt-4o"].cost > 0


@pytest.mark.parametrize(("name", "installed"), [("homemade", True), ("gpt-4o", False)])
async def test_a_cost_limit_on_it_is_an_error_before_anything_is_spent(
    name, installed, monkeypatch
):
    monkeypatch.setattr(prices, "_installed", lambda: installed)
    with Provider() as provider, pytest.raises(UsageError, match=r"price of .*\[cost\]"):
        await run(LlmAgent("a", model=Throttled(provider.model(name))), limits=Limits(cost=1))
    assert provider.requests == []


async def test_a_cost_limit_on_a_model_that_reports_no_cost_is_an_error_too():
    with pytest.raises(UsageError, match="price of 'scripted' is unknown"):
        await run(LlmAgent("a", model=ScriptedModel(["Hi"])), limits=Limits(cost=1))


async def test_your_own_prices_count_against_the_limit():
    response = ModelResponse("Hi", usage=Usage(1, 1_000_000, 500_000, cached_tokens=400_000))
    model = Priced(FunctionModel(lambda request: response), input=1, cached=0.5, output=4)
    chain = ChainAgent("all", sub_agents=[LlmAgent(name, model=model) for name in "abc"])

    with pytest.raises(LimitExceeded, match="cost=5") as caught:
        await run(chain, limits=Limits(cost=5))
    assert [e.usage.cost for e in of_kind(caught.value.result, "model_end")] == [2.8, 2.8]


ABORTED = Say("Half", finish="repetition", input_tokens=1_000_000, output_tokens=0)


@pytest.mark.parametrize(
    ("wrap", "cost"),
    [
        (lambda model: model, 2.5),
        (lambda model: Priced(model, input=7, output=1), 7),
        (lambda model: Fallback(Priced(model, input=7, output=1), model), 9.5),
    ],
)
async def test_a_reply_that_was_cut_off_is_paid_for(wrap, cost):
    with Provider(lambda body: ABORTED) as provider, pytest.raises(ReplyCutOff) as caught:
        await run(LlmAgent("a", model=wrap(provider.model("gpt-4o"))))
    assert caught.value.result.usage.cost == pytest.approx(cost)


async def test_a_fallback_counts_what_the_failed_model_used():
    with Provider([ABORTED, MILLION]) as provider:
        model = provider.model("gpt-4o")
        usage = (await run(LlmAgent("a", model=Fallback(model, model)))).usage
    assert (usage.requests, usage.input_tokens, usage.cost) == (1, 2_000_000, pytest.approx(6))


@pytest.mark.parametrize("last", [MILLION, ABORTED])
@pytest.mark.parametrize("rates", [(1, 2, 3), None])
async def test_each_model_of_a_fallback_is_charged_for_its_own_tokens(last, rates, tmp_path):
    with Provider([ABORTED, ABORTED, last]) as provider:
        models = [provider.model(name) for name in "xyz"]
        if rates:
            models = [Priced(m, input=r, output=0) for m, r in zip(models, rates, strict=True)]
        model = Fallback(Fallback(*models[:2]), models[2])
        agent = LlmAgent("a", model=model if rates else Priced(model, input=5, output=0))
        async with Runner(agent, session_service=str(tmp_path / "s.db")) as runner:
            try:
                result = await runner.run("Hi", session_id="s")
            except ReplyCutOff as error:
                result = error.result
            stored = await runner.session_service.usage(by=("model",))
            reread = await runner.result(session_id="s") if last is MILLION else result
    costs = dict(zip("xyz", rates or (5, 5, 5), strict=True))
    assert {name: usage.cost for name, usage in result.usage_by_model.items()} == costs
    assert reread.usage_by_model == result.usage_by_model
    assert {total.model: total.cost for total in stored} == costs
    assert (result.usage.requests, result.usage.cost) == (1, sum(costs.values()))


@pytest.mark.parametrize("own_prices", [False, True])
async def test_an_estimate_is_priced(own_prices):
    with Provider([Raw(delta("stop", content="word " * 800))]) as provider:
        model = provider.model("gpt-4o")
        model = Priced(model, input=0, output=10) if own_prices else model
        usage = (await run(LlmAgent("a", model=model))).usage
    assert (usage.estimated, usage.cost) == (True, pytest.approx(0.01, rel=0.01))
