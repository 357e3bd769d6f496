"""A recording has no text that a guard removed, and replays all the same."""

from pathlib import Path

import pytest
from pydantic import BaseModel

from retinue import (
    Answer,
    BaseFilter,
    Blocked,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    Guard,
    LlmAgent,
    Model,
    ModelResponse,
    ParallelAgent,
    Runner,
    TeamAgent,
    ask_user,
)
from retinue.testing import call, run_multiagent

FILE = Path("run.jsonl")
CARD = "4111111111111111"
SAYS = f"The card is {CARD}."
pytestmark = pytest.mark.usefixtures("folder")


class Live(Model):
    """Counts as a real model, so that the recording answers in its place."""

    def __init__(self, *replies):
        self.replies = list(replies)

    async def generate(self, request, ctx):
        reply = self.replies.pop(0) if self.replies else "Fine"
        return ModelResponse(reply) if isinstance(reply, str) else reply


class Card(BaseModel):
    number: str


def llm(name, *replies, **options):
    return LlmAgent(name, model=Live(*replies), **options)


def mask(text, ctx):
    return text.replace(CARD, "****")


def rewrite(text, ctx):
    return "Masked: " + mask(text, ctx) if "card" in text else None


def block(text, ctx):
    if CARD in text:
        raise Blocked("No cards.")


def judged(check):
    class Judge(Model):
        async def generate(self, request, ctx):
            return ModelResponse(f"It has {CARD}" if CARD in request.messages[-1].text else "Safe")

    judge = LlmAgent("judge", model=Judge())

    async def ask(text, ctx):
        return None if (await ctx.call(judge, text)).text == "Safe" else check(text, ctx)

    return ask


def look() -> str:
    return "Found"


def message(check):
    return llm("a", filters=[Guard(input=check)])


def late_message(check):
    return ChainAgent("c", sub_agents=[llm("a"), llm("b", filters=[Guard(input=check)])])


def answer(check):
    asks = ModelResponse(tool_calls=(call("ask_user", question="Which?"),))
    return llm("a", asks, tools=[ask_user], filters=[Guard(input=check)])


def reply(check):
    return llm("a", SAYS, output_key="said", filters=[Guard(output=check)])


def remark(check):
    looks = ModelResponse(SAYS, (call("look"),))
    return llm("a", looks, tools=[look], filters=[Guard(output=check)])


def draft(check):
    writer = llm("a", f"Draft for card {CARD}", output_key="draft")
    editor = llm("b", SAYS, instruction="Edit {draft}")
    return ChainAgent("c", sub_agents=[writer, editor], filters=[Guard(output=check)])


def branches(check):
    return ParallelAgent("p", sub_agents=[llm("a", SAYS), llm("b")], filters=[Guard(output=check)])


def typed(check):
    replies = [f'{{"number": "{number}"}}' for number in (CARD, 1)]
    return llm("a", *replies, output_schema=Card, filters=[Guard(output=check)])


def step(check):
    writer = llm("a", SAYS)

    async def save(ctx):
        text = (await ctx.call(writer)).text
        await ctx.step("save", len, text)
        return text

    return FunctionAgent(save, filters=[Guard(output=check)])


def delegate(check):
    asks = ModelResponse(tool_calls=(call("delegate_to_member", member_name="a", task=SAYS),))
    return TeamAgent("t", model=Live(asks), members=[message(check)])


def rounds(check):
    agents = [llm("a", SAYS), llm("b", "Fine", output_key="verdict")]
    options = {"until": lambda state: state["verdict"] == "Fine", "max_iterations": 3}
    return CycleAgent("c", sub_agents=agents, filters=[Guard(output=check)], **options)


def record(system, check):
    turns = [SAYS if system in (message, late_message) else "Go", "Thanks"]
    options = {"input": turns, "decide": lambda _: Answer(SAYS)}
    report = run_multiagent(system(check), record=FILE, live_tools=True, **options)
    return report.assert_healthy(), options


@pytest.mark.parametrize(
    "check", [mask, rewrite, block, judged(mask), judged(block)], ids=lambda check: check.__name__
)
@pytest.mark.parametrize(
    "system",
    [message, late_message, answer, reply, remark, draft, branches, typed, step, delegate, rounds],
)
def test_the_text_is_not_recorded_and_the_replay_ends_alike(system, check):
    if (system, check) == (typed, rewrite):
        check = mask
    recorded, options = record(system, check)
    assert CARD not in FILE.read_text()
    for given in {}, options:
        replayed = run_multiagent(system(check), recording=FILE, **given).assert_healthy()
        assert (replayed.outputs, replayed.state) == (recorded.outputs, recorded.state)


@pytest.mark.parametrize("check", [mask, block])
@pytest.mark.parametrize("system", [message, reply, typed])
def test_a_replay_misses_a_guard_that_was_taken_out(system, check):
    record(system, check)
    bare = llm("a", output_schema=Card if system is typed else None)
    assert not run_multiagent(bare, recording=FILE).healthy


def test_a_replay_still_notices_another_prompt_or_a_weaker_check():
    record(reply, mask)
    changed = llm("a", instruction="Be brief.", filters=[Guard(output=mask)])
    assert run_multiagent(changed, recording=FILE).misses
    _, options = record(message, block)
    assert run_multiagent(message(lambda *_: None), recording=FILE, **options).misses


@pytest.mark.parametrize("system", [message, draft])
async def test_an_export_of_a_blocked_session_is_a_recording(system):
    runner = Runner(system(block))
    for text in SAYS, "Thanks":
        await runner.run(text if system is message else "Go", session_id="s")
    FILE.write_text(await runner.session_service.export_session(session_id="s"))
    assert run_multiagent(system(block), recording=FILE).assert_healthy().outputs == [None, "Fine"]


@pytest.mark.parametrize("check", [block, mask])
def test_a_hook_is_replayed_on_the_text_that_it_replaced(check):
    class Shorten(BaseFilter):
        async def agent(self, ctx, request, call_next):
            return (await call_next(request)).text[:-2]

    agent = llm("a", "Hello there", filters=[Shorten(), Guard(input=check)])
    run_multiagent(agent, input="Hi", record=FILE)
    assert run_multiagent(agent, recording=FILE).assert_healthy().final_output == "Hello the"


def test_a_reply_that_one_guard_changed_and_the_next_emptied_is_replayed():
    def stacked():
        return llm("a", SAYS, filters=[Guard(output=lambda *_: ""), Guard(output=mask)])

    run_multiagent(stacked(), input="Go", record=FILE)
    assert run_multiagent(stacked(), recording=FILE).assert_healthy().outputs == [""]
