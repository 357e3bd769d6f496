"""A pool behind the server, and on the command line."""

import asyncio
import json
import threading

import pytest

from retinue import FunctionTool, LlmAgent, UsageError
from retinue.analysis import Diagram, check
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.server import User, create_app
from retinue.testing import FunctionModel, call
from tests.server.harness import Command, Served, events, send
from tests.support.in_process import retinue
from tests.support.processes import until

PAY = FunctionTool(lambda: "SECRET receipt", name="pay", requires_approval=True)
TEMPLATE = AgentTemplate(id="member", system_prompt="{line}", when_to_use="Talks", tools=[PAY])
FILE = """
import asyncio
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.testing import FunctionModel

templates = [
    AgentTemplate(id="lead", system_prompt="On {topic}.", tools=["task_run", "send_message"]),
    AgentTemplate(id="reader", when_to_use="Reads"),
]
pool = AgentPool(templates, model=FunctionModel(lambda request: request.instruction))

async def fill():
    await pool.create("lead-1", template_id="lead", metadata={"topic": "tea"})
    Room(pool, id="desk").join("Lead", "lead-1")

asyncio.run(fill())
"""


def speak(request):
    return call("pay") if request.messages[-1].text.endswith("pay") else request.instruction


def new_pool(db):
    return AgentPool([TEMPLATE], session_service=db, model=FunctionModel(speak))


async def fill(pool, user_id="user"):
    room = Room(pool, id="debate", user_id=user_id)
    for name, line in ("Ann", "@Bob yes"), ("Bob", "@Ann no"):
        await pool.create(
            name.lower(), template_id="member", metadata={"line": line}, user_id=user_id
        )
        room.join(name, name.lower())


@pytest.fixture
async def db(tmp_path):
    async with new_pool(tmp_path / "pool.db") as pool:
        await fill(pool)
    return tmp_path / "pool.db"


def say(server, text, **body):
    return server.http.post("/api/rooms/debate/messages", json={"text": text, **body})


def test_stored_agents_go_by_their_ids(db):
    with Served(create_app([new_pool(db), LlmAgent(name="plain")])) as server:
        listed = server.http.get("/api/agents").json()["agents"]
        assert [(a["name"], a.get("template")) for a in listed] == [
            ("plain", None),
            ("ann", "member"),
            ("bob", "member"),
        ]
        assert send(server, "Hi", "ann").json()["text"] == "@Bob yes"
        assert send(server, "Hi", "bob", agent="bob", queue=True).json()["text"] == "@Ann no"
        for session, agent in (
            ("other", "ann"),
            ("bob", "ann"),
            ("bob", "plain"),
            ("room:debate", "plain"),
        ):
            assert send(server, "Hi", session, agent=agent).status_code == 400
        assert server.http.get("/api/sessions/other").status_code == 404

        assert server.http.get("/a2a/ann/.well-known/agent-card.json").json()["name"] == "ann"
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "By A2A"}]}
        request = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "SendMessage",
            "params": {"message": message},
        }
        task = server.http.post("/a2a/ann", json=request, headers={"A2A-Version": "1.0"}).json()
        assert task["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
        messages = server.http.get("/api/sessions/ann").json()["messages"]
        assert [m["text"] for m in messages] == ["Hi", "@Bob yes", "By A2A", "@Bob yes"]


def test_a_room_is_listed_read_followed_and_spoken_in(db):
    with Served(create_app(new_pool(db))) as server:
        replies = say(server, "@Ann go, @Zoe", sender="Chair", relay=1).json()
        assert (replies["replies"]["Bob"]["text"], replies["unknown"]) == ("@Ann no", ["Zoe"])
        assert say(server, "@Bob again", relay=2, wait=False).status_code == 202
        with server.http.stream("GET", "/api/rooms/debate/events?after=2") as stream:
            assert [line["sender"] for line in events(stream)] == [
                "Bob",
                "user",
                "Bob",
                "Ann",
                "Bob",
            ]

        (room,) = server.http.get("/api/rooms").json()["rooms"]
        assert (room["id"], room["lines"]) == ("debate", 7)
        assert room["members"][0] == {"name": "Ann", "agent_id": "ann"}
        first = server.http.get("/api/rooms/debate").json()["transcript"][0]
        assert first == {"kind": "line", "sender": "Chair", "text": "@Ann go, @Zoe", "to": ["Ann"]}
        refused = [say(server, "@Nobody"), say(server, " "), say(server, "Hi", relay=-1)]
        refused += [say(server, "Hi", sender="a] [from:b"), say(server, "Hi", to=["Zoe"])]
        assert {response.status_code for response in refused} == {400}
        assert server.http.get("/api/rooms/other").status_code == 404


def test_a_relay_goes_on_after_an_approval_on_another_server(db):
    with Served(create_app(new_pool(db))) as server:
        (item,) = say(server, "@Ann pay", relay=1).json()["replies"]["Ann"]["pending"]
    with Served(create_app(new_pool(db))) as server:
        decisions = {item["id"]: {"type": "allow"}}
        resumed = server.http.post("/api/sessions/ann/resume", json={"decisions": decisions})
        assert resumed.json()["status"] == "ok"
        until(lambda: server.http.get("/api/rooms").json()["rooms"][0]["lines"] == 3)


async def test_a_user_has_only_their_own_agents_and_rooms():
    def authenticate(request):
        return User(request.headers["user"])

    def ask(server):
        def as_user(user, method, path, **body):
            return server.http.request(method, path, json=body or None, headers={"user": user})

        assert as_user("eve", "GET", "/api/agents").json() == {"agents": []}
        assert as_user("eve", "GET", "/api/rooms").json()["rooms"] == []
        for method, path, body in [
            ("GET", "/api/rooms/debate", {}),
            ("GET", "/api/rooms/debate/events", {}),
            ("POST", "/api/rooms/debate/messages", {"text": "Hi"}),
            ("POST", "/api/sessions/ann/runs", {"message": "Hi"}),
            ("POST", "/api/sessions/mine/runs", {"message": "Hi", "agent": "ann"}),
            ("GET", "/a2a/ann/.well-known/agent-card.json", {}),
        ]:
            assert as_user("eve", method, path, **body).status_code == 404, path
        assert as_user("maria", "POST", "/api/sessions/ann/fork", at=None).status_code == 403
        path = "/api/rooms/debate/messages"
        assert as_user("maria", "POST", path, text="Hi", sender="Ann").status_code == 403
        reply = as_user("maria", "POST", path, text="@Ann pay").json()["replies"]["Ann"]
        assert reply["status"] == "paused"
        assert "pay" not in json.dumps(reply) and "@Bob yes" not in json.dumps(reply)

    async with new_pool(None) as pool:
        await fill(pool, "maria")
        with Served(create_app(pool, authenticate=authenticate)) as server:
            await asyncio.to_thread(ask, server)
        assert (await pool.get("bob").send("Still there?")).text == "@Ann no"


def test_what_cannot_be_served_is_refused(tmp_path):
    files = AgentPool([AgentTemplate(id="t", tools=["fs_read"])], workspace=tmp_path)
    for roots, options, told in [
        ([new_pool(None), new_pool(None)], {}, "one pool"),
        (new_pool(None), {"app_name": "other"}, "other sessions"),
        (new_pool(None), {"model": "local"}, "keeps its own"),
        ([new_pool(None), LlmAgent(name="member")], {}, "both named"),
        (files, {"authenticate": lambda request: None}, "one folder"),
    ]:
        with pytest.raises(UsageError, match=told):
            create_app(roots, **options)


def test_a_pool_is_checked_and_drawn(tmp_path):
    (path := tmp_path / "drawn_team.py").write_text(FILE)
    found = retinue("check", path, "--json").json()["findings"]
    assert (found[0]["rule"], found[0]["path"]) == ("unwritten-key", ["pool", "lead"])
    assert "lead-1: lead (llm; tools: send_message)" in retinue("graph", f"{path}:pool").out
    assert [finding.rule for finding in check(new_pool(None), state=["line"])] == []
    assert [node.name for node in Diagram(new_pool(None)).nodes] == ["pool", "member"]


def test_the_command_serves_a_pool(tmp_path):
    (tmp_path / "team.py").write_text(FILE)
    with Command("team.py", cwd=tmp_path) as server:
        assert "Serving lead-1" in server.log
        said = server.http.post("/api/rooms/desk/messages", json={"text": "Hi"}).json()
        assert said["replies"]["Lead"]["text"].startswith("On tea.")


def test_a_rooms_runs_count_against_max_runs(db):
    began, go = threading.Event(), threading.Event()

    async def hold(request):
        began.set()
        await asyncio.to_thread(go.wait, 30)
        return "Done"

    pool = AgentPool([TEMPLATE], session_service=db, model=FunctionModel(hold))
    with Served(create_app(pool, max_runs=1)) as server:
        assert say(server, "@Ann go", wait=False).status_code == 202
        assert began.wait(30)
        refused = say(server, "@Bob go"), send(server, "Hi", "bob")
        go.set()
        assert [response.status_code for response in refused] == [429, 429]
        until(lambda: say(server, "@Bob go").status_code == 200)
