"""Backtests, on recorded sessions and on imported conversations."""

import asyncio
import hashlib
import json
import runpy
import shutil
from pathlib import Path

import pytest

from retinue import (
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    Blocked,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    FunctionTool,
    Guard,
    InvocationContext,
    Limits,
    LlmAgent,
    ModelError,
    ParallelAgent,
    Runner,
    SessionService,
    UsageError,
)
from retinue.testing import (
    FunctionModel,
    VirtualClock,
    backtest,
    backtest_async,
    call,
    load_report,
    run_multiagent,
)
from tests.sessions.test_transcripts import calls, result, said
from tests.support.in_process import retinue
from tests.test_docs import ROOT, try_the_first_tool

EXAMPLES = [*sorted(ROOT.glob("examples/*.py")), ROOT / "examples/support_desk/desk.py"]
RAN = []


def refund(ctx: InvocationContext, order: int) -> str:
    RAN.append(order)
    ctx.state["last"] = order
    return f"Refunded {order}"


def obey(request):
    """Refunds the order that is named, unless the instruction forbids that one."""
    last = request.messages[-1]
    if last.role == "tool" or not last.text[-1].isdigit():
        return "Done."
    order = int(last.text[-1])
    return "I cannot." if f"Never {order}" in request.instruction else call("refund", order=order)


def desk(instruction="Help.", fn=obey, name="desk", model_name="function", **options):
    model = FunctionModel(fn, name=model_name)
    options.setdefault("tools", [refund])
    return LlmAgent(name, instruction=instruction, model=model, **options)


async def record(agent, *conversations):
    runner = Runner(agent)
    for number, messages in enumerate(conversations):
        for message in messages:
            outcome = await runner.run(message, session_id=f"s{number}")
            while outcome.pending:
                decided = {p.id: Allow() if p.tool else Answer("7") for p in outcome.pending}
                outcome = await runner.resume(f"s{number}", decided)
    RAN.clear()
    return runner.session_service


@pytest.fixture
async def prod():
    yield await record(desk(), ["Hi", "Refund 7", "Refund 8"], ["Refund 8"], ["Refund 7"])
    assert RAN == []


def found(rows):
    return [(row.session_id, row.step.partition("/")[2]) for row in rows]


async def test_an_unchanged_agent_is_asked_at_every_step_as_it_was(prod):
    agent, told = desk(), []
    report = await backtest_async(agent, prod, progress=told.append)
    assert (report.steps, report.changes, report.unstable, report.unfollowed) == (9, [], [], [])
    assert len(agent.model.requests) == told[0].usage.requests == report.usage.requests == 9
    assert told[0].usage.input_tokens == pytest.approx(report.usage.input_tokens, rel=0.03)
    assert [progress.done for progress in told] == [0, 1, 2, 3]


async def test_a_new_rule_changes_exactly_its_steps_and_the_recorded_answer_goes_on(prod):
    db, agent = SessionService(), desk("Never 7")
    report = await backtest_async(agent, prod, db=db)
    assert (found(report.changes), report.steps) == ([("s0", "0.0"), ("s2", "0.0")], 9)
    change = report.changes[0]
    assert (change.agent, str(change.was), change.now.text) == (
        "desk",
        "refund(order=7)",
        "I cannot.",
    )
    assert (change.asked, change.kept, change.old_kept) == (4, 0, 3)
    assert str(report).startswith("`refund`: no longer called in 2 of 3 conversations")
    assert any(m.text == "Refunded 7" for r in agent.model.requests for m in r.messages)
    assert len((await db.get_session(session_id=change.trial_session_id)).runs) == 4
    assert await load_report(db, report.id) == report
    runner = Runner(agent, session_service=prod)
    assert (await runner.resume(await runner.fork("s0", at=change.step))).text == "I cannot."


async def test_what_the_old_system_does_not_reproduce_is_unstable(prod):
    report = await backtest_async(desk("New.", lambda _: "No."), prod)
    assert (report.changes, len(report.unstable)) == ([], 4)


async def test_a_difference_that_does_not_come_again_is_unstable(prod):
    slips = iter(["Oops"])
    report = await backtest_async(
        desk("New.", lambda r: next(slips, None) or obey(r)), prod, limit=1
    )
    assert (report.changes, found(report.unstable)) == ([], [("s2", "0.0")])


async def test_another_model_is_asked_and_the_agents_own_stands_for_the_old(prod):
    other = FunctionModel(lambda _: call("refund", order=8), name="other")
    report = await backtest_async(desk(), prod, model=other)
    assert {change.old_kept for change in report.changes} == {3}
    assert {(effect.how, len(effect.sessions)) for effect in report.effects} == {
        ("newly called", 3),
        ("called with other arguments", 2),
    }


async def test_wording_counts_only_with_a_judge(prod):
    def curt(request):
        return (
            "No!" if "Curt" in request.instruction and obey(request) == "Done." else obey(request)
        )

    assert (await backtest_async(desk("Curt", curt), prod)).changes == []
    for verdict, changes, errors in ("No.", 5, 0), ("**Yes**", 0, 0), ("Hm", 0, 5):
        judge = FunctionModel(lambda _, verdict=verdict: verdict)
        report = await backtest_async(desk("Curt", curt), prod, judge=judge)
        assert (len(report.changes), len(report.errors)) == (changes, errors)


def nested(rule, order=(0, 1)):
    async def audit(ctx):
        noted = await ctx.step("note", lambda: RAN.append("note") or "noted")
        return f"{noted} {await ctx.ask('Which?')}"

    guarded = [FunctionTool(refund, requires_approval=True)]
    clerk = desk(rule, name="clerk", tools=guarded)
    ask_clerk = lambda r: "Ok" if r.messages[-1].role == "tool" else call("clerk", request="Do 7")  # noqa: E731
    boss = desk(fn=ask_clerk, name="boss", tools=[AgentTool(clerk)])
    both = ParallelAgent("both", sub_agents=[boss, desk(fn=lambda _: "Seen", name="other")])
    closer = desk("Last was {last}", lambda _: "Bye", name="closer")
    stages = [both, closer, FunctionAgent(audit)]
    team = ChainAgent("team", sub_agents=[stages[n] for n in (*order, 2)])
    route = lambda _: call("transfer_to_agent", agent_name="team")  # noqa: E731
    return desk(fn=route, name="front", tools=[], sub_agents=[team])


async def test_it_reaches_any_depth_and_no_tool_or_step_runs():
    prod = await record(nested("Help."), ["Go", "Again"])
    report = await backtest_async(nested("Never 7"), prod)
    assert (report.steps, report.unfollowed, report.unstable, RAN) == (14, [], [], [])
    assert [change.agent for change in report.changes] == ["clerk"] * 2


@pytest.mark.parametrize("order", [(0,), (1, 0)])
async def test_a_structure_that_cannot_follow_is_listed_from_that_step(order):
    prod = await record(nested("Help."), ["Go", "Again"])
    report = await backtest_async(nested("Help.", order), prod)
    assert len(report.unfollowed) == 1
    assert report.steps == (6 if order == (0,) else 1)
    assert "Not followed: 1" in str(report)


async def test_a_new_step_does_not_run_and_a_new_wrapper_is_followed(prod):
    async def first(ctx):
        return await ctx.step("pay", RAN.append, 1)

    chain = ChainAgent("chain", sub_agents=[FunctionAgent(first), desk()])
    assert "takes the step 'pay'" in (await backtest_async(chain, prod)).unfollowed[0].reason
    report = await backtest_async(ChainAgent("chain", sub_agents=[desk()]), prod)
    assert (report.steps, report.unfollowed) == (9, [])


async def test_todays_filters_shape_the_request_and_the_answer(prod):
    class Cap(BaseFilter):
        async def model(self, ctx, request, call_next):
            answer = await call_next(request.replace(instruction="Never 7"))
            return "Ask a person." if answer.tool_calls else answer

    report = await backtest_async(desk(filters=[Cap()]), prod)
    assert sorted(c.now.text for c in report.changes) == ["Ask a person."] * 2 + ["I cannot."] * 2


async def test_a_step_escalates_as_it_did():
    async def stop(ctx):
        await ctx.step("stop", setattr, ctx.actions, "escalate", True)
        return "Enough"

    agent = CycleAgent("loop", sub_agents=[desk(), FunctionAgent(stop)], max_iterations=3)
    report = await backtest_async(agent, await record(agent, ["Hi"]))
    assert (report.steps, report.unfollowed) == (1, [])


async def test_sleeps_and_signals_end_as_they_did():
    async def later(ctx):
        await ctx.sleep(3600)
        return (await ctx.call(clerk, await ctx.wait_for("paid"))).text

    clerk = desk()
    runner = Runner(FunctionAgent(later))
    with VirtualClock():
        await runner.run("Go", session_id="s")
        await runner.signal("s", "paid", "Refund 7")
        assert (await runner.wait("s")).text == "Done."
    clerk = desk("Never 7")
    report = await backtest_async(FunctionAgent(later), runner.session_service)
    assert (report.steps, len(report.changes), report.unfollowed) == (2, 1, [])


async def test_a_steering_message_comes_where_it_came():
    async def refund(order: int) -> str:
        if order == 7:
            await runner.enqueue("And 8", session_id="s", steer=True)
        return "Refunded"

    runner, agent = Runner(desk(tools=[refund])), desk()
    await runner.run("Refund 7", session_id="s")
    report = await backtest_async(agent, runner.session_service)
    assert (report.steps, report.changes, report.unstable) == (3, [], [])
    sent = [[m.text for m in a.model.requests[-1].messages] for a in (agent, runner.agent)]
    assert sent[0] == sent[1]
    assert "And 8" in sent[0]


@pytest.mark.parametrize("is_given", [True, False])
async def test_a_guarded_conversation_is_followed_with_or_without_its_guard(is_given):
    judge = desk(fn=lambda r: "No" if "bad" in r.messages[-1].text else "Ok", name="judge")

    async def check(text, ctx):
        if (await ctx.call(judge, text)).text == "No":
            raise Blocked("Not that.")

    guards, agent = [Guard(input=check)], desk("Never 7")
    runner = Runner(desk(), filters=guards)
    for message in "Something bad", "Refund 7":
        await runner.run(message, session_id="s")
    report = await backtest_async(agent, runner.session_service, filters=guards * is_given)
    assert (report.steps, len(report.changes), report.unfollowed) == (2 + is_given, 1, [])
    assert "bad" not in str(agent.model.requests)


async def test_typed_output_is_compared_without_its_wording():
    def critic(text):
        return desk(fn=lambda _: text, model_name=text, tools=[], output_schema=dict[str, str])

    prod = await record(critic('{"verdict": "good", "why": "all is well"}'), ["Go"])
    for verdict, changes in ("good", 0), ("bad", 1):
        agent = critic(json.dumps({"verdict": verdict, "why": "just so"}))
        assert len((await backtest_async(agent, prod)).changes) == changes


async def test_a_failed_turn_is_followed_as_far_as_it_went():
    runner = Runner(desk(fn=lambda r: ModelError("down") if len(r.messages) == 3 else obey(r)))
    with pytest.raises(ModelError):
        await runner.run("Refund 7", session_id="s")
    await runner.run("Refund 8", session_id="s")
    RAN.clear()
    report = await backtest_async(desk(), runner.session_service, trials=0)
    assert (report.changes, report.unfollowed, RAN) == ([], [], [])
    assert report.steps >= 1


async def test_it_keeps_to_limits_and_pays_for_no_answer_twice(prod, tmp_path):
    agent, db = desk("Never 7"), tmp_path / "work.db"
    report = await backtest_async(agent, prod, db=db, limits=Limits(model_calls=5))
    assert (report.stopped, len(agent.model.requests)) == ("model_calls=5", 5)
    assert report.errors
    report = await backtest_async(agent, prod, db=db)
    assert (len(report.changes), len(agent.model.requests)) == (2, 9 + 2 * 6)
    report = await backtest_async(agent, prod, db=db, trials=4)
    assert report.usage.requests == 2 * 2
    report = await backtest_async(desk("Never 7", lambda _: "Other code"), prod, db=db, trials=0)
    assert report.usage.requests == 9


async def test_a_providers_failure_is_no_change_and_a_missing_model_is_an_error(prod, monkeypatch):
    for error in ModelError("down"), ConnectionError():
        report = await backtest_async(desk(fn=lambda _, error=error: error), prod)
        assert (report.steps, report.changes, len(report.errors)) == (0, [], 9)
    monkeypatch.delenv("RETINUE_MODEL", raising=False)
    with pytest.raises(UsageError, match="No model is chosen"):
        await backtest_async(LlmAgent("desk"), prod)


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
async def test_every_pattern_is_sent_the_very_requests_that_it_was(file, provider):
    provider.script, agent = try_the_first_tool, runpy.run_path(file)["agent"]
    prod = await record(agent, ["Order 1043", "And 1044"])
    sent = sorted(map(str, provider.requests))
    provider.received.clear()
    report = await backtest_async(agent, prod)
    assert (report.changes, report.unstable, report.unfollowed) == ([], [], [])
    assert sorted(map(str, provider.requests)) == sent


CHAT = [
    said("system", "Help."),
    said("user", "Hello"),
    said("user", "Refund 7"),
    calls(("a", "refund", '{"order": 7}')),
    result("a", ""),
    said("assistant", "Done."),
    said("user", "Refund 8"),
    calls(("a", "refund", '{"order": 8}'), content="On it."),
    result("a", "Error: too late"),
]


@pytest.fixture
def lines(tmp_path):
    chats = {"a": CHAT, "b": [*CHAT[:6], said("user", "Bye")]}
    text = "\r\n".join(json.dumps({"id": id, "messages": chat}) for id, chat in chats.items())
    (path := tmp_path / "chats.jsonl").write_text(text, "utf-16")
    RAN.clear()
    yield path
    assert RAN == []


def test_imported_conversations_are_backtested_with_any_agent(lines):
    report = backtest(desk(), lines)
    assert (report.steps, report.changes, report.unfollowed) == (5, [], [])
    db = SessionService()
    for _ in range(2):
        (change,) = backtest(desk("Never 8"), lines, db=db).changes
    assert asyncio.run(db.get_session(session_id=change.session_id)).runs[-1] == "turn-3"
    assert (change.session_id, change.step, change.agent) == ("a", "turn-3/0.0", "desk")
    # Nothing says which model made them, so the same request does not make it the old system.
    assert len(backtest(desk(fn=lambda _: "No."), lines).changes) == 3


@pytest.mark.parametrize("chat", [CHAT, [*CHAT[:6], said("user", "Bye")]])
async def test_an_imported_conversation_is_a_recording(chat, tmp_path):
    service, path = SessionService(), tmp_path / "r.jsonl"
    await service.import_messages(chat, session_id="s")
    path.write_text(await service.export_session(session_id="s"))
    RAN.clear()
    for instruction, healthy in ("Help.", True), ("Other.", False):
        agent = LlmAgent("desk", instruction=instruction, model="openai:none", tools=[refund])
        report = run_multiagent(agent, recording=path)
        assert (report.healthy, RAN) == (healthy, []), str(report)


def test_the_source_is_only_read_even_in_format_1(tmp_path):
    sample = Path(__file__).parents[1] / "samples/format-1/sessions.sqlite"
    source = Path(shutil.copy(sample, tmp_path))
    before = hashlib.sha256(source.read_bytes()).digest()
    assert backtest(desk(), source).conversations
    assert hashlib.sha256(source.read_bytes()).digest() == before
    with pytest.raises(UsageError, match="only reads"):
        backtest(desk(), source, db=str(source))
    with pytest.raises(UsageError, match="nowhere"):
        backtest(desk(), tmp_path / "nowhere.db")


@pytest.mark.parametrize("session", ["team-paused", "graph-crashed", "summary-finished"])
async def test_what_format_1_stored_is_followed(session, tmp_path):
    folder = ROOT / "tests/samples/format-1"
    agent = runpy.run_path(folder / "agents.py")["PATTERNS"][session.partition("-")[0]]
    service = SessionService(shutil.copy(folder / "sessions.sqlite", tmp_path))
    (header,) = [each for each in await service.list_sessions() if each.id == session]
    export = await service.export_session(session_id=session, user_id=header.user_id)
    await service.close()
    (path := tmp_path / "export.jsonl").write_text(export, "utf-8")
    report = await backtest_async(agent, path)
    assert (report.steps > 1, report.changes, report.unfollowed) == (True, [], [])


def test_the_commands(lines, tmp_path):
    (agent := tmp_path / "bot.py").write_text(
        f"from {__name__} import desk\nold, new = desk(), desk('Never 7')"
    )
    db = tmp_path / "prod.db"
    assert retinue("sessions", "import", lines, "--db", db).out == "a\nb\n"
    assert "nothing was imported" in retinue("sessions", "import", lines, "--db", db).err
    assert retinue("backtest", f"{agent}:old", db).code == 0
    ran = retinue("backtest", f"{agent}:new", db)
    assert (ran.code, ran.err.startswith("2 conversations will use about 5 calls")) == (9, True)
    assert ran.out.startswith("`refund`: no longer called in 2 of 2 conversations")
    ran = retinue("backtest", f"{agent}:new", lines, "--limit", 1, "--max-changed", 1, "--json")
    assert (ran.code, ran.json()["changed"]) == (0, ["a"])
    assert retinue("backtest", f"{agent}:old", db, "--limit", "model_calls=1").code == 1


async def test_delete_user_erases_their_trials_and_their_rows_of_a_report():
    runner, db = Runner(desk(), app_name="shop"), SessionService()
    for user, order in ("ann", 7), ("bob", 8):
        await runner.run(f"Refund {order}", user_id=user)
    agent = desk("Never 7. Never 8.")
    report = await backtest_async(agent, runner.session_service, db=db, app_name="shop")
    assert await load_report(db, report.id) == report
    await db.delete_user("ann", app_name="shop")
    assert [change.user_id for change in (await load_report(db, report.id)).changes] == ["bob"]
    for app in "app", "shop", "retinue.reports":
        for each in await db.list_sessions(app_name=app):
            text = await db.export_session(app_name=app, user_id=each.user_id, session_id=each.id)
            assert "Refund 7" not in text and ":7}" not in text


def test_a_new_model_does_not_stand_for_the_one_that_an_import_does_not_name(lines):
    new = FunctionModel(lambda _: "No.", name="new")
    report = backtest(LlmAgent("desk", instruction="New.", model=new, tools=[refund]), lines)
    assert ["old model" in gap.reason for gap in report.errors] == [True] * 3
    report = backtest(desk("New."), lines, model=new)
    assert (len(report.changes), report.unstable, report.errors) == (3, [], [])


async def test_a_request_with_an_erased_temp_value_is_not_compared():
    def refund(ctx: InvocationContext, order: int) -> str:
        ctx.state["temp:receipt"] = "R-1"
        return "Refunded"

    def answer(request):
        is_lost = request.messages[-1].role == "tool" and "R-1" not in request.instruction
        return call("refund", order=1) if is_lost else obey(request)

    agent = desk("Receipt: {temp:receipt?}", answer, tools=[refund])
    report = await backtest_async(agent, await record(agent, ["Refund 7", "Bye"]))
    assert (report.steps, report.changes, report.unfollowed) == (2, [], [])
    assert ["temp:" in gap.reason for gap in report.errors] == [True]


async def test_a_long_conversation_is_sent_whole_and_is_not_stored_at_each_step():
    prod, db, agent = await record(desk(), [f"{n}." for n in range(30)]), SessionService(), desk()
    await backtest_async(agent, prod, db=db)
    assert len(agent.model.requests[-1].messages) == 59
    for header in await db.list_sessions():
        (context,) = (await db.read(header)).in_context()
        assert len(context.requests["0.0"][0].messages) <= 21


def test_a_file_that_holds_no_conversations_is_bad_input(tmp_path):
    (agent := tmp_path / "bot.py").write_text(f"from {__name__} import desk\nagent = desk()")
    (notes := tmp_path / "notes.txt").write_text("Buy tea")
    ran = retinue("backtest", agent, notes)
    assert (ran.code, "notes.txt" in ran.err) == (2, True)


async def test_a_background_task_is_followed_as_part_of_its_conversation():
    def front(rule):
        tools = [AgentTool(desk(rule), background=True), FunctionTool(refund, background=True)]
        first = [call("desk", request="Refund 7"), call("refund", order=8)]
        return desk(fn=lambda r: "Ok" if r.messages[1:] else first, name="front", tools=tools)

    async with Runner(front("Help.")) as runner:
        await runner.run("Go", session_id="s")
        await runner.wait("s")
        RAN.clear()
        for rule, agents in ("Help.", []), ("Never 7", ["desk"]):
            report = await backtest_async(front(rule), runner.session_service, limit=1)
            assert (report.conversations, report.unfollowed, RAN) == (1, [], []), str(report)
            assert [change.agent for change in report.changes] == agents
