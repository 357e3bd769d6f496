"""A client and a worker that stay alive: all is as with a runner."""

import asyncio
from datetime import date
from decimal import Decimal
from uuid import uuid4

import pytest

from retinue import (
    AgentError,
    Allow,
    Answer,
    Deny,
    LimitExceeded,
    Limits,
    Media,
    RunCancelled,
    RunExists,
    Runner,
    SessionBusy,
    SessionError,
    SessionPaused,
    StateError,
    UsageError,
)
from tests.temporal import agents
from tests.temporal.conftest import at_gate, names
from tests.temporal.servers import Cluster


@pytest.fixture(scope="module")
def cluster(servers, tmp_path_factory):
    postgres, temporal = servers
    folder, db = tmp_path_factory.mktemp("cluster"), postgres.database()
    with Cluster(folder, db, temporal.address, uuid4().hex) as cluster:
        cluster.worker("steps", "broken", "echo", "desk", "typed", "parcel", flags=("--slots", 1))
        yield cluster


async def test_a_stream_pause_and_resume_are_as_in_one_process(cluster, tmp_path):
    async def story(runner):
        async with runner:
            async with runner.stream(str(tmp_path), state={"tier": "gold"}) as first:
                events = [event async for event in first]
            decisions = {first.result.pending[0].id: Allow()}
            async with runner.resume_stream(first.result.session_id, decisions) as second:
                events += [event async for event in second]
        end = second.result
        assert end.events == events[-len(end.events) :]
        return first.result.status, end.output, end.state, end.usage, [e.kind for e in events]

    remote, local = await story(cluster.client(agents.desk)), await story(Runner(agents.desk))

    assert remote[:4] == local[:4]
    assert remote[1] == agents.Receipt(outcome="paid")
    assert set(remote[4]) == set(local[4]) >= {"text_delta", "pending", "tool_executed"}
    assert remote[4][-4:] == local[4][-4:]


async def test_a_request_id_is_taken_once(cluster, tmp_path):
    async with cluster.client(agents.desk) as client:
        first = await client.run(str(tmp_path))
        await client.resume(first.session_id, {first.pending[0].id: Allow()}, request_id="yes")
        second = await client.run(str(tmp_path), session_id=first.session_id)
        with pytest.raises(RunExists):
            await client.resume(first.session_id, {second.pending[0].id: Allow()}, request_id="yes")
    assert names(tmp_path) == ["paid"]


async def test_state_and_answers_keep_their_types(cluster):
    price, answer = {7: Decimal("19")}, [date(2030, 1, 2), "2030-01-02"]
    async with cluster.client(agents.typed) as client:
        paused = await client.run("Hi", state={"price": price})
        result = await client.resume(paused.session_id, {paused.pending[0].id: Answer(answer)})
    assert result.text == repr([price, answer])


def test_the_sync_methods_work(cluster, tmp_path):
    client = cluster.client(agents.desk)
    paused = client.run_sync(str(tmp_path))
    result = client.resume_sync(paused.session_id, {paused.pending[0].id: Answer("in cash")})
    asyncio.run(client.close())

    assert (result.output.outcome, names(tmp_path)) == ("in cash", [])


async def test_any_text_and_media_reach_the_worker(cluster):
    text, image = "NUL \0, a half \ud83d, " + "x" * 3_000_000, Media.from_bytes(b"GIF89a")
    async with cluster.client(agents.echo) as client:
        result = await client.run(text, session_id="名 /" * 80, user_id="zoë", media=[image])

    assert result.output == (await Runner(agents.echo).run(text)).output
    assert result.messages[0].media == (image,)


async def test_a_sessions_runs_keep_their_order(cluster, tmp_path):
    sent = [str(n) for n in range(30)]
    async with cluster.client(agents.steps) as slow, cluster.client(agents.echo) as client:
        session_id = (await slow.submit(str(tmp_path))).session_id
        for message in sent:
            await client.enqueue(message, session_id=session_id)
        (tmp_path / "open").touch()
        assert (await client.wait(session_id)).output["said"][1:] == sent


async def test_a_paused_run_holds_no_slot(cluster, tmp_path):
    async with cluster.client(agents.desk) as client:
        paused = await asyncio.gather(*[client.run(str(tmp_path)) for _ in range(3)])
        for each in paused:
            await client.resume(each.session_id, {each.pending[0].id: Allow()})

    assert names(tmp_path) == ["paid"] * 3


async def test_another_client_comes_back_by_ids(cluster, tmp_path):
    async with cluster.client(agents.steps) as client:
        job = await client.submit(str(tmp_path))
        queued = await client.enqueue(str(tmp_path), run_id="mine")
    async with cluster.client(agents.steps) as client:
        assert (await client.result(job.session_id)).status == "running"
        waits = [client.wait(each.session_id, each.run_id) for each in (job, queued)]
        waiting = asyncio.gather(*waits)
        (tmp_path / "open").touch()
        assert [(each.run_id, each.text) for each in await waiting] == [
            (job.run_id, "done"),
            ("mine", "done"),
        ]
        with pytest.raises(SessionError, match="has no run 'other'"):
            await client.wait(job.session_id, "other")


async def test_an_agents_failure_is_reported_once_as_a_runner_raises_it(cluster, tmp_path):
    async with cluster.client(agents.broken) as client:
        with pytest.raises(AgentError) as remote:
            await client.run(str(tmp_path))
        with pytest.raises(AgentError) as later:
            await client.wait(remote.value.result.session_id)
    assert names(tmp_path) == ["tried"]
    with pytest.raises(AgentError) as local:
        await Runner(agents.broken).run(str(tmp_path))

    for error in remote.value, later.value:
        assert (str(error), error.type_name) == (str(local.value), "KeyError")
        assert (error.path, error.result.status) == (("broken",), "failed")
    assert 'raise KeyError("the-error-text")' in cluster.commands[0].log


@pytest.mark.parametrize("kind", ["exit", "KeyboardInterrupt", "Abort"])
async def test_an_agent_that_exits_is_reported_and_does_not_end_the_worker(cluster, kind):
    async with cluster.client(agents.broken) as client:
        with pytest.raises(AgentError, match=kind):
            await client.run(kind)
    async with cluster.client(agents.echo) as client:
        assert (await client.run("Still there?")).status == "ok"


async def test_limits_travel_with_a_resume(cluster, tmp_path):
    async with cluster.client(agents.desk) as client:
        paused = await client.run(str(tmp_path))
        allow, session_id = {paused.pending[0].id: Allow()}, paused.session_id
        with pytest.raises(LimitExceeded, match="model_calls=1"):
            await client.resume(session_id, allow, limits=Limits(model_calls=1))
        assert (await client.resume(session_id, limits=Limits(model_calls=5))).status == "ok"

    assert names(tmp_path) == ["paid"]


async def test_a_refusal_is_raised_by_submit_and_changes_nothing(cluster, tmp_path):
    async with cluster.client(agents.desk) as client:
        paused = await client.run(str(tmp_path))
        session_id, allow = paused.session_id, {paused.pending[0].id: Allow()}
        with pytest.raises(SessionPaused) as refused:
            await client.submit("Another", session_id=session_id)
        assert refused.value.pending == paused.pending
        with pytest.raises(RunExists):
            await client.submit("Again", session_id=session_id, run_id=paused.run_id)
        with pytest.raises(SessionError, match="does not belong"):
            await client.submit_resume(session_id, allow, user_id="other")
        with pytest.raises(SessionError, match="not a pending id"):
            await client.submit_resume(session_id, {"wrong": Allow()})
        assert (await client.wait(session_id)).status == "paused"

        both = [client.resume(session_id, allow) for _ in range(2)]
        outcomes = sorted(map(str, await asyncio.gather(*both, return_exceptions=True)), key=len)

    assert "paid" in outcomes[0] and "used already" in outcomes[1]
    assert names(tmp_path) == ["paid"]


async def test_bad_input_is_refused_before_anything_is_sent(cluster):
    async with cluster.client(agents.echo, task_queue="nobody") as client:
        for call, error, text in [
            (lambda: client.run(7), UsageError, "A message is text"),
            (lambda: client.run("a", deps=object()), UsageError, r"Worker\(deps="),
            (lambda: client.run("a", sesion_id="s"), UsageError, "Did you mean 'session_id'"),
            (lambda: client.run("a", session_id=""), UsageError, "cannot be a session_id"),
            (lambda: client.enqueue("a", run_id="\n"), UsageError, "cannot be a run_id"),
            (lambda: client.run("a", state={"k": object()}), StateError, "'k'"),
            (lambda: client.resume("none"), SessionError, "There is no session"),
            (lambda: client.resume("s", [Allow()]), UsageError, "go by pending id"),
            (lambda: client.resume("s", {"a": True}), UsageError, "is no decision"),
            (lambda: client.resume("s", {"a": Answer(object())}), StateError, "cannot be stored"),
            (lambda: client.resume("s", limits=5), UsageError, "limits is 5"),
        ]:
            with pytest.raises(error, match=text):
                await call()


async def test_a_cancel_reaches_the_worker_and_withdraws_what_waits(cluster, tmp_path):
    async with cluster.client(agents.steps) as client, cluster.client(agents.steps) as other:
        job = await client.submit(str(tmp_path))
        queued = await client.enqueue(str(tmp_path), session_id=job.session_id)
        await at_gate(tmp_path)

        assert await other.cancel(job.session_id)

        with pytest.raises(RunCancelled, match="cancelled") as cancelled:
            await job.result()
        assert cancelled.value.result.status == "cancelled"
        with pytest.raises(RunCancelled, match="withdrawn"):
            await queued.result()
        assert not await other.cancel(job.session_id)
    assert names(tmp_path) == ["first", "gate"]


@pytest.mark.parametrize("how", ["leaving the stream", "cancelling the task"])
async def test_a_caller_that_leaves_interrupts_the_run(cluster, tmp_path, how):
    async with cluster.client(agents.steps) as client:
        if how == "leaving the stream":
            async with client.stream(str(tmp_path), session_id=how):
                await at_gate(tmp_path)
        else:
            running = asyncio.create_task(client.run(str(tmp_path), session_id=how))
            await at_gate(tmp_path)
            running.cancel()
            await asyncio.wait([running])
        assert (await client.result(how)).status == "interrupted"
        with pytest.raises(RunCancelled, match="interrupted"):
            await client.wait(how)

        (tmp_path / "open").touch()
        assert (await client.resume(how)).text == "done"
    assert names(tmp_path) == ["first", "gate", "gate", "last"]


async def test_a_client_is_told_if_the_workers_lack_its_agent(cluster, monkeypatch):
    from retinue.temporal import DispatchError

    monkeypatch.setattr("retinue.temporal.runner.CHECK", 0.2)
    for agent, app_name in (agents.risky, "app"), (agents.echo, "shop"):
        async with cluster.client(agent, app_name=app_name) as client:
            with pytest.raises(DispatchError, match=f"agent '{agent.name}' in app '{app_name}'"):
                await client.run("Hello")


async def test_a_run_waits_for_a_signal_and_a_time_with_no_slot(cluster):
    async with cluster.client(agents.parcel) as client:
        first, second = await client.run("600"), await client.run("0.5")
        assert (first.status, first.waits[0].name) == ("waiting", "delivered")
        with pytest.raises(SessionBusy, match="waits for"):
            await client.run("1", session_id=first.session_id)
        assert (await client.wait(second.session_id, second.run_id)).text == "late"
        await client.signal(first.session_id, "delivered", "by bike")
        assert (await client.wait(first.session_id, first.run_id)).text == "by bike"


async def test_temporal_sees_only_ids(cluster, tmp_path):
    from temporalio.client import Client

    who, folder = {"session_id": "the-session", "user_id": "the-user"}, str(tmp_path)
    async with cluster.client(agents.desk) as desk, cluster.client(agents.broken) as broken:
        paused = await desk.run(folder, state={"the-key": "the-value"}, **who)
        with pytest.raises(SessionPaused):
            await desk.run("the-refused", **who)
        decisions = {paused.pending[0].id: Deny("the-note")}
        assert "the-note" in (await desk.resume(decisions=decisions, **who)).text
        with pytest.raises(AgentError, match="the-error-text"):
            await broken.run(folder, **who)
        header = await desk.session_service.store.header("app", "the-session")

    query = f"WorkflowId = '{cluster.task_queue}-{header.uid}'"
    temporal, seen = await Client.connect(cluster.address), b""
    async with asyncio.timeout(120):  # Its listings lag.
        while seen.count(b"retinue.advance") < 3:
            seen = b""
            async for run in temporal.list_workflows(query):
                handle = temporal.get_workflow_handle(run.id, run_id=run.run_id)
                seen += run.raw_info.SerializeToString()
                seen += b"".join(
                    [e.SerializeToString() async for e in handle.fetch_history_events()]
                )
    for text in "the-", folder, "refund", "KeyError", "desk":
        assert text.encode() not in seen
