"""Queued messages, signals and waits, over each protocol."""

import asyncio
import time
from contextlib import asynccontextmanager

import httpx
import pytest

from retinue import FunctionAgent, LlmAgent, Runner, SessionService
from retinue.server import User, create_app
from retinue.testing import FunctionModel, call
from tests.inbox.parts import Gate, soon
from tests.server.harness import refused
from tests.support.processes import PATIENCE

USERS = {
    "ops": User("ops", approves="all", inspects=True),
    "dev": User("dev", inspects=True),
    "carrier": User("carrier", signals=["delivered"]),
    "bank": User("bank", signals="undelivered"),
}


def authenticate(request):
    return USERS.get(request.headers["x-user"], request.headers["x-user"])


class Api:
    def __init__(self, http):
        self.http = http

    async def post(self, path, user="user", headers=(), **body):
        headers = {"x-user": user, **dict(headers)}
        return await self.http.post(f"/api/sessions/s/{path}", json=body, headers=headers)

    async def reaches(self, status, path="/api/sessions/s", user="user"):
        async with asyncio.timeout(PATIENCE):
            while True:
                found = (await self.http.get(path, headers={"x-user": user})).json()
                if found.get("status") == status:
                    return found
                await asyncio.sleep(0.01)

    async def rpc(self, method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        answer = await self.http.post("/a2a/desk", json=body, headers={"A2A-Version": "1.0"})
        return answer.json()["result"]


@asynccontextmanager
async def serving(agent, **options):
    agent = FunctionAgent(agent, name="desk") if callable(agent) else agent
    async with create_app(agent, **options) as app:
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            yield Api(http)


async def parcel(ctx):
    if ctx.message == "wait":
        return f"{await ctx.wait_for('delivered')} {ctx.deps}"
    return f"re: {ctx.message}"


async def test_messages_queue_behind_a_waiting_run_that_a_signal_wakes():
    async with serving(parcel, deps="deps") as api:
        waiting = (await api.post("runs", message="wait")).json()
        assert (waiting["status"], waiting["waits"][0]["name"]) == ("waiting", "delivered")
        assert "queue" in refused(await api.post("runs", message="now"), 409, "SessionBusy")
        keyed = {"headers": {"Idempotency-Key": "k"}, "queue": True, "wait": False}
        first, again = [await api.post("runs", message="one", **keyed) for _ in range(2)]
        assert (first.status_code, first.json()) == (202, again.json())
        refused(await api.post("runs", message="other", **keyed), 422, "KeyReused")
        await api.reaches("queued", first.headers["location"])
        last = asyncio.create_task(api.post("runs", message="two", queue=True))

        for _ in range(2):
            sent = await api.post("signals", name="delivered", payload="DHL", id="evt")
            assert sent.status_code == 202
        refused(await api.post("signals", name="delivered", id="evt"), 409, "SessionError")
        assert (await soon(last)).json()["text"] == "re: two"
        said = [message["text"] for message in (await api.reaches("ok"))["messages"]]
    assert said == ["wait", "DHL deps", "one", "re: one", "two", "re: two"]


async def test_a_message_for_later_waits_for_its_time_and_a_full_inbox_refuses(monkeypatch):
    monkeypatch.setattr("retinue.sessions.items.MAX_OPEN", 2)
    async with serving(parcel) as api:
        later = await api.post("runs", message="later", at="2999-01-01T00:00:00Z", wait=False)
        due = time.time() + 0.2
        assert (await api.post("runs", message="soon", at=due)).json()["text"] == "re: soon"
        assert time.time() >= due
        await api.reaches("queued", later.headers["location"])
        for wrong, kind in ("2999-01-01T00:00:00", "BadRequest"), (60, "UsageError"):
            refused(await api.post("runs", message="when?", at=wrong), 400, kind)
        await api.post("signals", name="unheard")
        refused(await api.post("runs", message="more", queue=True), 429, "InboxFull")


async def test_a_steering_message_gives_the_run_that_read_it():
    gate = Gate()

    def answer(request):
        heard = [message.text for message in request.messages if message.role == "user"]
        return " + ".join(heard) if len(request.messages) > 1 else call("hold")

    async with serving(LlmAgent("desk", model=FunctionModel(answer), tools=[gate.hold])) as api:
        first = (await api.post("runs", message="Paris", wait=False)).json()
        await gate.reached()
        steering = await api.post("runs", message="by train", steer=True, wait=False)
        gate.open()
        result = await api.reaches("ok", steering.headers["location"])
    assert (result["run_id"], result["text"]) == (first["run_id"], "Paris + by train")


async def test_a_decision_is_taken_while_a_sibling_runs():
    gate = Gate()

    async def ask(ctx):
        answer = await ctx.ask("Which?")
        gate.open()
        return answer

    async def desk(ctx):
        return (await ctx.parallel([ask, lambda ctx: gate.hold()]))[0]

    async with serving(desk) as api:
        await api.post("runs", message="Go", wait=False)
        while not (pending := (await api.reaches("running"))["pending"]):
            await asyncio.sleep(0.01)
        decisions = {pending[0]["id"]: {"type": "answer", "value": "red"}}
        both = await asyncio.gather(*[api.post("resume", decisions=decisions) for _ in range(2)])
    assert [answer.json()["text"] for answer in both] == ["red", "red"]


@pytest.mark.parametrize(
    ("user", "code"), [("ann", 403), ("dev", 404), ("ops", 202), ("carrier", 202), ("bank", 403)]
)
async def test_end_users_cannot_signal_or_read_what_a_run_waits_for(user, code):
    async with serving(parcel, authenticate=authenticate) as api:
        waiting = (await api.post("runs", "ann", message="wait")).json()
        assert (waiting["status"], waiting["waits"]) == ("waiting", [])
        assert (await api.post("signals", user, name="delivered")).status_code == code
        await api.reaches("ok" if code == 202 else "waiting", user="ann")


async def test_a_webhook_can_only_signal():
    async with serving(parcel, authenticate=authenticate) as api:
        await api.post("runs", "ann", message="wait")
        for route, body in (
            ("runs", {"message": "Hi", "queue": True}),
            ("resume", {}),
            ("cancel", {}),
        ):
            assert (await api.post(route, "carrier", **body)).status_code == 404
        read = await api.http.get("/api/sessions/s", headers={"x-user": "carrier"})
        assert read.status_code == 404
        await api.post("signals", "carrier", name="delivered", payload="DHL")
        after = await api.post("runs", "ann", message="And?", queue=True)
        assert after.json()["text"] == "re: And?"


async def test_a_server_does_what_another_process_queued(tmp_path):
    service = SessionService(tmp_path / "s.db")
    async with serving(parcel, session_service=tmp_path / "s.db") as api:
        await Runner(FunctionAgent(parcel, name="desk"), session_service=service).enqueue(
            "Hi", session_id="s"
        )
        assert (await api.reaches("ok"))["messages"][-1]["text"] == "re: Hi"
    await service.close()


async def test_over_a2a_a_waiting_task_works_and_those_behind_it_are_submitted():
    async def send(text, **configuration):
        message = {"messageId": text, "contextId": "s", "role": "ROLE_USER"}
        message["parts"] = [{"text": text}]
        return (await api.rpc("SendMessage", message=message, configuration=configuration))["task"]

    async with serving(parcel) as api:
        status = (await send("wait"))["status"]
        assert status["state"] == "TASK_STATE_WORKING"
        assert "'delivered'" in status["message"]["parts"][0]["text"]
        kept, dropped = [await send(text, returnImmediately=True) for text in ("kept", "dropped")]
        assert kept["status"]["state"] == "TASK_STATE_SUBMITTED"
        cancelled = await api.rpc("CancelTask", id=dropped["id"])
        assert cancelled["status"]["state"] == "TASK_STATE_CANCELED"
        await api.post("signals", name="delivered")
        assert (await send("kept"))["id"] == kept["id"]
        said = [message["text"] for message in (await api.reaches("ok"))["messages"]]
    assert said == ["wait", "None None", "kept", "re: kept"]


async def test_over_ag_ui_a_waiting_run_finishes_and_says_so():
    body = {"threadId": "s", "runId": "r", "tools": [], "context": [], "forwardedProps": {}}
    body["messages"] = [{"id": "m", "role": "user", "content": "wait"}]
    async with serving(parcel) as api:
        last = (await api.http.post("/agui", json=body)).text.strip().splitlines()[-1]
    assert '"RUN_FINISHED"' in last and '"status":"waiting"' in last and "delivered" in last
