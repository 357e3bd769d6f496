"""Workers and servers that die, stall or are replaced."""

import asyncio
import json
import re
import signal
import urllib.request

import pytest

from retinue import AgentError, Allow, Answer, StoreError
from tests.support.processes import eventually
from tests.temporal import agents
from tests.temporal.conftest import at_gate, names, working
from tests.temporal.servers import AGENTS

pytestmark = pytest.mark.slow


async def test_a_killed_worker_is_replaced_and_no_finished_step_is_repeated(cluster, tmp_path):
    (other := tmp_path / "other").mkdir()
    first = cluster.worker("steps", "risky")
    async with cluster.client(agents.steps) as client, cluster.client(agents.risky) as risky:
        job, doubtful = await client.submit(str(tmp_path)), await risky.submit(str(other))
        await at_gate(tmp_path), await at_gate(other)
        first.kill()
        second = cluster.worker("steps", "risky")
        (tmp_path / "open").touch()

        assert (await job.result()).text == "done"
        (doubt,) = (await doubtful.result()).pending
        assert (await risky.resume(doubtful.session_id, {doubt.id: Answer(None)})).text == "done"

    done = [("first", first.pid), ("gate", first.pid), ("gate", second.pid), ("last", second.pid)]
    assert agents.marks(tmp_path) == done
    assert (doubt.kind, names(other)) == ("in_doubt", ["gate"])


async def test_a_worker_woken_after_its_timeout_writes_and_starts_nothing(cluster, tmp_path):
    first = cluster.worker("steps")
    async with cluster.client(agents.steps) as client:
        job = await client.submit(str(tmp_path))
        await at_gate(tmp_path)
        first.process.send_signal(signal.SIGSTOP)
        second = cluster.worker("steps")
        assert await at_gate(tmp_path, 2) == second.pid
        before = await client.session_service.export_session(session_id=job.session_id)

        (tmp_path / str(first.pid)).touch()  # On waking, its next step is the last effect.
        first.process.send_signal(signal.SIGCONT)
        await eventually(lambda: re.search("interrupted|put off", first.log))
        assert first.stop() == 0

        assert await client.session_service.export_session(session_id=job.session_id) == before
        (tmp_path / "open").touch()
        assert (await job.result()).text == "done"
    assert agents.marks(tmp_path)[2:] == [("gate", second.pid), ("last", second.pid)]


def serve(cluster, name):
    server = cluster.start("serve", f"{AGENTS}:{name}", "--port", 0)
    server.expect("Serving")
    url = re.search(r"http://[\d.:]+", server.log)[0]

    def ask(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read().decode()

    return server, ask


def test_an_approval_outlasts_every_worker_and_server(cluster, tmp_path):
    worker, (server, ask) = cluster.worker("desk"), serve(cluster, "desk")
    paused = json.loads(ask("/api/sessions/s/runs", {"message": str(tmp_path)}))
    worker.kill(), server.kill()

    worker, (server, ask) = cluster.worker("desk"), serve(cluster, "desk")
    assert paused["pending"][0]["id"] in ask("/api/pending")
    decisions = {paused["pending"][0]["id"]: {"type": "allow"}}
    events = ask("/api/sessions/s/resume", {"decisions": decisions, "stream": True})

    assert '"text_delta"' in events and '"run_end"' in events
    assert json.loads(ask(f"/api/sessions/s/runs/{paused['run_id']}"))["status"] == "ok"
    assert agents.marks(tmp_path) == [("paid", worker.pid)]


async def test_a_server_that_exits_leaves_its_runs_to_the_workers(cluster, tmp_path):
    worker, (server, ask) = cluster.worker("steps"), serve(cluster, "steps")
    for session_id in "kept", "cancelled":
        ask(f"/api/sessions/{session_id}/runs", {"message": str(tmp_path), "wait": False})
    await at_gate(tmp_path, 2)
    ask("/api/sessions/cancelled/cancel", {})
    server.stop()
    (tmp_path / "open").touch()

    async with cluster.client(agents.steps) as client:
        assert (await client.wait("kept")).text == "done"
        assert (await client.result("cancelled")).status == "cancelled"
    assert sorted(names(tmp_path)) == ["first", "first", "gate", "gate", "last"]
    assert {pid for _, pid in agents.marks(tmp_path)} == {worker.pid}


async def test_on_sigterm_a_worker_finishes_its_effects_and_starts_no_more(cluster, tmp_path):
    worker = cluster.worker("steps", flags=("--drain", 600))
    async with cluster.client(agents.steps) as client:
        job = await client.submit(str(tmp_path))
        await at_gate(tmp_path)
        queued = await client.enqueue(str(tmp_path), session_id=job.session_id)
        worker.process.send_signal(signal.SIGTERM)
        worker.expect("Draining")
        (tmp_path / "open").touch()

        assert worker.process.wait(120) == 0
        stopped = await client.result(job.session_id)
        assert (stopped.run_id, stopped.error_code, stopped.pending) == (job.run_id, "shutdown", [])
        assert names(tmp_path) == ["first", "gate"]
        async with working(cluster, agents.steps):
            assert (await queued.result()).text == (await job.result()).text == "done"
    assert names(tmp_path) == ["first", "gate", "last"] * 2


async def test_a_cancelled_effect_stays_in_doubt_until_it_is_settled(cluster, tmp_path):
    async with working(cluster, agents.risky), cluster.client(agents.risky) as client:
        job = await client.submit(str(tmp_path))
        await at_gate(tmp_path)
        assert await client.cancel(job.session_id)
        (doubt,) = (await client.result(job.session_id)).pending
        settled = await client.resume(job.session_id, {doubt.id: Answer(None)})
    assert (settled.status, settled.pending, names(tmp_path)) == ("cancelled", [], ["gate"])


async def test_drains_interrupt_a_run_and_never_count_against_it(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.temporal.attempt.MAX_LOST", 3)
    async with cluster.client(agents.steps) as client:
        job = await client.enqueue(str(tmp_path))
        for times in 1, 2, 3:
            async with working(cluster, agents.steps):
                await at_gate(tmp_path, times)
            assert (await client.result(job.session_id)).status == "interrupted"
        (tmp_path / "open").touch()
        async with working(cluster, agents.steps):
            assert (await job.result()).text == "done"
    assert names(tmp_path) == ["first", *["gate"] * 4, "last"]


async def test_a_run_that_kills_its_workers_is_given_up(cluster, monkeypatch):
    from retinue.temporal import DispatchError

    monkeypatch.setattr("retinue.temporal.attempt.MAX_LOST", 1)
    worker = cluster.worker("deadly")
    async with cluster.client(agents.deadly) as client, cluster.client(agents.echo) as echo:
        job = await client.enqueue("Hello")
        assert worker.process.wait(120) == -signal.SIGKILL
        harmless = type(agents.echo)(lambda ctx: "It ran", name="deadly")
        async with working(cluster, harmless, agents.echo):
            with pytest.raises(DispatchError, match="given up"):
                await job.result()
            assert (await echo.run("Next", session_id=job.session_id)).status == "ok"


@pytest.mark.parametrize("lost", ["the mark that it began", "the deletion"])
async def test_a_request_is_carried_out_once_though_its_ticket_falls_behind(
    cluster, tmp_path, monkeypatch, lost
):
    from retinue.sessions.postgres import PostgresStore

    method = "delete" if lost == "the deletion" else "append"
    real, failed = getattr(PostgresStore, method), set()

    async def fail_once(store, lease, *more):
        if lease.header.app_name == "retinue:requests" and lease.header.id not in failed:
            failed.add(lease.header.id)
            await asyncio.sleep(0.5)  # The run gets ahead.
            raise StoreError("the-error-text")
        await real(store, lease, *more)

    monkeypatch.setattr(PostgresStore, method, fail_once)
    async with (
        working(cluster, agents.desk, agents.broken),
        cluster.client(agents.desk) as client,
        cluster.client(agents.broken) as broken,
    ):
        paused = await client.run(str(tmp_path))
        result = await client.resume(paused.session_id, {paused.pending[0].id: Allow()})
        with pytest.raises(AgentError, match="KeyError"):
            await broken.run(str(tmp_path))

    assert (result.status, len(failed), names(tmp_path)) == ("ok", 3, ["paid", "tried"])


@pytest.mark.parametrize("awaited", [True, False])
async def test_the_run_of_an_ended_workflow_can_be_resumed(cluster, tmp_path, caplog, awaited):
    from temporalio.client import Client

    from retinue.temporal import DispatchError

    caplog.set_level("INFO", "retinue.worker")
    async with working(cluster, agents.steps), cluster.client(agents.steps) as client:
        job = await client.submit(str(tmp_path))
        await at_gate(tmp_path)
        header = await client.session_service.store.header("app", job.session_id)
        temporal = await Client.connect(cluster.address)
        await temporal.get_workflow_handle(f"retinue-{header.uid}").terminate()
        if awaited:
            with pytest.raises(DispatchError, match="Temporal no longer has"):
                await job.result()
        await eventually(lambda: "was interrupted" in caplog.text)

        (tmp_path / "open").touch()
        assert (await client.resume(job.session_id)).text == "done"
        assert (await client.wait(job.session_id)).text == "done"
    assert names(tmp_path) == ["first", "gate", "gate", "last"]
