"""What goes wrong between a person, two tabs, a network and an editor."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from retinue import FunctionAgent, FunctionTool, LlmAgent, Media, Runner
from retinue.server import create_app
from retinue.testing import Case, FunctionModel, ScriptedModel, backtest, call, evaluate
from tests.pool.test_served import fill, new_pool
from tests.server.harness import Command, Served
from tests.studio.browser import button, say
from tests.studio.parts import Halting
from tests.studio.test_browser import drawn, echo

SOURCE = """\
from retinue import FunctionAgent

def reply(ctx):
    return "Hello"

agent = FunctionAgent(reply, name="helper")
"""

pytestmark = pytest.mark.slow


def box(page):
    return page.get_by_role("textbox", name="Message")


def turn(page, number=1):
    return page.get_by_role("article", name=f"Turn {number}")


def payer(paid):
    def pay(amount: int) -> str:
        paid.append(amount)
        return f"Paid {amount}"

    model = FunctionModel(lambda r: r.messages[-1].text if r.messages[1:] else wish)
    wish = call("pay", amount=90)
    return LlmAgent(name="payer", model=model, tools=[FunctionTool(pay, requires_approval=True)])


def test_a_broken_edit_is_shown_and_a_renamed_agent_is_followed(page, tmp_path):
    (file := tmp_path / "agent.py").write_text(SOURCE)
    with Command("agent.py", "--reload", cwd=tmp_path) as server:
        try:
            page.goto(server.url)
            expect(page.get_by_role("heading", name="Chat with helper")).to_be_visible()
            file.write_text(SOURCE.replace("(ctx):", "(ctx)"))
            banner = page.get_by_role("status").filter(has_text="expected ':'")
            expect(banner).to_contain_text(re.compile(r"agent\.py.*line 3", re.DOTALL))
            page.reload()
            expect(banner).to_be_visible()
            file.write_text(SOURCE)
            expect(drawn(page, "helper: idle")).to_be_visible()
            file.write_text(SOURCE.replace("helper", "concierge"))
            expect(drawn(page, "concierge: idle")).to_be_visible()
            say(page, "Hi")
            expect(turn(page)).to_contain_text("conciergeHello")
        finally:
            server.stop()


def test_a_second_click_stops_nothing_and_a_message_waits_for_the_live_run(page):
    model = Halting("مرحبا", " من Retinue!")
    with Served(create_app(LlmAgent(name="slow", model=model))) as server:
        page.goto(server.url)
        box(page).fill("שלום (Tent XL)!")
        place = button(page, "Send").bounding_box()
        for _ in "12":
            page.mouse.click(place["x"] + 9, place["y"] + 9)
            expect(turn(page)).to_contain_text("مرحبا")
        say(page, "And this")
        try:
            expect(page.get_by_text("QueuedAnd this")).to_be_visible()
        finally:
            model.go.set()
        expect(page.get_by_text("And this", exact=True)).to_be_visible()
        expect(button(page, "Stop")).to_be_hidden()
        expect(page.get_by_text("Queued")).to_have_count(0)
        expect(page.get_by_role("main").get_by_text("cancelled")).to_have_count(0)
        for text in "שלום", "من Retinue!":
            expect(turn(page).get_by_text(text).first).to_have_css("direction", "rtl")


def test_a_draft_is_kept_a_lost_answer_sends_nothing_twice_and_a_deletion_is_seen(page):
    with Served(create_app(echo())) as server:
        page.goto(server.url)
        box(page).fill("Once")
        page.get_by_role("link", name="Inbox").click()
        page.go_back()
        page.reload()
        expect(box(page)).to_have_value("Once")

        page.route("**/runs", lambda route: (route.fetch(), route.abort()), times=1)
        button(page, "Send").click()
        expect(box(page)).to_have_value("")
        expect(turn(page)).to_contain_text("You said Once")
        expect(page.get_by_role("alert")).to_have_count(0)
        session = f"/api/sessions/{page.url.rpartition('=')[2]}"
        assert len(server.http.get(session).json()["runs"]) == 1

        server.http.delete(session)
        expect(page.get_by_text("This session was deleted.")).to_be_visible()
        expect(turn(page)).to_have_count(0)


def test_arguments_are_edited_and_the_tab_that_decides_too_late_is_told(page):
    paid = []
    with Served(create_app(payer(paid))) as server:
        page.goto(server.url)
        say(page, "Pay")
        button(page, "Edit").click()
        for text, refusal in ("{", "not a JSON object"), ('{"amount": "lots"}', "amount"):
            page.get_by_label("Arguments, as JSON").fill(text)
            button(page, "Approve").click()
            expect(page.get_by_role("alert")).to_contain_text(refusal)
        page.get_by_label("Arguments, as JSON").fill('{"amount": 9}')
        button(page, "Approve").click()
        expect(turn(page)).to_contain_text(re.compile("Approved with edits.*By user.*Paid 9"))
        expect(page.get_by_role("alert")).to_have_count(0)

        [item] = server.http.post("/api/sessions/s/runs", json={"message": "Pay"}).json()["pending"]
        page.goto(f"{server.url}/#chat?id=s")

        def lose(route):
            allow = {"decisions": {item["id"]: {"type": "allow"}}}
            server.http.post("/api/sessions/s/resume", json=allow)
            route.continue_()

        page.route("**/resume", lose)
        button(page, "Deny").click()
        expect(page.get_by_role("alert")).to_contain_text("already decided elsewhere")
    assert paid == [9, 90]


def test_a_waiting_run_is_signalled_its_file_downloaded_and_a_step_forked(page):
    def export() -> Media:
        return Media.from_bytes(b"a,b\n", "stock.csv")

    model = FunctionModel(lambda r: "Exported" if r.messages[-1].role == "tool" else call("export"))
    keeper = LlmAgent(name="keeper", model=model, tools=[export])

    async def desk(ctx):
        payload = await ctx.wait_for("paid", timeout=3600)
        return f"{(await ctx.call(keeper, 'Go')).text} for {payload['by']}"

    with Served(create_app(FunctionAgent(desk, sub_agents=[keeper]))) as server:
        page.goto(server.url)
        say(page, "Go")
        wait = page.get_by_role("region", name="Waiting for a signal")
        expect(wait).to_contain_text("paidUntil")
        wait.get_by_label("Payload").fill('{"by": "Ann"}')
        button(wait, "Send the signal").click()
        expect(turn(page)).to_contain_text("Exported for Ann")
        with page.expect_download() as download:
            button(page, "stock.csv").click()
        assert download.value.path().read_bytes() == b"a,b\n"

        page.get_by_role("treeitem").filter(has_text="Exported").last.click()
        button(page, "Fork before this step").click()
        expect(button(page, "Resume")).to_be_visible()
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(turn(page)).not_to_contain_text("Exported")
        button(page, "Resume").click()
        expect(turn(page)).to_contain_text("Exported for Ann")


def test_a_background_task_is_listed_and_its_result_is_no_message_of_the_user(page):
    def crunch() -> str:
        return "Crunched"

    model = ScriptedModel([call("crunch"), "Started", "All done"])
    agent = LlmAgent(name="desk", model=model, tools=[FunctionTool(crunch, background=True)])
    with Served(create_app(agent)) as server:
        page.goto(server.url)
        say(page, "Go")
        expect(turn(page, 2)).to_contain_text(re.compile("task has ended.*Crunched.*All done"))
        tasks = page.get_by_role("list", name="Background tasks")
        expect(tasks).to_have_text("crunchdone")
        tasks.get_by_role("link").click()
        expect(turn(page, 2)).to_have_count(0)
        expect(turn(page)).to_contain_text("The task has finished.")


def test_a_room_names_its_speakers_and_a_pooled_agent_has_a_chat(page, tmp_path):
    async def stored():
        async with new_pool(tmp_path / "pool.db") as pool:
            await fill(pool)

    with ThreadPoolExecutor() as threads:  # Playwright has this thread's event loop.
        threads.submit(asyncio.run, stored()).result()
    with Served(create_app(new_pool(tmp_path / "pool.db"))) as server:
        page.goto(f"{server.url}/#new")
        page.get_by_role("link", name="debate").click()
        page.get_by_label("Replies that members pass on").select_option("2")
        say(page, "@Ann begin")
        room = page.get_by_role("region", name="Room")
        expect(room).to_contain_text("@Ann beginAnn@Bob yesBob@Ann no")
        room.get_by_role("link", name="Bob").click()
        expect(turn(page)).to_contain_text("@Ann no")
        say(page, "Alone")
        expect(page.get_by_role("article").last).to_contain_text(re.compile("Alone.*@Ann no"))
        expect(drawn(page, "member: ok").first).to_be_visible()


def test_a_row_of_a_report_opens_its_two_versions(page, tmp_path):
    def desk(reply):
        def refund(order: int) -> str:
            return "Paid"

        return LlmAgent(name="desk", model=FunctionModel(lambda request: reply), tools=[refund])

    db, cases = tmp_path / "a.db", [Case(id="late", input="Refund 7", expect=["refunded"])]
    with Served(create_app(desk("It is refunded"), session_service=db)) as server:
        runner = Runner(desk("It is refunded"), session_service=tmp_path / "old.db")
        runner.run_sync("Refund 7")
        backtest(desk(call("refund", order=7)), tmp_path / "old.db", db=db)
        page.goto(f"{server.url}/#reports")
        page.get_by_text("desk: refund(order=7)").click()
        expect(page.get_by_role("region", name="Recorded")).to_contain_text("It is refunded")
        expect(page.get_by_role("region", name="Today")).to_contain_text("refund(order=7)")

        for reply in "It is refunded", "It is refused":
            model = ScriptedModel([reply])
            evaluate(LlmAgent(name="desk", instruction=reply, model=model), cases, db=db)
        page.reload()
        expect(page.get_by_role("region", name="Summary")).to_contain_text("Flipped: late")
        page.get_by_text("late #").click()
        expect(page.get_by_role("region", name="Baseline")).to_contain_text("It is refunded")
        page.get_by_role("region", name="This report").get_by_role("link").click()
        expect(turn(page)).to_contain_text("It is refused")


def test_the_list_is_searched_and_is_one_stop_for_the_keyboard_and_a_drawer_on_a_phone(page):
    with Served(create_app(echo())) as server:
        for number in range(52):
            server.http.post(f"/api/sessions/s{number}/runs", json={"message": f"Topic {number}."})
        page.goto(server.url)
        sessions = page.get_by_role("navigation")
        sessions.get_by_role("link", name="Topic 51.").press("Tab")
        expect(button(page, "Show older sessions")).to_be_focused()
        page.keyboard.press("Enter")
        expect(sessions.get_by_role("link", name="Topic 1.")).to_be_focused()
        page.keyboard.press("ArrowDown")
        expect(sessions.get_by_role("link", name="Topic 0.")).to_be_focused()

        page.get_by_role("searchbox").fill("topic 17")
        expect(sessions.get_by_role("link", name="Topic")).to_have_text([re.compile("Topic 17")])
        page.get_by_label("Status").select_option("failed")
        expect(sessions.get_by_role("link", name="Topic")).to_have_count(0)

        page.set_viewport_size({"width": 320, "height": 640})
        assert button(page, "Sessions").bounding_box()["height"] >= 40
        assert page.get_by_role("heading", level=1).bounding_box()["width"] > 80
        button(page, "Sessions").click()
        expect(sessions).to_be_visible()
        page.mouse.click(312, 400)
        expect(sessions).to_be_hidden()


def test_the_start_of_a_long_request_is_shown_when_asked_for(page, monkeypatch):
    monkeypatch.setattr("retinue.server.studio.runs.RECENT", 1)
    agent = LlmAgent(name="desk", model=ScriptedModel(["First reply", "Second reply"]))
    with Served(create_app(agent)) as server:
        for text in "The very start", "Go on":
            server.http.post("/api/sessions/s/runs", json={"message": text})
        page.goto(f"{server.url}/#chat?id=s")
        page.get_by_role("treeitem").filter(has_text="Second reply").last.click()
        expect(page.get_by_role("dialog")).to_contain_text("Go on")
        expect(page.get_by_role("dialog")).not_to_contain_text("The very start")
        button(page, "Show the start of the conversation").click()
        expect(page.get_by_role("dialog")).to_contain_text("The very start")
