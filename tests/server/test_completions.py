"""OpenAI's protocol, through the official client."""

import openai
import pytest

from retinue import Blocked, FunctionAgent, Guard, LlmAgent, Workspace
from retinue.server import User, create_app
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.server.harness import Served, client
from tests.server.shop import Shop

PAINT = {"type": "function", "function": {"name": "paint", "parameters": {"type": "object"}}}


class Chat:
    """Keeps the conversation, as a front end does."""

    def __init__(self, server, stream=False, model="shop", key="ann"):
        self.api = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=client(""))
        self.messages, self.stream, self.model = [], stream, model

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.close()

    def say(self, text=None, **options):
        self.messages += [{"role": "user", "content": text}] if text else []
        options |= {"model": self.model, "messages": self.messages}
        if self.stream:
            with self.api.chat.completions.stream(**options) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = self.api.chat.completions.create(**options).choices[0].message
        self.messages.append(message.model_dump(include={"role", "content", "tool_calls"}))
        return message.tool_calls or message.content


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def server(shop):
    def authenticate(request):
        name = request.headers["authorization"].split()[1]
        return User(name, approves={"ann": "own", "maria": "all"}.get(name))

    with Served(create_app(shop.agent, authenticate=authenticate)) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_with_pauses(server, shop, stream):
    with Chat(server, stream) as chat:
        assert [model.id for model in chat.api.models.list()] == ["shop"]
        assert chat.say("hello") == "Turn 1: hello"
        assert '"order":7' in chat.say("refund 7 8").replace(" ", "")
        assert '"order":7' in chat.say("yes, but only half").replace(" ", "")
        assert '"order":8' in chat.say("yes").replace(" ", "")
        chat.messages.pop()  # The same "yes" again must not decide the next approval.
        assert '"order":8' in chat.say().replace(" ", "")
        assert chat.say("no: too late") == "Result: A person denied this call. too late"
        assert chat.say("ask").startswith("Which city?")
        assert chat.say("Oslo") == "Result: Oslo"
        assert chat.say("consult") == "Result: an aside"
    assert shop.refunded == [7]


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_once_a_reviewer_has_decided(server, shop, stream):
    with Chat(server, stream, key="bob") as chat, Chat(server, key="eve") as other:
        assert "reviewer" in chat.say("refund 7")
        assert "reviewer" in chat.say("yes")
        other.messages = chat.messages.copy()
        assert (other.say("yes"), shop.refunded) == ("Turn 3: yes", [])
        server.http.headers["authorization"] = "Bearer maria"
        (session,) = server.http.get("/api/pending").json()["sessions"]
        decisions = {session["pending"][0]["id"]: {"type": "allow"}}
        server.http.post(f"/api/sessions/{session['id']}/resume", json={"decisions": decisions})
        for _ in "once", "regenerated":
            assert chat.say("and?") == "Result: refunded 7\n\nTurn 2: and?"
            del chat.messages[-2:]
    assert shop.refunded == [7]


@pytest.mark.parametrize("stream", [False, True])
def test_the_request_gives_the_history_and_may_bring_tools(stream):
    model = ScriptedModel([call("paint", colour="red"), "Done.", "Welcome."])
    agent = LlmAgent("shop", model=model, instruction="Sell.")
    with Served(create_app(agent)) as server, Chat(server, stream) as chat:
        turns = ("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello")
        chat.messages = [{"role": role, "content": text} for role, text in turns]
        (made,) = chat.say("Paint it", tools=[PAINT] if not stream else [strict(PAINT)])
        assert (made.function.name, made.function.arguments) == ("paint", '{"colour":"red"}')
        chat.messages.append({"role": "tool", "tool_call_id": made.id, "content": "painted"})
        assert (chat.say(), chat.say("Thanks")) == ("Done.", "Welcome.")
    first, second, third = model.requests
    assert (first.instruction[:5], first.instruction[-9:]) == ("Sell.", "Be brief.")
    said = ["Hi", "Hello", "Paint it", "", "painted"]
    assert [message.text for message in second.messages] == said
    assert [message.text for message in third.messages] == [*said, "Done.", "Thanks"]


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


def test_history_and_system_messages_pass_the_input_guard():
    echo = FunctionModel(lambda r: " ".join([r.instruction, *(m.text for m in r.messages)]))
    guard = Guard(input=lambda text, ctx: text.replace("4111", "####"))
    app = create_app(LlmAgent("shop", model=echo), filters=[guard])
    with Served(app) as server, Chat(server) as chat:
        chat.messages = [{"role": r, "content": "4111"} for r in ("system", "user", "assistant")]
        reply = chat.say("4111")
    assert (reply.count("####"), "4111" in reply) == (4, False)


def test_errors_have_openais_form_and_a_failed_run_is_not_retried():
    runs = []
    agent = FunctionAgent(lambda ctx: runs.append(ctx.run_id) or 1 / 0, name="shop")
    with Served(create_app(agent)) as server:
        with Chat(server, model="nobody") as chat, pytest.raises(openai.NotFoundError):
            chat.say("hello")
        for stream in False, True:
            with Chat(server, stream) as chat, pytest.raises(openai.APIError, match="by zero"):
                chat.say("hello")
        for body in "{", "[]", '{"model": "shop", "messages": []}':
            refused = server.http.post("/v1/chat/completions", content=body)
            assert refused.json()["error"]["type"] == "invalid_request_error"
    assert len(runs) == 2


def test_an_idempotency_key_runs_a_request_once(server):
    with Chat(server) as chat:
        for _ in range(2):
            chat.messages = []
            assert chat.say("hello", extra_headers={"Idempotency-Key": "k"}) == "Turn 1: hello"
    listed = server.http.get("/api/sessions", headers={"authorization": "Bearer ann"})
    assert len(listed.json()["sessions"]) == 1


def test_what_a_clients_tool_returns_passes_the_input_guard():
    def check(text, ctx):
        if "password" in text:
            raise Blocked("No passwords.")
        return text.replace("4111", "####")

    def answer(request):
        return request.messages[-1].text if request.messages[-1].role == "tool" else call("paint")

    app = create_app(LlmAgent("shop", model=FunctionModel(answer)), filters=[Guard(input=check)])
    with Served(app) as server:
        for given, reply in ("card 4111", "card ####"), ("my password", "No passwords."):
            with Chat(server) as chat:
                [asked] = chat.say("hello", tools=[PAINT])
                chat.messages.append({"role": "tool", "tool_call_id": asked.id, "content": given})
                assert chat.say(tools=[PAINT]) == reply


@pytest.mark.parametrize("shared", [False, True])
def test_a_fixed_workspace_that_a_function_gives_is_refused_to_many_users(tmp_path, shared):
    model = ScriptedModel([call("fs_write", path="a.txt", content="mine"), "Done."])
    files = Workspace(tmp_path, shared=shared)
    agent = LlmAgent("shop", model=model, tools=lambda ctx: files.tools("fs_write"))
    with Served(create_app(agent, authenticate=lambda request: "ann")) as server:
        body = {"model": "shop", "messages": [{"role": "user", "content": "Write"}]}
        done = server.http.post("/v1/chat/completions", json=body).is_success
    assert done == (tmp_path / "a.txt").exists() == shared
