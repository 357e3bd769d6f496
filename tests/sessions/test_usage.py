"""The totals of what model requests used."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from retinue import Allow, ChainAgent, LlmAgent, Runner, UsageError
from retinue.kernel import Model, ModelResponse, Usage
from retinue.sessions import UsageTotal
from retinue.sessions.sqlite import tables
from tests.sessions.agents import desk


class Metered(Model):
    def __init__(self, name, **usage):
        self.name, self.usage = name, Usage(requests=1, **usage)

    async def generate(self, request, ctx):
        return ModelResponse(text="Done", usage=self.usage)


def team(service, **options):
    big = Metered("big", input_tokens=100, output_tokens=10, cached_tokens=40, cost=0.25)
    free = Metered("free", input_tokens=7, output_tokens=3, estimated=True)
    agents = [LlmAgent(name, model=big) for name in "ab"] + [LlmAgent("c", model=free)]
    return Runner(ChainAgent("team", sub_agents=agents), session_service=service, **options)


async def requests(service, **options):
    return sum(total.requests for total in await service.usage(**options))


async def test_totals_by_any_groups(service, monkeypatch):
    monkeypatch.setattr(tables, "USAGE_PAGE", 2)
    for user in "bob", "ann", "ann":
        await team(service).run("Go", user_id=user)
    await team(service, app_name="other").run("Go")
    monkeypatch.setattr(type(service.store), "rows", None)  # No journal is read.

    assert [(t.user, t.agent, t.model, t.requests) for t in await service.usage()] == [
        (user, agent, model, count)
        for user, count in [("ann", 2), ("bob", 1)]
        for agent, model in [("a", "big"), ("b", "big"), ("c", "free")]
    ]
    big, free = await service.usage(by="model")
    assert big == UsageTotal(None, None, "big", 6, 600, 60, 240, known_cost=1.5)
    assert (big.cost, free.cost, free.unpriced, free.estimated) == (1.5, None, 3, 3)
    (bobs,) = await service.usage(by=(), user_id="bob")
    assert (bobs.requests, bobs.input_tokens, bobs.cost, bobs.known_cost) == (3, 207, None, 0.5)


async def test_since_takes_a_time_or_an_age(service):
    await team(service).run("Go", session_id="s")
    now = time.time() + 1e-5
    await team(service).run("Go", session_id="s")
    for since in now, datetime.fromtimestamp(now, UTC), datetime.fromtimestamp(now):
        assert await requests(service, since=since) == 3
    assert await requests(service, since=timedelta(days=1)) == 6
    assert await service.usage(since=timedelta(0)) == []


async def test_a_request_counts_once_whatever_becomes_of_its_session(service):
    runner = Runner(desk(lambda amount: None), session_service=service)
    paused = await runner.run("Refund", session_id="s")
    assert await requests(service) == 1
    await runner.resume("s", {paused.pending[0].id: Allow()})
    await service.fork_session(session_id="s")
    await service.import_session(await service.export_session(session_id="s"), session_id="t")
    await service.delete_session(session_id="s")
    assert await requests(service, user_id="user") == 2
    await service.delete_user("user")
    assert [(total.user, total.requests) for total in await service.usage()] == [("", 2)]


@pytest.mark.parametrize("usage", [{"cost": float("nan")}, {"input_tokens": 2**63}])
async def test_numbers_that_no_database_holds_count_as_unknown(service, usage):
    await Runner(LlmAgent("a", model=Metered("m", **usage)), session_service=service).run("Go")
    assert await service.usage() == [UsageTotal("user", "a", "m", 1, unpriced=1, estimated=1)]


@pytest.mark.parametrize(
    "wrong", [{"by": ["session"]}, {"by": 3}, {"since": "today"}, {"since": timedelta(-1)}]
)
async def test_a_wrong_argument_is_refused(service, wrong):
    with pytest.raises(UsageError, match=f"{next(iter(wrong))} is "):
        await service.usage(**wrong)
