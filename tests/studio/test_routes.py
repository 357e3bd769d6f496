"""The Studio's own routes and files, with no browser."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from retinue import ChainAgent, Fallback, FunctionAgent, LlmAgent, ModelError, ParallelAgent
from retinue.server import User, create_app
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.server.harness import Command, Served
from tests.studio.parts import run_pytest
from tests.support.provider import Provider

ROOT = Path(__file__).parents[2]
STATIC = ROOT / "src/retinue/server/studio/static"

greeter = LlmAgent(name="greeter", model=FunctionModel(lambda request: "Hello"))


def run(server, session="s", message="Hi", headers=None, **body):
    url = f"/api/sessions/{session}/runs"
    response = server.http.post(url, json={"message": message, **body}, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def view(server, name, headers=None, **query):
    return server.http.get(f"/api/studio/{name}", params=query, headers=headers)


def test_the_files_are_public_under_a_strict_policy_and_all_else_is_not():
    with Served(create_app(greeter, token="sesame")) as server:
        policy = server.http.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "require-trusted-types-for 'script'" in policy
        assert not re.search(r"unsafe|https?:|\*", policy)
        assert server.http.get("/studio/app.js").headers["content-type"].startswith("text/javascr")
        for path in "/api/studio/sessions?limit=5", "/studio/..%2Fapi.py":
            assert server.http.get(path).status_code == 401
        document = server.http.get("/api/openapi.json", headers={"Authorization": "Bearer sesame"})
        assert not [path for path in document.json()["paths"] if "studio" in path]


def test_no_file_makes_markup_from_text_or_names_another_host():
    for file in STATIC.iterdir():
        text = file.read_text(encoding="utf-8").replace("http://www.w3.org/2000/svg", "")
        assert not re.search(
            r"(inner|outer|Adjacent)HTML|\beval\(|\.style\b|style=|https?://", text
        )


def test_a_user_sees_nothing_of_another():
    options = {"studio": True, "sources": {"greeter": f"{__name__}:greeter"}}
    app = create_app(
        greeter, authenticate=lambda r: User(r.headers["x-user"], inspects=True), **options
    )
    owner, other = {"x-user": "owner"}, {"x-user": "other"}
    with Served(app) as server:
        run_id = run(server, "s", headers=owner)["run_id"]
        own = run(server, "t", headers=other)["run_id"]
        query = {"id": "s", "run": run_id, "key": "0.0", "a": "t", "run_a": own}
        query |= {"b": "s", "run_b": run_id, "first": 0, "pending": "p", "agent": "greeter"}
        for name in "chat", "card", "system", "tree", "step", "test", "compare":
            assert view(server, name, other, **query).status_code == 404
        for name in "chat", "card", "system", "tree", "step", "test":
            assert view(server, name, owner, **query).status_code == 200
        assert [s["id"] for s in view(server, "sessions", other, limit=9).json()["sessions"]] == [
            "t"
        ]


def test_end_users_get_no_studio_unless_it_is_asked_for():
    with Served(create_app(greeter, authenticate=lambda request: "customer")) as server:
        run(server, "s")
        assert view(server, "chat", id="s", first=0).status_code == 404
        assert server.http.get("/").status_code == 404


def test_bad_queries_are_refused_with_a_reason():
    with Served(create_app(greeter)) as server:
        run_id = run(server)["run_id"]
        for status, name, query in [
            (400, "sessions", {"limit": "-1"}),
            (400, "sessions", {"limit": "9" * 5000}),
            (400, "tree", {"id": "s"}),
            (400, "chat", {"id": "\0", "first": 0}),
            (404, "tree", {"id": "s", "run": "other"}),
            (404, "step", {"id": "s", "run": run_id, "key": "x.y"}),
            (404, "system", {"agent": "nobody"}),
            (404, "compare", {"a": "s", "b": "s", "run_a": run_id, "run_b": "other"}),
        ]:
            response = view(server, name, **query)
            assert (response.status_code, bool(response.json()["error"]["message"])) == (
                status,
                True,
            )


def test_sessions_come_newest_first_with_their_first_message():
    with Served(create_app(greeter)) as server:
        for session, message in ("a", "One"), ("b", "Two"), ("a", "Three"):
            run(server, session, message)
        server.http.post("/api/sessions/a/fork", json={})
        listing = view(server, "sessions", limit=2).json()
        assert [(s["title"], s["fork"]) for s in listing["sessions"]] == [
            ("One", True),
            ("One", False),
        ]
        assert listing["more"]


@pytest.mark.parametrize("store", [None, "studio.db"])
def test_a_step_has_the_very_request_that_its_model_got(store, tmp_path):
    def note(text: str, tool_context) -> str:
        tool_context.state["note"] = text
        return "Noted"

    model = FunctionModel(
        lambda r: "Done" if r.messages[-1].role == "tool" else call("note", text="x")
    )
    noter = LlmAgent(name="a #1", instruction="For {who}.", model=model, tools=[note])
    both = ParallelAgent(name="both", sub_agents=[noter, greeter], output_key="all")
    with Served(create_app(both, session_service=store and tmp_path / store)) as server:
        ids = [run(server, state={"who": who})["run_id"] for who in ("you", "them")]
        rows = view(server, "tree", id="s", run=ids[1]).json()["rows"]
        assert [(r["depth"], r["kind"], r["name"]) for r in rows] == [
            (0, "agent", "both"),
            (1, "agent", "a #1"),
            (2, "model", "function"),
            (2, "tool", "note"),
            (2, "model", "function"),
            (1, "agent", "greeter"),
            (2, "model", "function"),
        ]
        assert rows[0]["usage"]["requests"] == 3
        asked = [(id, row["key"]) for id in ids for row in (rows[2], rows[4])]
        for (id, key), sent in zip(asked, model.requests, strict=True):
            [shown] = view(server, "step", id="s", run=id, key=key).json()["requests"]
            assert shown["instruction"] == sent.instruction
            assert [m.get("text", "") for m in shown["messages"]] == [m.text for m in sent.messages]
            assert shown["tools"][0]["parameters"] == sent.tools[0].parameters
        tool = view(server, "step", id="s", run=ids[0], key=rows[3]["key"]).json()
        assert (tool["arguments"], tool["writes"]) == ({"text": "x"}, [["note", "x", "set"]])
        whole = view(server, "step", id="s", run=ids[0], key="").json()
        assert [key for key, *_ in whole["writes"]] == ["note", "all"]
        assert whole["state"]["who"] == "you"


def test_a_failed_model_call_has_a_row_with_its_request_and_its_error():
    model = ScriptedModel([ModelError("No capacity.")])
    with Served(create_app(LlmAgent(name="down", instruction="Help.", model=model))) as server:
        query = {"id": "s", "run": run(server)["run_id"]}
        _, row = view(server, "tree", **query).json()["rows"]
        step = view(server, "step", key=row["key"], **query).json()
    assert (row["kind"], row["status"], "ended" in row) == ("model", "failed", True)
    assert step["error"] == "ModelError: No capacity."
    assert step["requests"][0]["instruction"] == "Help."


def test_a_model_that_failed_inside_a_fallback_is_in_its_step():
    model = Fallback(ScriptedModel([ModelError("No capacity.")]), ScriptedModel(["Hello"]))
    with Served(create_app(LlmAgent(name="spare", model=model))) as server:
        step = view(server, "step", id="s", run=run(server)["run_id"], key="0.0").json()
    assert step["row"]["status"] == "ok" and step["warnings"][0].endswith("No capacity.")


def test_a_long_request_comes_cut_until_the_whole_is_asked_for(monkeypatch):
    monkeypatch.setattr("retinue.server.studio.runs.RECENT", 4)
    with Served(create_app(greeter)) as server:
        query = {
            "id": "s",
            "key": "0.0",
            "run": [run(server, message=t) for t in "abcdef"][-1]["run_id"],
        }
        [cut], [whole] = (
            view(server, "step", whole=w, **query).json()["requests"] for w in ("", "1")
        )
    assert (cut["cut"], whole["cut"], len(whole["messages"])) == (True, False, 11)
    assert cut["messages"] == whole["messages"][-5:]


def test_what_no_test_could_replay_is_refused():
    failing = LlmAgent(name="failing", model=ScriptedModel([ModelError("Down."), "Up"]))
    local = ChainAgent(name="local", sub_agents=[FunctionAgent(lambda ctx: "Hi", name="hi")])
    with Served(create_app([failing, local, greeter])) as server:
        for session, roots, reason in [
            ("a", ["failing", "failing"], "Turn 1 did not finish"),
            ("b", ["local", "greeter"], "Turn 2 went to another agent"),
            ("c", ["local"], "sources="),
        ]:
            ids = [run(server, session, agent=root)["run_id"] for root in roots]
            refusal = view(server, "test", id=session, run=ids[-1])
            assert refusal.status_code == 400 and reason in refusal.json()["error"]["message"]


PROJECT = {
    "shared.py": "TONE = 'Be brief.'",
    "asker/agent.py": """
from retinue import FunctionAgent
from shared import TONE
async def ask(ctx):
    return f"{TONE} {ctx.state['tier']} {await ctx.ask('Which?')}"
agent = FunctionAgent(ask, name="asker")
""",
    "muddled/agent.py": """
from retinue import LlmAgent
agent = LlmAgent(name="muddled", sub_agents=[LlmAgent(name="helper")])
""",
    "typed/__init__.py": "from . import agent",
    "typed/shapes.py": "import pydantic\nclass Shape(pydantic.BaseModel):\n    sides: int",
    "typed/agent.py": """
from retinue import LlmAgent
from .shapes import Shape
root = LlmAgent(name="typed", output_schema=Shape)
""",
}


@pytest.mark.slow
def test_saved_tests_of_a_folder_of_agents_pass_together(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / "agents" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "agents" / name).write_text(text)
    wrong, right = (call("transfer_to_agent", agent_name=name) for name in ("nobody", "helper"))
    script = [wrong, right, "Helped", '{"sides": 3}', '{"sides": 4}', '{"sides": 5}']
    with Provider(script) as provider, Command("agents", cwd=tmp_path, env=provider.env) as server:
        paused = run(server, "a", "asker", agent="asker", state={"tier": "gold"})
        answer = {paused["pending"][0]["id"]: {"type": "answer", "value": "this"}}
        server.http.post("/api/sessions/a/resume", json={"decisions": answer})
        saved = {"a": paused, "b": run(server, "b", "muddled", agent="muddled")}
        saved["c"] = [run(server, "c", "形", agent="typed") for _ in range(3)][1]
        for session, result in saved.items():
            file = view(server, "test", id=session, run=result["run_id"]).json()
            (tmp_path / file["name"]).write_text(file["text"], encoding="utf-8")

    assert "== [{'sides': 3}, {'sides': 4}]" in file["text"] and str(tmp_path) not in file["text"]
    passed = run_pytest(tmp_path)
    assert "3 passed" in passed.stdout, passed.stdout
    (tmp_path / "agents/shared.py").write_text("TONE = 'Be very bold.'")
    assert "1 failed, 2 passed" in run_pytest(tmp_path).stdout


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_page(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {Path(name).name for name in wheel.namelist() if "/studio/static/" in name}
    assert shipped == {file.name for file in STATIC.iterdir()}


def test_a_tool_that_is_only_named_like_a_handoff_has_its_row():
    def transfer_to_savings(euros: int) -> str:
        return "Moved"

    model = ScriptedModel(
        [call("transfer_to_savings", euros=5), call("transfer_to_agent", agent_name="greeter")]
    )
    bank = LlmAgent(name="bank", model=model, tools=[transfer_to_savings], sub_agents=[greeter])
    with Served(create_app(bank)) as server:
        run(server)
        chat = view(server, "chat", id="s", first=0).text
    assert set(re.findall(r'"tool":"(\w+)"', chat)) == {"transfer_to_savings"}
