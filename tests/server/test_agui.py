"""The AG-UI endpoint."""

import base64
import json
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from retinue import ChainAgent, FunctionAgent, LlmAgent, ParallelAgent, TransferAgent
from retinue.server import create_app
from retinue.testing import FunctionModel
from tests.server.harness import Served, events
from tests.server.shop import Shop
from tests.support.parts import always
from tests.support.processes import PATIENCE

CLIENT = "@ag-ui/client@1.0.5"


def panel():
    def count(ctx):
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        ctx.state["user:seen"] = True
        return "Counted"

    twin = always("twin", "Same")
    branches = [twin, ChainAgent("echo", sub_agents=[twin]), always("other", "Different")]
    both = ParallelAgent("both", sub_agents=branches)
    return ChainAgent("panel", sub_agents=[both, FunctionAgent(count)])


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def server(shop):
    with Served(create_app([shop.agent, panel()])) as server:
        yield server
        shop.go.set()


def body(text, **fields):
    messages = [{"id": "m", "role": "user", "content": text}] if text else []
    return {"threadId": "t", "runId": uuid.uuid4().hex, "messages": messages, **fields}


def run(server, text, *, path="/agui/shop", **fields):
    with server.http.stream("POST", path, json=body(text, **fields)) as response:
        return list(events(response))


def of(told, kind):
    return [event for event in told if event["type"] == kind]


def texts(told):
    said = {}
    for event in of(told, "TEXT_MESSAGE_CONTENT"):
        said[event["messageId"]] = said.get(event["messageId"], "") + event["delta"]
    return list(said.values())


def answer(told, *payloads):
    interrupts = told[-1]["outcome"]["interrupts"]
    return [
        {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}
        for interrupt, payload in zip(interrupts, payloads, strict=False)
    ]


def test_a_thread_is_a_session(server):
    told = run(server, "hello", runId="r")
    assert [event["type"] for event in told] == [
        *("RUN_STARTED", "STEP_STARTED", "TEXT_MESSAGE_START"),
        *("TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"),
        *("STEP_FINISHED", "STATE_SNAPSHOT", "RUN_FINISHED"),
    ]
    assert (told[-1]["runId"], told[-1]["result"], told[2]["name"]) == (
        "r",
        "Turn 1: hello",
        "shop",
    )
    assert texts(run(server, "hello", runId="r")) == ["Turn 1: hello"]  # A retry runs nothing.
    assert texts(run(server, "again")) == ["Turn 2: again"]


def test_branches_and_plain_agents_speak_once_and_state_goes_both_ways(server):
    told = run(server, "hello", path="/agui/panel", state={"count": 4, "app:admin": True})
    assert sorted(texts(told)) == ["Counted", "Different", "Same", "Same"]
    assert of(told, "STATE_SNAPSHOT")[0]["snapshot"] == {"count": 5}
    assert server.http.get("/api/sessions/t").json()["state"] == {"count": 5, "user:seen": True}


def test_a_delegation_shows_only_as_its_tool_call(server):
    told = run(server, "consult")
    assert texts(told) == ["Result: an aside"]
    assert of(told, "TOOL_CALL_RESULT")[0]["content"] == "an aside"


def test_a_snapshot_takes_back_what_is_not_in_the_conversation():
    router = FunctionModel(lambda request: "Nobody need go on.")
    agent = TransferAgent(Shop().agent, model=router, sub_agents=[LlmAgent("spare")])
    with Served(create_app(agent)) as server:
        told = run(server, "stumble", path="/agui")
    (snapshot,) = of(told, "MESSAGES_SNAPSHOT")
    assert [m["content"] for m in snapshot["messages"]] == ["stumble", "Turn 1: stumble"]


def test_approvals_are_interrupts_on_their_tool_calls(server, shop):
    paused = run(server, "refund 7 8")
    calls = [event["toolCallId"] for event in of(paused, "TOOL_CALL_START")]
    interrupts = paused[-1]["outcome"]["interrupts"]
    assert [(i["reason"], i["toolCallId"]) for i in interrupts] == [("tool_call", c) for c in calls]
    resume = answer(paused, {"approved": True}, {"approved": False, "note": "Too late."})
    told = run(server, None, resume=resume)
    assert {e["toolCallId"]: e["content"] for e in of(told, "TOOL_CALL_RESULT")} == {
        calls[0]: "refunded 7",
        calls[1]: "A person denied this call. Too late.",
    }
    assert (of(told, "TOOL_CALL_START"), told[-1]["outcome"]) == ([], {"type": "success"})
    again = run(server, None, resume=resume)
    assert (texts(again), again[-1]["result"]) == (texts(told), told[-1]["result"])
    assert shop.refunded == [7]


def test_a_resume_that_is_not_plain_decides_nothing(server, shop):
    paused = run(server, "refund 7 8")
    yes = {"approved": True}
    edits = [{"editedArgs": {"order": "nine"}}, {"editedArgs": [9]}, {"arguments": {"order": 9}}]
    wrong = [answer(paused, yes, no) for no in ("yes", 1, None, {}, {"approved": "false"})]
    wrong += [answer(paused, yes, yes | edit) for edit in edits]
    wrong += [answer(paused, yes), answer(paused, yes, yes) * 2, []]
    wrong.append([*answer(paused, yes, yes), {"interruptId": "nobody", "status": "resolved"}])
    for resume in wrong:
        told = run(server, "refund 7 8", resume=resume)
        assert [event["type"] for event in told] == ["RUN_STARTED", "RUN_ERROR"]
    assert run(server, "hello", resume=answer(paused, yes, yes))[-1]["type"] == "RUN_ERROR"
    assert (shop.refunded, len(server.http.get("/api/sessions/t").json()["pending"])) == ([], 2)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_client_can_drop_its_interrupts_and_go_on(server, shop, elsewhere):
    (interrupt,) = run(server, "refund 7")[-1]["outcome"]["interrupts"]
    if elsewhere:
        server.http.post("/api/sessions/t/cancel")
    told = run(server, "hello", resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
    assert (told[-1]["result"].endswith("hello"), shop.refunded) == (True, [])


def test_failure_and_cancellation_never_look_like_success(server):
    failed = run(server, "fail")[-1]
    assert (failed["type"], "the till is jammed" in failed["message"]) == ("RUN_ERROR", True)
    with server.http.stream("POST", "/agui/shop", json=body("hold")) as response:
        told = events(response)
        next(event for event in told if event["type"] == "TEXT_MESSAGE_CONTENT")
        server.http.post("/api/sessions/t/cancel")
        rest = list(told)
    assert (rest[0]["type"], rest[-1]["outcome"]) == ("TEXT_MESSAGE_END", {"type": "cancelled"})


def test_media_and_bad_requests(server):
    def image(**source):
        return [{"type": "text", "text": "see"}, {"type": "image", "source": source}]

    png = {"type": "data", "mimeType": "image/png"}
    for bad in [
        {},
        body(None),
        body("hello", state=[1]),
        body("hello", threadId=""),
        body(image(type="url", value=server.url)),
        body(image(**png, value="not base64")),
        body(image(**png, value="AAAA")),
    ]:
        refused = server.http.post("/agui/shop", json=bad)
        assert (refused.status_code, bool(refused.json()["error"]["message"])) == (400, True)
    assert server.http.post("/agui/shop", content="[" * 100_000).status_code == 400
    assert server.http.post("/agui", json=body("hello")).status_code == 400
    assert server.http.post("/agui/nobody", json=body("hello")).status_code == 404
    content = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    assert texts(run(server, image(**png, value=content))) == ["Turn 1: see [image/png]"]


def test_one_user_cannot_use_anothers_thread(shop):
    with Served(create_app(shop.agent, authenticate=lambda r: r.headers.get("user"))) as server:
        server.http.headers["user"] = "one"
        resume = answer(run(server, "refund 7"), True)
        server.http.headers["user"] = "two"
        assert run(server, None, resume=resume)[-1]["type"] == "RUN_ERROR"
        assert server.http.post("/agui", json=body("hello")).status_code == 404
    assert shop.refunded == []


@pytest.mark.slow
def test_the_npm_client(server, shop, tmp_path):
    node, npm = shutil.which("node"), shutil.which("npm")
    if not (node and npm):
        pytest.skip("needs node and npm")
    install = [npm, "install", "--prefix", tmp_path, "--ignore-scripts", "--no-audit", CLIENT]
    subprocess.run(install, check=True, timeout=600)
    script = shutil.copy(Path(__file__).with_name("agui_client.mjs"), tmp_path)
    shown = subprocess.check_output([node, script, server.url], timeout=PATIENCE)
    *told, branches = [tuple(json.loads(line).values()) for line in shown.splitlines()]
    assert told == [
        ([], ["assistant: Turn 1: hello"]),
        (
            ["tool_call"],
            ["assistant: One moment.", "tool: refunded 7", "assistant: Result: refunded 7"],
        ),
        (["input_required"], ["assistant: ", "tool: Oslo", "assistant: Result: Oslo"]),
        ([], ["reasoning: Hmm.", "assistant: Turn 1: stumble"]),
        (["failed"], []),
        (["shop"], ["painted", "Result: painted", "thanks", "Turn 2: thanks"]),
    ]
    assert (len(branches[1]), shop.refunded) == (4, [7])
