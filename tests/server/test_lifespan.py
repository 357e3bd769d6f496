"""Mounting, crashes, restarts and drains."""

import asyncio
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from retinue import Runner
from retinue.server import create_app
from retinue.sessions import SessionService
from tests.server import api_agents
from tests.server.api_agents import agent, cashier, noted
from tests.server.harness import Command, Served, events, refused, send, status
from tests.support.processes import until

posix = pytest.mark.skipif(sys.platform == "win32", reason="It sends signals.")
KEY = {"Idempotency-Key": "k"}


async def interrupt(db, gate):
    async with (
        Runner(agent, session_service=db) as runner,
        runner.stream(f"wait {gate}", session_id="s") as run,
    ):
        async for event in run:
            if event.kind == "text_delta":
                break


async def abandon(db, gate):
    """Leave a run behind as the loop closes, as a mounted app with no lifespan does."""
    service = SessionService(db)
    async with service.follow(session_id="s") as feed:
        job = await Runner(agent, session_service=service).submit(f"wait {gate}", session_id="s")
        async for event in feed.events(until=job.result()):
            if event.kind == "text_delta":
                return service


@pytest.mark.parametrize("wired", [True, False])
async def test_a_mounted_app_works_under_its_prefix_and_resumes_runs(wired, tmp_path):
    db, gate = tmp_path / "s.db", tmp_path / "gate"
    await (await asyncio.to_thread(asyncio.run, abandon(db, gate))).close()
    gate.touch()
    runner = Runner(agent, session_service=db)
    inner = create_app([runner, cashier()])

    @asynccontextmanager
    async def lifespan(_):
        async with inner if wired else runner:
            yield

    with Served(Starlette(routes=[Mount("/agents", inner)], lifespan=lifespan)) as server:
        server.http.base_url = f"{server.url}/agents"
        if wired:
            until(lambda: "after" in noted(f"{gate}.log"))  # With no request to start it.
        assert list(events(server.http.get("/api/sessions/s/events")))[-1]["status"] == "ok"
        assert noted(f"{gate}.log") == ["before", "after"]
        location = send(server, "hi", wait=False).headers["location"]
        assert location.startswith("/agents/api/sessions/s/runs/")
        until(lambda: server.http.get(server.url + location).json()["status"] == "ok")
        assert server.http.get("/api/openapi.json").json()["servers"] == [{"url": "/agents"}]


async def test_a_run_that_its_caller_stopped_is_resumed_only_on_request(tmp_path):
    await interrupt(tmp_path / "s.db", tmp_path / "gate")
    (tmp_path / "gate").touch()
    with Served(create_app(agent, session_service=tmp_path / "s.db")) as server:
        assert list(events(server.http.get("/api/sessions/s/events")))[-1]["seq"] == 4
        assert status(server) == "interrupted"
        assert server.http.post("/api/sessions/s/resume").json()["status"] == "ok"


async def test_a_run_of_an_agent_that_is_not_served_is_left_alone(tmp_path):
    await (await asyncio.to_thread(asyncio.run, abandon(tmp_path / "s.db", tmp_path / "g"))).close()
    with Served(create_app(cashier(), session_service=tmp_path / "s.db")) as server:
        assert list(events(server.http.get("/api/sessions/s/events")))
        assert "'desk'" in refused(server.http.post("/api/sessions/s/resume"), 404, "NotFound")
        assert status(server) == "interrupted"


def begin(server, gate, session="s"):
    """Start a run, and read its stream until it waits for `gate`."""
    path, body = f"/api/sessions/{session}/runs", {"message": f"wait {gate}", "stream": True}
    with server.http.stream("POST", path, json=body, headers=KEY) as response:
        next(event for event in events(response) if event["kind"] == "text_delta")


@posix
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT"])
def test_a_restart_resumes_runs_and_remembers_keys_and_questions(how, tmp_path):
    gate, other = tmp_path / "gate", tmp_path / "other"
    with Command(api_agents.__file__, cwd=tmp_path) as server:
        begin(server, gate)
        begin(server, other, "unwatched")
        (pending,) = send(server, "ask q", "asking").json()["pending"]
        server.process.send_signal(getattr(signal, how))
        assert server.process.wait(60) == {"SIGKILL": -9, "SIGINT": 130}[how]
        assert "Traceback" not in server.log
        gate.touch()
        other.touch()
        server.start()

        assert send(server, f"wait {gate}", headers=KEY).json()["status"] == "ok"
        until(lambda: status(server, "unwatched") == "ok")
        assert noted(f"{gate}.log") == noted(f"{other}.log") == ["before", "after"]
        refused(send(server, "another", headers=KEY), 422, "KeyReused")
        told = list(events(server.http.get("/api/sessions/s/events")))
        assert [e["status"] for e in told if e["kind"] == "run_end"] == ["interrupted", "ok"]
        decisions = {pending["id"]: {"type": "answer", "value": "red"}}
        resumed = server.http.post("/api/sessions/asking/resume", json={"decisions": decisions})
        assert resumed.json()["text"] == "You chose red."


@posix
def test_sigterm_stops_runs_before_their_next_effect_and_a_second_interrupts_the_rest(tmp_path):
    quick, slow = tmp_path / "quick", tmp_path / "slow"
    with Command(api_agents.__file__, cwd=tmp_path) as server, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(send, server, f"wait {quick}", "quick")
        until(lambda: noted(f"{quick}.log"))
        body = {"message": f"wait {slow}", "stream": True}
        with server.http.stream("POST", "/api/sessions/s/runs", json=body) as response:
            server.process.terminate()
            server.expect("Stopping")
            refused(send(server, "hi", "late"), 503, "ShuttingDown")
            quick.touch()
            assert waiting.result().json()["error_code"] == "shutdown"
            assert noted(f"{quick}.log") == ["before"]
            assert server.stop() == 0
            assert list(events(response))[-1]["status"] == "interrupted"
        assert "Traceback" not in server.log


@posix
@pytest.mark.slow
def test_a_suspended_servers_run_is_taken_over_once_its_lease_ends(tmp_path):
    gate = tmp_path / "gate"
    with Command(api_agents.__file__, cwd=tmp_path) as first:
        begin(first, gate)
        with Command(api_agents.__file__, cwd=tmp_path) as second:
            refused(send(second, "hi"), 409, "SessionBusy")
            first.process.send_signal(signal.SIGSTOP)
            gate.touch()
            until(lambda: status(second) == "ok")
    assert noted(f"{gate}.log") == ["before", "after"]


@pytest.mark.slow
def test_a_run_that_kills_its_server_is_given_up(tmp_path):
    with Command(api_agents.__file__, "--demo", "die", cwd=tmp_path) as server:
        assert server.process.wait(60) == 7
    for _ in range(5):
        with Command(api_agents.__file__, cwd=tmp_path) as server:
            assert server.process.wait(60) == 7
    with Command(api_agents.__file__, cwd=tmp_path) as server:
        server.expect("crashed on each")
        assert send(server, "hi").json()["status"] == "ok"


@posix
@pytest.mark.slow
def test_a_drain_ends_by_itself_whatever_its_clients_do_and_the_next_start_goes_on(tmp_path):
    gate, body = tmp_path / "gate", {"message": "flood 300", "stream": True}
    with Command(api_agents.__file__, cwd=tmp_path) as server:
        begin(server, gate)
        with server.http.stream("POST", "/api/sessions/unread/runs", json=body):
            assert server.stop() == 0
        assert "Runs interrupted: 1." in server.log
        assert "Traceback" not in server.log
        gate.touch()
        server.start()
        until(lambda: status(server) == "ok")
    assert noted(f"{gate}.log") == ["before", "after"]


async def test_runs_are_resumed_once_a_store_that_was_away_at_the_start_is_back(tmp_path, caplog):
    away, gate = tmp_path / "away", tmp_path / "gate"
    away.mkdir()
    await (await asyncio.to_thread(asyncio.run, abandon(away / "s.db", gate))).close()
    gate.touch()
    with Served(create_app(agent, session_service=tmp_path / "back" / "s.db")) as server:
        until(lambda: "until the store is back" in caplog.text)
        away.rename(tmp_path / "back")
        until(lambda: status(server) == "ok")
    assert caplog.text.count("until the store is back") == 1


@posix
@pytest.mark.slow
def test_a_run_that_will_not_stop_cannot_keep_the_server_from_ending(tmp_path):
    with Command(api_agents.__file__, cwd=tmp_path) as server:
        body = {"message": "linger", "stream": True}
        with server.http.stream("POST", "/api/sessions/s/runs", json=body) as response:
            next(event for event in events(response) if event["kind"] == "text_delta")
        server.process.send_signal(signal.SIGINT)
        server.expect("slow to stop")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == -signal.SIGINT
