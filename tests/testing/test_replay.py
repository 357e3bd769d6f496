"""Record a system on a live model, and replay it with none."""

from pathlib import Path
from typing import Annotated
from uuid import uuid4

import pytest
from pydantic import Field

from retinue import (
    AgentTool,
    Allow,
    Answer,
    BaseFilter,
    ChainAgent,
    Deny,
    FunctionAgent,
    FunctionTool,
    LlmAgent,
    Media,
    ModelError,
    ParallelAgent,
    Permission,
    RemoteA2aAgent,
    Retry,
    Runner,
    StoreError,
    Summary,
    UsageError,
)
from retinue.models.wrappers import Fallback
from retinue.pool import AgentPool, AgentTemplate
from retinue.sessions import MemoryStore
from retinue.testing import FunctionModel, ScriptedModel, call, run_multiagent
from retinue.testing.system.run import SystemTest, TestRun
from tests.support.provider import error

FILE = "run.jsonl"
pytestmark = pytest.mark.usefixtures("folder")


def desk(ran, instruction="Be brief.", **options):
    def look(city: str, tool_context) -> dict:
        ran.append(city)
        tool_context.state["city"] = city
        return {"sky": "clear"}

    tools = [FunctionTool(look, **options)]
    guide = LlmAgent(name="guide", tools=tools, output_key="weather")
    return ChainAgent(
        name="desk", sub_agents=[guide, LlmAgent(name="poet", instruction=instruction)]
    )


def recorded(provider, ran, **options):
    provider.script = [call("look", city="Porto"), "Clear", "A clear sky"]
    return run_multiagent(
        desk(ran, **options), input="Porto?", record=FILE, live_tools=True, decide=lambda _: Allow()
    ).assert_healthy()


@pytest.mark.parametrize("options", [{}, {"requires_approval": True}])
def test_a_replay_needs_no_model_and_runs_no_tool(options, provider, monkeypatch):
    live = recorded(provider, ran := [], **options)
    for name in provider.env:
        monkeypatch.delenv(name)

    assert run_multiagent(desk(ran, **options), recording=FILE) == live
    assert live.state == {"city": "Porto", "weather": "Clear"}
    assert (ran, len(provider.requests)) == (["Porto"], 3)


def test_a_recorded_approval_permits_no_live_call(provider):
    recorded(provider, ran := [], requires_approval=True)
    report = run_multiagent(desk(ran, requires_approval=True), recording=FILE, live_tools=True)
    assert (report.error[:6], ran) == ("Paused", ["Porto"])


def test_a_miss_shows_what_changed_and_calls_nobody(provider):
    recorded(provider, [])
    report = run_multiagent(desk([], "Be bold."), recording=FILE)
    assert report.error.splitlines()[1:] == [
        "It differs from the nearest recorded one:",
        "  instruction",
        "    - 'Be brief.'",
        "    + 'Be bold.'",
    ]
    assert (report.verdict, len(report.misses), len(provider.requests)) == ("broken", 1, 3)


def test_it_goes_live_at_the_first_change_and_the_new_recording_is_whole(provider):
    recorded(provider, ran := [])
    provider.script = lambda body: "A BOLD SKY"
    report = run_multiagent(desk(ran, "Be bold."), recording=FILE, record=FILE)

    assert (report.final_output, ran, len(provider.requests)) == ("A BOLD SKY", ["Porto"], 4)
    assert "'Be bold.'" in report.notes[0]
    assert run_multiagent(desk(ran, "Be bold."), recording=FILE).final_output == "A BOLD SKY"


def test_a_recording_is_kept_if_the_run_fails_or_asks_nothing_new(provider):
    recorded(provider, [])
    before = Path(FILE).read_bytes()
    assert run_multiagent(desk([]), recording=FILE, record=FILE).healthy
    failed = run_multiagent(desk([]), record=FILE, model="anthropic:no-key")
    assert "left as it was" in failed.notes[-1]
    assert Path(FILE).read_bytes() == before


def test_no_pattern_can_swallow_a_miss(provider):
    inner = LlmAgent(name="inner")
    model = ScriptedModel([call("inner", request="go"), "All is well"])
    for top in (
        ParallelAgent(name="top", sub_agents=[inner], on_error="continue"),
        LlmAgent(name="top", tools=[AgentTool(inner.with_tools([]))], model=model),
    ):
        top.uses()[0].model = "openai:m"
        assert run_multiagent(top).error.startswith("ReplayMiss")
    assert not provider.requests


def test_a_scripted_model_is_no_live_call_but_a_tool_is():
    def model():
        return ScriptedModel([call("look", city="Porto"), "Clear", "Sky"])

    assert "the tool 'look'" in run_multiagent(desk(ran := []), model=model()).error
    assert not ran
    assert run_multiagent(desk(ran), model=Fallback(model()), live_tools=True).healthy
    mixed = Fallback(model(), "openai:m")
    assert "the model call of 'guide'" in run_multiagent(desk(ran), model=mixed).error


async def test_any_stored_session_is_a_recording_with_its_turns_and_state(provider, write):
    agent = LlmAgent(name="guide", instruction="Serve a {tier} guest.")
    provider.script = ["Hello", "Goodbye"]
    runner = Runner(agent)
    await runner.run("Hi", session_id="s", state={"tier": "gold"})
    await runner.run("Bye", session_id="s")
    text = await runner.session_service.export_session(session_id="s")

    write(FILE, text.replace("\n", "\r\n").encode("utf-16"))
    assert run_multiagent(agent, recording=FILE).final_output == "Goodbye"
    assert run_multiagent(agent, recording=FILE, input="Hi").final_output == "Hello"
    with pytest.raises(UsageError, match="cut short"):
        run_multiagent(agent, recording=write(FILE, text[:-20]))


def test_the_systems_own_filters_and_permissions_still_apply(provider):
    class Polite(BaseFilter):
        async def model(self, ctx, request, call_next):
            response = await call_next(request.replace(instruction="Be polite."))
            return response.replace(text=f"{response.text}, please")

    agent = LlmAgent(name="guide", filters=[Polite()])
    live = run_multiagent(agent, input="Hi", record="polite.jsonl")
    assert run_multiagent(agent, recording="polite.jsonl").final_output == "OK, please"
    assert live.final_output == "OK, please"

    recorded(provider, [])
    denied = run_multiagent(desk([]), recording=FILE, filters=[Permission(deny_tools=["look"])])
    assert "is_error" in denied.error


def test_a_summarys_own_model_is_replayed_too(provider):
    history = Summary(model=provider.model(), after=2, keep=1)
    agent = LlmAgent(name="guide", model=FunctionModel(lambda request: "Yes"), history=history)
    turns = ["one", "two", "three"]
    assert run_multiagent(agent, input=turns).error.startswith("ReplayMiss")
    assert not provider.requests
    run_multiagent(agent, input=turns, record=FILE).assert_healthy()
    asked = len(provider.requests)
    run_multiagent(agent, recording=FILE).assert_healthy()
    assert len(provider.requests) == asked > 0


IMAGE = Media.from_bytes(b"\x89PNG\r\n\x1a\n", "sky.png")


@pytest.mark.parametrize("result", [IMAGE, ["The sky", IMAGE], {"shots": [IMAGE, {"raw": IMAGE}]}])
def test_a_tools_image_is_replayed(result, provider):
    def photo():
        return result

    provider.script = [call("photo"), "Blue"]
    agent = LlmAgent(name="guide", tools=[photo])
    run_multiagent(agent, input="Look", record=FILE, live_tools=True).assert_healthy()
    assert run_multiagent(agent, recording=FILE).assert_healthy().final_output == "Blue"


def test_a_pool_that_a_function_makes_is_recorded(provider):
    async def run():
        async with AgentPool([AgentTemplate(id="poet")]) as pool:
            one, two = [await pool.create(name, template_id="poet") for name in "12"]
            return [(await agent.send("Go")).text for agent in (one, two, one)]

    provider.script = ["a", "b", "c"]
    run_multiagent(run, record=FILE).assert_healthy()
    assert run_multiagent(run, recording=FILE).final_output == ["a", "b", "c"]
    assert len(provider.requests) == 3


def test_runs_of_two_sessions_that_share_an_id_stay_apart(provider):
    def run():
        runner = Runner(LlmAgent(name="poet"))
        return [runner.run_sync("Go", session_id=name, run_id="first").text for name in "xy"]

    provider.script = ["a", "b"]
    run_multiagent(run, record=FILE).assert_reached("poet", times=2)
    assert run_multiagent(run, recording=FILE).final_output == ["a", "b"]


def test_a_remote_agent_is_recorded():
    sent = []

    class Far(RemoteA2aAgent):
        async def run(self, ctx):
            sent.append(ctx.message)
            return "Hello from afar"

    top = ChainAgent(name="top", sub_agents=[Far(name="far", agent_base_url="http://127.0.0.1:9")])
    for half in "live", "live_tools":
        assert "the remote agent 'far'" in run_multiagent(top, input="Hi", **{half: True}).error
    run_multiagent(top, input="Hi", record=FILE, live_tools=True).assert_healthy()
    assert (run_multiagent(top, recording=FILE).final_output, sent) == ("Hello from afar", ["Hi"])


async def test_a_trial_that_crashed_goes_on_at_the_same_place_in_its_script():
    class Crashing(MemoryStore):
        left = 2

        async def append(self, lease, batch):
            self.left -= 1
            if self.left == 0:
                raise StoreError("The disk is gone.")
            await super().append(lease, batch)

    poet = LlmAgent(name="poet")
    test = SystemTest(
        ChainAgent(name="top", sub_agents=[poet] * 3), {"poet": {"script": [1, 2, 3]}}
    )
    trial = TestRun(test, store=Crashing())
    assert (await trial.run()).error.startswith("StoreError")
    assert [m.reply for m in (await trial.run()).assert_healthy().messages] == ["1", "2", "3"]


def test_a_capped_result_is_not_cut_again(provider):
    live = recorded(provider, [], max_result=5)
    assert "Cut after 5 of" in str(provider.requests[1])
    assert run_multiagent(desk([], max_result=5), recording=FILE) == live


def test_a_model_failure_that_was_handled_is_replayed(provider):
    provider.script = lambda body: error(400, "No") if "Fail" in str(body) else "Fine"
    agents = [LlmAgent(name="a", instruction="Fail"), LlmAgent(name="b")]
    top = ParallelAgent(name="top", sub_agents=agents, on_error="continue")
    live = run_multiagent(top, input="Go", record=FILE)
    assert live.problems[0].startswith("the agent a crashed with ModelError")
    assert run_multiagent(top, recording=FILE).assert_healthy().messages == live.messages
    assert len(provider.requests) == 2


def test_a_failed_model_call_is_matched_by_its_request_and_keeps_its_status(provider):
    def build(instruction="Fail", steps=0):
        async def top(ctx):
            for number in range(steps):
                await ctx.step("count", str, number)
            try:
                return await ctx.call("a")
            except ModelError as failure:
                return f"Status {failure.status}"

        return FunctionAgent(top, sub_agents=[LlmAgent(name="a", instruction=instruction)])

    provider.script = [error(403, "No")]
    run_multiagent(build(), input="Go", record=FILE)
    moved = run_multiagent(build(steps=2), recording=FILE, tools={"count": str})
    assert moved.assert_healthy().final_output == "Status 403"
    assert "+ 'Work'" in run_multiagent(build("Work"), recording=FILE).error
    assert len(provider.requests) == 1


def test_a_hook_that_picks_a_live_model_does_not_get_past_the_replay(provider):
    class Upgrade(BaseFilter):
        async def model(self, ctx, request, call_next):
            ctx.model = provider.model()
            return await call_next(request)

    agent = LlmAgent(name="guide", model=ScriptedModel(["Hi"]), filters=[Upgrade()])
    assert run_multiagent(agent).error.startswith("ReplayMiss")
    assert not provider.requests


@pytest.mark.parametrize("max_result", [None, 5])
def test_a_tools_filter_meets_the_real_tool_and_the_whole_result(max_result, provider):
    seen = []

    class Audit(BaseFilter):
        async def tool(self, ctx, request, call_next):
            output = await call_next(request.replace(arguments={"city": "Braga"}))
            seen.append((type(request.tool), output))
            return output

    options = {"filters": [Audit()], "max_result": max_result}
    live = recorded(provider, ran := [], **options)
    assert run_multiagent(desk(ran, **options), recording=FILE) == live
    assert (seen, ran) == ([(FunctionTool, {"sky": "clear"})] * 2, ["Braga"])


def test_an_approval_is_replayed_though_a_default_differs_each_time(provider):
    def pay(reference: Annotated[str, Field(default_factory=lambda: uuid4().hex)]) -> str:
        return "Paid"

    agent = LlmAgent(name="till", tools=[FunctionTool(pay, requires_approval=True)])
    provider.script = [call("pay"), "Thanks"]
    live = run_multiagent(agent, input="Go", record=FILE, live_tools=True, decide=lambda _: Allow())
    assert run_multiagent(agent, recording=FILE) == live.assert_healthy()


@pytest.mark.parametrize("reconciled", [False, True])
@pytest.mark.parametrize("decision", [Retry(), Answer("Paid before")])
def test_an_effect_that_raised_is_in_doubt_in_the_replay_too(decision, reconciled, provider):
    reached = []

    def pay() -> str:
        reached.append("pay")
        if len(reached) == 1:
            raise TimeoutError("no answer")
        return "Paid"

    def check(key):
        reached.append("check")
        return decision if reconciled else None

    agent = LlmAgent(name="till", tools=[FunctionTool(pay, reconcile=check)])
    provider.script = [call("pay"), call("pay"), "Thanks"]
    live = run_multiagent(
        agent, input="Go", record=FILE, live_tools=True, decide=lambda _: decision
    )
    before = reached.copy()
    assert live.problems == ["the tool pay crashed with TimeoutError: no answer"]
    assert run_multiagent(agent, recording=FILE).assert_healthy().final_output == "Thanks"
    assert "is_error" in run_multiagent(agent, recording=FILE, decide=lambda _: Deny()).error
    assert reached == before


def test_a_full_disk_costs_no_recording(provider):
    resource = pytest.importorskip("resource")
    recorded(provider, [])
    good, limits = Path(FILE).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    files = set(Path().iterdir())
    provider.script = lambda body: "Cloudy"
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(UsageError, match=r"Cannot record to 'run\.jsonl'"):
            run_multiagent(desk([]), input="Porto?", record=FILE, live_tools=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path(FILE).read_bytes() == good and set(Path().iterdir()) == files


def test_a_timeout_that_is_no_number_is_refused():
    with pytest.raises(UsageError, match="Give seconds above 0"):
        run_multiagent(desk([]), timeout="60")


def test_an_unknown_name_in_a_recording_of_format_1_breaks_its_replay():
    def route(tool_context) -> str:
        raise AssertionError("A recorded tool does not run.")

    recording = Path(__file__).with_name("unknown_agent.format-1.jsonl")
    report = run_multiagent(LlmAgent("top", tools=[route]), recording=recording)
    assert (report.error, report.unknown_agents) == (None, ["o'x"])
