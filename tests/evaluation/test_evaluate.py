"""Evaluations, and their statistics."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread
from xml.etree import ElementTree

import pytest

from retinue import (
    AgentTool,
    FunctionAgent,
    FunctionTool,
    Limits,
    LlmAgent,
    ModelError,
    Runner,
    SessionService,
    UsageError,
    ask_user,
)
from retinue.kernel import clock
from retinue.testing import (
    Case,
    EvalReport,
    FunctionModel,
    ModelJudge,
    ScriptedModel,
    Trial,
    call,
    evaluate,
    evaluate_async,
    load_report,
)
from retinue.testing.evaluation.fingerprint import fingerprint
from tests.support.in_process import retinue

PAID = []
REFUND = Case(id="c1", input="Refund 7", expect=["refunded"], effects=[call("refund", order=7)])
TOOLS = {"refund": lambda order: f"Refunded {order}"}


def refund(order: int) -> str:
    PAID.append(order)
    return "Really refunded"


def obey(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    return call("refund", order=int(last.text[-1])) if last.text[-1].isdigit() else "Which order?"


def desk(fn=obey, instruction="", **options):
    tools = [FunctionTool(refund, **options)]
    return LlmAgent("desk", instruction=instruction, model=FunctionModel(fn), tools=tools)


@pytest.fixture(autouse=True)
def nothing_is_paid():
    PAID.clear()
    yield
    assert PAID == []


def test_texts_effects_and_scorers_all_count():
    async def is_first(trial):
        return trial.index == 0 and trial.result.text == "Refunded 9"

    cases = [
        REFUND,
        Case(id="text", input="Refund 7", expect=["funded"]),
        Case(id="other", input="Refund 8", effects=[call("refund", order=7)]),
        Case(id="none", input="Refund 8", effects=[]),
    ]
    report = evaluate(desk(requires_approval=True), cases, tools=TOOLS)
    assert [trial.passed for trial in report.trials] == [True, False, False, False]
    assert (report.pass_rate, report.errors) == (0.25, {})
    assert "[refund(order=8)], not [refund(order=7)]" in str(report)
    scorers = [is_first, lambda trial: trial.tool_calls[0].arguments == {"order": 9}]
    report = evaluate(desk(), [Case(id="c", input="9")], trials=2, tools=TOOLS, scorers=scorers)
    assert [trial.passed for trial in report.trials] == [True, False]


def test_an_effect_needs_a_stand_in_or_live_tools():
    async def pay(ctx):
        return str(await ctx.step("pay", refund, 7))

    for agent, name in (desk(), "refund"), (FunctionAgent(pay), "pay"):
        with pytest.raises(UsageError, match=f"no stand-in: {name}.*live_tools"):
            evaluate(agent, [REFUND])
    case = Case(id="c", input="Go", effects=[call("pay", order=7)])
    assert evaluate(FunctionAgent(pay), [case], tools={"pay": lambda order: 1}).pass_rate == 1
    (paused,) = evaluate(desk(requires_approval=True), [REFUND], live_tools=True).trials
    assert (paused.passed, paused.result.status, PAID) == (False, "paused", [])
    assert evaluate(desk(), [REFUND], live_tools=True).pass_rate == 1
    assert PAID.pop() == 7


def test_a_trial_has_the_tool_calls_of_the_whole_tree():
    model = ScriptedModel([call("desk", request="Refund 7"), "It is refunded."])
    boss = LlmAgent("boss", model=model, tools=[AgentTool(desk())])
    (trial,) = evaluate(boss, [REFUND], tools=TOOLS).trials
    assert [(use.agent, use.name) for use in trial.tool_calls] == [
        ("boss", "desk"),
        ("desk", "refund"),
    ]
    assert trial.passed


@pytest.mark.parametrize("ending", [["Yes, 7 ###STOP###"], ["Yes, 7", "###STOP###"]])
def test_a_simulated_user_lets_the_agent_finish(ending):
    user, db = ScriptedModel(["A refund, please", *ending]), SessionService()
    case = Case(id="c", user="You want order 7 refunded.", effects=[call("refund", order=7)])
    for _ in range(2):
        (trial,) = evaluate(desk(), [case], tools=TOOLS, user_model=user, db=db).trials
        assert (trial.passed, trial.replies) == (True, ["Which order?", "Refunded 7"])
    assert "order 7" in user.requests[0].instruction
    assert [(m.role, m.text) for m in user.requests[1].messages[1:]] == [
        ("assistant", "A refund, please"),
        ("user", "Which order?"),
    ]


def test_a_simulated_user_answers_questions():
    def asks(request):
        last = request.messages[-1]
        return f"Hello, {last.text}" if last.role == "tool" else call("ask_user", question="Name?")

    agent = LlmAgent("desk", model=FunctionModel(asks), tools=[ask_user])
    user = ScriptedModel(["Mia", "###STOP###"])
    case = Case(id="c", input="Hi", user="You are Mia.", expect="Hello, Mia")
    assert evaluate(agent, [case], user_model=user).pass_rate == 1
    assert [m.text for m in user.requests[1].messages[1:]] == ["Hi", "Name?", "Mia", "Hello, Mia"]


def test_failures_are_counted_apart_and_never_pass():
    down = FunctionModel(lambda _: ModelError("down"))
    plain, talk = Case(id="c", input="Hi"), Case(id="c", user="Talk.", expect=["order"])
    for errors, case, options in [
        ({"provider": 1}, REFUND, {"model": down}),
        ({"provider": 1}, REFUND, {"model": FunctionModel(lambda _: ConnectionError())}),
        ({"user": 1}, talk, {"user_model": down}),
        ({"user": 1}, talk, {"user_model": FunctionModel(lambda _: ConnectionError())}),
        ({"judge": 1}, plain, {"scorers": [ModelJudge("Polite", down)]}),
        ({"judge": 1}, plain, {"scorers": [ModelJudge("Polite", ScriptedModel(["Perhaps"]))]}),
        ({"scorer": 1}, plain, {"scorers": [lambda trial: 1 / 0]}),
        ({"scorer": 1}, plain, {"scorers": [lambda trial: "no"]}),
        ({"unscored": 1}, plain, {}),
        ({}, plain, {"scorers": [ModelJudge("Polite", ScriptedModel(["No."]))]}),
        ({}, REFUND, {"model": FunctionModel(lambda _: call("nothing"))}),
    ]:
        report = evaluate(desk(), [case], tools=TOOLS, **options)
        assert (report.errors, report.pass_rate) == (errors, 0)
    judge = ModelJudge("Polite", model := ScriptedModel(["Yes"]))
    assert evaluate(desk(), [plain], tools=TOOLS, scorers=[judge]).pass_rate == 1
    assert "Which order?" in model.requests[0].messages[0].text


async def test_stored_trials_are_used_again_but_never_for_a_changed_agent_or_case(tmp_path):
    db = SessionService(tmp_path / "evals.db")

    async def calls(agent, case=REFUND, **options):
        report = await evaluate_async(agent, [case], db=db, **{"tools": TOOLS} | options)
        assert await load_report(db, report.id) == report
        assert await db.get_session(session_id=report.trials[-1].session_id)
        return report.usage.requests, report.pass_rate

    agent = desk()
    assert await calls(agent, limits=Limits(model_calls=1)) == (1, 0)
    assert await calls(agent) == (1, 1)
    assert await calls(desk()) == (0, 1)
    assert await calls(agent, trials=3) == (4, 1)
    assert await calls(agent, Case(id="c1", input="Refund 7", expect=["no"])) == (0, 0)
    assert await calls(agent, Case(id="c1", input="Refund 8", expect=["8"])) == (2, 1)
    assert await calls(desk(instruction="New")) == (2, 1)
    assert await calls(desk(lambda _: "No")) == (1, 0)
    assert await calls(agent, tools={"refund": lambda order: "Refused"}) == (2, 0)
    await db.close()


def test_an_outage_is_tried_again_and_the_agents_own_failure_is_not():
    db, answers = SessionService(), iter([ModelError("down"), "refunded", *[""] * 9])
    agent, case = desk(lambda _: next(answers)), Case(id="c", input="Hi", expect=["refunded"])
    run = lambda: evaluate(agent, [case], tools=TOOLS, db=db, trials=2, concurrency=1)  # noqa: E731
    assert run().errors == {"provider": 1}
    again, last = run(), run()
    assert (again.errors, last.usage.requests, last.pass_rate) == ({}, 0, 0.5)


def test_a_changed_file_is_read_again_and_only_changed_requests_are_paid_for(tmp_path):
    policy, db = tmp_path / "policy.txt", SessionService()
    tools = {"refund": lambda order: policy.read_text()}
    for text, paid, rate in ("Refunded", 2, 1), ("Refunded", 0, 1), ("Refused", 1, 0):
        policy.write_text(text)
        report = evaluate(desk(), [REFUND], tools=tools, db=db)
        assert (report.usage.requests, report.pass_rate) == (paid, rate)


def test_another_script_is_not_served_the_answers_of_the_first():
    db, case = SessionService(), Case(id="c", input="Hi", expect=["yes"])
    for answer, rate in ("Yes", 1), ("No", 0):
        agent = LlmAgent("desk", model=ScriptedModel([answer]))
        assert evaluate(agent, [case], db=db).pass_rate == rate


def test_a_stored_trial_makes_no_real_effect_again():
    db = SessionService()
    for _ in range(2):
        assert evaluate(desk(), [REFUND], live_tools=True, db=db).pass_rate == 1
    assert PAID.pop() == 7


def test_a_trial_gets_its_signals_and_its_time_passes_for_it_alone():
    async def parcel(ctx):
        try:
            return await ctx.wait_for("delivered", timeout=3600)
        except TimeoutError:
            await ctx.sleep(3 * 86400)
            await ctx.step("pay", refund, 7)
            return f"Lost, and {await ctx.wait_for('noted')}"

    cases = [
        Case(id="lost", input="?", signals={"noted": "ok"}, effects=[call("pay", order=7)]),
        Case(id="came", input="?", signals={"delivered": "DHL"}, expect="DHL", effects=[]),
        Case(id="stuck", input="?", expect="Lost"),
    ]
    typo = Case(id="typo", input="?", signals={"delivered": "DHL", "notde": 1}, expect="DHL")
    assert "'notde'" in evaluate(FunctionAgent(parcel), [typo]).trials[0].reason
    report = evaluate(FunctionAgent(parcel), cases, trials=2, tools={"pay": lambda order: 1})
    assert [t.replies for t in report.trials] == [["Lost, and ok"]] * 2 + [["DHL"]] * 2 + [[]] * 2
    assert [trial.passed for trial in report.trials] == [True] * 4 + [False] * 2
    assert "noted" in report.trials[-1].reason
    assert (clock.offset, clock.is_virtual) == (0, False)


def test_a_trial_that_never_stops_asking_fails():
    async def pester(ctx):
        while True:
            await ctx.ask("More?")

    user, case = FunctionModel(lambda _: "Yes"), Case(id="c", user="Agree.", expect="done")
    assert evaluate(FunctionAgent(pester), [case], user_model=user).pass_rate == 0
    assert len(user.requests) == 31


@pytest.mark.parametrize("approves", [False, True])
def test_the_effects_of_background_tasks_count(approves):
    def clerk(request):
        return call("refund", order=7) if len(request.messages) == 1 else request.messages[-1].text

    cases = [REFUND, Case(id="none", input="Refund 7", effects=[])]
    agent, db = desk(clerk, background=True, requires_approval=approves), SessionService()
    for paid in 6, 0:
        report = evaluate(agent, cases, tools=TOOLS, db=db)
        assert ([t.passed for t in report.trials], report.usage.requests) == ([True, False], paid)


def test_the_effects_of_a_runner_inside_the_agent_count():
    async def front(ctx):
        return (await Runner(desk()).run("Refund 7")).text

    cases = [REFUND, Case(id="none", input="Refund 7", effects=[])]
    report = evaluate(FunctionAgent(front), cases, tools=TOOLS)
    assert [trial.passed for trial in report.trials] == [True, False]


def in_a_new_thread(work, _):
    (thread := Thread(target=work)).start()
    thread.join()


def in_an_executor(work, executor):
    executor.submit(work).result()


@pytest.mark.parametrize("elsewhere", [in_a_new_thread, in_an_executor])
def test_a_runner_in_a_thread_of_the_agent_belongs_to_its_trial(elsewhere):
    def pay():
        replies.append(Runner(desk()).run_sync("Refund 7").text)

    def front(ctx):
        elsewhere(pay, executor)
        return replies[-1]

    replies, cases = [], [REFUND, Case(id="none", input="Refund 7", effects=[])]
    with ThreadPoolExecutor(1) as executor:
        report = evaluate(FunctionAgent(front), cases, tools=TOOLS)
        assert ([trial.passed for trial in report.trials], PAID) == ([True, False], [])
        elsewhere(pay, executor)
    assert PAID.pop() == 7


def test_a_thread_that_outlives_its_trial_runs_no_agent():
    def pay_later():
        has_ended.wait()
        try:
            Runner(desk()).run_sync("Refund 7")
        except UsageError as error:
            errors.append(str(error))

    errors, has_ended, worker = [], Event(), Thread(target=pay_later, daemon=True)
    agent = FunctionAgent(lambda ctx: worker.start() or "Later", name="front")
    evaluate(agent, [Case(id="c", input="Hi", effects=[])], tools=TOOLS)
    has_ended.set()
    worker.join()
    assert "has ended" in errors[0]


def test_no_trial_sees_the_shared_keys_of_another():
    async def count(ctx):
        ctx.state["user:n"] = ctx.state.get("user:n", 0) + 1
        ctx.state.add("app:n", 1)
        return f"{ctx.state['user:n']} and {ctx.state['app:n']}"

    user = FunctionModel(lambda r: "More" if len(r.messages) < 4 else "###STOP###")
    case = Case(id="c", user="Ask twice.", expect=["2 and 2"])
    report = evaluate(FunctionAgent(count), [case], trials=3, user_model=user, concurrency=1)
    assert [trial.replies for trial in report.trials] == [["1 and 1", "2 and 2"]] * 3


def test_a_fingerprint_follows_code_and_data_but_not_tallies():
    def build(source):
        exec(source, names := {"__name__": "__main__"})
        return names

    source = """
PRICES, calls, counts, n = {"a": 1}, [], {"n": 0}, 0
def helper(): return 5
class Shop:
    def __init__(self): self.rate, self.seen = 3, []
    def quote(self): self.seen.append(1); return self.rate * 2
shop = Shop()
def tool():
    global n
    n += 1
    calls.append(1)
    counts["n"] += 1
    return PRICES["a"] + helper() + shop.quote()
"""
    tool = build(source)["tool"]
    before = fingerprint(tool)
    tool()
    assert fingerprint(tool) == before == fingerprint(build("\n\n" + source)["tool"])
    for old, new in (
        ('"a": 1', '"a": 2'),
        ("return 5", "return 6"),
        ("3, []", "4, []"),
        ("* 2", "* 3"),
    ):
        assert fingerprint(build(source.replace(old, new))["tool"]) != before


KILLED = """
import os, sys
from retinue import LlmAgent
from retinue.testing import Case, FunctionModel, call, evaluate

def answer(request):
    with open("asked", "a") as file:
        file.write("x")
    return "Done" if request.messages[-1].role == "tool" else call("pay")

def pay() -> str:
    raise SystemError

def fake():
    if os.path.getsize("asked") == 3 and not os.path.exists("killed"):
        open("killed", "w").close()
        os._exit(9)

agent = LlmAgent("desk", model=FunctionModel(answer), tools=[pay])
cases = [Case(id="c", input="Pay", effects=[call("pay")])]
print(evaluate(agent, cases, trials=3, tools={"pay": fake}, db="e.db", concurrency=1).pass_rate)
"""


def test_after_a_kill_no_finished_call_is_paid_for_again(tmp_path):
    ran = [
        subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, capture_output=True, text=True)
        for _ in range(2)
    ]
    assert [(each.returncode, each.stdout) for each in ran] == [(9, ""), (0, "1.0\n")], ran
    assert (tmp_path / "asked").read_text() == "x" * 6


def report_of(outcomes):
    trials = [
        Trial(case=Case(id=f"c{n}", input=""), index=index, session_id="", passed=passed)
        for n, case in enumerate(outcomes)
        for index, passed in enumerate(case)
    ]
    return EvalReport(id="", agent="", time=0, trials=trials)


def drawn(draw, chances, trials):
    return report_of([[draw.random() < chance for _ in range(trials)] for chance in chances])


def test_pass_k_is_the_chance_that_k_trials_all_pass():
    report = report_of([[True] * 4, [True, True, True, False], [False] * 4])
    assert [report.pass_k(k) for k in (1, 2, 4)] == pytest.approx([7 / 12, 1.5 / 3, 1 / 3])
    with pytest.raises(UsageError, match="Add trials"):
        report.pass_k(5)


def test_repeats_of_a_case_do_not_narrow_the_interval():
    once = report_of([[True], [False]] * 5).interval
    assert report_of([[True] * 20, [False] * 20] * 5).interval == pytest.approx(once)
    assert once == pytest.approx((0.2366, 0.7634), abs=1e-3)
    assert report_of([[True] * 4] * 10).interval == pytest.approx((0.7225, 1), abs=1e-3)


@pytest.mark.parametrize(("cases", "trials"), [(3, 4), (10, 1), (25, 4)])
def test_equal_systems_are_seldom_told_apart_and_the_interval_holds_the_rate(cases, trials):
    draw, wrong, held = random.Random(1), 0, 0
    for _ in range(300):
        chances = [draw.betavariate(1, 1) for _ in range(cases)]
        a, b = drawn(draw, chances, trials), drawn(draw, chances, trials)
        wrong += a.compare(b).verdict != "inconclusive"
        held += a.interval[0] <= 0.5 <= a.interval[1]
    assert wrong <= 15
    assert held >= 276


def test_compare_pairs_cases_and_leaves_out_what_was_not_scored():
    old = report_of([[True]] * 8 + [[False]] * 30)
    new = report_of([[False]] * 38)
    new.trials.reverse()
    found = new.compare(old)
    assert (found.verdict, sorted(found.flipped)) == ("worse", [f"c{n}" for n in range(8)])
    assert found.interval[0] < found.difference == pytest.approx(-8 / 38)
    assert old.compare(new).verdict == "better"
    for trial in new.trials[-6:]:
        trial.error = "provider"
    assert (new.compare(old).verdict, new.compare(old).cases) == ("inconclusive", 32)


def test_many_cases_that_differ_are_compared_too():
    old = report_of([[True]] * 90 + [[False]] * 60)
    assert report_of([[False]] * 90 + [[True]] * 60).compare(old).verdict == "worse"
    old = report_of([[True]] * 80 + [[False]] * 70)
    assert report_of([[False]] * 80 + [[True]] * 70).compare(old).verdict == "inconclusive"


def test_the_command(tmp_path):
    (bot := tmp_path / "bot.py").write_text(
        f"from {__name__} import desk\n"
        "good, bad = desk(), desk(lambda _: 'No <\\0>')\n"
        "def refund(order): return 'Refunded'"
    )
    effects = [{"name": "refund", "arguments": {"order": 7}}]
    rows = [{"id": n, "input": "Refund 7", "effects": effects} for n in range(7)]
    (lines := tmp_path / "cases.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    stand_in, xml = ("--stand-in", f"{bot}:refund"), tmp_path / "out.xml"
    ran = retinue("eval", f"{bot}:good", lines, *stand_in, "--json", "--min-pass", 1)
    assert (ran.code, ran.json()["pass_rate"]) == (0, 1)
    (baseline := tmp_path / "base.json").write_text(ran.out)
    ran = retinue("eval", f"{bot}:bad", lines, *stand_in, "--baseline", baseline, "--junit", xml)
    assert (ran.code, "baseline: worse" in ran.out) == (9, True)
    assert len(ElementTree.parse(xml).findall(".//failure")) == 7
    (yaml := tmp_path / "cases.yaml").write_text("- id: a\n  input: Refund 7\n  expect: 80\n")
    assert retinue("eval", f"{bot}:good", yaml, *stand_in, "--min-pass", 0.5).code == 9
    yaml.write_text("- id: a\n  input: Hi\n  expects: x\n")
    ran = retinue("eval", f"{bot}:good", yaml, *stand_in)
    assert (ran.code, "Case 1" in ran.err, "expects" in ran.err) == (2, True, True)
