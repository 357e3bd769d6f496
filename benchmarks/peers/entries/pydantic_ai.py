"""Pydantic AI, made durable by DBOS: a turn is a workflow, and each model or tool call a step.

There are no sessions, so each workflow is given the history, which DBOS stores as its input.
"""

from contextlib import asynccontextmanager

from dbos import DBOS
from pydantic_ai import Agent, TextPart, TextPartDelta
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


@asynccontextmanager
async def agent(script, url, db):
    histories, heard = {}, {}

    async def collect(ctx, events):
        """A workflow cannot yield, so the deltas go to a list."""
        async for event in events:
            if event.event_kind == "part_start" and isinstance(event.part, TextPart):
                heard[ctx.deps].append(event.part.content)
            if event.event_kind == "part_delta" and isinstance(event.delta, TextPartDelta):
                heard[ctx.deps].append(event.delta.content_delta)

    database = db if "://" in db else f"sqlite:///{db}"
    DBOS(config={"name": "peers", "system_database_url": database, "log_level": "ERROR"})
    desk = Agent(
        name="desk",
        model=OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="none")),
        instructions=script.instruction,
        tools=[DBOS.step(name=f.__name__)(f) for f in script.tools],
        deps_type=str,
        capabilities=[DBOSDurability(event_stream_handler=collect)],
    )

    @DBOS.workflow()
    async def turn(session, text, history):
        result = await desk.run(text, deps=session, message_history=history)
        return result.new_messages()

    async def reply(session, text):
        heard[session], history = [], histories.setdefault(session, [])
        history += await turn(session, text, history)
        for piece in heard.pop(session):
            yield piece

    DBOS.launch()
    try:
        yield reply
    finally:
        DBOS.destroy()
