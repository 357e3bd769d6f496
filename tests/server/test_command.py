"""`retinue serve` as a user runs it: discovery, options and mistakes."""

import socket
import sys

import httpx
import pytest

from tests.server.harness import Command, refused, send
from tests.support.command import fails
from tests.support.processes import until
from tests.support.provider import Provider


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"from retinue import *\n{text}\n")


def says(text, name="echo"):
    return f"agent = FunctionAgent(lambda ctx: {text!r}, name={name!r})"


def served(server):
    return [agent["name"] for agent in server.http.get("/api/agents").json()["agents"]]


def test_a_folder_gives_its_roots_first_and_a_broken_file_is_reported(tmp_path):
    own_tools = "from tools import NAME\nagent = FunctionAgent(lambda ctx: NAME, name=NAME)"
    write(
        tmp_path / "team",
        {
            "billing.py": says("Paid", "billing"),
            "desk.py": "import billing, shipping\n"
            "agent = ChainAgent(name='desk', sub_agents=[billing.agent, shipping.agent])",
            "shipping.py": says("Sent", "shipping"),
            "two.py": "a = LlmAgent(name='a')\nb = LlmAgent(name='b', tools=[AgentTool(a)])\n"
            "c = alias = LlmAgent(name='c')",
            "broken.py": "agent = (",
            "script.py": "Runner(LlmAgent(name='s')).run_sync('Hi')",
            "test_desk.py": "raise SystemExit",
            "east/agent.py": own_tools,
            "east/tools.py": "NAME = 'east'",
            "west/agent.py": own_tools,
            "west/tools.py": "NAME = 'west'",
            "kit/__init__.py": "from .agent import agent as root",
            "kit/agent.py": says("Kit", "kit"),
            "pack/__init__.py": "",
            "pack/names.py": "NAME = 'pack'",
            "pack/agent.py": own_tools.replace("from tools", "from .names"),
        },
    )
    with (
        Provider() as provider,
        Command("team", "--db", "team.db", cwd=tmp_path, env=provider.env) as server,
    ):
        roots = ["desk", "east", "kit", "pack", "b", "c", "west"]
        assert served(server) == [*roots, "billing", "shipping", "a"]
        assert send(server, "hi", "other", agent="billing").json()["text"] == "Paid"
        assert send(server, "hi", agent="desk").json()["text"] == "Sent"
        assert not provider.requests
        warnings = [line for line in server.log.splitlines() if line.startswith("Warning")]
    assert len(warnings) == 2
    assert "broken.py, line 2" in warnings[0] and "script.py" in warnings[1]
    assert (tmp_path / "team.db").exists() and not (tmp_path / "retinue.db").exists()


def test_named_agents_the_model_the_demo_and_a_token_from_dot_env(tmp_path):
    write(tmp_path, {"pair.py": "a = LlmAgent(name='a')\nb = LlmAgent(name='b', sub_agents=[a])"})
    (tmp_path / ".env").write_text("RETINUE_TOKEN=a-long-secret\nRETINUE_DEMO=Good day\n")
    with Provider(["Hello \x1b[2J"]) as provider:
        args = "pair.py:a", "pair:b", "--model", "openai:chosen"
        with Command(*args, cwd=tmp_path, env=provider.env) as server:
            server.expect(r"a: Hello \\u001b")
            refused(server.http.get("/api/agents"), 401, "Unauthorized")
            server.http.headers["Authorization"] = "Bearer a-long-secret"
            assert served(server) == ["a", "b"]
            assert len(server.http.get("/api/sessions").json()["sessions"]) == 1
            assert "a-long-secret" not in server.log
    (request,) = provider.requests
    assert (request["model"], request["messages"][-1]["content"]) == ("chosen", "Good day")
    assert (tmp_path / "retinue.db").exists()


@pytest.mark.parametrize(
    ("args", "code", "reason"),
    [
        (["a.py", "--host", "0.0.0.0"], 2, "Set RETINUE_TOKEN"),
        (["a.py", "b.py"], 2, "a.py:agent and b.py:agent are both named 'echo'"),
        (["empty"], 2, "No agent was found in empty"),
        (["a.py", "--db", "b.py"], 1, "b.py"),
    ],
)
def test_a_mistake_is_one_line(args, code, reason, tmp_path):
    write(tmp_path, {"a.py": says("A"), "b.py": says("B"), "empty/nothing.py": ""})
    (line,) = fails(code, "serve", *args, "--port", "0", cwd=tmp_path).splitlines()
    assert reason in line


def test_a_port_in_use_is_one_line(tmp_path):
    write(tmp_path, {"a.py": says("A")})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        (line,) = fails(2, "serve", "a.py", "--port", port, cwd=tmp_path).splitlines()
    assert f"Port {port} is in use" in line


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It sends signals.")
def test_reload_follows_edits_and_outlives_a_broken_one(tmp_path):
    def answer():
        try:
            return send(server, "hi").json().get("text")
        except httpx.TransportError:
            return None

    write(tmp_path, {"a.py": says("one")})
    with Command("a.py", "--reload", "--demo", "Hello", cwd=tmp_path) as server:
        try:
            server.expect("echo: one")
            write(tmp_path, {"a.py": "agent = ("})
            server.expect("not valid Python.*\nWaiting for an edit")
            write(tmp_path, {"a.py": says("two")})
            until(lambda: answer() == "two")
        finally:
            server.stop()
        assert answer() is None
        assert server.log.count("Demo") == 1
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_killing_a_reloading_server_frees_its_port(tmp_path):
    def gone():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    write(tmp_path, {"a.py": says("one")})
    with Command("a.py", "--reload", cwd=tmp_path) as server:
        assert send(server, "hi").json()["text"] == "one"
        server.kill()
        until(gone)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs TCP_USER_TIMEOUT.")
@pytest.mark.parametrize("stream", [False, True])
def test_the_connection_of_a_client_that_takes_nothing_is_dropped(stream, tmp_path):
    code = """
import retinue.server.sse, uvicorn.protocols.http.auto as auto
retinue.server.sse.STALL_SECONDS = 0.05
lost = auto.AutoHTTPProtocol.connection_lost
def tell(self, error):
    print("Dropped", flush=True)
    lost(self, error)
auto.AutoHTTPProtocol.connection_lost = tell
agent = FunctionAgent(lambda ctx: "x" * 10_000_000, name="long")
"""
    write(tmp_path, {"a.py": code})
    with Command("a.py", cwd=tmp_path) as server:
        body = {"message": "hi", "stream": stream}
        with server.http.stream("POST", "/api/sessions/s/runs", json=body) as response:
            server.expect("Dropped")
            with pytest.raises(httpx.TransportError):
                response.read()
        assert server.http.get("/api/sessions").json()["sessions"][0]["id"] == "s"


def test_an_agent_below_a_filter_is_offered_only_if_it_is_named(tmp_path):
    code = """
deep, tooled, free = (LlmAgent(name=name) for name in ("deep", "tooled", "free"))
inner = LlmAgent(name="inner", tools=[AgentTool(deep)])
bound = LlmAgent(name="bound", sub_agents=[inner], permission=Permission("readonly"))
desk = LlmAgent(
    name="desk", sub_agents=[bound, free], tools=[AgentTool(tooled, filters=[BaseFilter()])]
)"""
    write(tmp_path, {"desk.py": code})
    with Command("desk.py", "desk.py:deep", cwd=tmp_path) as server:
        assert sorted(served(server)) == ["bound", "deep", "desk", "free"]
        assert send(server, "hi", agent="inner").status_code == 404
