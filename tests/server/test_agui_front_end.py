"""What an AG-UI client brings: tools, context, its own history and its state."""

import random

import pytest

from retinue import (
    AgentTool,
    Caller,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    Guard,
    LlmAgent,
    Message,
    ModelResponse,
    Runner,
    ToolCall,
    UsageError,
)
from retinue.server import create_app
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.server.harness import Served
from tests.server.test_agui import body, of, run, texts

PAINT = {"name": "paint", "description": "Paints the page", "parameters": {"type": "object"}}


def said(*turns):
    """Messages whose text is also their id. A question starts with q."""
    return [{"id": t, "role": "user" if t[0] == "q" else "assistant", "content": t} for t in turns]


def read(request):
    return [message.text for message in request.messages]


@pytest.mark.parametrize("authenticate", [None, lambda request: "ann"])
def test_a_call_of_a_front_end_tool_pauses_until_its_result_comes(authenticate):
    calls = [ToolCall("paint", {"colour": colour}) for colour in ("red", "blue")]
    model = ScriptedModel([ModelResponse(tool_calls=calls), "Done."])
    with Served(create_app(LlmAgent("shop", model=model), authenticate=authenticate)) as server:
        told = run(
            server, "Paint", tools=[PAINT], context=[{"description": "Page", "value": "Home"}]
        )
        starts = of(told, "TOOL_CALL_START")
        red, blue = ids = [event["toolCallId"] for event in starts]
        assert told[-1]["outcome"] == {"type": "success", "pendingToolCallIds": ids}
        assert of(told, "TOOL_CALL_ARGS")[0]["delta"].replace(" ", "") == '{"colour":"red"}'
        messages = of(told, "MESSAGES_SNAPSHOT")[0]["messages"]
        assert {message["name"] for message in messages[1:]} == {"shop"}
        messages.append({"id": "1", "role": "tool", "toolCallId": red, "content": "painted"})
        messages.append(
            {"id": "2", "role": "tool", "toolCallId": blue, "content": "", "error": "No blue."}
        )
        for _ in "once", "again":
            told = run(server, None, messages=messages, tools=[PAINT])
            assert (texts(told), of(told, "TOOL_CALL_RESULT")) == (["Done."], [])
    first, second = model.requests
    assert ([tool.name for tool in first.tools], first.instruction[-10:]) == (
        ["paint"],
        "Page: Home",
    )
    painted, failed = second.messages[-2:]
    assert (painted.text, failed.is_error, "No blue." in failed.text) == ("painted", True, True)


def test_a_user_may_type_on_past_a_front_end_tool():
    model = ScriptedModel([call("paint"), "Fine."])
    with Served(create_app(LlmAgent("shop", model=model))) as server:
        (snapshot,) = of(run(server, "Paint", tools=[PAINT]), "MESSAGES_SNAPSHOT")
        assert texts(run(server, None, messages=snapshot["messages"] + said("q2"))) == ["Fine."]


def test_a_front_end_tool_replaces_no_tool_and_reaches_no_delegate():
    def paint():
        """Paint."""
        return "by the server"

    inner = ScriptedModel(["Aside"])
    model = ScriptedModel([call("paint"), call("expert", request="Well?"), "Done."])
    agent = LlmAgent("shop", model=model, tools=[paint, AgentTool(LlmAgent("expert", model=inner))])
    with Served(create_app(agent)) as server:
        told = run(server, "Paint", tools=[PAINT, PAINT | {"name": "scroll"}])
        assert server.http.post("/agui", json=body("Hi", tools=[PAINT] * 129)).status_code == 400
    assert of(told, "TOOL_CALL_RESULT")[0]["content"] == "by the server"
    assert not inner.requests[0].tools


def test_the_model_reads_the_history_that_the_client_shows(tmp_path):
    requests = []
    model = FunctionModel(lambda request: requests.append(read(request)) or f"a{len(requests)}")
    shown = [
        ["q0", "a0", "q1"],  # Initial messages.
        ["q0", "a0", "q1", "a1", "q2", "q3"],  # Two queued ones.
        ["q0", "a0", "q1", "a1", "q2", "q3"],  # The reply is regenerated.
        ["q0", "a0", "q1", "a1", "q4"],  # A message is edited.
        ["q0", "a0", "q1", "an edit", "q4", "a4", "q5"],
        ["q0", "a0", "q1", "a1", "q2", "q3", "a2", "q6"],  # An earlier branch.
    ]
    with Served(
        create_app(LlmAgent("shop", model=model), session_service=tmp_path / "s")
    ) as server:
        for turns in shown:
            run(server, None, messages=said(*turns))
        for _ in "once", "regenerated":
            run(server, None, messages=said("q"), threadId="other")
    joined = ["|".join(turns).replace("q2|q3", "q2\n\nq3").split("|") for turns in shown]
    assert requests == [*joined, ["q"], ["q"]]


def test_what_a_client_never_saw_stays_in_the_history():
    def look():
        """Look."""
        return "found"

    model = ScriptedModel([call("look"), "a1", "Noted", "a2"])
    app = create_app(LlmAgent("shop", model=model, tools=[look]), authenticate=lambda r: "ann")
    with Served(app) as server:
        run(server, None, messages=said("q1"))
        server.http.post("/api/sessions/t/runs", json={"message": "From elsewhere"})
        run(server, None, messages=said("q1", "a1", "q2"))
    assert read(model.requests[-1]) == ["q1", "", "found", "a1", "From elsewhere", "Noted", "q2"]


def test_state_streams_as_far_as_the_user_may_see_and_a_client_can_delete_a_key():
    def write(ctx):
        if ctx.message == "q1":
            ctx.state.update({"a/b": 1, "secret": 2})
        return "a1"

    keys = FunctionAgent(lambda ctx: " ".join(sorted(ctx.state)), name="keys")
    agent = ChainAgent("shop", sub_agents=[FunctionAgent(write), keys])
    with Served(create_app(agent, authenticate=lambda r: "ann", client_state=["a/b"])) as server:
        told = run(server, None, messages=said("q1"), state={})
        (event,) = of(told, "STATE_DELTA")
        assert event["delta"] == [{"op": "add", "path": "/a~1b", "value": 1}]
        assert told.index(event) < told.index(of(told, "STEP_FINISHED")[-1])
        # A page that has just loaded has an empty state too, and means nothing by it.
        assert texts(run(server, None, messages=said("q2"), state={}))[-1] == "a/b secret"
        cut_off = said("q2", "a1", "q3")  # Nor does one that left before the run had ended.
        assert texts(run(server, None, messages=cut_off, state={}))[-1] == "a/b secret"
        followed = cut_off + said("a1", "a/b secret", "q4")
        assert texts(run(server, None, messages=followed, state={}))[-1] == "secret"


def test_attachments_have_the_limit_of_the_api():
    source = {"type": "data", "value": "iVBORw0KGgowMDAw", "mimeType": "image/png"}
    with Served(create_app(FunctionAgent(lambda ctx: len(ctx.media), name="shop"))) as server:
        images = [{"type": "image", "source": source}] * 101
        assert texts(run(server, images[1:])) == ["100"]
        assert server.http.post("/agui", json=body(images)).status_code == 400


async def test_a_queued_message_keeps_what_its_client_brought():
    history = Message("user", "q0"), Message("assistant", "a0", "shop")
    caller = Caller(context="Page: Home", history=history)
    agent = LlmAgent("shop", model=FunctionModel(lambda request: "|".join(read(request))))
    runner = Runner(agent)
    job = await runner.enqueue("q1", session_id="s", caller=caller)
    assert (await job.result()).text == "q0|a0|q1"
    with pytest.raises(UsageError, match="cannot be stored"):
        await runner.run("q2", caller=Caller(metadata={"open": open}))


def counting():
    """An agent that answers "a1", "a2" and so on, and the texts of each request."""
    requests = []
    model = FunctionModel(lambda request: requests.append(read(request)) or f"a{len(requests)}")
    return LlmAgent("shop", model=model), requests


def test_the_first_message_can_be_edited():
    agent, requests = counting()
    with Served(create_app(agent)) as server:
        run(server, None, messages=said("q1"))
        run(server, None, messages=said("q1", "a1", "q2"))
        run(server, None, messages=[said("q1")[0] | {"content": "q1, edited"}])
        run(server, None, messages=said("q from a page that was reloaded"))
    assert requests[2:] == [["q1, edited"], ["q1, edited", "a3", "q from a page that was reloaded"]]


def test_a_client_with_one_id_for_all_messages_loses_no_turn():
    agent, requests = counting()
    with Served(create_app(agent)) as server:
        for text in "yes", "no", "yes":
            run(server, text)
    assert requests[-1] == ["yes", "a1", "no", "a2", "yes"]


def test_a_turn_that_came_over_a2a_stays():
    agent, requests = counting()
    message = {"messageId": "m", "contextId": "t", "role": "ROLE_USER", "parts": [{"text": "A2A"}]}
    with Served(create_app(agent)) as server:
        run(server, None, messages=said("q1"))
        server.http.post(
            "/a2a/shop/message:send", json={"message": message}, headers={"A2A-Version": "1.0"}
        )
        run(server, None, messages=said("q1", "a1", "q2"))
        run(server, None, messages=said("q1", "a1", "q2", "a3", "q3"))
    assert requests[-1] == ["q1", "a1", "A2A", "a2", "q2", "a3", "q3"]


def test_the_model_reads_what_the_client_shows_after_any_edits(monkeypatch):
    rng, shown = random.Random(0), said("q", "a")
    rule = {"id": "rule", "role": "system", "content": "Be brief."}
    model = FunctionModel(lambda request: f"a{len(request.messages)}.")
    with Served(create_app(LlmAgent("shop", model=model))) as server:
        for number in range(40):
            at = rng.randrange(1, len(shown))
            if (chance := rng.random()) < 0.2:
                shown[at] = shown[at] | {"content": f"edit {number}."}
            elif chance < 0.4:
                del shown[at + 2 - at % 2 :]
            if number % 3 == 0:  # As if another server took this request.
                monkeypatch.setattr("retinue.server.agui.history._SECRET", bytes(number))
            shown += said(f"q{number}")
            (reply,) = texts(run(server, None, messages=[rule, *shown]))
            assert read(model.requests[-1]) == [message["content"] for message in shown]
            assert model.requests[-1].instruction.endswith("Be brief.")
            shown.append({"id": f"a{number}", "role": "assistant", "content": reply})
        malformed = server.http.post(
            "/agui", json=body(None, messages=[rule, *shown, {"role": "user"}])
        )
    assert f"At messages.{len(shown) + 1}.user.id" in malformed.text


def test_text_that_a_guard_replaced_is_not_taken_back_from_a_client():
    pay = FunctionTool(lambda: "Paid", name="pay", description="Pays", requires_approval=True)
    model = ScriptedModel([call("pay"), "a1", "a2", call("pay")])
    guard = Guard(input=lambda text, ctx: text.replace("4111", "####"))
    shown = [{"id": "1", "role": "user", "content": "Card 4111"}]  # It ignores every snapshot.
    with Served(create_app(LlmAgent("shop", model=model, tools=[pay]), filters=[guard])) as server:
        told = run(server, None, messages=shown)
        (interrupt,) = told[-1]["outcome"]["interrupts"]
        yes = {"interruptId": interrupt["id"], "status": "resolved", "payload": True}
        told += (resumed := run(server, None, messages=shown, resume=[yes]))
        told += run(server, None, messages=shown + said("a1", "q2"))
        told += (paused := run(server, None, messages=shown + said("a1", "q2", "a2", "q3")))
    assert (texts(resumed), "4111" in str(told)) == (["a1"], False)
    assert of(paused, "MESSAGES_SNAPSHOT")[0]["messages"][0]["content"] == "Card ####"
    assert read(model.requests[-1]) == ["Card ####", "", "Paid", "a1", "q2", "a2", "q3"]


@pytest.mark.parametrize("first", [["a0"], ["q0", "a0"]])
def test_a_guarded_thread_that_began_with_history_keeps_its_turns(first):
    look = FunctionTool(lambda: "Found", name="look", description="Looks")
    model = ScriptedModel([call("look"), "a1", "a2", "a3"])
    app = create_app(
        LlmAgent("shop", model=model, tools=[look]),
        filters=[Guard(input=lambda text, ctx: None)],
        authenticate=lambda request: "ann",
    )
    with Served(app) as server:
        for later in ["q1"], ["q1", "a1", "q2"], ["q1", "a1", "q2", "a2", "q3"]:
            # Other bytes each time, as after a snapshot or a reload.
            run(server, None, messages=[m | {"name": later[-1]} for m in said(*first, *later)])
    assert read(model.requests[-1])[1:] == ["", "Found", "a1", "q2", "a2", "q3"]


def test_the_store_alone_cannot_confirm_a_guess_at_masked_history(monkeypatch):
    def stored_digest():
        digests = []
        agent = FunctionAgent(lambda ctx: digests.append(ctx.caller.shown) or "a", name="shop")
        guard = Guard(input=lambda text, ctx: text.replace("4111", "####"))
        with Served(create_app(agent, filters=[guard])) as server:
            run(server, None, messages=said("q 4111", "a0", "q1"))
        return digests[0]

    here = stored_digest()
    monkeypatch.setattr("retinue.server.agui.history._SECRET", b"that of another process")
    assert stored_digest() != here


def test_a_file_in_a_tools_result_is_refused_and_not_dropped():
    source = {"type": "data", "value": "iVBORw0KGgowMDAw", "mimeType": "image/png"}
    with Served(create_app(LlmAgent("shop", model=ScriptedModel([call("paint")])))) as server:
        (start,) = of(run(server, "Paint", tools=[PAINT]), "TOOL_CALL_START")
        result = {"id": "r", "role": "tool", "toolCallId": start["toolCallId"]}
        result["content"] = [{"type": "image", "source": source}]
        answer = server.http.post("/agui", json=body(None, messages=[result]))
    assert (answer.status_code, "takes no file" in answer.text) == (400, True)
