"""Any printable id fits in a path, and a path may end in a slash."""

from urllib.parse import quote

from retinue import ChainAgent
from retinue.server import create_app
from tests.server.harness import Served, send
from tests.support.parts import always


def test_a_session_id_may_hold_any_printable_character():
    ids = ["a/b", "a%2Fb", "/", "a/", "a/runs", "100%", "é ?#&+:\\", "..", "."]
    with Served(create_app(always("desk", "Hi"))) as server:
        for id in ids:
            part = quote(id, safe="").replace(".", "%2E")
            accepted = send(server, "Hello", part)
            assert accepted.json()["session_id"] == id
            assert len(server.http.get(f"/api/sessions/{part}/").json()["runs"]) == 1
        listed = server.http.get("/api/sessions").json()["sessions"]
    assert sorted(session["id"] for session in listed) == sorted(ids)


def test_every_route_takes_a_slash_and_the_only_root_is_the_default():
    clerk = always("clerk", "Hi")
    with Served(create_app([ChainAgent("desk", sub_agents=[clerk]), clerk])) as server:
        for path in "/api/agents", "/v1/models", "/v1/models/clerk", "/.well-known/agent-card.json":
            assert server.http.get(f"{path}/").json() == server.http.get(path).json()
        assert server.http.post("/api/sessions/s/runs/", json={"message": "Hi"}).is_success
        assert server.http.get("/api/sessions/s").json()["agent"] == "desk"
        body = {
            "threadId": "t",
            "runId": "r",
            "messages": [{"id": "m", "role": "user", "content": "Hi"}],
        }
        assert "RUN_FINISHED" in server.http.post("/agui/", json=body).text
