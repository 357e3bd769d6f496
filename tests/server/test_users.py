"""What each kind of user may see and decide, on every protocol."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx
import pytest

from retinue import (
    AgentTool,
    Blocked,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    Guard,
    LlmAgent,
    Media,
    Message,
    Model,
    ModelRequest,
    ModelResponse,
    ParallelAgent,
    Runner,
    SessionService,
    ToolCall,
    UsageError,
    Workspace,
)
from retinue.kernel import ModelRetry, ReasoningDelta, events
from retinue.server import User, create_app
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.server.harness import refused
from tests.support.parts import always

PLACES = {
    *("state", "userkey", "appkey", "request", "verdict", "delegate", "argument", "result"),
    *("toolerror", "exception", "reasoning", "retry", "warning", "aside", "intool", "branch"),
    *("approval", "instruction"),
}
USERS = {
    "own": User("ann", approves="own"),
    "dev": User("ann", approves="own", inspects=True),
    "maria": User("maria", approves="all"),
    "junior": User("junior", approves=lambda item: item.arguments["euros"] <= 100),
}


def mark(place):
    return f"MARK_{place}_"


class Teller(Model):
    """Calls the tools that the user's message names, and then says "Done."."""

    name = "teller"

    async def generate(self, request, ctx):
        last = request.messages[-1]
        ctx.emit(ReasoningDelta(mark("reasoning")))
        ctx.emit(ModelRetry(mark("retry")))
        if last.role == "tool":
            ctx.emit("Done.")
            return ModelResponse("Done.", opaque={"teller": mark("reasoning")})
        calls = {
            "look": [
                ToolCall("risk", {"request": mark("request")}),
                ToolCall("lookup", {"query": mark("argument")}),
                ToolCall("track", {"parcel": 7}),
                ToolCall("track", {"parcel": 0}),
            ],
            "small": [ToolCall("refund", {"euros": 50, "why": mark("approval")})],
            "large": [ToolCall("refund", {"euros": 9000, "why": mark("approval")})],
            "ask": [ToolCall("ask")],
        }
        words = last.text.rpartition("\n\n")[2].split()
        if "fail" in words:
            raise ConnectionError(mark("exception"))
        return ModelResponse("One moment.", [call for word in words for call in calls[word]])


class Bank:
    """A system with a marker in each private place. `paid` has each refund, with its user."""

    def __init__(self):
        self.paid = []

        async def prepare(ctx):
            ctx.state.update({"note": mark("state"), "user:score": mark("userkey"), "cart": 1})
            ctx.state["app:margin"] = mark("appkey")
            ctx.emit(events.Warned(mark("warning")))
            aside = ModelRequest(messages=[Message("user", "Sum up")])
            await ctx.generate(aside, model=FunctionModel(lambda _: mark("aside")), private=True)

        async def lookup(query: str, tool_context):
            """Look something up."""
            tool_context.emit(events.Progress("Looking"))
            tool_context.emit(mark("intool"))
            await tool_context.call(always(mark("delegate"), mark("intool")), "Well?")
            return mark("result")

        def track(parcel: int):
            """Find a parcel."""
            if not parcel:
                raise KeyError(mark("toolerror"))
            return "In Oslo"

        def refund(euros: int, why: str, tool_context):
            """Pay back."""
            self.paid.append((tool_context.user_id, euros))
            return mark("result")

        async def ask(tool_context):
            """Ask the user."""
            return await tool_context.ask("Which city?")

        tools = [
            AgentTool(always("risk", mark("verdict"))),
            FunctionTool(lookup, reentrant=True),
            track,
            FunctionTool(refund, requires_approval=True, read_only=True),
            FunctionTool(ask, reentrant=True, read_only=True),
        ]
        teller = LlmAgent("teller", instruction=mark("instruction"), model=Teller(), tools=tools)
        self.agent = ChainAgent("bank", sub_agents=[FunctionAgent(prepare), teller])


def panel():
    def broken(ctx):
        raise OSError(mark("branch"))

    branches = [always("sound", "Fine."), FunctionAgent(broken)]
    both = ParallelAgent("both", sub_agents=branches, on_error="continue")
    return ChainAgent("panel", sub_agents=[both])


class Client:
    """One user's requests. `received` has every byte of every answer."""

    def __init__(self, app, name):
        transport = httpx.ASGITransport(app)
        self._http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        self._http.headers.update({"x-user": name, "a2a-version": "1.0"})
        self.received = ""

    async def request(self, method, path, **options):
        response = await self._http.request(method, path, **options)
        self.received += f"{response.headers}\n{response.text}\n"
        return response

    async def get(self, path, **query):
        return await self.request("GET", path, params=query)

    async def post(self, path, **body):
        return await self.request("POST", path, json=body)

    async def send(self, message, session="s", agent="bank", **body):
        return await self.post(
            f"/api/sessions/{session}/runs", message=message, agent=agent, **body
        )

    async def decide(self, id, session="s", type="allow", **fields):
        decisions = {id: {"type": type, **fields}}
        return await self.post(f"/api/sessions/{session}/resume", decisions=decisions)

    async def rpc(self, method, agent="bank", **params):
        return await self.post(f"/a2a/{agent}", jsonrpc="2.0", id=1, method=method, params=params)

    async def a2a(self, text, method="SendMessage", agent="bank", **ids):
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]}
        return await self.rpc(method, agent, message=message | ids)

    async def agui(self, text, thread="s", agent="bank", **more):
        messages = [{"id": "m", "role": "user", "content": text}] if text else []
        body = {"threadId": thread, "runId": uuid.uuid4().hex, "messages": messages}
        return await self.post(f"/agui/{agent}", **body, **more)

    async def chat(self, text, agent="bank", **more):
        messages = [{"role": "user", "content": text}]
        return await self.post("/v1/chat/completions", model=agent, messages=messages, **more)

    async def read_everything(self):
        """Ask each route that reads, about each of the user's sessions."""
        for path in "/api/agents", "/api/rooms", "/api/pending", "/api/openapi.json", "/v1/models":
            await self.get(path)
        await self.get("/api/studio/sessions", limit=99)
        for name in "inbox", "report", "room":
            await self.get(f"/api/studio/{name}", id="", after=0)
        for agent in "bank", "panel":
            await self.rpc("ListTasks", agent, includeArtifacts=True)
            await self.get(f"/a2a/{agent}/tasks", includeArtifacts="true")
            await self.get("/api/studio/system", agent=agent)
        for session in (await self.get("/api/sessions")).json()["sessions"]:
            id, run = session["id"], session["run_id"]
            path = f"/api/sessions/{id}"
            for rest in "", f"/runs/{run}", f"/runs/{run}/media/0":
                await self.get(path + rest)
            live = session["status"] == "running"  # Its stream would end only with the run.
            for event in [] if live else data(await self.get(f"{path}/events"))[::4]:
                await self.get(f"{path}/events", after=event["seq"])
            query = {"id": id, "run": run, "a": id, "b": id, "run_a": run, "run_b": run}
            if not live:
                await self.get("/api/studio/chat", id=id, first=0)
            for name in "tree", "test", "compare":
                await self.get(f"/api/studio/{name}", **query)
            for key in "", "0.1.0":
                await self.get("/api/studio/step", **query, key=key)

    def found(self):
        return {place for place in PLACES if mark(place) in self.received}


def data(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:")]


def authenticate(request):
    name = request.headers["x-user"]
    return USERS.get(name, name)


@asynccontextmanager
async def serving(agents, *names, **options):
    async with create_app(agents, authenticate=authenticate, studio=True, **options) as app:
        yield [Client(app, name) for name in names]


async def pause(client, message="large", session="s"):
    return (await client.send(message, session)).json()["pending"][0]["id"]


async def test_a_search_matches_only_what_the_user_may_see():
    async def found(client, **query):
        return [
            each["id"] for each in (await client.get("/api/sessions", **query)).json()["sessions"]
        ]

    async with serving([Bank().agent, panel()], "ann", "bob") as (ann, bob):
        for text in "look", "fail", "large":
            await ann.send(text, text, "bank")
        await ann.send("go", "go", "panel")
        assert await found(ann, query="look DONE", since=0, user="ann") == ["look"]
        assert await found(ann, query="moment", status="paused") == ["large"]
        assert await found(ann, query="look", until=1) == await found(bob, query="look") == []
        assert await found(ann, query="mark") == []
        assert (await bob.get("/api/sessions", query="look", user="ann")).status_code == 403
        for bad in {"query": "x" * 501}, {"status": "odd"}, {"since": "nan"}:
            assert (await ann.get("/api/sessions", **bad)).status_code == 400


@pytest.mark.parametrize("name", ["ann", "dev"])
async def test_an_end_user_gets_no_private_byte_from_any_route(name):
    options = {"client_state": ["cart"], "client_tools": ["track"]}
    async with serving([Bank().agent, panel()], name, "maria", **options) as (user, maria):
        asks = [("bank", "look"), ("bank", "fail"), ("bank", "large ask"), ("panel", "go")]
        for n, (agent, text) in enumerate(asks):
            await user.send(text, f"plain{n}", agent)
            await user.send(text, f"stream{n}", agent, stream=True)
            await user.a2a(text, "SendStreamingMessage", agent, contextId=f"a2a{n}")
            await user.agui(text, f"agui{n}", agent, state={})
            for stream in False, True:
                assert (await user.chat(text, agent, stream=stream)).status_code in (200, 500)
        await user.send("look", "plain2")
        await user.agui("look", "agui2")
        await user.a2a("look", contextId="a2a2")
        await user.read_everything()
        for session in (await maria.get("/api/pending")).json()["sessions"]:
            id = session["pending"][0]["id"]
            await maria.decide(id, session["id"], "answer", value=mark("result"))
        await user.post("/api/sessions/plain0/fork")
        await user.post("/api/sessions/plain1/resume", stream=True)
        await user.post("/api/sessions/plain2/cancel")
        await user.read_everything()
    # A user who inspects finds each marker, which shows that each was planted.
    assert user.found() == (PLACES if name == "dev" else set())
    assert maria.found() == {"approval"}


@pytest.mark.parametrize("name", ["ann", "dev"])
@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("blocks", [False, True])
async def test_guarded_text_is_in_no_byte_and_its_reply_is_on_every_protocol(name, side, blocks):
    secret, seen = mark("guarded"), []

    async def check(text, ctx):
        seen.append(text)
        if name == "ann":  # Who inspects can see a model's step while the verdict is out.
            await user.read_everything()
        if blocks:
            raise Blocked("Not here.")
        return "Not here."

    echo = FunctionModel(lambda request: request.messages[-1].text if side == "input" else secret)
    agent, text = LlmAgent("bank", model=echo), secret if side == "input" else "Hi"
    async with serving(agent, name, filters=[Guard(**{side: check})]) as (user,):
        result = (await user.send(text, "plain")).json()
        *_, ended, streamed = data(await user.send(text, "stream", stream=True))
        task = (await user.a2a(text, contextId="a2a", messageId="m")).json()["result"]["task"]
        again = (await user.a2a(text, contextId="a2a", messageId="m")).json()["result"]["task"]
        *_, artifact, last = data(await user.a2a(text, "SendStreamingMessage"))
        told = data(await user.agui(text, "agui", state={}))
        assert "Not here." in (await user.chat(text, stream=True)).text
        await user.read_everything()
    assert seen == [secret] * 6
    assert secret not in user.received
    for each in result, ended, streamed:
        assert (each["status"], each["text"]) == ("blocked" if blocks else "ok", "Not here.")
    state = "TASK_STATE_REJECTED" if blocks else "TASK_STATE_COMPLETED"
    assert task["status"]["state"] == last["result"]["statusUpdate"]["status"]["state"] == state
    assert (task["artifacts"][0]["parts"], again["id"]) == ([{"text": "Not here."}], task["id"])
    assert "artifactUpdate" in artifact["result"]
    assert "".join(e["delta"] for e in told if e["type"] == "TEXT_MESSAGE_CONTENT") == "Not here."
    assert told[-1]["outcome"] == {"type": "success"}
    assert told[-1].get("metadata") == ({"status": "blocked"} if blocks else None)
    if side == "input":  # The client holds what it sent, and would send that again.
        (snapshot,) = [e["messages"] for e in told if e["type"] == "MESSAGES_SNAPSHOT"]
        assert [message["role"] for message in snapshot] == ["user", "assistant"]


async def test_an_end_user_gets_the_conversation_and_what_the_app_names():
    options = {"client_state": ["cart", "theme"], "client_tools": ["track"]}
    async with serving([Bank().agent, panel()], "ann", **options) as (ann,):
        told = data(await ann.send("look", state={"theme": "dark"}, stream=True))
        session = (await ann.get("/api/sessions/s")).json()
        gathered = (await ann.send("go", "p", "panel")).json()

    def each(kind, field):
        return [event[field] for event in told if event["kind"] == kind]

    assert each("agent_start", "agent") == ["bank", "prepare", "teller"]
    assert (each("text_delta", "text"), each("progress", "text")) == (["Done."], ["Looking"])
    assert each("model_end", "text") == ["One moment.", "Done."]
    assert each("tool_call", "arguments") == [{"parcel": 7}, {"parcel": 0}]
    assert sorted(each("tool_executed", "text")) == ["In Oslo", "The tool failed."]
    assert told[-1]["state"] == session["state"] == {"cart": 1, "theme": "dark"}
    texts = [message["text"] for message in session["messages"]]
    assert texts == ["look", "One moment.", "In Oslo", "The tool failed.", "Done."]
    assert gathered["text"] == "[sound]: Fine.\n\n[broken]: broken failed."
    assert gathered["output"] == {"sound": "Fine.", "broken": {"error": "The branch failed."}}


async def test_an_end_user_downloads_only_the_files_of_replies():
    def file(name):
        return Media.from_bytes(name.encode(), f"{name}.txt")

    async def flow(ctx):
        await ctx.call(FunctionAgent(lambda ctx: file("dossier"), name="risk"), "Check")
        return file("receipt")

    async with serving(FunctionAgent(flow, name="bank"), "ann", "dev") as (ann, dev):
        result = (await ann.send("go")).json()
        path = f"/api/sessions/s/runs/{result['run_id']}/media"
        assert [each["name"] for each in result["media"]] == ["receipt.txt"]
        assert (await ann.get(f"{path}/0")).text == "receipt"
        refused(await ann.get(f"{path}/1"), 404, "NotFound")
        await ann.read_everything()
        assert "dossier" not in ann.received
        assert len((await dev.get(path.removesuffix("/media"))).json()["media"]) == 2


async def test_a_failure_has_a_code_and_an_id_that_finds_it_in_the_log(caplog):
    async with serving(Bank().agent, "ann") as (ann,):
        result = (await ann.send("fail")).json()
    (line,) = [line for line in caplog.messages if result["error"].split()[-1] in line]
    assert mark("exception") in line
    assert (result["status"], result["error_code"]) == ("failed", "exception")


@pytest.mark.parametrize("key", ["note", "user:score", "temp:x", "app:margin", "app:motto"])
async def test_who_may_set_which_state(key):
    async with serving(Bank().agent, "ann", "dev", client_state=["app:motto"]) as (ann, dev):
        refused(await ann.send("look", state={key: 1}), 403, "Forbidden")
        # Guessing the stored value gets the same answer as any other.
        await ann.send("look")
        refused(await ann.agui("look", state={"note": mark("state")}), 403, "Forbidden")
        status = (await dev.send("look", state={key: 1})).status_code
    assert status == (403 if key.startswith("app:") else 200)


async def test_an_end_user_answers_questions_and_decides_nothing_else():
    bank = Bank()
    async with serving(bank.agent, "ann", "own", "bob") as (ann, own, bob):
        task = (await ann.a2a("large ask", contextId="s")).json()["result"]["task"]
        approval, question = (await ann.get("/api/sessions/s")).json()["pending"]
        assert (approval["kind"], approval.get("tool")) == ("approval", None)
        assert question["prompt"] == task["status"]["message"]["parts"][0]["text"] == "Which city?"
        await ann.a2a("Oslo", taskId=task["id"])

        id = approval["id"]
        entry = {"interruptId": id, "status": "resolved", "payload": {"approved": True}}
        for response in [
            await ann.decide(id),
            await ann.decide(id, type="deny"),
            await ann.decide(id, type="answer", value="Paid"),
            await ann.a2a("yes", taskId=task["id"]),
            await ann.a2a("yes", "SendStreamingMessage", taskId=task["id"]),
            await ann.agui(None, resume=[entry]),
            await ann.agui(None, resume=[{"interruptId": id, "status": "cancelled"}]),
        ]:
            refused(response, 403, "Forbidden")
        assert (await ann.post("/api/sessions/s/resume")).json()["pending"] == [approval]
        assert bank.paid == []

        bobs = await pause(bob, session="b")
        refused(await own.decide(bobs, "b"), 404, "NotFound")
        assert (await own.decide(id)).json()["text"] == "Done."
    assert bank.paid == [("ann", 9000)]


async def test_a_question_for_a_reviewer_is_not_the_end_users_to_answer():
    async def desk(ctx):
        return await ctx.ask("Pay 9,000?", for_reviewer=True)

    async with serving(FunctionAgent(desk, name="bank"), "ann", "maria") as (ann, maria):
        id = await pause(ann)
        assert "9,000" not in (await ann.get("/api/sessions/s")).text
        refused(await ann.decide(id, type="answer", value="Yes"), 403, "Forbidden")
        assert (await maria.decide(id, type="answer", value="No")).json()["text"] == "No"


async def test_an_a2a_message_behind_a_task_that_comes_to_await_input_is_refused():
    began, go = asyncio.Event(), asyncio.Event()

    async def bank(ctx):
        began.set()
        await go.wait()
        return await ctx.ask("Sure?")

    async with serving(FunctionAgent(bank), "ann") as (ann,):
        first = asyncio.create_task(ann.a2a("One", contextId="s"))
        await began.wait()
        asyncio.get_running_loop().call_later(0.2, go.set)
        async with asyncio.timeout(30):
            second = await ann.a2a("Two", contextId="s")
        assert "awaits input" in second.json()["error"]["message"]
        task = (await first).json()["result"]["task"]
        await ann.a2a("Yes", taskId=task["id"])
        session = (await ann.get("/api/sessions/s")).json()
        assert [message["text"] for message in session["messages"]] == ["One", "Yes"]


async def test_an_agui_client_answers_its_question_and_leaves_the_approval_open():
    async with serving(Bank().agent, "ann") as (ann,):
        approval, question = data(await ann.agui("large ask"))[-1]["outcome"]["interrupts"]
        resume = [
            {"interruptId": approval["id"], "status": "cancelled"},
            {"interruptId": question["id"], "status": "resolved", "payload": "Oslo"},
        ]
        assert data(await ann.agui(None, resume=resume))[-1]["outcome"]["interrupts"] == [approval]


async def test_a_reviewer_lists_and_reads_only_what_they_may_decide(caplog):
    names = "ann", "bob", "maria", "junior"
    async with serving(Bank().agent, *names) as (ann, bob, maria, junior):
        large = await pause(ann, "large", "a")
        question = await pause(ann, "ask", "b")
        await bob.send("look", "c")
        await bob.send("ask small", "d")
        small = await pause(ann, "small", "e")

        async def inbox(client, **query):
            page = (await client.get("/api/pending", **query)).json()
            rows = [(s["id"], s["user_id"], len(s["pending"])) for s in page["sessions"]]
            return rows, page["next"]

        assert await inbox(maria) == ([("a", "ann", 1), ("d", "bob", 1), ("e", "ann", 1)], None)
        assert await inbox(junior, limit=1) == ([("d", "bob", 1)], "d")
        assert await inbox(junior, limit=1, after="d") == ([("e", "ann", 1)], None)
        assert await inbox(bob) == ([("d", "bob", 2)], None)
        assert (await junior.get("/api/sessions/e")).json()["messages"][0]["text"] == "small"
        for response in [
            await junior.get("/api/sessions/a"),
            await junior.decide(large, "a"),
            await maria.get("/api/sessions/c/events"),
            await maria.decide(question, "b", "answer", value="Oslo"),
            await maria.send("look", "a"),
            await maria.post("/api/sessions/a/cancel"),
            await maria.post("/api/sessions/a/fork"),
            await maria.request("DELETE", "/api/sessions/a"),
        ]:
            refused(response, 404, "NotFound")
        refused(await maria.post("/api/sessions/a/resume"), 403, "Forbidden")
        raised = {"euros": 9000, "why": ""}
        refused(await junior.decide(small, "e", arguments=raised), 403, "Forbidden")
        refused(await junior.decide(small, "e", arguments={}), 403, "Forbidden")
    assert "counts as no" in caplog.text


@pytest.mark.parametrize("protocol", ["api", "a2a", "agui"])
async def test_a_reviewer_edits_a_call_and_the_run_goes_on_as_its_owner(protocol):
    bank, sessions, made = Bank(), SessionService(), []
    options = {"session_service": sessions, "deps_factory": lambda *ids: made.append(ids)}
    async with serving(bank.agent, "ann", "maria", **options) as (ann, maria):
        paused = (await ann.send("large")).json()
        id, edit = paused["pending"][0]["id"], {"euros": 90, "why": "fair"}
        refused(await maria.decide(id, args=edit), 400, "BadRequest")
        assert (await maria.decide(id, arguments={"euros": "lots"})).status_code == 400
        for _ in "first", "retry":
            if protocol == "api":
                answer = await maria.decide(id, arguments=edit)
            elif protocol == "agui":
                payload = {"approved": True, "editedArgs": edit}
                entry = {"interruptId": id, "status": "resolved", "payload": payload}
                answer = await maria.agui(None, resume=[entry])
            else:
                parts = [{"data": {"decisions": {id: {"type": "allow", "arguments": edit}}}}]
                task = f"s:{paused['run_id']}"
                answer = await maria.a2a("", taskId=task, parts=parts, messageId="m")
            assert "Done." in answer.text
    assert (bank.paid, set(made)) == ([("ann", 90)], {("ann", "s")})
    log = await sessions.read(await sessions.require("app", "ann", "s"))
    assert log.run().decided[id].by == "maria"


async def test_a_doubt_is_for_a_reviewer_to_settle():
    async def flow(ctx):
        async def transfer():
            started.set()
            await asyncio.Event().wait()

        await ctx.step(mark("doubt"), transfer)

    started = asyncio.Event()
    async with serving(FunctionAgent(flow, name="bank"), "ann", "maria") as (ann, maria):
        await ann.send("go", wait=False)
        await started.wait()
        (doubt,) = (await ann.post("/api/sessions/s/cancel")).json()["pending"]
        refused(await ann.decide(doubt["id"], type="retry"), 403, "Forbidden")
        await ann.read_everything()
        (waiting,) = (await maria.get("/api/pending")).json()["sessions"]
        assert waiting["pending"][0]["tool"] == mark("doubt")
        assert mark("doubt") not in ann.received
        assert (await maria.decide(doubt["id"], type="retry")).json()["pending"] == []


def test_users_share_a_workspace_only_if_it_says_so():
    def desk(workspace):
        return LlmAgent("desk", tools=[AgentTool(LlmAgent("clerk", tools=workspace.tools()))])

    with pytest.raises(UsageError, match=r"'clerk'.*shared=True"):
        create_app(desk(Workspace("files")), authenticate=authenticate)
    create_app(desk(Workspace("files")), token="one-user")
    create_app(desk(Workspace("files", shared=True)), authenticate=authenticate)
    create_app(desk(Workspace(lambda ctx: f"files/{ctx.user_id}")), authenticate=authenticate)


async def test_a_users_text_forges_no_line_in_the_log(caplog):
    def broken(ctx):
        raise ValueError(ctx.message)

    async with serving(FunctionAgent(broken, name="bank"), "ann") as (ann,):
        await ann.send("a\nERROR forged\u2028ERROR forged")
    (message,) = caplog.messages
    assert "forged" in message and len(message.splitlines()) == 1


async def test_a_users_text_forges_no_line_in_a_stream():
    text = "".join(f"{end}event: forged" for end in "\n\r\x0b\x1c\x85\u2028\u2029")
    async with serving(FunctionAgent(lambda ctx: ctx.message, name="bank"), "ann") as (ann,):
        for stream in [
            await ann.send(text, stream=True),
            await ann.a2a(text, "SendStreamingMessage"),
            await ann.agui(text, "t"),
        ]:
            assert not [line for line in stream.iter_lines() if line.startswith("event: forged")]
            assert json.dumps(text) in json.dumps(data(stream))


async def test_a_branch_that_failed_in_format_1_keeps_its_reason_from_an_end_user():
    service = SessionService()
    await service.import_session(
        Path(__file__).with_name("failed_branch_format1.jsonl").read_text()
    )
    async with serving([Bank().agent, panel()], "ann", "dev", session_service=service) as users:
        for user in users:
            await user.read_everything()
    assert [user.found() for user in users] == [set(), {"branch"}]
    assert "broken failed." in users[0].received


@pytest.mark.parametrize(("name", "is_shown"), [("ann", False), ("dev", True)])
async def test_usage_that_a_user_may_not_see_is_absent(name, is_shown):
    async with serving(always("bank", "Hi"), name) as (user,):
        assert ("usage" in (await user.send("Hi")).json()) == is_shown
        assert ("usage" in (await user.chat("Hi")).json()) == is_shown
        stream = await user.chat("Hi", stream=True, stream_options={"include_usage": True})
        assert ("prompt_tokens" in stream.text) == is_shown


@pytest.mark.parametrize("shared", [False, True])
async def test_a_worker_elsewhere_gives_many_users_no_common_folder(tmp_path, shared):
    files = Workspace(tmp_path, shared=shared)
    model = ScriptedModel([call("fs_write", path="a.txt", content="mine"), "Done."])
    agent = LlmAgent("bank", model=model, tools=lambda ctx: files.tools("fs_write"))
    service = SessionService()
    async with serving(
        FunctionAgent(lambda ctx: 1 / 0, name="bank"), "ann", session_service=service
    ) as (ann,):
        await ann.send("Hi")
    # The server has stopped, so only the session can tell this runner of the other users.
    with suppress(UsageError):
        await Runner(agent, session_service=service).run("Write", session_id="s", user_id="ann")
    assert (tmp_path / "a.txt").exists() == shared
