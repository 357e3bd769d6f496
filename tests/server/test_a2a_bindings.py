"""A2A over HTTP+JSON, and what its tasks carry besides text."""

import httpx
import pytest
from google.protobuf.json_format import MessageToDict

from retinue import FunctionAgent, LlmAgent, Media
from retinue.server import create_app
from retinue.testing import ScriptedModel, call
from tests.server.harness import Served
from tests.server.shop import Shop
from tests.server.test_a2a import (
    CARD,
    PNG,
    Caller,
    ClientConfig,
    calling,
    create_client,
    errors,
    message,
    reply,
    rpc,
    state,
)

VERSION = {"A2A-Version": "1.0"}


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_conversation_with_a_pause_over_http_json(streaming):
    shop = Shop()
    with Served(create_app(shop.agent)) as server:
        async with httpx.AsyncClient(verify=False) as http:
            config = ClientConfig(
                httpx_client=http, streaming=streaming, supported_protocol_bindings=["HTTP+JSON"]
            )
            caller = Caller(await create_client(server.url, config))
            task = await caller.send("refund 7", context="a:b/100%", id="m/1:2")
            assert state(await caller.get(task.id)) == "input_required"
            assert reply(await caller.send("yes", task=task.id)) == "Result: refunded 7"
            assert state(await caller.cancel((await caller.send("ask")).id)) == "canceled"
            assert len((await caller.list()).tasks) == 2
            with pytest.raises(errors.TaskNotFoundError):
                await caller.get("nothing")


def test_the_slash_that_clients_add_and_bodies_that_are_not_json():
    with Served(create_app(Shop().agent)) as server:
        assert "task" in rpc(server, "SendMessage", message(), path="/a2a/shop/").json()["result"]
        sent = server.http.post("/a2a/shop/message:send/", json=message(), headers=VERSION)
        assert "task" in sent.json()
        plain = {"content": "Hello", "headers": VERSION | {"Content-Type": "text/plain"}}
        assert server.http.post("/a2a/shop", **plain).json()["error"]["code"] == -32005
        assert server.http.post("/a2a/shop/message:send", **plain).is_client_error
        assert server.http.post("/a2a/shop/message:send", content="{").status_code == 400
        assert server.http.get("/a2a/shop/nothing").status_code == 404
        files = [{"raw": "iVBORw0KGgowMDAw", "mediaType": "image/png"}] * 101
        assert rpc(server, "SendMessage", message(parts=files)).json()["error"]["code"] == -32602


def test_the_1_0_card_has_no_0_3_fields():
    with Served(create_app(Shop().agent, token="sesame")) as server:
        new, old = server.http.get(CARD, headers=VERSION), server.http.get(CARD)
        again = server.http.get(CARD, headers=VERSION | {"If-None-Match": new.headers["etag"]})
    assert old.json().keys() - new.json().keys() == {
        "url",
        "preferredTransport",
        "protocolVersion",
        "security",
    }
    assert (new.headers["vary"], old.headers["vary"]) == ("A2A-Version", "A2A-Version")
    assert new.headers["last-modified"].endswith(" GMT")
    assert (again.status_code, new.headers["etag"] == old.headers["etag"]) == (304, False)


def test_an_agent_reads_the_callers_ids_and_typed_output_is_data():
    def shop(ctx):
        return {"id": ctx.caller.message_id, **ctx.caller.metadata}

    with Served(create_app(FunctionAgent(shop))) as server:
        params = message(metadata={"order": 7}) | {"metadata": {"tenant": "north"}}
        (artifact,) = rpc(server, "SendMessage", params).json()["result"]["task"]["artifacts"]
    assert [part["data"] for part in artifact["parts"]] == [
        {"id": "m", "order": 7, "tenant": "north"}
    ]


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_number_that_protobuf_would_round_goes_as_text(streaming):
    agent = FunctionAgent(lambda ctx: {"n": int(ctx.message)}, name="shop")
    with Served(create_app(agent)) as server:
        async with calling(server.url, streaming=streaming) as caller:
            assert str(2**53 + 1) in reply(await caller.send(str(2**53 + 1)))
            assert MessageToDict((await caller.send("7")).artifacts[0].parts[0].data) == {"n": 7}


@pytest.mark.parametrize("authenticate", [None, lambda request: "ann"])
async def test_a_runs_files_are_artifacts_for_those_who_may_see_them(authenticate):
    def draw():
        """Draw."""
        return Media.from_bytes(PNG, "chart.png")

    agent = LlmAgent("shop", model=ScriptedModel([call("draw"), "Here."]), tools=[draw])
    with Served(create_app(agent, authenticate=authenticate)) as server:
        async with calling(server.url, streaming=True) as caller:
            told = [event async for event in caller.stream("Draw")]
            task = await caller.get(told[0].task.id)
    streamed = [part for event in told for part in event.artifact_update.artifact.parts]
    for parts in streamed, [part for artifact in task.artifacts for part in artifact.parts]:
        files = [(part.filename, part.media_type, part.raw) for part in parts if part.raw]
        assert files == ([] if authenticate else [("chart.png", "image/png", PNG)])
