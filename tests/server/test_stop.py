"""Text that a user saw before pressing Stop stays in the conversation."""

import asyncio

import pytest

from retinue import AgentTool, Guard, LlmAgent, Model, ModelResponse, Runner
from retinue.kernel import ModelRetry
from retinue.testing import FunctionModel, ScriptedModel, call

KEPT = "Half a reply\n\n[This reply was cut short.]"


class Halting(Model):
    name = "halting"

    def __init__(self):
        self.halted = asyncio.Event()

    async def generate(self, request, ctx):
        if self.halted.is_set():
            return ModelResponse("Whole")
        for event in "A false start", ModelRetry("overloaded"), "Half a", " reply":
            ctx.emit(event)
        self.halted.set()
        await asyncio.Event().wait()


async def stopped(runner, model, *, cancel):
    job = await runner.submit("first", session_id="s")
    await model.halted.wait()
    await (runner.cancel("s") if cancel else job.stop())
    return [message.text for message in (await runner.result("s")).messages]


@pytest.mark.parametrize("cancel", [False, True])
async def test_the_next_turn_reads_what_was_shown(cancel, tmp_path):
    model = Halting()
    async with Runner(LlmAgent("a", model=model), session_service=tmp_path / "s.db") as runner:
        assert await stopped(runner, model, cancel=cancel) == ["first", KEPT]
        await runner.cancel("s")
    echo = FunctionModel(lambda request: request.messages[1].text)
    async with Runner(LlmAgent("a", model=echo), session_service=tmp_path / "s.db") as runner:
        assert (await runner.run("second", session_id="s")).text == KEPT


async def test_a_resume_replaces_it():
    runner = Runner(LlmAgent("a", model=(model := Halting())))
    await stopped(runner, model, cancel=False)
    assert [message.text for message in (await runner.resume("s")).messages] == ["first", "Whole"]


@pytest.mark.parametrize("hidden_by", ["guard", "delegation"])
async def test_text_that_was_never_shown_is_not_kept(hidden_by):
    agent = LlmAgent("a", model=(model := Halting()))
    if hidden_by == "guard":
        runner = Runner(agent, filters=[Guard(output=lambda text: text)])
    else:
        asking = ScriptedModel([call("a", request="Well?")])
        runner = Runner(LlmAgent("head", model=asking, tools=[AgentTool(agent)]))
    assert "Half" not in "".join(await stopped(runner, model, cancel=True))
