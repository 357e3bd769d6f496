"""Workers and servers that die, stall or are replaced."""

import asyncio
import json
import re
import signal
import urllib.request

import pytest

from retinue import Answer, RunCancelled
from tests.support.processes import eventually
from tests.temporal import agents
from tests.temporal.conftest import at_gate, names, working
from tests.temporal.servers import AGENTS, Cluster, Temporal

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
        await eventually(lambda: re.search("cancelled|put off", first.log))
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


async def test_drains_interrupt_a_run_and_never_count_against_it(cluster, tmp_path):
    async with cluster.client(agents.steps) as client:
        job = await client.enqueue(str(tmp_path))
        for times in range(1, 8):
            async with working(cluster, agents.steps):
                await at_gate(tmp_path, times)
            assert (await client.result(job.session_id)).status == "interrupted"
        (tmp_path / "open").touch()
        async with working(cluster, agents.steps):
            assert (await job.result()).text == "done"
    assert names(tmp_path) == ["first", *["gate"] * 8, "last"]


async def test_a_run_that_kills_its_workers_is_given_up(cluster):
    async with cluster.client(agents.deadly) as client, cluster.client(agents.echo) as echo:
        job = await client.enqueue("Hello")
        for _ in range(6):  # Each on its own queue, so that no dead activity has to time out.
            cluster.flags[-1] += "x"
            assert cluster.worker("deadly").process.wait(120) == -signal.SIGKILL
        harmless = type(agents.echo)(lambda ctx: "It ran", name="deadly")
        async with working(cluster, harmless, agents.echo):
            with pytest.raises(RunCancelled, match="crashed again and again"):
                await job.result()
            assert (await echo.run("Next", session_id=job.session_id)).status == "ok"


async def test_a_run_outlasts_its_workflow(cluster, tmp_path):
    from temporalio.client import Client

    async with working(cluster, agents.steps), cluster.client(agents.steps) as client:
        job = await client.submit(str(tmp_path))
        await at_gate(tmp_path)
        header = await client.session_service.store.header("app", job.session_id)
        temporal = await Client.connect(cluster.address)
        await temporal.get_workflow_handle(f"{cluster.task_queue}-{header.uid}").terminate()
        await asyncio.sleep(3.5)  # A heartbeat tells the worker.
        (tmp_path / "open").touch()
        assert (await job.result()).text == "done"
    assert names(tmp_path) == ["first", "gate", "last"]


async def test_a_worker_that_starts_before_temporal_and_the_database_waits(tmp_path, servers):
    with Temporal() as temporal:
        temporal.kill()
        with Cluster(tmp_path, str(tmp_path / "later" / "s.db"), temporal.address) as cluster:
            worker = cluster.start("worker", f"{AGENTS}:echo")
            worker.expect("Temporal at")
            temporal.start()
            worker.expect("s.db")
            (tmp_path / "later").mkdir()
            async with cluster.client(agents.echo) as client:
                assert (await client.run("Hello")).status == "ok"
                temporal.kill()
                job = await client.enqueue("With no Temporal")
                assert (await job.result()).status == "ok"
