"""Who may ask, from where, and how much."""

import asyncio
import re
import socket

import httpx
import pytest

from retinue import FunctionAgent, Runner, UsageError
from retinue.server import User, create_app
from tests.server.api_agents import agent, cashier
from tests.server.harness import Served, events, refused, send

TOKEN = "a-long-secret-4f1c"


def test_a_foreign_host_or_origin_is_refused_on_every_route():
    with Served(create_app(agent)) as server:
        for path in "/", "/api/agents", "/.well-known/agent-card.json", "/nope":
            for host in "other.example", "localhost.other.example", "a@localhost", "localhost/x":
                refused(server.http.get(path, headers={"Host": host}), 403, "Forbidden")
        for origin in "http://other.example", "null", "http://127.0.0.1:1", f"{server.url}.example":
            refused(send(server, "hi", headers={"Origin": origin}), 403, "Forbidden")
        assert server.http.get("/api/sessions").json()["sessions"] == []

        assert send(server, "hi", headers={"Origin": server.url}).status_code == 200
        for host in "localhost:9", "[::1]:9", "LOCALHOST":
            assert send(server, "hi", headers={"Host": host}).status_code == 200


def test_hosts_and_origins_can_be_allowed():
    page = "http://localhost:3000"
    app = create_app(agent, token=TOKEN, allow_hosts=["desk.example"], allow_origins=[page])
    with Served(app) as server:
        asking = {"Origin": page, "Access-Control-Request-Method": "POST"}
        assert server.http.options("/api/sessions/s/runs", headers=asking).status_code == 200
        server.http.headers.update({"Authorization": f"Bearer {TOKEN}", "Host": "desk.example"})
        allowed = send(server, "hi", headers={"Origin": page})
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, page)
        assert send(server, "hi", headers={"Origin": "https://desk.example"}).status_code == 200
        assert send(server, "hi", headers={"Host": "other.example"}).status_code == 403


@pytest.mark.parametrize(("token", "code"), [(None, 403), (TOKEN, 200)])
async def test_with_no_token_it_answers_on_loopback_alone_whatever_the_host_says(token, code):
    async with create_app(agent, token=token) as app:

        async def as_if_bound_elsewhere(scope, receive, send):
            await app({**scope, "server": ("192.0.2.1", 80)}, receive, send)

        async with httpx.AsyncClient(transport=httpx.ASGITransport(as_if_bound_elsewhere)) as http:
            headers = {"Authorization": f"Bearer {TOKEN}"}
            response = await http.get("http://localhost/api/agents", headers=headers)
    assert response.status_code == code


def test_a_token_guards_all_but_the_page_and_the_card(monkeypatch):
    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)
    app = create_app(agent)
    with Served(app) as server:
        opened = set()
        for route in app._routes:
            path = route.path.replace("{", "").replace("}", "").replace(":path", "") or "/"
            assert server.http.post(path).status_code == 401
            if server.http.get(path).status_code != 401:
                opened.add(path)
        assert all(re.fullmatch(r"/|/studio/[\w-]+\.\w+|.*/\.well-known/.*", p) for p in opened)

        for wrong in b"Bearer wrong", b"Basic " + TOKEN.encode(), TOKEN.encode(), b"Bearer \xe9":
            response = send(server, "hi", headers={"Authorization": wrong})
            assert TOKEN not in refused(response, 401, "Unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"
        assert send(server, "hi", headers={"Authorization": f"bearer {TOKEN}"}).status_code == 200


def test_one_user_can_neither_see_nor_decide_anothers_sessions():
    async def authenticate(request):
        return (name := request.headers.get("x-user")) and User(name, approves="own")

    with Served(create_app(cashier(), authenticate=authenticate)) as server:
        refused(send(server, "hi"), 401, "Unauthorized")
        http, key = server.http, {"Idempotency-Key": "k"}
        http.headers["X-User"] = "first"
        paused = send(server, "hi", headers=key).json()
        allow = {"decisions": {paused["pending"][0]["id"]: {"type": "allow"}}}

        http.headers["X-User"] = "second"
        for response in [
            http.get("/api/sessions/s"),
            http.get("/api/sessions/s/events"),
            http.get(f"/api/sessions/s/runs/{paused['run_id']}"),
            http.post("/api/sessions/s/resume", json=allow),
            http.post("/api/sessions/s/resume", json={**allow, "stream": True}),
            http.post("/api/sessions/s/cancel"),
            http.post("/api/sessions/s/fork"),
            http.delete("/api/sessions/s"),
            send(server, "hi", headers=key),
            send(server, "hi", stream=True),
        ]:
            assert "first" not in refused(response, 404, "NotFound")
        assert http.get("/api/sessions").json()["sessions"] == []
        assert http.get("/api/pending").json()["sessions"] == []
        refused(send(server, "hi", "mine", state={"app:policy": "lax"}), 403, "Forbidden")

        http.headers["X-User"] = "first"
        assert http.post("/api/sessions/s/resume", json=allow).json()["text"] == "Refunded 7."


@pytest.mark.parametrize(
    "authenticate",
    [
        lambda _: {}["s3cret"],
        lambda _: {"key": "s3cret"},
        lambda _: User("ann", approves="s3cret"),
        lambda _: User("ann", inspects="false"),
        lambda _: User("ann", approves=asyncio.sleep),
    ],
)
def test_a_broken_authenticate_lets_nobody_in_and_tells_only_the_log(authenticate, caplog):
    with Served(create_app(agent, authenticate=authenticate)) as server:
        message = refused(send(server, "hi"), 500, "ServerError")
    assert "s3cret" not in message
    assert f"The request {message.split()[-1]} failed" in caplog.text


def test_every_answer_forbids_inline_code_and_framing():
    with Served(create_app(agent)) as server:
        streamed = send(server, "<script>", stream=True)
        assert list(events(streamed))
        foreign = server.http.get("/", headers={"Host": "other.example"})
        for response in streamed, foreign, server.http.get("/"), server.http.get("/<b>"):
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
            assert response.headers["x-content-type-options"] == "nosniff"


def test_an_oversized_body_is_refused_however_it_is_sent():
    with Served(create_app(agent)) as server:
        url = f"{server.url}/api/sessions/s/runs"
        assert "16 MiB" in refused(
            server.http.post(url, content=b" " * (17 << 20)), 413, "TooLarge"
        )
        chunks = (b" " * (1 << 20) for _ in range(17))
        refused(server.http.post(url, content=chunks), 413, "TooLarge")
        refused(send(server, "x" * (5 << 20)), 413, "TooLarge")
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as raw:
            raw.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n")
            assert raw.recv(12) == b"HTTP/1.1 413"
        assert send(server, "hi").status_code == 200


@pytest.mark.parametrize(
    ("agents", "options", "reason"),
    [
        ([], {}, "no agent"),
        ("desk.py", {}, "'desk.py' is neither"),
        ([cashier(), cashier()], {}, "Two roots are named 'cashier'"),
        ([Runner(agent), Runner(cashier())], {}, "other sessions"),
        (Runner(agent), {"model": "local"}, "keeps its own"),
        (agent, {"token": ""}, "cannot be sent"),
        (agent, {"token": "t", "authenticate": print}, "both"),
        (agent, {"allow_origins": ["*"]}, "no origin"),
        (agent, {"allow_hosts": ["localhost", "a.example"]}, "RETINUE_TOKEN"),
        (agent, {"allow_hosts": "*"}, "RETINUE_TOKEN"),
        (agent, {"client_tools": [print]}, "list of names"),
        (agent, {"deps": 1, "deps_factory": print}, "both"),
        (agent, {"allow_hosts": ["https://a.example"]}, "no host"),
        (agent, {"max_runs": 0}, "max_runs is 0"),
    ],
)
def test_an_app_that_cannot_work_is_refused(agents, options, reason):
    with pytest.raises(UsageError, match=reason):
        create_app(agents, **options)


def half_a_request(server):
    raw = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    raw.sendall(b"POST /agui HTTP/1.1\r\nHost: localhost\r\nContent-Length: 50\r\n\r\n{")
    return raw


def test_a_body_that_never_arrives_is_408_and_ends_its_connection(monkeypatch):
    monkeypatch.setattr("retinue.server.guard.BODY_SECONDS", 0.05)
    with Served(create_app(agent)) as server, half_a_request(server) as raw:
        answer = b"".join(iter(lambda: raw.recv(4096), b""))
    assert answer.startswith(b"HTTP/1.1 408") and b"TooSlow" in answer
    assert b"connection: close" in answer.lower()


@pytest.mark.parametrize("header", ["X-Forwarded-For", "X-Real-IP"])
def test_a_proxy_brings_no_other_machine_to_a_server_without_a_token(header):
    agent = FunctionAgent(lambda ctx: "Hi", name="a")
    with Served(create_app(agent)) as server:
        for local in "::1", "127.0.0.1:5000, [::1]:5000":
            assert server.http.get("/api/agents", headers={header: local}).is_success
        for other in "::1, 192.0.2.7", "192.0.2.7:5000", "[2001:db8::7]:5000", "unknown":
            refused(server.http.get("/api/agents", headers={header: other}), 403, "Forbidden")
    with Served(create_app(agent, token="sesame")) as server:
        headers = {header: "192.0.2.7", "Authorization": "Bearer sesame"}
        assert server.http.get("/api/agents", headers=headers).is_success
