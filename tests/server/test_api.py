"""Runs, streams, decisions and sessions, over real HTTP."""

import base64
import json
import socket
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from retinue.server import create_app
from tests.server.api_agents import agent, cashier, noted
from tests.server.harness import Served, events, refused, send, status
from tests.support.processes import until

PNG = b"\x89PNG\r\n\x1a\n and so on"
STREAM = {"Accept": "text/event-stream"}


@pytest.fixture
def server(tmp_path):
    with Served(create_app(agent, session_service=tmp_path / "s.db", deps="the shop")) as server:
        yield server
        (tmp_path / "gate").touch()


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def resume(server, decisions, session="s", **body):
    path = f"/api/sessions/{session}/resume"
    return server.http.post(path, json={"decisions": decisions, **body})


def test_a_message_makes_the_session_and_gets_the_result(server):
    first = send(server, "hello", state={"tier": "gold"}).json()
    second = send(server, "deps").json()

    assert (first["status"], first["text"], first["agent"]) == ("ok", "Done: hello", "desk")
    assert first["state"] == {"tier": "gold", "turns": 1}
    assert second["text"] == "the shop"
    assert server.http.get(f"/api/sessions/s/runs/{first['run_id']}").json() == first
    session = server.http.get("/api/sessions/s").json()
    assert session["runs"] == [first["run_id"], second["run_id"]]
    assert [m["text"] for m in session["messages"]] == ["hello", "Done: hello", "deps", "the shop"]


def test_a_body_needs_no_json_content_type(server):
    url = f"{server.url}/api/sessions/s/runs"
    with urllib.request.urlopen(url, b'{"message": "hi"}') as response:
        assert json.load(response)["text"] == "Done: hi"
    assert server.http.post(url, content=b'{"message": "hi"}').status_code == 200


def test_a_failed_run_is_a_result(server):
    response = send(server, "fail No stock.")
    assert (response.status_code, response.json()["status"]) == (200, "failed")
    assert "ValueError: No stock." in response.json()["error"]
    *_, end, result = events(send(server, "fail", stream=True))
    assert (end["kind"], end["status"], result["status"]) == ("run_end", "failed", "failed")
    assert send(server, "hello").json()["status"] == "ok"


def test_a_stream_has_the_runs_own_events_and_then_its_result(server):
    send(server, "earlier")
    text = "one\n\nid: 99\ndata: {}\r\u2028"
    response = send(server, text, headers=STREAM)
    *told, result = events(response)

    assert [e["kind"] for e in told] == ["run_start", "agent_start", "agent_end", "run_end"]
    ids = [line[4:] for line in response.text.split("\n") if line.startswith("id: ")]
    assert ids == ["5", "6", "7", "8"] == [str(e["seq"]) for e in told]
    assert (result["kind"], result["text"]) == ("result", f"Done: {text}")


@pytest.mark.parametrize("accept", ["application/json, text/event-stream", "*/*"])
def test_a_client_that_prefers_json_gets_it(server, accept):
    assert send(server, "hi", headers={"Accept": accept}).json()["status"] == "ok"


def test_a_run_outlives_its_connection_and_a_reconnect_misses_nothing(server, gate):
    body, seen = {"message": f"wait {gate}", "stream": True}, []
    with server.http.stream("POST", "/api/sessions/s/runs", json=body) as response:
        for event in events(response):
            if event["kind"] == "text_delta":
                break
            seen.append(event)
    again = {"Last-Event-ID": str(seen[-1]["seq"])}
    with server.http.stream("GET", "/api/sessions/s/events?after=0", headers=again) as response:
        gate.touch()
        seen += events(response)

    assert seen == list(events(server.http.get("/api/sessions/s/events")))
    assert (seen[-1]["kind"], seen[-1]["status"]) == ("run_end", "ok")
    assert list(events(server.http.get("/api/sessions/s/events?after=3"))) == seen[3:]


def test_without_waiting_the_run_is_read_later_and_its_session_is_busy(server, gate):
    accepted = send(server, f"wait {gate}", wait=False)
    assert accepted.status_code == 202
    assert server.http.get(accepted.headers["location"]).json()["status"] == "running"

    for response in [
        send(server, "hello"),
        send(server, "hello", stream=True),
        resume(server, {}),
        server.http.delete("/api/sessions/s"),
    ]:
        assert accepted.json()["run_id"] in refused(response, 409, "SessionBusy")
    gate.touch()
    until(lambda: server.http.get(accepted.headers["location"]).json()["status"] == "ok")


def test_of_many_at_once_on_a_new_session_one_runs(server, gate):
    with ThreadPoolExecutor(8) as pool:
        sent = pool.map(lambda _: send(server, f"wait {gate}", wait=False), range(8))
        assert sorted(response.status_code for response in sent) == [202] + [409] * 7


def test_the_next_message_is_taken_as_soon_as_a_run_is_seen_to_end(server):
    for _ in range(10):
        body = {"message": "hi", "stream": True}
        with server.http.stream("POST", "/api/sessions/s/runs", json=body) as response:
            next(event for event in events(response) if event["kind"] == "run_end")


def test_a_key_makes_retries_one_run(server, gate):
    key, message = {"Idempotency-Key": "k"}, f"wait {gate}"
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(send, server, message, headers=key) for _ in range(4)]
        run_id = send(server, message, headers=key, wait=False).json()["run_id"]
        gate.touch()
        results = [future.result().json() for future in waiting]
    send(server, "a later turn")
    *told, streamed = events(send(server, message, headers=key, stream=True))

    assert results == [streamed] * 4
    assert (streamed["run_id"], streamed["status"]) == (run_id, "ok")
    assert [e["seq"] for e in told] == [1, 2, 3, 4]
    assert noted(f"{gate}.log") == ["before", "after"]
    refused(send(server, "other", headers=key), 422, "KeyReused")
    refused(send(server, message, headers=key, state={"a": 1}), 422, "KeyReused")
    assert send(server, "other", "elsewhere", headers=key).status_code == 200


def test_a_question_is_in_the_inbox_and_a_retried_answer_counts_once(server, gate):
    (pending,) = send(server, f"ask {gate}").json()["pending"]
    send(server, "hello", "other")
    (paused,) = server.http.get("/api/pending").json()["sessions"]
    assert (paused["id"], paused["agent"], paused["pending"]) == ("s", "desk", [pending])
    assert send(server, "hello").json()["error"]["pending"] == [pending]
    refused(resume(server, {"nope": {"type": "allow"}}), 404, "NotFound")
    refused(resume(server, {pending["id"]: {"type": "allow"}}), 400, "UsageError")

    answer = {pending["id"]: {"type": "answer", "value": 1}}
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: resume(server, answer).json(), range(3)))

    assert [result["text"] for result in results] == ["You chose 1."] * 3
    assert noted(f"{gate}.log") == ["answered"]
    changed = {pending["id"]: {"type": "answer", "value": True}}
    assert "used already" in refused(resume(server, changed), 409, "SessionError")
    assert server.http.get("/api/pending").json()["sessions"] == []


@pytest.mark.parametrize(
    ("decision", "text"),
    [({"type": "allow"}, "Refunded 7."), ({"type": "deny", "note": "Late"}, "Late")],
)
def test_among_several_roots_a_session_keeps_its_own(decision, text):
    with Served(create_app([agent, cashier()])) as server:
        listed = server.http.get("/api/agents").json()["agents"]
        assert listed[1] == {"name": "cashier", "description": "Refunds"}
        assert "desk, cashier" in refused(send(server, "hi"), 400, "BadRequest")
        assert "'cashier'?" in refused(send(server, "hi", agent="casher"), 404, "NotFound")
        assert server.http.get("/api/sessions").json()["sessions"] == []

        (pending,) = send(server, "hi", agent="cashier").json()["pending"]
        first, *_, result = events(resume(server, {pending["id"]: decision}, stream=True))
        assert (first["kind"], first["resumed"]) == ("run_start", True)
        assert text in result["text"]
        assert send(server, "again").json()["agent"] == "cashier"


def test_cancelling_ends_the_wait_and_voids_what_is_pending(server, gate):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(send, server, f"wait {gate}")
        until(lambda: noted(f"{gate}.log"))
        assert server.http.post("/api/sessions/s/cancel").json() == {"cancelled": True}
        assert waiting.result().json()["status"] == "cancelled"
    assert server.http.post("/api/sessions/s/cancel").json() == {"cancelled": False}

    (pending,) = send(server, f"ask {gate}").json()["pending"]
    server.http.post("/api/sessions/s/cancel")
    refused(resume(server, {pending["id"]: {"type": "deny"}}), 409, "RunCancelled")


def test_fork_list_and_delete(server):
    first = send(server, "one").json()["run_id"]
    send(server, "two")
    forked = server.http.post("/api/sessions/s/fork", json={"at": first})
    assert (forked.status_code, forked.json()["runs"]) == (201, [first])
    assert server.http.get(forked.headers["location"]).json() == forked.json()
    assert send(server, "other", forked.json()["id"]).json()["state"] == {"turns": 2}
    refused(server.http.post("/api/sessions/s/fork", json={"at": "nope"}), 404, "NotFound")

    page = server.http.get("/api/sessions?limit=1").json()
    assert page["next"] == page["sessions"][0]["id"] == forked.json()["id"]
    page = server.http.get("/api/sessions", params={"limit": 1, "after": page["next"]}).json()
    assert ([row["id"] for row in page["sessions"]], page["next"]) == (["s"], None)
    assert server.http.delete("/api/sessions/s").status_code == 204
    refused(server.http.get("/api/sessions/s"), 404, "NotFound")


def test_media_is_content_and_never_a_path(server, tmp_path):
    (path := tmp_path / "private.png").write_bytes(PNG)
    for item in (
        str(path),
        {"path": str(path)},
        {"data": str(path)},
        {"data": "", "name": str(path)},
    ):
        assert send(server, "media", media=[item]).status_code == 400
    sent = {"data": base64.b64encode(PNG).decode(), "name": "cat.png"}
    assert send(server, "media", media=[sent]).json()["text"].startswith("cat.png (image/png")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "missing required field `message`"),
        (b"{'message': 'hi'}", "not JSON"),
        (b'{"message": "\xff"}', "UTF-8"),
        (b'{"message": "\\ud800"}', "not JSON"),
        (b'{"message": 7}', "$.message"),
        (b'{"message": " "}', "empty"),
        (b'{"message": "hi", "limits": {}}', "unknown field `limits`"),
        (b'{"message": "hi", "stream": true, "wait": false}', "either"),
        (b'{"message": "hi", "state": {"retinue:x": 1}}', "Retinue's own"),
        (b'{"message": "hi", "state": {"a": 1e999}}', "out of range"),
        (b'{"message": "hi", "state": {"a": %b}}' % (b"[" * 150 + b"]" * 150), "nested"),
        (b'{"message": "hi", "state": {"a": %b' % (b"[" * 400_000), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_the_reason_and_makes_no_session(body, reason):
    with Served(create_app(agent)) as server:
        response = server.http.post("/api/sessions/s/runs", content=body)
        assert response.status_code == 400
        assert reason in response.json()["error"]["message"]
        assert server.http.get("/api/sessions").json()["sessions"] == []


def test_bad_ids_queries_and_routes(server):
    send(server, "hi")
    get = server.http.get
    for path in "nope", "nope/events", "nope/runs/r", "s/runs/nope", "s/nope":
        refused(get(f"/api/sessions/{path}"), 404, "NotFound")
    for verb in "resume", "cancel", "fork":
        refused(server.http.post(f"/api/sessions/nope/{verb}"), 404, "NotFound")
    for path in "?limit=0", "?limit=x", "?after=%00", "/s/events?after=-1", "/%00", "/" + "x" * 300:
        assert get(f"/api/sessions{path}").status_code == 400
    refused(get("/api/sessions/s/events", headers={"Last-Event-ID": "x"}), 400, "BadRequest")
    wrong = server.http.put("/api/sessions/s")
    refused(wrong, 405, "MethodNotAllowed")
    assert set(wrong.headers["allow"].split(", ")) == {"GET", "HEAD", "DELETE"}


def test_past_the_limit_of_runs_it_answers_429_and_recovers(gate):
    with Served(create_app(agent, max_runs=1)) as server:
        send(server, f"wait {gate}", wait=False)
        response = send(server, "hi", "other", stream=True)
        refused(response, 429, "Overloaded")
        assert response.headers["retry-after"] == "1"
        server.http.post("/api/sessions/s/cancel")
        until(lambda: send(server, "hi", "other").status_code == 200)


def test_a_client_that_reads_nothing_holds_up_no_run_and_misses_only_deltas(server):
    body = b'{"message": "flood 500", "stream": true}'
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as slow:
        head = (
            b"POST /api/sessions/s/runs HTTP/1.0\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        )
        slow.sendall(head % len(body) + body)
        until(lambda: server.http.get("/api/sessions/s").is_success and status(server) == "ok")
        received = b"".join(iter(lambda: slow.recv(1 << 20), b""))

    assert len(received) < 25_000_000  # Of 50 MB. Nearly all of this sat in the kernel's buffers.
    for part in b"id: 1\n", b"id: 2\n", b"id: 3\n", b"id: 4\n", b"event: result\n":
        assert part in received


def test_a_quiet_stream_is_kept_alive_and_one_that_is_left_or_stalled_is_freed(gate, monkeypatch):
    monkeypatch.setattr("retinue.server.sse.PING_SECONDS", 0.05)
    app, open_requests = create_app(agent), []

    async def counting(scope, receive, send):
        open_requests.append(scope["type"])
        await app(scope, receive, send)
        open_requests.remove(scope["type"])

    with Served(counting) as server:
        body = {"message": f"wait {gate}", "stream": True}
        with server.http.stream("POST", "/api/sessions/s/runs", json=body) as response:
            assert ": ping" in response.iter_lines()
        until(lambda: "http" not in open_requests)
        assert status(server) == "running"
        gate.touch()

        monkeypatch.setattr("retinue.server.sse.STALL_SECONDS", 0.05)
        body = {"message": "flood 300", "stream": True}
        with server.http.stream("POST", "/api/sessions/stalled/runs", json=body):
            until(lambda: "http" not in open_requests)
        until(lambda: status(server, "stalled") == "ok")


def test_a_store_that_fails_is_503_and_its_path_stays_in_the_log(tmp_path, caplog):
    with Served(create_app(agent, session_service=tmp_path / "missing" / "s.db")) as server:
        assert "missing" not in refused(send(server, "hi"), 503, "StoreError")
        (tmp_path / "missing").mkdir()
        assert send(server, "hi").json()["status"] == "ok"
    assert "missing" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_store_that_fails_under_a_run_is_503_too(stream, server, gate, tmp_path, caplog):
    with ThreadPoolExecutor(1) as pool, closing(sqlite3.connect(tmp_path / "s.db")) as db:
        waiting = pool.submit(send, server, f"wait {gate}", stream=stream)
        until(lambda: noted(f"{gate}.log"))
        db.execute("CREATE TRIGGER fail BEFORE INSERT ON commits BEGIN SELECT * FROM lost; END")
        gate.touch()
        response = waiting.result()
    if stream:
        assert list(events(response))[-1]["error"]["type"] == "StoreError"
    else:
        refused(response, 503, "StoreError")
    assert "s.db" not in response.text and "s.db" in caplog.text
