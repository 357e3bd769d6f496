"""What the server works out for the page: rows, Markdown, drawings and reports."""

import asyncio
import json
import threading

import pytest

from retinue import (
    AgentTool,
    Blocked,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    Guard,
    LlmAgent,
    ModelError,
    SessionService,
    handoff_graph,
)
from retinue.server import User, create_app
from retinue.server.studio import system
from retinue.server.studio.markdown import markdown
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.server.harness import Served
from tests.studio.test_routes import greeter, run, view
from tests.support.processes import until


def chat(server, id="s", headers=None, first=0):
    rows = {}
    for line in view(server, "chat", headers, id=id, first=first).text.splitlines():
        if line.startswith("data:"):
            rows |= {row["key"]: row for row in json.loads(line[5:]).get("rows", [])}
    return list(rows.values())


def of_kind(rows, kind):
    return [row for row in rows if row["kind"] == kind]


def html(node):
    if isinstance(node, str):
        return node
    tag, attributes, *children = node
    shown = "".join(f" {attributes[n]}" for n in ("href", "start", "class") if n in attributes)
    return f"<{tag}{shown}>{''.join(map(html, children))}</>"


def says(name, *script, **options):
    return LlmAgent(name=name, model=ScriptedModel(list(script)), **options)


def drawing(agent, runs=True):
    with Served(create_app(agent)) as server:
        query = {"id": "s", "run": run(server)["run_id"]} if runs else {}
        return view(server, "system", agent=agent.name, **query).json()


def lit(drawn):
    return {tuple(edge["names"]) for edge in drawn["edges"] if edge["lit"]}


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("# A\n__b__ snake_case 2 * 3", "<h3>A</><p><strong>b</> snake_case 2 * 3</>"),
        ('[a](https://x.test "Title")', "<p><a https://x.test>a</></>"),
        ("https://x.test/d\uff0c然后", "<p><a https://x.test/d>https://x.test/d</>\uff0c然后</>"),
        ("(http://x.test/_a_(b)).", "<p>(<a http://x.test/_a_(b)>http://x.test/_a_(b)</>).</>"),
        ("- [x] a\n- [ ] b", "<ul><li>☑ a</><li>☐ b</></>"),
        ("3. a", "<ol 3><li>a</></>"),
        ("|`a\\|b`|\n|-:|", "<table><thead><tr><th right><code>a|b</></></></></>"),
        ("<b>a</b> [b](javascript:x) [c](/api)", "<p><b>a</b> [b](javascript:x) [c](/api)</>"),
        ("![c](https://x.test/c.png)", "<p><a https://x.test/c.png>Image: c</></>"),
        ('{"a": "*b*"}', '<pre><code>{"a": "*b*"}</></>'),
    ],
)
def test_markdown_becomes_a_tree(text, tree):
    assert "".join(map(html, markdown(text))) == tree


@pytest.mark.parametrize("piece", ["> ", "- ", "*a ", "[", "[a](", "a`", "**a", "| ", "\n"])
def test_no_text_is_lost_to_deep_or_long_markdown(piece):
    for times in 300, 100_000:
        assert "end" in json.dumps(markdown(piece * times + "end" + " a*" * 300))


def test_a_card_stands_in_its_delegation_and_says_who_decided_what():
    def pay(amount: int) -> str:
        return f"Paid {amount}"

    tools = [FunctionTool(pay, requires_approval=True)]
    payer = says("payer", call("pay", amount=90), "Paid", tools=tools)
    desk = says("desk", call("payer", request="Pay"), "Done", tools=[AgentTool(payer)])
    users = {"ann": User("ann"), "bo": User("bo", approves="all", inspects=True)}
    ann, bo = ({"user": name} for name in users)
    app = create_app(desk, authenticate=lambda r: users[r.headers["user"]], studio=True)
    with Served(app) as server:
        [item] = run(server, headers=ann)["pending"]
        [theirs] = of_kind(chat(server, headers=ann), "pending")
        assert (theirs["state"], theirs["decides"]) == ("open", False)
        edit = {item["id"]: {"type": "allow", "arguments": {"amount": 9}}}
        server.http.post("/api/sessions/s/resume", json={"decisions": edit}, headers=bo)
        rows, plain = chat(server, headers=bo), chat(server, headers=ann)
    [card], [delegation] = of_kind(rows, "pending"), of_kind(rows, "delegation")
    assert card["parent"] == delegation["key"]
    assert (card["outcome"], card["by"]) == ("Approved with edits", "bo")
    assert of_kind(plain, "pending")[0]["outcome"] == "Decided"
    assert "amount" not in json.dumps(plain) and "payer" not in json.dumps(plain)


@pytest.mark.parametrize("inspects", [False, True])
def test_what_a_delegate_had_said_at_a_stop_is_only_for_who_inspects(inspects):
    has_spoken = threading.Event()

    async def mutter(ctx):
        ctx.emit("swordfish")
        has_spoken.set()
        await asyncio.Future()

    clerk = FunctionAgent(mutter)

    async def desk(ctx):
        return await ctx.call(clerk, "Look it up")

    user, agent = User("ann", inspects=inspects), FunctionAgent(desk, sub_agents=[clerk])
    with Served(create_app(agent, authenticate=lambda r: user, studio=True)) as server:
        server.http.post("/api/sessions/s/runs", json={"message": "Hi", "wait": False})
        until(has_spoken.is_set)
        server.http.post("/api/sessions/s/cancel")
        assert ("swordfish" in json.dumps(chat(server))) == inspects


def test_a_blocked_run_shows_its_reply_and_not_its_message():
    def refuse(text, ctx):
        raise Blocked("No passwords, please.")

    with Served(create_app(greeter, filters=[Guard(input=refuse)])) as server:
        run(server, message="It is swordfish")
        rows = chat(server)
    assert of_kind(rows, "turn")[0]["status"] == "blocked"
    assert "No passwords" in json.dumps(rows) and "swordfish" not in json.dumps(rows)


def test_only_the_turns_that_are_asked_for_are_sent():
    with Served(create_app(greeter)) as server:
        for message in "One", "Two", "Three":
            run(server, message=message)
        turns = of_kind(chat(server, first=1), "turn")
    assert [(turn["number"], turn["message"]) for turn in turns] == [(2, "Two"), (3, "Three")]


@pytest.mark.parametrize("on_runner", [False, True])
def test_an_answer_is_withheld_from_inspection_while_a_guard_judges_it(on_runner):
    judging, passed = threading.Event(), threading.Event()

    async def judge(text, ctx):
        judging.set()
        await asyncio.to_thread(passed.wait)

    guards = [Guard(output=judge)]
    agent = says("teller", "The code is swordfish", filters=[] if on_runner else guards)
    with Served(create_app(agent, filters=guards if on_runner else [])) as server:
        body = {"message": "Hi", "wait": False}
        query = {
            "id": "s",
            "run": server.http.post("/api/sessions/s/runs", json=body).json()["run_id"],
        }

        def everything():
            rows = view(server, "tree", **query).json()["rows"]
            steps = [view(server, "step", key=k, **query) for k in ["", *(r["key"] for r in rows)]]
            both = view(server, "compare", a="s", b="s")
            assert all(each.status_code == 200 for each in [*steps, both])
            return json.dumps(rows) + "".join(each.text for each in [*steps, both])

        try:
            until(
                lambda: judging.is_set() and len(view(server, "tree", **query).json()["rows"]) > 1
            )
            assert "swordfish" not in everything()
        finally:
            passed.set()
        until(lambda: "swordfish" in everything())


def test_a_failed_try_stays_in_its_step_after_a_resume():
    with Served(create_app(says("flaky", ModelError("Down."), "Up"))) as server:
        query = {"id": "s", "run": run(server)["run_id"]}
        server.http.post("/api/sessions/s/resume", json={})
        root, model = view(server, "tree", **query).json()["rows"]
        step = view(server, "step", key=model["key"], **query).json()
    assert [each["error"] for each in step["earlier"]] == ["ModelError: Down."]
    assert root["began"] <= model["began"] <= model["ended"] <= root["ended"]


def test_only_the_handoffs_that_happened_are_lit():
    def to(name):
        return call("transfer_to_agent", agent_name=name)

    others = [says("billing", to("repairs")), says("repairs", to("front"))]
    drawn = drawing(says("front", to("billing"), "Done", sub_agents=others))
    assert lit(drawn) == {("front", "billing"), ("billing", "repairs"), ("repairs", "front")}


def test_steps_are_numbered_once_and_a_cycle_has_a_loop():
    writer, reviewer = (FunctionAgent(lambda ctx: "Hi", name=n) for n in ("writer", "reviewer"))
    chain = ChainAgent("chain", sub_agents=[writer, reviewer, writer])
    drawn = drawing(CycleAgent("cycle", sub_agents=[chain], max_iterations=2))
    labels = {tuple(edge["names"]): edge["label"] for edge in drawn["edges"]}
    assert (labels["chain", "writer"], labels["cycle", "cycle"]) == ("1, 3", "repeats")
    assert lit(drawn) == set(labels)


def test_thirty_peers_have_whole_names_their_own_places_and_few_arrows():
    names = [f"customer_support_specialist_{n:02}" for n in range(30)]
    first = says(names[0], call(f"transfer_to_{names[7]}"))
    drawn = drawing(handoff_graph([first, *(says(name, "Done") for name in names[1:])]))
    assert {node["name"] for node in drawn["nodes"]} >= set(names)
    assert len({tuple(node["at"]) for node in drawn["nodes"]}) == len(drawn["nodes"])
    assert len(drawn["edges"]) < 35 and len(lit(drawn)) == 3
    assert {(names[0], names[7]), (names[7], "END")} < lit(drawn)


def test_without_graphviz_the_system_is_a_tree(monkeypatch):
    monkeypatch.setattr(system, "find_spec", lambda name: None)
    drawn = drawing(ChainAgent("chain", sub_agents=[greeter]), runs=False)
    assert "1. greeter" in drawn["tree"] and "retinue[studio]" in drawn["hint"]


def test_a_second_fork_is_compared_with_what_it_was_forked_from():
    echo = LlmAgent(name="echo", model=FunctionModel(lambda request: request.messages[-1].text))
    with Served(create_app(echo)) as server:
        run(server, "first", "Hello")
        forks = [server.http.post("/api/sessions/first/fork", json={}).json() for _ in "12"]
        run(server, forks[1]["id"], "More")
        sides = view(server, "compare", a=forks[1]["id"]).json()["sides"]
    assert [side["id"] for side in sides] == [forks[1]["id"], "first"]


def test_an_idle_tab_reads_as_much_of_many_sessions_as_of_few(monkeypatch):
    sessions, read, counts = SessionService(), [], []
    headers = sessions.store.headers

    async def counting(*args, **options):
        read.extend(found := await headers(*args, **options))
        return found

    monkeypatch.setattr(sessions.store, "headers", counting)
    with Served(create_app(greeter, session_service=sessions)) as server:
        for more in 10, 200:
            for _ in range(more):
                newest = asyncio.run(sessions.create_session()).id
            read.clear()
            listed = view(server, "sessions", limit=5, id=newest).json()["sessions"]
            assert listed[0]["id"] == newest
            counts.append(len(read))
    assert max(counts) <= 10  # The page, one more, and a look for the open session's tasks.


def test_reports_are_not_shown_among_many_users():
    operator = User("bo", approves="all", inspects=True)
    with Served(create_app(greeter, authenticate=lambda r: operator, studio=True)) as server:
        assert view(server, "report").status_code == 403
