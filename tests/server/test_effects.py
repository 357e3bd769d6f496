"""No effect twice and none hidden: repeated answers, drains, cancels and crashes."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from retinue import Answer, FunctionAgent, FunctionTool, LlmAgent, Runner, SessionService
from retinue.server import create_app
from retinue.testing import FunctionModel, call
from tests.server.harness import events
from tests.server.shop import Shop
from tests.support.processes import eventually


@asynccontextmanager
async def serving(agent, db):
    async with (
        create_app(agent, session_service=db) as app,
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http,
    ):
        yield http


async def rpc(http, method, params, agent="shop"):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    answer = (await http.post(f"/a2a/{agent}", json=body, headers={"A2A-Version": "1.0"})).json()
    return answer.get("result") or answer["error"]


async def say(http, id, text, task=""):
    message = {"messageId": id, "role": "ROLE_USER", "parts": [{"text": text}], "taskId": task}
    answer = await rpc(http, "SendMessage", {"message": message})
    return answer.get("task", answer)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "s.db"


class Bank:
    """A payment takes effect at once, and answers only once `answers` is set."""

    def __init__(self):
        self.paid, self.answers = [], asyncio.Event()

    async def pay(self, name: str) -> str:
        """Pay."""
        self.paid.append(name)
        await self.answers.wait()
        return name

    def agent(self, **options):
        model = FunctionModel(
            lambda r: "Paid" if r.messages[-1].role == "tool" else call("pay", name="rent")
        )
        return LlmAgent("shop", model=model, tools=[FunctionTool(self.pay, **options)])


@pytest.mark.parametrize(("text", "refunded"), [("yes", [1]), ("no", []), ("maybe", [])])
async def test_an_a2a_answer_that_is_sent_again_after_a_restart_decides_nothing(db, text, refunded):
    shop = Shop()
    async with serving(shop.agent, db) as http:
        task = (await say(http, "m1", "refund 1 2"))["id"]
        first = await say(http, "m2", text, task)
    async with serving(shop.agent, db) as http:
        assert await say(http, "m2", text, task) == first
        assert "another answer" in (await say(http, "m2", "approve", task))["message"]
        assert shop.refunded == refunded
        await say(http, "m3", "yes", task)
        assert len(shop.refunded) == len(refunded) + 1


async def test_an_a2a_answer_that_reaches_two_servers_at_once_decides_once(db):
    shop = Shop()
    async with serving(shop.agent, db) as one, serving(shop.agent, db) as other:
        task = (await say(one, "m0", "refund 1 2 3 4"))["id"]
        for number in 1, 2, 3, 4:
            sent = [say(http, f"m{number}", "yes", task) for http in (one, other, one, other)]
            assert all(answer.get("id") == task for answer in await asyncio.gather(*sent))
            assert len(shop.refunded) == number
        done = await say(other, "m1", "yes", task)
    assert done["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("protocol", ["api", "agui"])
async def test_a_repeated_decision_by_id_never_reaches_a_later_call(db, protocol):
    shop = Shop()
    async with serving(shop.agent, db) as http:
        paused = (await http.post("/api/sessions/s/runs", json={"message": "refund 1"})).json()
    id = paused["pending"][0]["id"]
    entry = {"interruptId": id, "status": "resolved", "payload": {"approved": True}}
    path, body = {
        "api": ("/api/sessions/s/resume", {"decisions": {id: {"type": "allow"}}}),
        "agui": ("/agui", {"threadId": "s", "runId": "r", "messages": [], "resume": [entry]}),
    }[protocol]
    for _ in range(3):
        async with serving(shop.agent, db) as http:
            await http.post(path, json=body)
            await http.post("/api/sessions/s/runs", json={"message": "refund 1"})
    assert shop.refunded == [1]


async def test_a_drain_finishes_effects_under_way_and_starts_no_other(db, caplog):
    caplog.set_level("INFO", "retinue.server")
    slow, quick = Bank(), Bank()

    async def lingering(ctx):
        await ctx.step("pay", slow.pay, "slow")

    async def hasty(ctx):
        await ctx.step("pay", quick.pay, "first")
        await ctx.step("pay", quick.pay, "second")

    async def both(ctx):
        await ctx.parallel([FunctionAgent(lingering), FunctionAgent(hasty)])
        return "Paid"

    async def answer_during_the_drain():
        await eventually(lambda: "Stopping" in caplog.text)
        quick.answers.set()
        await asyncio.sleep(0.1)  # The second payment is turned away meanwhile.
        slow.answers.set()

    app = create_app(FunctionAgent(both), session_service=db)
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        async with app:
            await http.post("/api/sessions/s/runs", json={"message": "go", "wait": False})
            await eventually(lambda: slow.paid and quick.paid)
            answering = asyncio.create_task(answer_during_the_drain())
        await answering
    async with Runner(FunctionAgent(both), session_service=db) as runner:
        stopped = await runner.result("s")
    assert (stopped.status, stopped.error_code, stopped.pending) == ("interrupted", "shutdown", [])
    assert quick.paid == ["first"]

    async with serving(FunctionAgent(both), db) as http:
        assert list(events(await http.get("/api/sessions/s/events")))[-1]["status"] == "ok"
    assert (slow.paid, quick.paid) == (["slow"], ["first", "second"])


async def test_cancel_and_the_session_report_an_effect_that_was_under_way(db):
    bank = Bank()
    async with serving(bank.agent(), db) as http:
        await http.post("/api/sessions/s/runs", json={"message": "go", "wait": False})
        await eventually(lambda: bank.paid)
        answer = (await http.post("/api/sessions/s/cancel")).json()
        (doubt,) = answer["pending"]
        assert (answer["cancelled"], doubt["kind"], doubt["tool"]) == (True, "in_doubt", "pay")
        assert (await http.post("/api/sessions/s/cancel")).json()["pending"] == [doubt]
        assert (await http.get("/api/sessions/s")).json()["pending"] == [doubt]
        assert (await http.get("/api/pending")).json()["sessions"][0]["pending"] == [doubt]
        assert (await http.get("/api/studio/inbox")).json()["rows"][0]["pending"] == doubt

        decisions = {doubt["id"]: {"type": "answer", "value": "It went through."}}
        for _ in range(2):
            settled = await http.post("/api/sessions/s/resume", json={"decisions": decisions})
            assert (settled.json()["status"], settled.json()["pending"]) == ("cancelled", [])
    assert bank.paid == ["rent"]


async def test_a2a_and_agui_report_an_effect_that_a_cancel_cut_short(db):
    bank = Bank()
    async with serving(bank.agent(), db) as http:
        body = {"threadId": "s", "runId": "r"}
        body["messages"] = [{"id": "m", "role": "user", "content": "go"}]
        streaming = asyncio.create_task(http.post("/agui", json=body))
        await eventually(lambda: bank.paid)
        (task,) = (await rpc(http, "ListTasks", {}))["tasks"]
        status = (await rpc(http, "CancelTask", {"id": task["id"]}))["status"]
        assert (await rpc(http, "GetTask", {"id": task["id"]}))["status"] == status
        *_, end = events(await streaming)

    assert status["state"] == "TASK_STATE_CANCELED"
    assert "in doubt: pay" in status["message"]["parts"][0]["text"]
    assert [item["kind"] for item in status["message"]["metadata"]["pending"]] == ["in_doubt"]
    assert [item["kind"] for item in end["metadata"]["pending"]] == ["in_doubt"]


@pytest.mark.parametrize(("found", "status"), [(Answer("rent"), "ok"), (None, "paused")])
async def test_a_run_that_crashed_in_doubt_is_resumed_so_that_its_check_is_asked(db, found, status):
    bank = Bank()
    agent = bank.agent(reconcile=lambda key: found)
    async with Runner(agent) as runner:
        await runner.submit("go", session_id="s")
        await eventually(lambda: bank.paid)
        as_a_crash_leaves_it = await runner.session_service.export_session(session_id="s")
    sessions = SessionService(db)
    assert (await sessions.import_session(as_a_crash_leaves_it)).pending
    await sessions.close()

    async with serving(agent, db) as http:
        assert list(events(await http.get("/api/sessions/s/events")))[-1]["status"] == status
    assert bank.paid == ["rent"]
