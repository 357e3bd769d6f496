"""A `Runner` in the user's file, whose settings every command takes."""

import json
import sys

import pytest
from starlette.testclient import TestClient

from retinue import Runner
from retinue.cli.commands import serve, worker
from retinue.cli.loading.agents import discover
from tests.support.in_process import again, retinue

DESK = """
from retinue import BaseFilter, FunctionTool, Guard, Limits, LlmAgent, Runner
from retinue.testing import FunctionModel, call

def look(tool_context):
    "Find the card."
    return f"card 4242 of {tool_context.deps}"

def model(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("look")

class Hide(BaseFilter):
    async def tool(self, ctx, request, call_next):
        return (await call_next(request)).replace("4242", "****")

tool = FunctionTool(look, read_only=True, requires_approval=False)
helper = LlmAgent("helper", description="Helps.")
agent = LlmAgent("desk", tools=[tool], sub_agents=[helper])
options = dict(
    model=FunctionModel(model),
    filters=[Hide(), Guard(output=lambda text, ctx: text.replace("card", "CARD"))],
    limits=Limits(model_calls=2),
    deps_factory=lambda user, session: user,
)
runner = Runner(agent, session_service="own.db", app_name="own", **options)
"""
SAFE = "CARD **** of user"


@pytest.fixture(autouse=True)
def desk(folder, monkeypatch):
    monkeypatch.delenv("RETINUE_MODEL", raising=False)
    monkeypatch.delitem(sys.modules, "desk", raising=False)  # Other tests have such a module.
    (folder / "desk.py").write_text(DESK)


@pytest.fixture
def imported(monkeypatch):
    """For a test that loads desk.py without a command, which would forget it."""
    monkeypatch.syspath_prepend(".")
    yield
    sys.modules.pop("desk", None)


@pytest.mark.parametrize("spec", ["desk.py", "desk.py:agent", "desk:runner", "front.py"])
def test_run_takes_the_runners_settings_but_not_its_store(spec, folder):
    (folder / "front.py").write_text("from desk import agent")
    assert retinue("run", spec, "Hi", "--db", "s.db", "--session", "s")[:2] == (0, SAFE + "\n")
    assert retinue("sessions", "show", "s", "--db", "s.db").code == 0


def test_flags_override_the_model_and_only_the_limits_that_they_name(folder):
    (folder / "desk.py").write_text(DESK.replace("model_calls=2", "model_calls=1"))
    assert "model_calls=1" in retinue("run", "desk.py", "Hi", "--limit", "depth=9").err
    assert retinue("run", "desk.py", "Hi", "--limit", "model_calls=2").out == SAFE + "\n"
    assert "nosuch" in retinue("run", "desk.py", "Hi", "--model", "nosuch:model").err


def test_a_paused_run_is_checked_and_resumed_with_them(folder):
    (folder / "desk.py").write_text(DESK.replace("approval=False", "approval=True"))
    ran = retinue("run", "desk.py", "Hi", "--db", "s.db", "--json")
    paused = json.loads(ran.out.splitlines()[-1])
    assert "1 fit" in retinue("check", "desk.py", "--db", "s.db").out
    done = again(paused["resume"], "--allow", paused["pending"][0]["id"])
    assert json.loads(done.out.splitlines()[-1])["text"] == SAFE


def test_check_sees_the_state_that_a_runners_filter_writes(folder):
    source = DESK.replace('LlmAgent("desk",', 'LlmAgent("desk", instruction="{tier}",')
    writes = """
    async def agent(self, ctx, request, call_next):
        ctx.state["tier"] = "gold"
        return await call_next(request)

tool ="""
    (folder / "bare.py").write_text(source)
    (folder / "desk.py").write_text(source.replace("\ntool =", writes))
    assert "tier" in retinue("check", "bare.py").out
    assert "No mistakes" in retinue("check", "desk.py").out


def test_two_runners_must_agree_or_one_be_named(folder):
    (folder / "same.py").write_text(DESK + "other = Runner(agent, **options)")
    (folder / "two.py").write_text(DESK + "bare = Runner(agent, model=options['model'])")
    assert retinue("run", "same.py", "Hi").out == SAFE + "\n"
    refused = retinue("run", "two.py", "Hi")
    assert refused.code == 2 and "Name one: two.py:runner, two.py:bare" in refused.err
    assert retinue("worker", "two.py", "--db", "s.db").code == 2
    assert retinue("run", "two.py:bare", "Hi").out == "card 4242 of None\n"


def test_an_agent_that_only_a_runner_holds_is_found(folder):
    (folder / "desk.py").write_text(DESK + "del agent")
    assert retinue("run", "desk.py", "Hi").out == SAFE + "\n"


def test_serve_guards_the_agent_and_offers_those_below_it_only_by_name(imported):
    assert list(discover(["desk.py"])) == ["desk.py:agent"]
    assert set(discover(["desk.py", "desk.py:helper"])) == {"desk.py:agent", "desk.py:helper"}
    app, _ = serve._app(serve.ServeFlags(agents=["."], db=":memory:"), [])
    with TestClient(app, base_url="http://localhost", client=("127.0.0.1", 1)) as client:
        reply = client.post("/api/sessions/s/runs", json={"message": "Hi", "agent": "desk"})
    assert SAFE in reply.text


def test_a_worker_takes_them(monkeypatch):
    said = []

    async def schedule(runners: list[Runner], *_):
        said.extend([(await runner.run("Hi")).text for runner in runners])

    monkeypatch.setattr(worker, "_schedule", schedule)
    monkeypatch.setattr(worker, "SIGNALS", ())
    assert (retinue("worker", "desk.py", "--db", "s.db").code, said) == (0, [SAFE])


@pytest.mark.parametrize("command", [("multiagent", "run"), ("explore",), ("chaos",)])
def test_system_tests_take_them(command):
    faults = ("--fault", "crash") * (command == ("chaos",))
    ran = retinue(*command, "--agent", "desk.py", "-i", "Hi", "--live", "--expect", SAFE, *faults)
    assert ran.code == 0, ran


def test_a_real_agent_of_a_function_keeps_its_runners_filters(folder):
    (folder / "plan.py").write_text(
        "from retinue.testing import delegate\ndef plan(_): return delegate('desk', 'Hi')"
    )
    flags = "--real", "desk.py", "--live", "--expect", "CARD ****"
    ran = retinue("multiagent", "run", "--agent", "plan.py:plan", *flags)
    assert ran.code == 0, ran


def test_a_system_test_does_not_ask_the_runners_live_model(folder):
    live = 'ChatCompletionsModel("m", base_url="http://127.0.0.1:1")'
    source = DESK.replace("FunctionModel(model)", live)
    (folder / "desk.py").write_text("from retinue import ChatCompletionsModel" + source)
    ran = retinue("multiagent", "run", "--agent", "desk.py", "-i", "Hi")
    assert ran.code == 9 and "No answer is recorded" in ran.out


def test_eval_takes_them_and_the_limits_bind_each_trial(folder):
    (folder / "cases.jsonl").write_text(json.dumps({"id": "a", "input": "Hi", "expect": SAFE}))
    ran = retinue("eval", "desk.py", "cases.jsonl", "--trials", "3", "--json")
    assert (ran.code, ran.json()["pass_rate"]) == (0, 1)


def test_backtest_takes_them(folder):
    retinue("run", "desk.py", "Hi", "--db", "s.db")
    assert retinue("backtest", "desk.py", "s.db").code == 0
    blocks = "def stop(text, ctx): raise __import__('retinue').Blocked('No.')\n"
    (folder / "new.py").write_text(blocks + DESK.replace("Guard(", "Guard(input=stop, "))
    assert retinue("backtest", "new.py", "s.db").code == 9


APP = DESK.replace(
    'runner = Runner(agent, session_service="own.db", app_name="own", **options)',
    "from retinue.server import create_app\n"
    "app = create_app(agent, authenticate=lambda request: None, **options)",
)


@pytest.mark.parametrize("spec", ["desk.py", "desk.py:agent", "desk.py:app"])
def test_an_app_counts_as_the_runner_of_its_agent(spec, folder):
    (folder / "desk.py").write_text(APP)
    assert retinue("run", spec, "Hi")[:2] == (0, SAFE + "\n")


def test_a_plain_runner_does_not_displace_the_filters_of_an_app(folder):
    (folder / "desk.py").write_text(APP + "for_signals = Runner(agent)")
    assert "desk.py:for_signals, desk.py:app" in retinue("run", "desk.py", "Hi").err
    assert retinue("run", "desk.py:app", "Hi").out == SAFE + "\n"


def test_serve_keeps_the_filters_of_an_app_and_says_how_to_serve_its_users(folder, imported, capfd):
    (folder / "desk.py").write_text(APP)
    app, _ = serve._app(serve.ServeFlags(agents=["desk.py"], db=":memory:"), [])
    assert "run `uvicorn desk:app`" in capfd.readouterr().err
    with TestClient(app, base_url="http://localhost") as client:
        assert client.post("/api/sessions/s/runs", json={"message": "Hi"}).json()["text"] == SAFE
    refusal = retinue("serve", "desk.py:app", "--port", "0")
    assert refusal.code == 2 and "`uvicorn desk:app`" in refusal.err


@pytest.mark.parametrize("spec", ["team.py", "team.py:pool"])
def test_a_command_that_takes_no_pool_names_one_that_does(spec, folder):
    (folder / "team.py").write_text(
        "from retinue.pool import *\npool = AgentPool([AgentTemplate(id='coder')])"
    )
    assert f"`retinue serve {spec}`" in retinue("run", spec, "Hi").err
