"""A remote that misbehaves, and credentials."""

import logging
import socket
import traceback

import pytest

from retinue import AgentError, AgentTool, Answer, Retry, Runner, UsageError
from retinue.agents.remote import RemoteA2aAgent, RemoteError
from retinue.testing import call
from tests.remote.harness import serve
from tests.remote.test_answers import WAYS, shown
from tests.remote.test_pauses import decide, tasks
from tests.support.parts import llm, run
from tests.support.processes import python

KEY = "sk-0123456789abcdef"


async def failure(runner, text="Hello"):
    """The error of a run, which names the agent and its URL and leaves no answer behind."""
    with pytest.raises(AgentError) as caught:
        await runner.run(text, session_id="s")
    error = caught.value
    assert error.type_name == "RemoteError"
    assert f"Remote agent 'weather' at {runner.agent.agent_base_url} " in str(error)
    assert error.result.messages[-1].role == "user"
    return error


@pytest.fixture
async def quick_polls(remote, monkeypatch):
    await remote().initialize()  # The agent is the one to import the SDK.
    monkeypatch.setattr("retinue.agents.remote.peer.FIRST_POLL", 0.001)


@pytest.mark.usefixtures("server")
async def test_a_remote_that_is_down_leaves_nothing_in_doubt():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        agent = RemoteA2aAgent("weather", agent_base_url=url, connect_timeout=1)
        error = await failure(Runner(agent))
        with pytest.raises(RemoteError, match="gave no usable card"):
            await agent.initialize()
    assert error.result.pending == []


async def test_a_remote_that_dies_is_lost_and_then_takes_no_message(quick_polls):
    with serve() as doomed:
        agent, idle = (RemoteA2aAgent("weather", agent_base_url=doomed.url) for _ in range(2))
        await idle.initialize()
        with pytest.raises(AgentError, match="was lost before its task had ended: no connection"):
            async with Runner(agent).stream("hang") as stream:
                async for event in stream:
                    if event.kind == "text_delta":
                        doomed.kill()
    error = await failure(Runner(idle))
    assert "took no message: no connection" in str(error)
    assert error.result.pending == []


@pytest.mark.parametrize(
    ("prefix", "detail"),
    [
        ("/missing", "HTTP 404"),
        ("/html", "Failed to parse JSON"),
        ("/list", "must be a JSON object"),
        ("/bare", "offers no JSONRPC or HTTP+JSON interface"),
        ("/zipped", "compressed"),
        ("/emigrated", "redirects to http://localhost"),
    ],
)
async def test_a_broken_card(remote, prefix, detail):
    error = await failure(Runner(remote(prefix)))
    assert "gave no usable card" in str(error) and detail in str(error)
    assert error.result.pending == []


async def test_a_message_that_was_turned_away_is_sent_on_resume(server, remote):
    runner = Runner(remote("/unreliable"))
    server.set(status=401)
    assert "HTTP 401 Unauthorized. Check its headers=." in str(await failure(runner))
    with pytest.raises(AgentError, match="HTTP 401"):
        await runner.resume("s")
    server.set()
    assert (await runner.resume("s")).text == "echo: Hello"
    assert server.texts() == ["Hello"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("word", "fact"),
    [
        ("fail", "failed the task: Out of credit"),
        ("reject", "rejected the task: Not my field"),
        ("crash", "failed the task"),
    ],
)
async def test_a_task_that_does_not_complete(remote, quick_polls, way, word, fact):
    assert fact in str(await failure(Runner(remote(way)), word))


@pytest.mark.parametrize(
    ("decision", "text", "sent"),
    [(Retry(), "echo: Hello", 2), (Answer("By hand"), "By hand", 1)],
)
async def test_a_message_that_may_have_arrived_is_in_doubt(server, remote, decision, text, sent):
    runner = Runner(remote("/unreliable"))
    server.set(cut=0)
    assert "gave no answer" in str(await failure(runner))
    server.set()
    paused = await runner.resume("s")
    assert [(p.kind, p.tool) for p in paused.pending] == [("in_doubt", "send to weather")]
    assert (await decide(runner, paused, decision)).text == text
    assert len(server.log()) == sent


async def test_the_same_message_in_the_next_turn_is_in_doubt_and_keeps_its_id(server, remote):
    runner = Runner(remote("/unreliable"))
    server.set(cut=0)
    await failure(runner)
    server.set()
    paused = await runner.run("Hello", session_id="s")
    assert ([p.kind for p in paused.pending], len(server.log())) == (["in_doubt"], 1)
    assert (await decide(runner, paused, Retry())).text == "echo: Hello"
    assert [entry["message"] for entry in server.log()] == [paused.pending[0].idempotency_key] * 2


@pytest.mark.parametrize(
    ("fault", "told"), [({"cut": 0}, ["Pay", "Hello"]), ({"status": 429}, ["[user]: Pay\n\nHello"])]
)
async def test_a_new_message_repeats_only_what_surely_never_arrived(server, remote, fault, told):
    runner = Runner(remote("/unreliable"))
    server.set(**fault)
    await failure(runner, "Pay")
    server.set()
    assert (await runner.run("Hello", session_id="s")).status == "ok"
    assert server.texts() == told


@pytest.mark.parametrize(
    ("fault", "again", "status"),
    [({"cut": 0}, "Pay", "paused"), ({"cut": 0}, "Hello", "ok"), ({"status": 429}, "Pay", "ok")],
)
async def test_a_model_that_delegates_again(server, remote, fault, again, status):
    server.set(**fault)
    script = [call("weather", request="Pay"), call("weather", request=again), "Done"]
    boss = llm("boss", *script, tools=[AgentTool(remote("/unreliable"))])
    assert (await run(boss)).status == status


@pytest.mark.parametrize("events", [1, 4, 5])
async def test_a_dropped_stream_is_made_good_by_polling(server, remote, events):
    server.set(cut=events)
    result = await run(remote("/unreliable"), "pieces")
    assert result.text == "".join(shown(result)) == "It is sunny."
    assert server.texts() == ["pieces"]


async def test_a_dropped_stream_that_cannot_be_made_good(server, remote, quick_polls):
    server.set(cut=4, then=502)
    error = await failure(Runner(remote("/unreliable")), "pieces")
    assert "was lost before its task had ended: HTTP 502" in str(error)


async def test_a_timeout_cancels_the_task(server, remote):
    error = await failure(Runner(remote(timeout=1)), "hang")
    assert "gave no answer within its timeout of 1 s" in str(error)
    assert tasks(server, "cancel") == tasks(server)


@pytest.mark.parametrize("way", ["", "/polled"])
async def test_a_response_over_the_limit(remote, quick_polls, monkeypatch, way):
    monkeypatch.setattr("retinue.agents.remote.wire.MAX_RESPONSE_BYTES", 100_000)
    assert "over the limit of 100,000 bytes" in str(await failure(Runner(remote(way)), "flood"))


@pytest.mark.parametrize("prefix", ["/aliased", "/moved"])
async def test_requests_keep_to_the_origin_that_was_given(server, remote, prefix):
    await run(remote(prefix, headers={"X-Key": KEY}))
    headers = server.log()[0]["headers"]
    assert (f"http://{headers['host']}", headers["x-key"]) == (server.url, KEY)


@pytest.mark.parametrize("in_url", [False, True])
async def test_credentials_reach_the_remote_and_nothing_else(server, caplog, in_url):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", f"//me:{KEY}@") if in_url else server.url
    headers = None if in_url else {"Authorization": f"Bearer {KEY}"}
    runner = Runner(RemoteA2aAgent("weather", agent_base_url=url, headers=headers))
    await runner.run("Hello", session_id="s")
    error = await failure(runner, "fail")
    token = server.log()[0]["headers"]["authorization"].split()[1]
    journal = await runner.session_service.export_session(session_id="s")
    written = [journal, caplog.text, *traceback.format_exception(error), repr(error.result.events)]
    assert "Out of credit B" in journal
    assert [text for text in written if KEY in text or token in text] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"agent_base_url": f"localhost/{KEY}"}, "not an HTTP URL"),
        ({"agent_base_url": None}, "not an HTTP URL"),
        ({"agent_base_url": f"http://localhost?key={KEY}"}, "has a query"),
        ({"headers": {"X-Key": f"{KEY}\n"}}, "not one line of ASCII"),
        ({"headers": {f"X-Key: {KEY}": ""}}, "name that HTTP does not allow"),
        ({"headers": [KEY]}, "must be a dict"),
        ({"timeout": 0}, "seconds above 0"),
        ({"connect_timeout": None}, "seconds above 0"),
        ({"sub_agents": []}, "TransferAgent"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(UsageError, match=words) as caught:
        RemoteA2aAgent("weather", **{"agent_base_url": "http://localhost", **options})
    assert KEY not in str(caught.value)


def test_without_the_extra_it_can_be_built_and_names_the_install_command():
    code = (
        "import sys; sys.modules['a2a'] = sys.modules['httpx'] = None\n"
        "from retinue import Runner\n"
        "from retinue.agents.remote import RemoteA2aAgent\n"
        "Runner(RemoteA2aAgent('weather', agent_base_url='http://localhost')).run_sync('Hi')"
    )
    child = python(code)
    assert child.stderr.strip().endswith("run: pip install '.[a2a]'")
