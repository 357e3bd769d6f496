"""Retinue in a harness of single patterns, which is kept outside this repository."""

import harness as h

from retinue import (
    ChainAgent,
    ChatCompletionsModel,
    CycleAgent,
    LlmAgent,
    Model,
    ModelResponse,
    ParallelAgent,
    Runner,
    ToolCall,
)


class Instant(Model):
    async def generate(self, request, ctx):
        reply = await h.reply([request.instruction, *(m.text for m in request.messages)])
        if reply is h.Reply.CALL_TOOL:
            return ModelResponse(tool_calls=[ToolCall(h.TOOL_NAME, h.TOOL_ARGS)])
        if reply is h.Reply.HAND_OFF:
            transfer = ToolCall("transfer_to_agent", {"agent_name": "specialist"})
            return ModelResponse(tool_calls=[transfer])
        return ModelResponse(h.ANSWER)


async def serve(env, agent, *, store=None, session_id=None):
    runner = Runner(agent, model=Instant(), session_service=store)
    await env.stack.enter_async_context(runner)

    async def run():
        return (await runner.run(h.QUESTION, session_id=session_id)).text

    return run


def stage(name, instruction, output_key=None):
    """An agent that reads earlier answers through its instruction alone."""
    return LlmAgent(
        name, instruction=instruction, output_key=output_key, include_previous_history=False
    )


def chain():
    stages = [stage(f"stage{n}", h.REFINE + " {text}", "text") for n in range(h.STAGES)]
    return ChainAgent("chain", sub_agents=stages)


async def tool(env):
    return await serve(env, LlmAgent("weather", instruction=h.USE_TOOL, tools=[h.lookup]))


async def chain10(env):
    return await serve(env, chain())


async def fanout50(env):
    workers = [LlmAgent(f"worker{n}", instruction=h.CHAT) for n in range(h.WORKERS)]
    steps = [ParallelAgent("panel", sub_agents=workers), LlmAgent("join", instruction=h.JOIN)]
    return await serve(env, ChainAgent("fanout", sub_agents=steps))


async def cycle20(env):
    writer = stage("writer", h.WRITE + " {feedback}", "draft")
    critic = stage("critic", h.CRITIQUE + " {draft}", "feedback")
    cycle = CycleAgent("cycle", sub_agents=[writer, critic], max_iterations=h.ROUNDS)
    return await serve(env, cycle)


async def handoff(env):
    specialist = LlmAgent("specialist", instruction=h.USE_TOOL, tools=[h.lookup])
    return await serve(env, LlmAgent("triage", instruction=h.TRIAGE, sub_agents=[specialist]))


async def durable_chain10(env):
    return await serve(env, chain(), store=env.db_path)


async def long_session(env):
    agent = LlmAgent("chat", instruction=h.CHAT)
    return await serve(env, agent, store=env.db_path, session_id="long")


async def http_stream(env):
    model = ChatCompletionsModel("instant", base_url=env.base_url, api_key="unused")
    runner = Runner(LlmAgent("chat", instruction=h.CHAT, model=model))

    async def run():
        async with runner.stream(h.QUESTION) as stream:
            async for event in stream:
                if event.kind == "text_delta":
                    h.delta(event.text)
        return stream.result.text

    return run
