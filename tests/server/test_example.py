"""The FastAPI shop in examples/, over a real socket."""

import runpy
from pathlib import Path

from tests.server.harness import Served, refused
from tests.support.provider import call

EXAMPLE = Path(__file__).parents[2] / "examples/shop_server/shop_app.py"


def desk(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return last["content"]
    return (
        call("refund", order=1, euros=900) if "refund" in last["content"] else call("list_orders")
    )


def test_a_reviewer_edits_one_customers_refund_and_the_other_sees_nothing(
    provider, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    provider.script = desk
    with Served(runpy.run_path(str(EXAMPLE))["app"]) as server:

        def ask(name, path, **body):
            method, headers = "POST" if body else "GET", {"X-API-Key": f"{name}-key"}
            return server.http.request(method, path, json=body or None, headers=headers)

        api = "/agents/api"
        listed = ask("bob", f"{api}/sessions/b/runs", message="My orders?").json()["text"]
        assert "lamp" in listed and "sofa" not in listed
        (item,) = ask("ann", f"{api}/sessions/a/runs", message="A refund!").json()["pending"]
        resume, allow = f"{api}/sessions/a/resume", {item["id"]: {"type": "allow"}}
        refused(ask("ann", resume, decisions=allow), 403, "Forbidden")
        refused(ask("bob", resume, decisions=allow), 404, "NotFound")
        refused(ask("nobody", resume, decisions=allow), 401, "Unauthorized")

        (waiting,) = ask("maria", f"{api}/pending").json()["sessions"]
        assert waiting["user_id"] == "ann"
        assert waiting["pending"][0]["arguments"] == {"order": 1, "euros": 900}
        allow[item["id"]]["arguments"] = {"order": 1, "euros": 150}
        assert ask("maria", resume, decisions=allow).json()["status"] == "ok"

        assert "Paid 150 euros" in ask("ann", f"{api}/sessions/a").json()["messages"][-1]["text"]
        assert ask("ann", "/orders").json()["1"]["refunded"] == 150
        assert ask("bob", "/orders").json()["2"]["refunded"] == 0
        assert ask("maria", f"{api}/pending").json()["sessions"] == []
