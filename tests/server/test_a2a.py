"""The A2A endpoint, through the official client."""

import asyncio
import uuid
import warnings
from contextlib import asynccontextmanager

import httpx
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.routing import Mount

from retinue import FunctionAgent, FunctionTool, LlmAgent, SessionService
from retinue.server import create_app
from retinue.testing import ScriptedModel, call
from tests.server.harness import Served
from tests.server.shop import Shop
from tests.support.processes import PATIENCE

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    from a2a import types
    from a2a.client import ClientConfig, create_client
    from a2a.utils import errors

CARD = "/.well-known/agent-card.json"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


class Caller:
    def __init__(self, client):
        self.client = client

    def stream(self, *parts, task="", context="", id=None, **configuration):
        message = types.Message(
            role="ROLE_USER",
            message_id=id or uuid.uuid4().hex,
            task_id=task,
            context_id=context,
            parts=[types.Part(text=part) if isinstance(part, str) else part for part in parts],
        )
        request = types.SendMessageRequest(message=message, configuration=configuration)
        return self.client.send_message(request)

    async def send(self, *parts, **options):
        events = [event async for event in self.stream(*parts, **options)]
        return events[0].task if len(events) == 1 else await self.get(events[0].task.id)

    def subscribe(self, id):
        return self.client.subscribe(types.SubscribeToTaskRequest(id=id))

    async def get(self, id, **options):
        return await self.client.get_task(types.GetTaskRequest(id=id, **options))

    async def cancel(self, id):
        return await self.client.cancel_task(types.CancelTaskRequest(id=id))

    async def list(self, **options):
        return await self.client.list_tasks(types.ListTasksRequest(**options))


@asynccontextmanager
async def calling(url, *, streaming=False, **headers):
    async with httpx.AsyncClient(headers=headers, timeout=PATIENCE, verify=False) as http:
        config = ClientConfig(httpx_client=http, streaming=streaming)
        yield Caller(await create_client(url, config))


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def server(shop, tmp_path):
    with Served(create_app(shop.agent, session_service=tmp_path / "shop.db")) as server:
        yield server
        shop.go.set()


@pytest.fixture
async def caller(server):
    async with calling(server.url) as caller:
        yield caller


@pytest.fixture
async def streamer(server):
    async with calling(server.url, streaming=True) as caller:
        yield caller


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def reply(task):
    assert state(task) == "completed", task
    return task.artifacts[0].parts[0].text


def remark(task):
    return task.status.message.parts[0].text


def data(value):
    return ParseDict({"data": value}, types.Part())


def drafts(events):
    """The artifact after each update, as a client pieces it together."""
    shown = []
    for update in (event.artifact_update for event in events if event.HasField("artifact_update")):
        shown.append((shown[-1] if update.append else "") + update.artifact.parts[0].text)
    return shown


def rpc(server, method, params, *, version="1.0", path="/a2a/shop"):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return server.http.post(path, json=body, headers={"A2A-Version": version})


def message(**changes):
    return {"message": {"role": "ROLE_USER", "messageId": "m", "parts": [{"text": "hi"}]} | changes}


async def test_a_context_is_a_session_and_a_task_is_a_run(server, caller):
    first = await caller.send("hello", id="my-id")
    second = await caller.send("again", context=first.context_id)
    assert (reply(first), reply(second)) == ("Turn 1: hello", "Turn 2: again")
    assert [(m.message_id, m.parts[0].text) for m in first.history] == [("my-id", "hello")]
    assert await caller.get(first.id) == first
    assert not (await caller.get(first.id, history_length=0)).history
    assert len(server.http.get(f"/api/sessions/{first.context_id}").json()["runs"]) == 2
    odd = await caller.send("hello", context="a:b/c %é", id="x:y\n")
    assert (await caller.get(odd.id)).context_id == "a:b/c %é"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("hello", ["Turn", "Turn 1: hello", "Turn 1: hello"]),
        ("stumble", ["A false start", "Turn", "Turn 1: stumble", "Turn 1: stumble"]),
        ("consult", ["Resu", "Result: an aside", "Result: an aside"]),
        ("refund 7", ["One ", "One moment.", ""]),
    ],
)
async def test_a_stream_ends_with_what_the_task_holds(streamer, text, shown):
    events = [event async for event in streamer.stream(text)]
    assert (state(events[0].task), drafts(events)) == ("working", shown)
    assert events[-2].artifact_update.last_chunk
    assert events[-1].status_update.status == (await streamer.get(events[0].task.id)).status


async def test_parts_become_text_and_media(caller):
    note = types.Part(raw=b"a note", media_type="text/plain")
    task = await caller.send("see", data({"order": 7}), note, types.Part(raw=PNG))
    assert reply(task) == 'Turn 1: see\n{"order": 7}\na note [image/png]'


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_pause_is_input_required(server, shop, streaming):
    async with calling(server.url, streaming=streaming) as caller:
        task = await caller.send("refund 7")
        assert state(task) == "input_required"
        assert remark(task) == 'Allow refund?\nArguments: {"order": 7}\nAnswer "allow" or "deny".'
        with pytest.raises(errors.UnsupportedOperationError, match="awaits input"):
            await caller.send("yes", context=task.context_id)
        assert shop.refunded == []
        done = await caller.send(" Allow. ", task=task.id)
        assert (done.id, reply(done), shop.refunded) == (task.id, "Result: refunded 7", [7])
        assert [m.parts[0].text for m in done.history] == ["refund 7", remark(task), "allow"]
        task = await caller.send("ask")
        assert remark(task) == "Which city?"
        assert reply(await caller.send("no", task=task.id)) == "Result: no"


async def test_only_a_plain_yes_is_a_yes(caller, shop):
    task = await caller.send("refund 7")
    unclear = ["yes, but half", "don't allow", "allow?", "yesterday", "ok", "", "no problem"]
    for parts in [*([text] for text in unclear), ["yes", "or no"], [data(True)], ["retry"]]:
        again = await caller.send(*parts, task=task.id)
        assert (state(again), remark(again)) == ("input_required", remark(task))
    denied = await caller.send("No: too late", task=task.id)
    assert (reply(denied), shop.refunded) == ("Result: A person denied this call. too late", [])


async def test_a_yes_decides_one_approval_even_if_it_is_sent_twice(caller, shop):
    task = await caller.send("refund 7 8")
    for _ in range(2):
        task = await caller.send("yes", task=task.id, id="once")
        assert (shop.refunded, '"order": 8' in remark(task)) == ([7], True)


async def test_data_decides_by_id(caller, shop):
    task = await caller.send("refund 7 8")
    seven, eight = (item["id"] for item in MessageToDict(task.status.message.metadata)["pending"])
    for wrong in {"nobody": {"type": "allow"}}, {seven: {"type": "retry"}}, {seven: "allow"}:
        with pytest.raises(errors.InvalidParamsError):
            await caller.send(data({"decisions": wrong}), task=task.id)
    decisions = {seven: {"type": "deny"}, eight: {"type": "allow"}}
    task = await caller.send(data({"decisions": decisions}), task=task.id)
    assert (state(task), shop.refunded) == ("completed", [8])


async def test_neither_yes_nor_no_decides_a_step_in_doubt():
    tries = []

    async def pay():
        """Pay."""
        tries.append(1)
        await asyncio.sleep(PATIENCE if len(tries) == 1 else 0)

    model = ScriptedModel([call("pay"), "Paid"])
    agent = LlmAgent("payer", model=model, tools=[FunctionTool(pay, timeout=0.5)])
    with Served(create_app(agent)) as server:
        async with calling(server.url) as caller:
            task = await caller.send("Pay")
            for word in "yes", "no", "allow":
                assert "Did it take effect?" in remark(await caller.send(word, task=task.id))
            assert (reply(await caller.send("retry", task=task.id)), tries) == ("Paid", [1, 1])


async def test_a_repeated_message_runs_once_unless_its_task_failed(caller):
    first, again = [await caller.send("hello", context="c", id="m") for _ in range(2)]
    assert first == again
    assert reply(await caller.send("other", context="c", id="m")) == "Turn 2: other"
    failed = [await caller.send("fail", context=f"f{n // 2}", id="m") for n in range(3)]
    assert (state(failed[0]), "the till is jammed" in remark(failed[0])) == ("failed", True)
    assert len({task.id for task in failed}) == 3
    assert await caller.get(failed[0].id) == failed[0]


async def test_one_message_id_in_two_contexts_gives_tools_two_keys():
    with Served(create_app(FunctionAgent(lambda ctx: ctx.idempotency_key, name="keys"))) as server:
        async with calling(server.url) as caller:
            assert len({reply(await caller.send("hi", context=c, id="1")) for c in "ab"}) == 2


async def test_a_message_waits_for_the_task_before_it(caller, shop):
    first = await caller.send("hold", return_immediately=True)
    assert state(first) == "working"
    with pytest.raises(errors.UnsupportedOperationError, match="at work"):
        await caller.send("hurry", task=first.id)
    second = asyncio.create_task(caller.send("next", context=first.context_id))
    assert not (await asyncio.wait([second], timeout=0.2))[0]
    shop.go.set()
    assert reply(await second) == "Turn 2: next"


@pytest.mark.parametrize("text", ["hold", "refund 7"])
async def test_cancelling_ends_a_task_and_its_subscriptions(caller, streamer, text):
    task = await caller.send(text, return_immediately=text == "hold")
    events = streamer.subscribe(task.id)
    assert state((await anext(events)).task) == state(task)
    assert state(await caller.cancel(task.id)) == "canceled"
    assert state([event async for event in events][-1].status_update) == "canceled"
    with pytest.raises(errors.TaskNotCancelableError):
        await caller.cancel(task.id)
    assert state(await caller.send("hello", context=task.context_id)) == "completed"
    assert state(await caller.get(task.id)) == "canceled"


async def test_a_task_outlives_its_stream_and_can_be_subscribed_to(server, streamer, shop):
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}
    body["params"] = message(parts=[{"text": "hold"}])
    with server.http.stream("POST", "/a2a/shop", json=body, headers={"A2A-Version": "1.0"}) as sent:
        assert sent.status_code == 200
    (task,) = (await streamer.list()).tasks
    streams = [streamer.subscribe(task.id) for _ in range(2)]
    assert [state((await anext(stream)).task) for stream in streams] == ["working"] * 2
    shop.go.set()
    for stream in streams:
        events = [event async for event in stream]
        assert (drafts(events)[-1], state(events[-1].status_update)) == (
            "Turn 1: hold",
            "completed",
        )


async def test_a_task_is_the_same_on_every_server(shop, tmp_path):
    apps = [create_app(shop.agent, session_service=tmp_path / "one.db") for _ in range(3)]
    with Served(apps[0]) as gone:
        async with calling(gone.url) as caller:
            task = await caller.send("refund 7")
    with Served(apps[1]) as one, Served(apps[2]) as two:
        async with calling(one.url) as caller, calling(two.url, streaming=True) as streamer:
            events = streamer.subscribe(task.id)
            assert (await anext(events)).task == task
            assert reply(await caller.send("allow", task=task.id)) == "Result: refunded 7"
            events = [event async for event in events]
    assert [state(e.status_update) for e in (events[0], events[-1])] == ["working", "completed"]
    assert drafts(events)[-1] == "Result: refunded 7"


async def test_listing_filters_and_pages_newest_first(caller):
    tasks = [await caller.send("hello", context=context) for context in "abab"]
    tasks.append(await caller.send("refund 7", context="c"))
    tasks.sort(key=lambda task: (task.status.timestamp.ToNanoseconds(), task.id), reverse=True)
    seen, token = [], ""
    for _ in tasks:
        page = await caller.list(page_size=1, page_token=token, include_artifacts=True)
        seen, token = [*seen, *page.tasks], page.next_page_token
        assert (page.total_size, page.page_size) == (5, 1)
    assert (seen, token) == (tasks, "")
    listed = await caller.list(context_id="a", history_length=0)
    assert [(t.context_id, len(t.artifacts), len(t.history)) for t in listed.tasks] == [
        ("a", 0, 0)
    ] * 2
    (waiting,) = (await caller.list(status="TASK_STATE_INPUT_REQUIRED")).tasks
    assert waiting.context_id == "c"
    since = tasks[1].status.timestamp
    recent = sum(t.status.timestamp.ToNanoseconds() >= since.ToNanoseconds() for t in tasks)
    assert (await caller.list(status_timestamp_after=since)).total_size == recent
    assert (await caller.list(context_id="none")).total_size == 0


async def test_pages_reach_the_tasks_of_sessions_that_are_not_counted(caller, monkeypatch):
    monkeypatch.setattr("retinue.server.a2a.listing.COUNTED", 1)
    tasks = [await caller.send("hello", context=context) for context in "aaaaabcdefgaaaaaa"]
    tasks.sort(key=lambda task: (task.status.timestamp.ToNanoseconds(), task.id), reverse=True)
    page = await caller.list(page_size=2)
    seen = list(page.tasks)
    assert 2 < page.total_size < len(tasks)
    while page.next_page_token:
        page = await caller.list(page_size=2, page_token=page.next_page_token)
        seen += page.tasks
    assert [task.id for task in seen] == [task.id for task in tasks]


async def test_one_user_never_sees_anothers_task(shop):
    app = create_app(shop.agent, authenticate=lambda request: request.headers.get("user"))
    with Served(app) as server:
        async with (
            calling(server.url, user="one") as owner,
            calling(server.url, user="two", streaming=True) as other,
        ):
            task = await owner.send("refund 7")
            for attempt in other.get, other.cancel, lambda id: other.send("allow", task=id):
                with pytest.raises(errors.TaskNotFoundError):
                    await attempt(task.id)
            with pytest.raises(errors.TaskNotFoundError):
                await anext(other.subscribe(task.id))
            with pytest.raises(errors.InvalidParamsError, match="no session"):
                await other.send("hello", context=task.context_id)
            assert not (await other.list()).tasks
            assert not (await other.list(context_id=task.context_id)).tasks
            assert (await owner.get(task.id), shop.refunded) == (task, [])


def test_error_codes(server):
    done = rpc(server, "SendMessage", message()).json()["result"]["task"]["id"]
    push = {"taskId": done, "id": "p", "url": server.url}
    cases = [
        ("GetTask", {"id": "nothing"}, -32001),
        ("GetTask", {"id": "%00:%00"}, -32001),
        ("CancelTask", {"id": "no:thing"}, -32001),
        ("SubscribeToTask", {"id": "nothing"}, -32001),
        ("SendMessage", message(taskId="nothing"), -32001),
        ("CancelTask", {"id": done}, -32002),
        ("CreateTaskPushNotificationConfig", push, -32003),
        ("GetTaskPushNotificationConfig", push, -32003),
        ("ListTaskPushNotificationConfigs", push, -32003),
        ("DeleteTaskPushNotificationConfig", push, -32003),
        (
            "SendMessage",
            message() | {"configuration": {"taskPushNotificationConfig": push}},
            -32003,
        ),
        ("SubscribeToTask", {"id": done}, -32004),
        ("SendMessage", message(taskId=done), -32004),
        ("SendStreamingMessage", message(taskId=done), -32004),
        ("GetExtendedAgentCard", {}, -32004),
        ("SendMessage", message(parts=[{"url": server.url + CARD}]), -32005),
        ("SendMessage", message(parts=[{"raw": "AAAA", "mediaType": "image/png"}]), -32005),
        ("Nothing", {}, -32601),
        ("SendMessage", {}, -32602),
        ("SendMessage", message(parts=[]), -32602),
        ("SendMessage", message(parts=[{}]), -32602),
        ("SendMessage", message(parts=[{"text": " "}]), -32602),
        ("SendMessage", message(role="ROLE_AGENT"), -32602),
        ("SendMessage", message(taskId=done, contextId="other"), -32602),
        ("SendMessage", message(contextId="x" * 300), -32602),
        ("SendStreamingMessage", message(contextId="a\nb"), -32602),
        ("GetTask", {}, -32602),
        ("GetTask", {"id": done, "historyLength": -1}, -32602),
        ("ListTasks", {"pageSize": 0}, -32602),
        ("ListTasks", {"pageSize": 101}, -32602),
        ("ListTasks", {"pageToken": "made up"}, -32602),
    ]
    found = [(m, p, rpc(server, m, p).json()["error"]["code"]) for m, p, _ in cases]
    assert found == cases
    assert rpc(server, "GetTask", {"id": done}, version="2.0").json()["error"]["code"] == -32009
    unreadable = [
        "{",
        "[" * 40_000,
        '{"id": NaN}',
        '{"id": 1e999}',
        '{"id": "\\ud800"}',
        b'"\xff"',
    ]
    for body, code in [*((body, -32700) for body in unreadable), ("{}", -32600)]:
        assert server.http.post("/a2a/shop", content=body).json()["error"]["code"] == code
    assert len(server.http.get("/api/sessions").json()["sessions"]) == 1


def test_overload_is_an_http_status_in_both_versions(shop):
    old = {"message": {"role": "user", "messageId": "m", "parts": [{"kind": "text", "text": "hi"}]}}
    with Served(create_app(shop.agent, max_runs=1)) as server:
        server.http.post("/api/sessions/s/runs", json={"message": "hold", "wait": False})
        refused = [rpc(server, m, message()) for m in ("SendMessage", "SendStreamingMessage")]
        refused += [rpc(server, m, old, version="0.3") for m in ("message/send", "message/stream")]
        shop.go.set()
    assert [(r.status_code, r.headers["retry-after"]) for r in refused] == [(429, "1")] * 4


def test_a_stores_failure_is_not_shown(shop, monkeypatch):
    async def broken(*_):
        raise RuntimeError("a secret")

    service = SessionService()
    with Served(create_app(shop.agent, session_service=service)) as server:
        monkeypatch.setattr(service.store, "header", broken)
        answer = rpc(server, "GetTask", {"id": "a:b"})
    assert (answer.json()["error"]["code"], "secret" in answer.text) == (-32603, False)


def test_the_card_is_public_and_can_be_cached(shop):
    with Served(create_app(shop.agent, token="sesame")) as server:
        card = server.http.get(CARD)
        again = server.http.get(CARD, headers={"If-None-Match": card.headers["etag"]})
        assert rpc(server, "SendMessage", message()).status_code == 401
    assert (again.status_code, again.content) == (304, b"")
    assert card.headers["cache-control"] == again.headers["cache-control"] == "max-age=300"
    card = card.json()
    assert (card["name"], card["description"]) == ("shop", "Sells things")
    assert card["capabilities"] == {"streaming": True, "pushNotifications": False}
    assert card["securityRequirements"] == [{"schemes": {"bearer": {}}}]


async def test_each_root_has_its_card_and_tasks_under_a_prefix(shop):
    app = create_app([shop.agent, Shop("back/room é").agent])
    with Served(Starlette(routes=[Mount("/my agents", app)])) as server:
        base = f"{server.url}/my%20agents"
        other = f"{base}/a2a/back%2Froom%20%C3%A9"
        for url, endpoint in (base, f"{base}/a2a/shop"), (other, other):
            card = server.http.get(url + CARD).json()
            assert {i["url"] for i in card["supportedInterfaces"]} == {card["url"]} == {endpoint}
        assert server.http.get(f"{base}/a2a/nobody{CARD}").status_code == 404
        assert server.http.post(f"{base}/a2a/nobody").status_code == 404
        async with calling(base) as first, calling(other) as second:
            task = await second.send("hello")
            assert [len((await c.list()).tasks) for c in (first, second)] == [0, 1]
            with pytest.raises(errors.TaskNotFoundError):
                await first.get(task.id)
