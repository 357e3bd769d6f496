"""What crosses the wire: the parts of a body, typed state, warnings, codes and estimates."""

import json
import random
import tracemalloc

from retinue import CycleAgent, LlmAgent, ModelError
from retinue.kernel import MAX_PARTS
from retinue.server import create_app
from retinue.server.guard import _has_more_parts
from retinue.testing import ScriptedModel
from tests.server.api_agents import agent
from tests.server.harness import Served, events, refused, send
from tests.support.parts import always

A2A = {"A2A-Version": "1.0"}


def a2a(**changes):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]} | changes
    return {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}


def agui(**changes):
    messages = [{"id": "m", "role": "user", "content": "hi"}]
    return {"threadId": "t", "runId": "r", "messages": messages} | changes


def test_a_body_of_too_many_parts_is_refused_on_every_route_before_it_is_decoded():
    bodies = [
        ("/api/sessions/s/runs", {"message": "hi", "state": {"k": "WIDE"}}),
        ("/api/sessions/s/resume", {"decisions": {"id": {"type": "answer", "value": "WIDE"}}}),
        ("/api/sessions/s/fork", {"at": "WIDE"}),
        ("/a2a/desk", a2a(parts=[{"data": "WIDE"}])),
        ("/a2a/desk", a2a(metadata={"k": "WIDE"})),
        ("/agui", agui(state={"k": "WIDE"})),
        ("/agui", agui(messages="WIDE")),
    ]
    wide = f"[{'[],' * MAX_PARTS}[]]"
    with Served(create_app(agent)) as server:
        for path in "/a2a/desk", "/agui":
            server.http.post(path)  # Their imports are not to be measured.
        tracemalloc.start()
        try:
            for path, body in bodies:
                content = json.dumps(body).replace('"WIDE"', wide)
                assert "parts" in refused(server.http.post(path, content=content), 413, "TooLarge")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 56 * MAX_PARTS  # What the empty lists alone would take.
        assert server.http.get("/api/sessions").json()["sessions"] == []
        assert send(server, '[{"a",\\' * MAX_PARTS).json()["status"] == "ok"


def test_parts_are_counted_exactly_whatever_the_strings_and_the_spacing():
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('"\\,[]{}: \né', k=rng.randrange(4)))

    def value(depth):
        size, kind = rng.randrange(4), rng.randrange(5 if depth else 3)
        if kind < 3:
            return [text(), None, 1.5][kind]
        items = [value(depth - 1) for _ in range(size)]
        return items if kind == 3 else {text(): item for item in items}

    def parts(found):
        items = list(found.values()) if isinstance(found, dict) else found
        return sum(1 + parts(item) for item in items) if isinstance(items, list) else 0

    for _ in range(2000):
        made = [value(4)]
        body = json.dumps(made, indent=rng.choice([None, 1]), ensure_ascii=False).encode()
        body = body.replace(b"[]", b"[ \r\n]") if rng.random() < 0.5 else body
        assert _has_more_parts(body, parts(made) - 1) and not _has_more_parts(body, parts(made))


def test_every_protocol_lists_a_runs_warnings():
    capped = CycleAgent(
        "desk", max_iterations=1, until=lambda ctx: False, sub_agents=[always("writer", "Draft")]
    )
    with Served(create_app(capped)) as server:
        result = send(server, "hi").json()
        (warning,) = result["warnings"]
        assert server.http.get(f"/api/sessions/s/runs/{result['run_id']}").json() == result
        assert list(events(send(server, "hi", stream=True)))[-1]["warnings"] == [warning]
        task = server.http.post("/a2a/desk", json=a2a(), headers=A2A).json()["result"]["task"]
        *_, end = events(server.http.post("/agui", json=agui()))
        schemas = server.http.get("/api/openapi.json").json()["components"]["schemas"]
    assert task["metadata"] == end["metadata"] == {"warnings": [warning]}
    assert {"warnings", "error_code"} <= set(schemas["Result"]["required"])


def test_every_protocol_gives_the_code_of_an_error():
    down = LlmAgent("desk", model=ScriptedModel([ModelError("Down.", status=429)] * 3))
    with Served(create_app(down)) as server:
        assert send(server, "hi").json()["error_code"] == "model_error"
        task = server.http.post("/a2a/desk", json=a2a(), headers=A2A).json()["result"]["task"]
        *_, end = events(server.http.post("/agui", json=agui()))
        server.http.post("/api/sessions/s/cancel")
        assert server.http.post("/api/sessions/s/resume").json()["error"]["code"] == "cancelled"
    assert task["status"]["message"]["metadata"] == end["metadata"] == {"error_code": "model_error"}
