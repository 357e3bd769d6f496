"""`retinue serve` on PostgreSQL."""

import pytest

from tests.postgres.server import MISSING, PASSWORD, Postgres
from tests.server import api_agents
from tests.server.api_agents import noted
from tests.server.harness import Command, events, refused, send, status
from tests.support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason=MISSING or "")]
KEY = {"Idempotency-Key": "k"}


def test_a_run_and_its_key_outlive_the_server_and_a_restart_of_the_database(tmp_path):
    gate = tmp_path / "gate"
    with (
        Postgres() as database,
        Command(api_agents.__file__, "--db", database.database(), cwd=tmp_path) as server,
    ):
        run_id = send(server, f"wait {gate}", headers=KEY, wait=False).json()["run_id"]
        until(lambda: noted(f"{gate}.log"))
        body = {"message": "ask q", "state": {"user:\0": "\0"}}
        assert server.http.post("/api/sessions/q/runs", json=body).json()["status"] == "paused"
        refused(send(server, "hi"), 409, "SessionBusy")
        server.kill()
        gate.touch()
        server.start()
        until(lambda: status(server) == "ok")

        database.restart()
        assert send(server, f"wait {gate}", headers=KEY).json()["run_id"] == run_id
        told = list(events(server.http.get("/api/sessions/s/events?after=2")))
        assert [event["seq"] for event in told] == list(range(3, 3 + len(told)))
        assert [one["id"] for one in server.http.get("/api/pending").json()["sessions"]] == ["q"]
        assert server.stop() == 0
        assert PASSWORD not in server.log
    assert noted(f"{gate}.log") == ["before", "after"]
