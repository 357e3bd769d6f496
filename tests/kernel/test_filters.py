import pytest

from retinue import (
    AgentError,
    BaseFilter,
    FunctionTool,
    LlmAgent,
    ModelError,
    Runner,
    ToolError,
    UsageError,
    register_filter,
)
from retinue.testing import call
from tests.support.parts import llm, read, results, run


class Trace(BaseFilter):
    def __init__(self, name, log):
        self.name, self.log = name, log

    async def tool(self, ctx, request, call_next):
        self.log.append(self.name)
        return f"{self.name}({await call_next(request)})"


def echo(text: str):
    return text


async def test_filters_nest_as_runner_agent_tool_and_instances_before_names():
    log = []
    register_filter("named", Trace("named", log))
    tool = FunctionTool(echo, filters=[Trace("tool", log)], filters_name=["named"])
    agent = llm("a", call("echo", text="x"), "Done", tools=[tool], filters=[Trace("agent", log)])

    await run(agent, filters=[Trace("runner", log)])

    assert log == ["runner", "agent", "tool", "named"]
    assert results(agent) == ["runner(agent(tool(named(x))))"]


async def test_an_agent_filter_may_rewrite_the_message_and_the_reply():
    class Mask(BaseFilter):
        async def agent(self, ctx, request, call_next):
            reply = await call_next(request.replace(message=request.message.replace("1234", "#")))
            return reply.text.upper()

    agent = llm("a", "ok", filters=[Mask()], output_key="k")
    result = await run(agent, "My pin is 1234")

    assert read(agent) == [("user", "My pin is #")]
    assert (result.text, result.state) == ("OK", {"k": "OK"})


async def test_a_model_filter_may_answer_or_try_again():
    class Cache(BaseFilter):
        async def model(self, ctx, request, call_next):
            if request.messages[-1].text == "Known":
                return "Cached"
            try:
                return await call_next(request)
            except ModelError:
                return await call_next(request.replace(instruction="Second try"))

    runner = Runner(agent := llm("a", ModelError("Busy"), "Fresh"), filters=[Cache()])
    cached, fresh = await runner.run("Known"), await runner.run("New")

    assert (cached.text, cached.usage.requests) == ("Cached", 0)
    assert (fresh.text, agent.model.requests[-1].instruction) == ("Fresh", "Second try")


async def test_a_tool_filter_refuses_with_tool_error_and_fails_with_any_other():
    class Guard(BaseFilter):
        async def tool(self, ctx, request, call_next):
            raise ToolError("Not today") if request.arguments["text"] else KeyError("bug")

    agent = llm("a", call("echo", text="x"), call("echo", text=""), tools=[echo])
    with pytest.raises(AgentError, match="KeyError"):
        await run(agent, filters=[Guard()])
    assert results(agent) == ["Not today"]


def test_bad_filters_are_refused_when_they_are_given():
    class Sync(BaseFilter):
        def tool(self, ctx, request, call_next): ...

    register_filter("audit", BaseFilter())
    with pytest.raises(UsageError, match="Did you mean 'audit'"):
        LlmAgent("a", filters_name=["audti"])
    with pytest.raises(UsageError, match="Give an instance"):
        LlmAgent("a", filters=[BaseFilter])
    with pytest.raises(UsageError, match="must be `async def tool"):
        LlmAgent("a", filters=[Sync()])


async def test_changing_a_calls_arguments_in_place_changes_nothing_stored():
    class Redact(BaseFilter):
        async def model(self, ctx, request, call_next):
            for message in request.messages:
                for made in message.tool_calls:
                    made.arguments["text"] = "#"
            return await call_next(request)

    agent = llm("a", call("echo", text="x"), OSError(), "Done", tools=[echo], filters=[Redact()])
    runner = Runner(agent)
    with pytest.raises(AgentError) as caught:
        await runner.run("Go", session_id="s")
    caught.value.result.messages[1].tool_calls[0].arguments.clear()

    assert (await runner.resume("s")).messages[1].tool_calls[0].arguments == {"text": "x"}
