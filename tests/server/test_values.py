"""What crosses the wire: the parts of a body, typed state, warnings, codes and estimates."""

import asyncio
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

from retinue import CycleAgent, FunctionAgent, LlmAgent, ModelError
from retinue.kernel import MAX_PARTS
from retinue.server import create_app
from retinue.server.guard import MAX_SDK_PARTS, _has_more_parts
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


def test_the_sdks_get_fewer_parts_but_for_the_state_that_a_client_echoes():
    many = [{}] * (MAX_SDK_PARTS + 2)
    with Served(create_app(agent)) as server:
        for path, body in ("/agui", agui(tools=many)), ("/a2a/desk", a2a(parts=many)):
            assert "50,000 parts" in refused(server.http.post(path, json=body), 413, "TooLarge")
        *_, end = events(server.http.post("/agui", json=agui(state={"k": [0] * len(many)})))
    assert end["type"] == "RUN_FINISHED"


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


def test_typed_state_is_text_over_http_and_keeps_its_type_when_a_client_echoes_it():
    def till(ctx):
        if "price" not in ctx.state:
            ctx.state.update(price=Decimal("19"), due=date(2030, 1, 2), stock={7: 1, None: 0})
        return f"{ctx.state['price'] * 2} {ctx.state['due'].year} {ctx.state['stock'][7]}"

    shown = {"price": "19", "due": "2030-01-02", "stock": {"7": 1, "null": 0}}
    with Served(create_app(FunctionAgent(till))) as server:
        result = send(server, "hi", "t").json()
        assert result["state"] == server.http.get("/api/sessions/t").json()["state"] == shown
        for key in "", "0":
            query = {"id": "t", "run": result["run_id"], "key": key}
            writes = server.http.get("/api/studio/step", params=query).json()["writes"]
            assert {name: value for name, value, _ in writes} == shown
        *_, snapshot, end = events(server.http.post("/agui", json=agui(state=shown)))
    assert (snapshot["snapshot"], end["result"]) == (shown, "38 2030 1")


def test_a_conflict_on_a_shared_key_fails_one_of_two_runs_with_its_code():
    both = asyncio.Barrier(2)

    async def spend(ctx):
        credit = ctx.state.get("user:credit", 100)
        await both.wait()
        ctx.state["user:credit"] = credit - 1

    with Served(create_app(FunctionAgent(spend))) as server, ThreadPoolExecutor(2) as pool:
        lost, won = sorted(
            pool.map(lambda session: send(server, "hi", session).json(), "ab"),
            key=lambda result: result["status"],
        )
    assert (won["status"], lost["status"], lost["error_code"]) == ("ok", "failed", "state_conflict")
    assert "user:credit" in lost["error"]
