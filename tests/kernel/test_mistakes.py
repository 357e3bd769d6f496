"""A mistake in a user's code is refused with what is wrong, when it is built or when it runs."""

import asyncio

import pytest

from retinue import (
    BaseAgent,
    BaseFilter,
    ChainAgent,
    FunctionAgent,
    LlmAgent,
    ParallelAgent,
    Reply,
    RetinueError,
    Runner,
    UsageError,
)
from tests.support.parts import always, run

writer = always("writer", "A draft")


class Uninitialised(BaseAgent):
    def __init__(self):
        pass

    async def run(self, ctx):
        return ""


@pytest.mark.parametrize(
    ("build", "told"),
    [
        (lambda: LlmAgent("a" * 129), "at most 128 characters"),
        (lambda: LlmAgent("a", output_key=""), "output_key of 'a' must be a state key"),
        (lambda: ChainAgent("writer", sub_agents=[writer]), "Two different agents are named"),
        (lambda: ChainAgent("a", sub_agents=writer), "sub_agents of 'a' must be a list"),
        (lambda: Runner(Uninitialised()), r"Uninitialised.__init__ must call super\(\)"),
        (lambda: ParallelAgent("a", sub_agents=[writer], max_concurrency=0), "Give 1 or more"),
        (lambda: ParallelAgent("a", sub_agents=[writer], reducers={"n": 0}), "reducer of 'n'"),
    ],
)
def test_a_definition_that_cannot_work(build, told):
    with pytest.raises(UsageError, match=told):
        build()


@pytest.mark.parametrize(
    ("use", "told"),
    [
        (lambda ctx: ctx.call("writter"), "no sub-agent 'writter'.*'writer'"),
        (lambda ctx: ctx.call(writer, Reply("Go")), "text, not Reply. Use reply.text"),
        (lambda ctx: ctx.parallel([writer, 7]), "7 cannot be a branch"),
        (lambda ctx: ctx.step(print, "Go"), "takes a name, a function and its arguments"),
        (lambda ctx: ctx.step("make", object), "result of step 'make' cannot be stored"),
        (lambda ctx: ctx.ask(["Which?"]), "question is text, not list"),
        (lambda ctx: ctx.state.update({7: "order"}), "keys are text, and 7 is not"),
        (lambda ctx: Reply(7), "text must be a str. Give 7 as its output"),
        (lambda ctx: object(), "reply of 'desk' cannot be stored.*Return text or plain data"),
    ],
)
async def test_agent_code_that_cannot_work(use, told):
    with pytest.raises(RetinueError, match=told) as caught:
        await run(FunctionAgent(use, name="desk", sub_agents=[writer]))
    assert (caught.value.result.status, caught.value.result.usage.requests) == ("failed", 0)


async def test_a_model_function_that_returns_no_model():
    with pytest.raises(RetinueError, match="must return a Model or a string, not None"):
        await run(LlmAgent("desk", model=lambda ctx: None))


async def test_a_model_filter_that_returns_nothing():
    class Forgetful(BaseFilter):
        async def model(self, ctx, request, call_next):
            await call_next(request)

    with pytest.raises(RetinueError, match="must return a ModelResponse, not None"):
        await run(writer, filters=[Forgetful()])


async def test_a_filter_that_swaps_the_agent():
    other = always("other", "Never said")

    class Swap(BaseFilter):
        async def agent(self, ctx, request, call_next):
            return await call_next(request.replace(agent=other))

    with pytest.raises(RetinueError, match="cannot swap the agent"):
        await run(writer, filters=[Swap()])
    assert other.model.requests == []


async def test_a_verb_that_is_left_running_is_stopped_with_its_agent():
    tasks, began = [], asyncio.Event()

    async def hang():
        began.set()
        await asyncio.Event().wait()

    async def hasty(ctx):
        tasks.append(asyncio.create_task(ctx.step("hang", hang, idempotent=True)))
        await began.wait()
        return "Done"

    with pytest.raises(RetinueError, match="A verb was left running"):
        await run(hasty)
    assert tasks[0].cancelled()


async def test_a_context_that_outlives_its_agent_adds_nothing_to_the_conversation():
    kept = []

    async def first(ctx):
        kept.append(ctx)
        return "First"

    async def second(ctx):
        with pytest.raises(UsageError):
            kept[0].say("Too late")
        return "Second"

    result = await run(ChainAgent("both", sub_agents=map(FunctionAgent, [first, second])))
    assert [message.text for message in result.messages] == ["Hello", "First", "Second"]


async def test_media_that_is_raw_bytes():
    with pytest.raises(UsageError, match=r"Media\.from_bytes"):
        await Runner(writer).run("Look", media=[b"%PDF-1.7"])
