"""Retinue with its defaults. A tool counts as an effect unless its name says that it only reads."""

from contextlib import asynccontextmanager

from retinue import ChatCompletionsModel, FunctionTool, LlmAgent, Runner

READERS = "calculate", "find", "get", "list", "read", "search", "think"


@asynccontextmanager
async def agent(script, url, db):
    desk = LlmAgent(
        name="desk",
        model=ChatCompletionsModel("gpt-4o", base_url=url, api_key="none"),
        instruction=lambda ctx: script.instruction,  # A function, since braces would be a template.
        tools=[FunctionTool(f, read_only=f.__name__.startswith(READERS)) for f in script.tools],
    )

    async def reply(session, text):
        async with runner.stream(text, session_id=session) as events:
            async for event in events:
                if event.kind == "text_delta":
                    yield event.text

    async with Runner(desk, session_service=db) as runner:
        yield reply
