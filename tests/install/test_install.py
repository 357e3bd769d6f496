"""The main job from a wheel and from a git URL, the base install, and each extra alone."""

import json
import re
import tomllib
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.install.conftest import PATIENCE, ROOT, Install
from tests.models.local_kit import make_model
from tests.postgres import server as postgres
from tests.remote import harness as remote
from tests.support.command import advised
from tests.support.processes import Background
from tests.support.provider import call
from tests.temporal import servers as temporal

pytestmark = pytest.mark.slow

STATIC = ROOT / "src/retinue/server/studio/static"
REFUND = [call("transfer_to_agent", agent_name="refunds"), call("refund", number=7), "It is paid."]
AGENTS = """
import os, sys
from retinue import *
from retinue.agents import *
echo = FunctionAgent(lambda ctx: f"Heard {ctx.message}", name="echo")
plain = LlmAgent(name="plain")
far = RemoteA2aAgent("far", agent_base_url=os.getenv("FAR", "http://127.0.0.1:9"))
"""


@pytest.fixture(autouse=True)
def provider(provider, elsewhere, tmp_path, monkeypatch):
    Path("a.py").write_text(AGENTS)
    monkeypatch.setenv("RETINUE_CACHE", str(tmp_path / "cache"))
    return provider


@pytest.fixture(scope="module")
def base(wheel, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("base"), wheel)


@pytest.fixture
def alone(wheel, tmp_path):
    return lambda extra: Install(tmp_path / "env", f"retinue[{extra}] @ {wheel}")


@contextmanager
def running(install, *args, until):
    """A command in the background, once it has said `until`. Gives all that it has said."""
    with Background(
        [install.programs / "retinue", *args], ".", env=temporal.environment()
    ) as child:
        child.expect(until)
        yield child.log


def fetch(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=PATIENCE) as response:
        return response.read()


def refund_at_the_command_line(install, provider):
    provider.script = REFUND
    assert "No mistakes" in install("retinue", "check", "--strict", "shop")
    paused = install("retinue", "run", "shop", "Refund 7", "--db", "s.db", status=3)
    assert install("retinue", *advised(paused, "To allow it")).endswith("It is paid.\n")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job(origin, request, provider, tmp_path):
    install = Install(
        tmp_path / "env", f"retinue[server] @ {request.getfixturevalue(origin)}", "pytest"
    )
    assert str(tmp_path) in install.python("import retinue; print(retinue.__file__)")
    install("retinue", "new", "shop")
    assert "3 passed" in install("pytest", cwd="shop")
    refund_at_the_command_line(install, provider)

    provider.script = lambda body: "Hello."
    with running(install, "serve", "shop", "--port", "0", until="Serving desk at") as said:
        url = re.search(r"http://[\d.:]+", said)[0]
        page = fetch(f"{url}/").decode()
        folder = re.search(r'src="(.*)/app\.js"', page)[1].strip("./")
        for path in {*STATIC.iterdir()} - {STATIC / "index.html"}:
            assert fetch(f"{url}/{folder}/{path.name}") == path.read_bytes()
        result = json.loads(fetch(f"{url}/api/sessions/s/runs", {"message": "Hi"}))
        assert (result["status"], result["text"]) == ("ok", "Hello.")
        assert json.loads(fetch(f"{url}/.well-known/agent-card.json"))["name"] == "desk"
        assert "paths" in json.loads(fetch(f"{url}/api/openapi.json"))


def test_the_base_install_needs_no_extra(base, provider):
    base("retinue", "new", "shop")
    refund_at_the_command_line(base, provider)
    Path("crew.yaml").write_text("desk:\n  default: Hello")
    test = "--agent", "shop", "--counterparties", "crew.yaml", "--input", "Hi", "--expect", "Hello"
    assert "HEALTHY" in base("retinue", "multiagent", "run", *test)


NEEDS = {
    "a2a": "run a.py:far Hi",
    "cost": "run a.py:plain Hi --model openai:gpt-4o --limit cost=1",
    "local": "run a.py:plain Hi --model local:absent.gguf",
    "mcp": "mcp a.py:echo",
    "postgres": "run a.py:echo Hi --db postgresql://127.0.0.1:9/none",
    "pydantic-ai": "run a.py:plain Hi --model pydantic-ai:test",
    "server": "serve a.py:echo --port 0",
    "temporal": "worker a.py:echo --db s.db --temporal 127.0.0.1:9",
}


@pytest.mark.parametrize("extra", NEEDS)
def test_a_missing_extra_names_its_install_command(base, extra):
    # It is a wrong command, unless only the run finds it out.
    said = base(
        "retinue",
        *NEEDS[extra].split(),
        status=1 if extra in ("a2a", "local", "pydantic-ai") else 2,
    )
    assert f"pip install '.[{extra}]'" in said
    assert "Traceback" not in said


def test_no_extra_goes_untested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() == {*NEEDS, "all", "studio"}


# The main job has `server` alone.


def test_a2a_alone(alone, monkeypatch):
    with remote.serve() as server:
        monkeypatch.setenv("FAR", server.url)
        assert alone("a2a")("retinue", "run", "a.py:far", "pieces").endswith("It is sunny.\n")


def test_cost_alone(alone):
    said = alone("cost")("retinue", *NEEDS["cost"].split(), "--json")
    assert json.loads(said.splitlines()[-1])["usage"]["cost"] > 0


def test_pydantic_ai_alone(alone):
    assert "success" in alone("pydantic-ai")("retinue", *NEEDS["pydantic-ai"].split())


def test_studio_alone(alone):
    code = """
import pygraphviz, retinue.server
print(pygraphviz.AGraph("digraph { a -> b }").draw(format="svg", prog="dot").decode())
"""
    assert "<svg" in alone("studio").python(code)


def test_local_alone(alone, tmp_path):
    code = """
import sys
from retinue import LlmAgent, Runner
from retinue.models.local import LocalModel
model = LocalModel(sys.argv[1], threads=1, max_tokens=4)
agent = LlmAgent(name="a", model=model, allow_cutoff=True)
print("Tokens:", Runner(agent).run_sync("Hi").usage.output_tokens)
"""
    assert re.search("Tokens: [1-4]", alone("local").python(code, make_model(tmp_path / "model")))


def test_mcp_alone(alone, provider):
    Path("b.py").write_text(
        "import sys\nfrom retinue import LlmAgent, McpServer\n"
        "command = [sys.executable, '-m', 'retinue', 'mcp', 'a.py:echo']\n"
        "agent = LlmAgent(name='client', tools=[McpServer('ours', command=command)])"
    )
    provider.script = [call("echo", message="you"), "Done."]
    assert alone("mcp")("retinue", "run", "b.py", "Hi").endswith("Done.\n")
    assert "Heard you" in provider.requests[-1]["messages"][-1]["content"]


@pytest.mark.skipif(bool(postgres.MISSING), reason=postgres.MISSING or "")
def test_postgres_alone(alone):
    install = alone("postgres")
    with postgres.Postgres() as server:
        db = "--db", server.database()
        install("retinue", "run", "a.py:echo", "you", "--session", "s", *db)
        assert "Heard you" in install("retinue", "sessions", "show", "s", *db)


@pytest.mark.skipif(bool(temporal.MISSING), reason=temporal.MISSING or "")
def test_temporal_alone(alone):
    code = """
import asyncio, sys
from a import echo
from retinue.temporal import TemporalRunner
async def main():
    async with TemporalRunner(echo, session_service=sys.argv[1], temporal=sys.argv[2]) as runner:
        print(await runner.run("you"))
asyncio.run(main())
"""
    install = alone("temporal")
    with postgres.Postgres() as database, temporal.Temporal() as server:
        db = database.database()
        flags = "--db", db, "--temporal", server.address
        with running(install, "worker", "a.py:echo", *flags, until="Taking runs"):
            assert "Heard you" in install.python(
                code, db, server.address, env=temporal.environment()
            )
