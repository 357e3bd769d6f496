"""A test makes no effect unless it is asked to, and does not pass wrongly."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest

from retinue import (
    AgentError,
    AgentTool,
    Allow,
    Answer,
    ChainAgent,
    Deny,
    FunctionAgent,
    FunctionTool,
    Guard,
    LlmAgent,
    ParallelAgent,
    Retry,
    ToolError,
    UsageError,
)
from retinue.kernel import clock
from retinue.testing import (
    FunctionModel,
    ScriptedModel,
    call,
    delegate,
    run_chaos,
    run_explore,
    run_multiagent,
)

FILE = "run.jsonl"
pytestmark = pytest.mark.usefixtures("folder")


def calls_once(name, **arguments):
    return FunctionModel(
        lambda asked: "Done" if asked.messages[-1].role == "tool" else call(name, **arguments)
    )


def till(ran, how="tool", **options):
    def refund(order: int, note: str = "") -> str:
        ran.append(order)
        return "Paid"

    async def flow(ctx):
        return await ctx.step("refund", refund, 7, **options)

    if how == "step":
        return FunctionAgent(flow, name="till")
    return LlmAgent(
        "till", model=calls_once("refund", order=7), tools=[FunctionTool(refund, **options)]
    )


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("how", ["tool", "step"])
def test_no_effect_runs_unless_tools_are_live(how, idempotent):
    agent = till(ran := [], how, idempotent=idempotent)
    reports = [
        run_multiagent(agent, **more) for more in ({}, {"live": True}, {"record": "no.jsonl"})
    ]
    reports += [run(agent, live=True).baseline for run in (run_chaos, run_explore)]
    for report in reports:
        assert "tools={'refund': fn}" in report.error and "--live-tools" in report.error
        report.assert_effects([])

    run_multiagent(agent, record=FILE, tools={"refund": lambda order: "Faked"}).assert_healthy()
    replayed = run_multiagent(agent, recording=FILE, live=True).assert_healthy()
    assert [use.result for use in replayed.tool_calls] == ["Faked"]
    assert run_chaos(agent, recording=FILE).baseline.healthy
    assert run_explore(agent, recording=FILE).healthy and not ran
    run_multiagent(agent, live_tools=True).assert_effects([call("refund", order=7)])
    assert ran == [7]


def test_a_tool_that_only_reads_runs_where_it_is_not_recorded_but_not_in_a_plain_replay():
    agent = till(ran := [], read_only=True)
    assert run_multiagent(agent).misses and not ran
    run_multiagent(agent, live=True).assert_called("refund", order=7).assert_effects([])
    assert run_explore(agent).healthy


def test_a_replayed_step_repeats_its_result_its_state_and_its_failure():
    def build(fns):
        async def flow(ctx):
            total = await ctx.step("add", fns["add"], ctx)
            try:
                await ctx.step("mail", fns["mail"])
            except AgentError as error:
                failed = error.reason
            with suppress(TimeoutError):
                async with asyncio.timeout(0.01):
                    await ctx.step("slow", asyncio.Event().wait, idempotent=True)
            return f"{total!r} {ctx.state['sum']!r} {failed}"

        return FunctionAgent(flow)

    def add(ctx):
        ctx.state["sum"] = Decimal(2)
        return Decimal(3)

    live = run_multiagent(build({"add": add, "mail": lambda: 1 / 0}), record=FILE, live_tools=True)
    assert live.final_output == "Decimal('3') Decimal('2') ZeroDivisionError: division by zero"
    again = run_multiagent(build(dict.fromkeys(["add", "mail"], pytest.fail)), recording=FILE)
    assert again.assert_healthy().final_output == live.final_output


def test_equal_steps_of_two_branches_keep_their_own_results():
    def build(late):
        async def fetch(ctx, name):
            for _ in range(20 * (name == late)):
                await asyncio.sleep(0)
            return await ctx.step("fetch", lambda: name)

        async def flow(ctx):
            replies = await ctx.parallel([lambda c: fetch(c, "a"), lambda c: fetch(c, "b")])
            return "".join(reply.text for reply in replies)

        return FunctionAgent(flow)

    run_multiagent(build("b"), record=FILE, live_tools=True)
    assert run_multiagent(build("a"), recording=FILE).final_output == "ab"


def test_a_stand_in_is_checked_and_may_take_the_context():
    def notes(order, tool_context):
        tool_context.state["paid"] = order

    assert run_multiagent(till([]), tools={"refund": notes}).state == {"paid": 7}
    assert "cannot take this call" in run_multiagent(till([]), tools={"refund": lambda: 1}).error
    slip = run_multiagent(till([]), tools={"refnud": notes}, live_tools=True)
    assert "'refund' ran for real" in slip.problems[0]
    for wrong in {"refund": "Paid"}, ["refund"], 3:
        with pytest.raises(UsageError, match="Map the name"):
            run_multiagent(till([]), tools=wrong)


def test_an_edited_approval_is_replayed():
    agent = till(ran := [], requires_approval=True)
    run_multiagent(
        agent, record=FILE, live_tools=True, decide=lambda _: Allow(arguments={"order": 8})
    )
    run_multiagent(agent, recording=FILE).assert_healthy().assert_effects([call("refund", order=8)])
    assert ran == [8]


def test_chaos_fails_a_step_and_counts_an_effect_that_is_made_twice():
    async def flow(ctx):
        for _ in range(2):
            with suppress(AgentError):
                await ctx.step("pay", str, 80)
                return await ctx.call("writer", "Thank them")
        return "Gave up"

    writer = LlmAgent("writer", model=FunctionModel(lambda _: "Thanks"))
    agent = FunctionAgent(flow, sub_agents=[writer])
    run_multiagent(agent, record=FILE, live_tools=True)
    for answers in {"recording": FILE}, {"tools": {"pay": str}}:
        report = run_chaos(agent, faults=["step-error", "model-error"], **answers)
        assert [(one.fault, one.effect, one.breaks) for one in report.results] == [
            ("model-error:writer:1", "repeated", True),
            ("step-error:pay:1", "recovered", False),
        ]
        assert list(report.findings[0].after.values()) == [2]


@pytest.mark.parametrize(("error", "healthy"), [(KeyError("bug"), False), (ToolError("No"), True)])
@pytest.mark.parametrize("where", ["tool", "delegate", "branch"])
def test_a_crash_that_the_system_hides_breaks_it_unless_it_is_recorded(where, error, healthy):
    def billing(ctx=None):
        raise error

    inner = FunctionAgent(billing)
    agent = {
        "tool": LlmAgent("top", model=calls_once("billing"), tools=[billing]),
        "delegate": LlmAgent(
            "top", model=calls_once("billing", request="x"), tools=[AgentTool(inner)]
        ),
        "branch": ParallelAgent("top", sub_agents=[inner], on_error="continue"),
    }[where]
    report = run_multiagent(agent, record=FILE, live_tools=True)
    assert (report.healthy, report.error, len(report.problems)) == (healthy, None, not healthy)
    for live_tools in False, True:
        run_multiagent(agent, recording=FILE, live_tools=live_tools).assert_healthy()


def test_what_was_recorded_must_be_made_again_unless_a_persona_replaces_it():
    def chain(*agents):
        return ChainAgent("desk", sub_agents=agents)

    async def ask(ctx):
        return await ctx.ask("Sure?")

    guarded, check = (
        till([], requires_approval=True),
        FunctionAgent(lambda ctx: "Fine", name="check"),
    )
    whole = [FunctionAgent(ask), guarded, check]
    decisions = {"approval": Allow(), "question": Answer("Yes")}
    run_multiagent(chain(*whole), record=FILE, live_tools=True, decide=lambda p: decisions[p.kind])
    run_multiagent(chain(*whole), recording=FILE).assert_healthy()
    run_multiagent(chain(*whole), {"till": {}}, recording=FILE).assert_healthy()

    for agents, unused in (
        (whole[:2], "1 of the agent check"),
        (whole[1:], "1 for an answer to ask"),
        ([whole[0], till([]), check], "1 for approval of refund"),
        ([whole[0], check], "1 of the tool refund"),
    ):
        (problem,) = run_multiagent(chain(*agents), {"ghost": {}}, recording=FILE).problems
        assert unused in problem
    run_multiagent(chain(*whole[:1], check), recording=FILE, record=FILE).assert_healthy()
    run_multiagent(chain(*whole[:1], check), recording=FILE).assert_healthy()


def test_a_function_through_which_nothing_passes_is_broken():
    assert run_multiagent(lambda: "Refunded").problems[0].startswith("nothing passed")


@pytest.mark.parametrize(
    ("name", "healthy"),
    [("biling", False), ("Billing", False), ("lawyer", True), ("billing2", True)],
)
def test_a_persona_whose_name_is_a_slip(name, healthy):
    async def top(ctx):
        return await ctx.call("billing")

    agents = [FunctionAgent(lambda ctx: "Real", name=one) for one in ("billing", "billing2")]
    assert run_multiagent(FunctionAgent(top, sub_agents=agents), {name: {}}).healthy is healthy


def test_an_assertion_on_a_name_that_the_system_lacks_is_an_error():
    report = run_multiagent(ChainAgent("top", sub_agents=[till([])]), {"till": {}, "tilll": {}})
    for check in (
        lambda: report.assert_not_reached("tilll"),
        lambda: report.assert_reached("till", by="boss", times=0),
        lambda: report.assert_order("till", "clerk"),
        lambda: report.assert_not_called("refnud"),
    ):
        with pytest.raises(UsageError, match="The system has no"):
            check()


@pytest.mark.parametrize(
    ("expected", "text", "holds"),
    [
        ("refund", "It was Refunded", True),
        ("approved", "unapproved", False),
        ("approved", "unapproved, then (approved)", True),
        ("gültig", "ungültig", False),
        ("80", "180", False),
        ("80", "800", False),
        ("80", "80.50 or 1,80 or 80,000", False),
        ("80", "We paid €80.", True),
        ("80", "80.00", True),
        ("80", "EUR80", True),
        ("4.5", "4.55", False),
        ("order 7", "order 71", False),
        ("退款", "已经退款了", True),
        ("80", "退款80元", True),
        ("คืนเงิน", "ได้คืนเงินแล้ว", True),
        ("80 euros", "80\u00a0euros", True),
        ("80\u202feuros", "80 euros", True),
    ],
)
def test_an_expected_text(expected, text, holds):
    report = run_multiagent(LlmAgent("a"), {"a": {"default": text}}, expect=expected)
    assert report.healthy is holds


def test_a_keyword_matches_across_a_no_break_space():
    crew = {"a": {"facts": {"order 7": "Found"}}}
    assert run_multiagent(lambda: delegate("a", "Order\u00a07"), crew).final_output == "Found"


def test_a_live_test_asks_a_model_that_the_recording_was_not_made_with(provider):
    provider.script = lambda body: body["model"]
    agent = LlmAgent("guide")
    run_multiagent(agent, input="Hi", model="openai:old", record=FILE)
    for model, live, said in ("old", True, "old"), ("new", False, "old"), ("new", True, "new"):
        report = run_multiagent(agent, recording=FILE, model=f"openai:{model}", live=live)
        assert report.assert_healthy().final_output == said
    assert [body["model"] for body in provider.requests] == ["old", "new"]


def test_assertions_on_tool_calls():
    def look(order: int) -> str:
        return "Late"

    def mail(to: str) -> str:
        raise ToolError("No such address")

    script = [call("look", order=7), call("refund", order=7), call("refund", order=8)]
    tools = [FunctionTool(look, read_only=True), *till([], requires_approval=True).tools, mail]
    agent = LlmAgent("top", model=ScriptedModel([*script, call("mail", to="x"), "Ok"]), tools=tools)
    report = run_multiagent(
        agent, live_tools=True, decide=lambda p: Allow() if p.arguments["order"] == 7 else Deny()
    )
    report.assert_healthy().assert_called("look").assert_called("refund", order=8)
    report.assert_not_called("refund", order=9).assert_effects(["refund"])
    for check in (
        lambda: report.assert_called("look", order=8),
        lambda: report.assert_called("look", city=None),
        lambda: report.assert_not_called("mail"),
        lambda: report.assert_effects([]),
        lambda: report.assert_effects([call("refund", order=8)]),
        lambda: report.assert_effects(["refund", "refund"]),
    ):
        with pytest.raises(AssertionError, match=r"effect refund\(order=7\) => 'Paid'"):
            check()


def test_an_assertion_compares_numbers_by_value():
    def pay(order: int, euros: Decimal, parts: list[Decimal]) -> str: ...

    model = calls_once("pay", order="7", euros="90.10", parts=["90", 0.1])
    agent = LlmAgent("top", model=model, tools=[pay])
    report = run_multiagent(agent, tools={"pay": lambda **_: "Paid"}).assert_healthy()
    for made in (
        {"order": 7},
        {"euros": 90.1},
        {"euros": Decimal("90.1")},
        {"parts": [90, Decimal("0.10")]},
    ):
        report.assert_called("pay", **made).assert_effects([call("pay", **made)])
        with pytest.raises(AssertionError):
            report.assert_not_called("pay", **made)
    for other in {"order": "07"}, {"euros": 90}, {"parts": [90]}:
        report.assert_not_called("pay", **other)


async def parcels(ctx):
    await ctx.sleep(9)
    await ctx.sleep(timedelta(days=30))
    came = []
    for _ in range(3):
        try:
            came.append(await ctx.wait_for("parcel", timeout=timedelta(days=3)))
        except TimeoutError:
            came.append("late")
    return " ".join(came)


def test_time_is_virtual_and_signals_are_sent_and_replayed():
    agent, signals = FunctionAgent(parcels), [("parcel", "a"), ("parcel", "b")]
    assert run_multiagent(agent, timeout=8).final_output == "late late late"
    assert run_multiagent(agent, signals=signals, record=FILE).final_output == "a b late"
    assert run_multiagent(agent, recording=FILE).assert_healthy().final_output == "a b late"
    assert "'parcle' was not sent" in run_multiagent(agent, signals={"parcle": 1}).problems[0]
    report = run_chaos(agent, signals=signals, faults="outage")
    assert {one.effect for one in report.results} == {"survived"}
    assert (clock.offset, clock.is_virtual) == (0, False)


def test_a_wait_that_nothing_can_end_breaks_the_test():
    async def waits(ctx):
        return await ctx.wait_for("parcel")

    assert "would wait for ever" in run_multiagent(FunctionAgent(waits)).error
    with pytest.raises(UsageError, match="signals= is"):
        run_multiagent(FunctionAgent(waits), signals=["parcel"])


def test_an_assertion_knows_a_tools_parameters_and_their_defaults():
    def send(to: str, cc: str = "boss", bcc: str | None = None) -> str:
        raise AssertionError

    def test(*script):
        agent = LlmAgent("desk", tools=[send], filters=[Guard(input=lambda text, ctx: None)])
        return run_multiagent(agent, model=ScriptedModel(script), tools={"send": lambda to: "Sent"})

    report = test(call("send", to="ann"), "Done").assert_not_called("send", bcc="eve")
    report.assert_called("send", cc="boss").assert_effects([call("send", cc="boss")])
    with pytest.raises(AssertionError, match="Expected no call"):
        report.assert_not_called("send", cc="boss")
    for each in report, test("Done"):
        with pytest.raises(UsageError, match="not seen to take 'recipient'"):
            each.assert_not_called("send", recipient="ann")
    assert report.tools == ["send"]


def test_a_missed_tool_shows_no_result():
    agent = LlmAgent("desk", tools=[FunctionTool(lambda: "Paid", name="pay")])
    report = run_multiagent(agent, model=ScriptedModel([call("pay")]))
    assert report.misses and report.tool_calls[0].error and "=> None" not in str(report)


def test_a_doubt_from_an_earlier_turn_is_settled_as_it_was_recorded(tmp_path):
    outcomes = iter([OSError("Down"), "Paid"])

    def pay() -> str:
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    def clerk(request):
        return request.messages[-1].text if request.messages[-1].role == "tool" else call("pay")

    agent, file = LlmAgent("desk", model=FunctionModel(clerk), tools=[pay]), tmp_path / "r.jsonl"
    live = {"live_tools": True, "decide": lambda pending: Retry()}
    assert run_multiagent(agent, input=["Pay", "Again"], record=file, **live).final_output == "Paid"
    assert run_multiagent(agent, recording=file).assert_healthy().final_output == "Paid"
