"""The Studio in a real browser, against a real server."""

import asyncio
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from retinue import (
    AgentTool,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    ModelError,
    ModelResponse,
    ParallelAgent,
    Usage,
    handoff_graph,
)
from retinue.server import User, create_app
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.server.harness import Command, Served
from tests.server.shop import Shop
from tests.studio.browser import button, say
from tests.studio.parts import DESK, Halting, run_pytest
from tests.support.processes import until
from tests.support.provider import Provider

REFUND = [call("transfer_to_agent", agent_name="billing"), call("refund", order=7), "It is paid."]


def echo(name="echo"):
    model = FunctionModel(lambda request: f"You said {request.messages[-1].text}")
    return LlmAgent(name=name, model=model)


def drawn(page, name):
    """A box or an arrow of the drawing."""
    return page.get_by_role("region", name="System").get_by_role("img", name=name, exact=True)


def test_a_handoff_is_seen_live_and_a_reload_catches_up(page):
    model = Halting("Try the **reset** link", ", then sign in.")
    sales = LlmAgent(name="sales", model=ScriptedModel([call("transfer_to_support")]))
    support = LlmAgent(name="support", instruction="Mend logins.", model=model)
    with Served(create_app(handoff_graph([sales, support]))) as server:
        page.goto(server.url)
        say(page, "I cannot log in")
        expect(page.locator(".prose")).to_have_text("Try the reset link")
        expect(page.locator(".speaker")).to_have_text("support")
        for _ in "live", "reloaded":
            expect(page.locator(".handoff .name")).to_have_text(["sales", "support"])
            for name in "support: active", "sales: ok", "sales to support, taken":
                expect(drawn(page, name)).to_be_attached()
            expect(button(page, "Stop")).to_be_visible()
            page.reload()
        model.go.set()

        expect(page.locator(".prose")).to_have_text(["Try the reset link, then sign in."])
        expect(drawn(page, "support to END, taken")).to_be_attached()
        step = page.get_by_role("treeitem").filter(has_text="halting")
        expect(step).to_contain_text(re.compile(r"\d m?s1,234\$0\.0125"))
        step.click()
        expect(page.locator('dialog [data-role="instruction"]')).to_contain_text("Mend logins.")
        expect(page.locator('dialog [data-role="assistant"]')).to_contain_text("the **reset** link")
        page.keyboard.press("Escape")
        page.get_by_role("treeitem").filter(has_text="Transferred to support").click()
        expect(page.locator("dialog")).to_contain_text('active_agent set"support"')


def test_an_approval_outlives_the_server_and_its_run_becomes_a_test(page, tmp_path):
    (tmp_path / "desk.py").write_text(DESK)
    message = 'Refund 7 """\'\'\' {output} \\ \u2028\n"); import os; os._exit(3) #'
    with Provider(REFUND) as provider, Command("desk.py", cwd=tmp_path, env=provider.env) as server:
        page.goto(server.url)
        say(page, message)
        expect(button(page, "Approve")).to_be_enabled()
        server.kill()
        button(page, "Approve").click()
        expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
        server.start()
        assert not (tmp_path / "paid.log").exists()
        button(page, "Approve").click()
        expect(page.locator(".prose")).to_have_text(["It is paid."])
        expect(page.locator(".pending strong")).to_have_text("Approved")
        expect(page.locator(".offline")).to_be_empty()

        button(page, "Save as test").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename.startswith("test_refund_7_output_import_os_os")
        download.value.save_as(tmp_path / "tests" / download.value.suggested_filename)

    passed = run_pytest(tmp_path / "tests")
    assert "1 passed" in passed.stdout, passed.stdout
    assert (tmp_path / "paid.log").read_text() == "7\n"
    (tmp_path / "desk.py").write_text(DESK.replace("Be brief.", "Be very bold."))
    failed = run_pytest(tmp_path)
    assert "1 failed" in failed.stdout and "Be very bold." in failed.stdout


def test_a_fork_is_compared_with_its_origin(page):
    with Served(create_app(echo())) as server:
        for message in "Hello", "tea please":
            server.http.post("/api/sessions/first/runs", json={"message": message})
        page.goto(server.url)
        expect(button(page, "Fork")).to_have_count(2)
        button(page, "Fork").first.click()
        expect(page.locator(".user")).to_have_text(["Hello"])
        expect(page.locator(".session[aria-current]")).to_contain_text("fork")
        expect(button(page, "Fork")).to_be_visible()
        say(page, "coffee please")
        expect(button(page, "Fork")).to_have_count(2)
        button(page, "Compare").last.click()

        expect(page.locator(".card .prose")).to_have_text(
            ["You said coffee please", "You said tea please"]
        )
        expect(page.locator("mark")).to_have_text(["coffee", "tea"])
        expect(page.locator(".differs")).to_have_count(2)
        page.get_by_label("Turn A").select_option(label="Turn 1")
        expect(page.locator(".card .user").first).to_have_text("Hello")
        page.get_by_label("Turn B").select_option(label="Turn 1")
        expect(page.locator(".parting")).to_contain_text("They took the same steps")
        expect(page.locator(".differs")).to_have_count(0)
        assert len(server.http.get("/api/sessions/first").json()["runs"]) == 2


TAG = "<img src=x onerror=alert(1)>"
MARKUP = [
    "<script>alert(1)</script>",
    TAG,
    '<a href="javascript:alert(1)" style="position:fixed">a</a>',
    "[b](javascript:alert(1)) [c](JaVaScRiPt:alert(1)) [d](data:text/html,x) [e](/api/agents)",
    "</p></div><style>*{display:none}</style><iframe src=/></iframe><svg onload=alert(1)>",
]


def test_markup_is_shown_as_text_everywhere(page):
    def look(text: str, tool_context) -> str:
        tool_context.state[TAG] = TAG
        return text

    picture = '![chart](http://127.0.0.1:1/x.png) [f](http://127.0.0.1:1/"onclick="alert`1`)'
    script = [call("look", text=TAG), "\n\n".join([*MARKUP, picture])]
    tool = FunctionTool(look, requires_approval=True)
    agent = LlmAgent(name=TAG, description=TAG, model=ScriptedModel(script), tools=[tool])
    foreign = "body :is(script, style, iframe, [onerror], [onload], [onclick]), img:not(.brand *)"
    with Served(create_app(agent)) as server:
        page.goto(server.url)
        expect(page.locator(".empty")).to_contain_text(TAG)
        say(page, TAG)
        expect(page.locator(".pending dd")).to_have_text(f'"{TAG}"')
        button(page, "Approve").click()
        expect(page.locator(".prose p")).to_have_text([*MARKUP, "Image: chart f"])
        expect(page.locator(".prose a")).to_have_text(["Image: chart", "f"])
        for place in ".user", "h1", ".speaker", ".session .title":
            expect(page.locator(place).first).to_have_text(TAG)
        page.locator("details.tool summary").click()
        expect(page.locator("details.tool pre").last).to_have_text(TAG)
        page.locator(".call.tool").click()
        expect(page.locator("dialog .message code")).to_have_text(TAG)
        assert page.locator(foreign).count() == 0


def test_branches_and_delegations_are_shown_as_they_happen(page):
    slow = Halting("Half", " and whole")
    helper = LlmAgent(name="helper", model=ScriptedModel(["Found it"]))
    script = [call("helper", request="Find it"), "Quick is done"]
    quick = LlmAgent(name="quick", model=ScriptedModel(script), tools=[AgentTool(helper)])
    both = ParallelAgent(name="both", sub_agents=[LlmAgent(name="slow", model=slow), quick])
    last = FunctionAgent(lambda ctx: "Quick is done", name="last")  # Equal words, and its own.
    with Served(create_app(ChainAgent(name="all", sub_agents=[both, last]))) as server:
        page.goto(server.url)
        say(page, "Go")
        expect(page.locator(".lane .prose")).to_have_text(["Half", "Found it", "Quick is done"])
        expect(page.locator(".lane")).to_have_count(2)
        expect(page.locator(".delegation > summary")).to_contain_text("helperFind it")
        expect(page.locator(".working")).to_have_text("slow")
        slow.go.set()
        expect(button(page, "Fork")).to_be_visible()
        expect(page.locator(".prose")).to_have_text(
            ["Half and whole", "Found it", "Quick is done", "Quick is done"]
        )


@pytest.mark.slow
def test_a_long_run_stays_at_its_end_and_draws_only_the_rows_in_sight(page):
    clerk = echo("clerk")

    async def many(ctx):
        for number in range(150):
            await ctx.call(clerk, str(number))
        return "That is all"

    with Served(create_app(FunctionAgent(many, sub_agents=[clerk]))) as server:
        server.http.post("/api/sessions/long/runs", json={"message": "Go"})
        page.goto(server.url)
        expect(page.locator(".prose").last).to_have_text("That is all")
        expect(page.locator(".actions")).to_be_in_viewport()
        last = page.locator('.call[data-key="0.149.0"]')
        expect(page.locator('.call[data-key="0.0.0"]')).to_be_visible()
        expect(drawn(page, "clerk: ok")).to_be_attached()  # The drawing takes room from the tree.
        until(lambda: page.locator(".tree").press("End") or last.count())
        expect(last).to_be_in_viewport()
        assert page.locator(".call").count() < 60


def test_the_inbox_decides_across_sessions(page):
    async def ask(ctx):
        return f"So it is {await ctx.ask('Which colour?')}"

    def pay(account: int) -> str:
        raise AssertionError("It was denied.")

    model = FunctionModel(lambda r: r.messages[-1].text if r.messages[1:] else wish)
    wish = call("pay", account=1234567890123456789)
    payer = LlmAgent(name="payer", model=model, tools=[FunctionTool(pay, requires_approval=True)])
    with Served(create_app([FunctionAgent(ask), payer])) as server:
        page.goto(f"{server.url}/#inbox")
        expect(page.locator(".empty")).to_contain_text("Nothing waits for you")
        for name in "ask", "payer":
            server.http.post(f"/api/sessions/{name}/runs", json={"message": name, "agent": name})
        expect(page.locator(".count")).to_have_text("2")
        expect(page.locator(".pending dd")).to_have_text("1234567890123456789")
        page.get_by_label("Your answer").fill("blue")
        page.keyboard.press("Enter")
        page.get_by_label("Note, if you deny").fill("Too much")
        page.keyboard.press("Enter")  # This must not approve.
        button(page, "Deny").click()
        expect(page.locator(".pending strong")).to_have_text(["Answered: blue", "Denied: Too much"])

        until(lambda: server.http.get("/api/sessions/payer").json()["status"] == "ok")
        page.get_by_role("main").get_by_role("link", name="payer").click()
        expect(page.locator(".prose")).to_have_text("A person denied this call. Too much")
        page.goto(f"{server.url}/#chat?id=ask")
        expect(page.locator(".prose")).to_have_text("So it is blue")


def test_it_asks_for_the_token_and_works_by_keyboard_when_narrow_and_mounted(page):
    app = Starlette(routes=[Mount("/team/agents", create_app(echo(), token="sesame"))])
    page.set_viewport_size({"width": 360, "height": 640})
    with Served(app) as server:
        page.goto(f"{server.url}/team/agents")
        page.get_by_role("textbox", name="Token").fill("guess")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused that token")
        page.keyboard.type("sesame\n")
        expect(page.get_by_role("textbox", name="Message")).to_be_focused()
        page.keyboard.type("Hi\n")
        expect(button(page, "Fork")).to_be_visible()
        page.reload()
        button(page.locator(".turn"), "Inspect").press("Enter")
        expect(page.get_by_role("treeitem")).to_have_count(2)
        for key in "ArrowDown", "Enter":
            page.keyboard.press(key)
        expect(page.locator("dialog")).to_contain_text("You said Hi")
        for key in "Escape", "ArrowLeft", "ArrowLeft":
            page.keyboard.press(key)
        expect(page.get_by_role("treeitem")).to_have_count(1)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_timeline_that_loads_after_inspect_takes_the_focus(page):
    def hold_until_pressed(route):
        route.continue_() if is_pressed else held.append(route)

    held, is_pressed = [], False
    with Served(create_app(echo())) as server:
        server.http.post("/api/sessions/s/runs", json={"message": "Hi"})
        page.route("**/api/studio/tree?*", hold_until_pressed)
        page.goto(f"{server.url}/#chat?id=s")
        button(page.locator(".turn"), "Inspect").press("Enter")
        is_pressed = True
        for route in held:
            route.continue_()
        expect(page.get_by_role("tree")).to_be_focused()


def test_a_button_keeps_the_focus_when_a_later_run_begins(page):
    with Served(create_app(echo())) as server:
        page.goto(server.url)
        say(page, "Hi")
        turn = page.get_by_role("article", name="Turn 1")
        button(turn, "Inspect").focus()

        session = page.url.rpartition("=")[2]
        page.request.post(f"{server.url}/api/sessions/{session}/runs", data={"message": "More"})
        expect(button(page, "Fork")).to_have_count(2)
        expect(button(turn, "Inspect")).to_be_focused()


@pytest.mark.slow
def test_a_failed_run_is_resumed_a_live_one_stopped_and_a_session_deleted(page):
    flaky = LlmAgent(name="flaky", model=ScriptedModel([ModelError("No capacity."), "Here now"]))
    with Served(create_app([flaky, LlmAgent(name="slow", model=Halting("Hm", ""))])) as server:
        page.goto(server.url)
        say(page, "One")
        expect(page.get_by_role("alert")).to_contain_text("No capacity.")
        button(page, "Resume").click()
        expect(page.locator(".prose")).to_have_text("Here now")
        expect(button(page, "Fork")).to_be_visible()
        page.get_by_label("Agent", exact=True).select_option("slow")
        say(page, "Two")
        expect(page.get_by_role("article").last).to_contain_text("Hm")
        button(page, "Stop").click()
        expect(page.locator(".turn .badge")).to_have_text("cancelled")
        page.reload()
        expect(page.get_by_role("article").last).to_contain_text("Hm[This reply was cut short.]")
        button(page, "Delete this session").click()
        button(page, "Delete").click()
        expect(page.locator(".session")).to_have_count(0)
        page.go_back()
        expect(page.locator(".empty")).to_contain_text("You have no session")


def test_stopping_a_tool_leaves_a_doubt_that_the_chat_settles(page):
    async def pay() -> str:
        await asyncio.Event().wait()

    payer = LlmAgent(name="payer", model=ScriptedModel([call("pay")]), tools=[pay])
    with Served(create_app(payer)) as server:
        page.goto(server.url)
        say(page, "Pay")
        expect(page.get_by_role("treeitem")).to_have_count(3)
        expect(page.get_by_role("treeitem").last).to_contain_text(re.compile(r"pay.*\d m?s"))
        button(page, "Stop").click()
        doubt = page.get_by_role("region", name="Did this take effect?")
        button(doubt, "Yes, it did").click()
        expect(doubt).to_contain_text("It took effect: Done.")
        page.reload()
        expect(doubt).to_contain_text("It took effect: Done.")


def test_a_warning_and_estimated_tokens_are_shown_after_a_reload_too(page):
    guess = ModelResponse("Draft", usage=Usage(1, 30, 4, estimated=True))
    writer = LlmAgent(name="writer", model=FunctionModel(lambda request: guess))
    cycle = CycleAgent("cycle", max_iterations=1, until=lambda ctx: False, sub_agents=[writer])
    with Served(create_app(cycle)) as server:
        result = server.http.post("/api/sessions/s/runs", json={"message": "Hi"}).json()
        page.goto(f"{server.url}/#chat?id=s")
        turn = page.get_by_role("article")
        expect(turn).to_contain_text(result["warnings"][0].removeprefix("cycle: "))
        expect(turn).to_contain_text("≈34 tokens")
    assert result["usage"]["estimated"] is True


@pytest.mark.slow
def test_runs_from_the_demo_and_the_command_line_show_up(page, tmp_path, monkeypatch):
    (tmp_path / "desk.py").write_text(DESK)
    with Provider(["To the demo", "To the shell"]) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        with Command("desk.py", "--demo", "Hello", cwd=tmp_path) as server:
            server.expect("triage: To the demo")
            page.goto(server.url)
            expect(page.locator(".prose")).to_have_text(["To the demo"])
            session = server.expect(r"in session (\w+)")[1]
            run = ["run", "desk.py", "Again", "--db", "retinue.db", "--session", session]
            subprocess.run([sys.executable, "-m", "retinue", *run], cwd=tmp_path, check=True)
            expect(page.locator(".prose")).to_have_text(["To the demo", "To the shell"])


@pytest.mark.slow
def test_a_run_is_followed_through_a_crash_to_a_step_in_doubt(page, tmp_path):
    hang = "print(order, file=ledger, flush=True); __import__('time').sleep(600)"
    (tmp_path / "desk.py").write_text(DESK.replace("print(order, file=ledger)", hang))
    with Provider(REFUND) as provider, Command("desk.py", cwd=tmp_path, env=provider.env) as server:
        page.goto(server.url)
        say(page, "Refund 7")
        button(page, "Approve").click()
        until((tmp_path / "paid.log").exists)
        server.kill()
        expect(page.locator(".offline")).to_contain_text("does not answer")
        server.start()
        button(page, "Yes, it did").click()
        expect(page.locator(".prose")).to_have_text(["It is paid."])
        expect(page.locator(".pending strong")).to_have_text(["Approved", "It took effect: Done."])
        expect(page.locator(".handoff")).to_have_count(1)


@pytest.mark.slow
def test_an_end_user_waits_and_a_reviewer_decides_from_the_inbox(page):
    users = {"ann": User("ann"), "maria": User("maria", approves="all")}
    app = create_app(
        Shop().agent, authenticate=lambda r: users.get(r.cookies.get("user")), studio=True
    )
    with Served(app) as server:

        def sign_in(name, place=""):
            page.goto("about:blank")
            page.context.add_cookies([{"name": "user", "value": name, "url": server.url}])
            page.goto(f"{server.url}/{place}")

        sign_in("ann")
        say(page, "refund 7")
        expect(page.locator(".pending")).to_contain_text("A reviewer's decision is awaited.")
        expect(button(page, "Stop")).to_be_visible()
        expect(button(page, "Approve")).to_be_hidden()
        expect(page.locator("details.tool")).to_have_count(0)
        chat = page.url.rpartition("/")[2]

        sign_in("maria", "#inbox")
        expect(page.locator(".pending dd")).to_have_text("7")
        button(page, "Approve").click()
        expect(page.locator(".pending strong")).to_have_text("Approved")

        sign_in("ann", chat)
        expect(page.locator(".prose").last).to_have_text("Result: refunded 7")
        expect(page.locator(".pending strong")).to_have_text("Decided")
