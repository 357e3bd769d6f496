"""Crews that use no part of Retinue, behind the loopback endpoint."""

import os
import socket
from pathlib import Path
from unittest.mock import Mock

import pytest

from retinue import Limits, UsageError
from retinue.testing import FunctionModel, call, run_chaos, run_multiagent
from retinue.testing.foreign.network import is_loopback, reaching_only, serves_no_models
from tests.support.in_process import retinue
from tests.support.provider import KEY, error

FILE = "run.jsonl"
NAMED = {name: {"prompt_has": f"You are {name}"} for name in ("triage", "billing")}

SHOP = """
from dataclasses import dataclass

paid = []

@dataclass
class Receipt:
    order: int

class Tool:
    def __init__(self, fn):
        self.run = lambda **arguments: fn(object(), **arguments)

@Tool
def refund(context, order: int) -> Receipt:
    paid.append(order)
    return Receipt(order)
"""
CREW = """
import json, os, uuid
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from shop import refund

URL = os.environ["OPENAI_BASE_URL"]
TOOLS = {"triage": ["ask_billing", "search"], "billing": ["refund"]}

def post(route, body):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    try:
        with urlopen(Request(URL + route, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)
    except HTTPError as error:
        error.close()
        raise

def agent(name, text):
    said = [{"role": "system", "content": f"You are {name}."}, {"role": "user", "content": text}]
    tools = [
        {"type": "function", "function": {"name": tool, "parameters": {"type": "object"}}}
        for tool in sorted(TOOLS[name], key=lambda _: uuid.uuid4())
    ]
    while True:
        body = {"model": "m", "messages": said, "tools": tools, "temperature": 0}
        said.append(reply := post("/chat/completions", body)["choices"][0]["message"])
        for one in reply.get("tool_calls", ()):
            one["id"] = uuid.uuid4().hex
            tool, arguments = one["function"]["name"], json.loads(one["function"]["arguments"])
            if tool == "ask_billing":
                result = agent("billing", arguments["request"])
            else:
                result = f"Paid {refund.run(**arguments).order}" if tool == "refund" else "Found"
            said.append({"role": "tool", "tool_call_id": one["id"], "content": result})
        if "tool_calls" not in reply:
            return reply["content"]

def run():
    return agent("triage", "Refund order 7")

def careless():
    try:
        run()
    except OSError:
        pass
    return "Done"

def in_code():
    return agent("billing", "Refund order 7")
"""


def answer(body):
    first, *_, last = body["messages"]
    if last["role"] == "tool":
        return last["content"]
    if "billing" in first["content"]:
        return call("refund", order=7)
    return call("ask_billing", request="Order 7, please")


def paid():
    return __import__("shop").paid


@pytest.fixture(autouse=True)
def crew(write, provider):
    write("shop.py", SHOP)
    write("crew.py", CREW)
    provider.script = answer


def record(members=NAMED, orchestrator="crew:run"):
    options = {"record": FILE, "live_tools": True, "tools": ["shop:refund"]}
    return run_multiagent(orchestrator, members, **options).assert_healthy()


def test_a_crew_is_replayed_with_no_model_no_key_and_no_refund(provider, monkeypatch):
    before, live = dict(os.environ), record()
    assert os.environ == before and provider.requests[0]["temperature"] == 0
    monkeypatch.delenv("OPENAI_API_KEY")
    assert run_multiagent("crew:run", NAMED, recording=FILE, tools=["shop:refund"]) == live
    live.assert_reached("billing", by="triage", containing="please", times=1)
    live.assert_effects([call("refund", order=7)])
    assert (live.final_output, paid(), len(provider.requests)) == ("Paid 7", [7], 4)
    assert KEY not in Path(FILE).read_text()
    assert __import__("shop").refund.run(order=1).order == 1 and paid() == [7, 1]


def test_a_call_of_a_tool_that_is_not_named_is_kept_from_the_crew():
    record()
    for orchestrator in "crew:run", "crew:careless":
        report = run_multiagent(orchestrator, NAMED, recording=FILE)
        assert "--tool module:refund" in report.error and "--allow-tool refund" in report.error
    assert (
        "the tool 'refund'"
        in run_multiagent("crew:run", NAMED, live=True, tools="shop:refund").error
    )
    faked = run_multiagent(
        "crew:run", NAMED, live=True, tools={"shop:refund": lambda order: {"order": 0}}
    )
    assert (faked.final_output, paid()) == ("Paid 0", [7])
    allowed = run_multiagent("crew:run", NAMED, live=True, allow_tools=["refund"]).assert_healthy()
    assert [(use.name, use.result) for use in allowed.tool_calls] == [("refund", "Paid 7")]


def test_a_function_of_the_same_name_that_the_crew_never_calls_breaks_the_test(write):
    write("other.py", "def refund(order): ...")
    report = run_multiagent("crew:run", NAMED, live=True, tools=["other:refund"])
    assert "without calling the function" in report.problems[0]


GOES_ON = """
import asyncio, crew

def make(paid):
    async def pay(order, *, note="none"):
        paid.append(order)
        return note
    return pay

pay = make(paid := [])

async def run():
    ask = {"model": "m", "input": await pay(7)}
    first = await asyncio.to_thread(crew.post, "/responses", ask)
    ask |= {"input": "More", "previous_response_id": first["id"]}
    second = await asyncio.to_thread(crew.post, "/responses", ask)
    return second["output"][0]["content"][0]["text"]
"""


def test_an_async_closure_and_a_conversation_that_goes_on_by_id(write):
    write("goes_on.py", GOES_ON)
    model = FunctionModel(lambda asked: "+".join(message.text for message in asked.messages))
    options = {"model": model, "tools": ["goes_on:pay"]}
    live = run_multiagent("goes_on:run", record=FILE, live_tools=True, **options).assert_healthy()
    assert run_multiagent("goes_on:run", recording=FILE, tools=["goes_on:pay"]) == live
    assert (live.final_output, __import__("goes_on").paid) == ("none+none+More", [7])


def test_a_persona_replaces_what_was_recorded_under_no_name():
    assert record({}).messages == []
    crew = NAMED | {"billing": NAMED["billing"] | {"facts": {"order 7": "Paid 7"}}}
    report = run_multiagent("crew:run", crew, recording=FILE, tools=["shop:refund"])
    report.assert_healthy().assert_reached("billing").assert_effects([])
    skipped = run_multiagent("crew:in_code", crew, recording=FILE)
    assert "2 of the model of triage" in skipped.problems[0]


@pytest.mark.parametrize(
    ("orchestrator", "entry", "fix"),
    [
        ("crew:run", {"prompt_has": "You are biling"}, "Correct its prompt_has"),
        ("crew:run", {}, "as prompt_has"),
        ("crew:in_code", {}, "as prompt_has"),
    ],
)
def test_a_persona_that_is_ignored_breaks_the_test(orchestrator, entry, fix):
    crew = {"billing": entry | {"default": "No"}}
    report = run_multiagent(
        orchestrator, crew, live=True, tools={"shop:refund": lambda order: {"order": 0}}
    )
    assert fix in report.problems[0]


def test_two_entries_that_match_one_request_are_an_error(provider):
    report = run_multiagent("crew:careless", NAMED | {"all": {"prompt_has": "you  are"}}, live=True)
    assert "'triage' and of 'all' match" in report.error and not provider.requests
    with pytest.raises(UsageError, match="prompt_has must be"):
        run_multiagent("crew:run", {"all": {"prompt_has": " "}})


def test_a_persona_hands_off_and_an_unknown_agent_is_caught():
    crew = NAMED | {"triage": NAMED["triage"] | {"default": {"transfer": "legal"}}}
    assert run_multiagent("crew:run", crew).unknown_agents == ["legal"]


def test_model_faults_limits_and_a_model_of_ours(provider):
    record()
    options = {"recording": FILE, "tools": ["shop:refund"], "faults": "model-error"}
    assert {one.effect for one in run_chaos("crew:run", NAMED, **options).results} == {"failed"}
    swallowed = run_chaos("crew:careless", NAMED, **options)
    assert [one.effect for one in swallowed.findings] == ["swallowed"] * 4
    assert (paid(), len(provider.requests)) == ([7], 4)

    loops = FunctionModel(lambda _: call("search"))
    report = run_multiagent(
        "crew:run", model=loops, allow_tools="search", limits=Limits(model_calls=3)
    )
    assert (report.error[:13], len(loops.requests)) == ("LimitExceeded", 3)
    provider.script = [error(403, "No")]
    assert "403" in run_multiagent("crew:run", record="failed.jsonl").error
    assert "403" in run_multiagent("crew:run", recording="failed.jsonl").error


def test_the_commands(write):
    flags = ["--orchestrator", "crew.py:run", "--tool", "shop:refund"]
    flags += ["--counterparties", write("crew.json", NAMED)]
    assert retinue("multiagent", "run", *flags, "--record", FILE, "--live-tools").code == 0
    ran = retinue("chaos", *flags, "--recording", FILE)
    assert ran.code == 0 and "failed" in ran.out, ran.out + ran.err
    assert retinue("multiagent", "run", *flags).code == 9
    assert (
        "no tool 'shop:refnud'" in retinue("multiagent", "run", *flags, "--tool", "shop:refnud").err
    )
    write("script.py", "import crew\nrun = crew.careless\nrun()")
    assert "outside the test" in retinue("multiagent", "run", "--agent", "script:run").err


def test_a_client_that_an_agents_file_makes_reaches_its_usual_server(write, provider):
    write(
        "mixed.py",
        "import crew, retinue\nroot = retinue.FunctionAgent(lambda ctx: crew.run(), name='a')",
    )
    provider.script = ["Hello"]
    # The provider streams whatever it is asked, which this client does not read.
    assert "JSONDecodeError" in run_multiagent("mixed:root", live=True).error
    assert provider.requests[0]["messages"][1]["content"] == "Refund order 7"


@pytest.fixture
def network(monkeypatch):
    """Stands in for everything that would look a name up or send a packet."""
    below = Mock(side_effect=AssertionError("The guard let it through."))
    for name in "getaddrinfo", "gethostbyname":
        monkeypatch.setattr(socket, name, below)
    for name in "connect", "connect_ex", "sendto":
        monkeypatch.setattr(socket.socket, name, below)
    return below


@pytest.mark.parametrize("host", ["api.example.invalid", "192.0.2.1", "localhost.invalid"])
def test_the_guard_refuses_before_anything_is_looked_up_or_sent(host, network):
    with reaching_only(is_loopback, refused := []), socket.socket() as sock:
        for reach in (
            lambda: socket.create_connection((host, 443)),
            lambda: socket.gethostbyname(host),
            lambda: sock.connect((host, 443)),
            lambda: sock.connect_ex((host, 443)),
            lambda: sock.sendto(b"x", (host, 53)),
        ):
            with pytest.raises(ConnectionRefusedError, match="not live"):
                reach()
        assert len(refused) == 5 and not network.called
        with pytest.raises(AssertionError, match="let it through"):
            sock.connect(("127.0.0.1", 9))


def test_live_tools_may_reach_any_host_but_a_model_vendors():
    hosts = ["API.openai.com", "eu.api.openai.com", "api.anthropic.com", "x.openai.azure.com"]
    assert not any(map(serves_no_models, hosts))
    assert all(map(serves_no_models, ["shop.invalid", "localhost", "192.0.2.1", "2001:db8::1"]))


def test_a_hard_coded_url_breaks_a_command_that_is_not_live(write, monkeypatch):
    usual = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1", "The guard let it through."
        return usual(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    write("crew.py", CREW.replace('os.environ["OPENAI_BASE_URL"]', '"http://models.invalid/v1"'))
    ran = retinue("multiagent", "run", "--agent", "crew:careless")
    assert ran.code == 9 and "A connection to 'models.invalid' was refused" in ran.out


ASK = {
    "chat": "openai.OpenAI().chat.completions.{}(model='m', messages=SAID, tools=[CHAT])",
    "responses": "openai.OpenAI().responses.{}(model='m', input=SAID, tools=[FLAT])",
    "messages": "anthropic.Anthropic().messages.{}(model='m', messages=SAID, **OWN)",
}
CLIENTS = """
import anthropic, openai

SAID = [{{"role": "user", "content": "Hi"}}]
SPEC = {{"name": "look", "parameters": {{"type": "object"}}, "strict": True}}
CHAT, FLAT = {{"type": "function", "function": SPEC}}, {{"type": "function", **SPEC}}
OWN = {{"max_tokens": 9, "tools": [{{"name": "look", "input_schema": {{"type": "object"}}}}]}}

def run():
    with {stream} as stream:
        streamed = next(getattr(stream, n) for n in dir(stream) if n.startswith("get_final_"))()
    return [one.model_dump_json(warnings=False) for one in ({whole}, streamed)]
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("protocol", ASK)
def test_the_official_clients_read_each_protocol_streamed_or_not(protocol, write):
    ask = ASK[protocol]
    write("clients.py", CLIENTS.format(whole=ask.format("create"), stream=ask.format("stream")))
    model = FunctionModel(lambda _: ["Olá", call("look", city="Porto")])
    report = run_multiagent("clients:run", model=model, allow_tools=["look"]).assert_healthy()
    assert all("Olá" in reply and "Porto" in reply for reply in report.final_output)
    assert [(r.messages[0].text, r.tools[0].name) for r in model.requests] == [("Hi", "look")] * 2
