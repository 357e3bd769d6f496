"""The OpenAI Agents SDK. Its sessions keep messages, so a run that crashes begins again."""

from contextlib import AsyncExitStack, asynccontextmanager

import agents
from agents.extensions.memory import SQLAlchemySession
from openai import AsyncOpenAI
from openai.types.responses import ResponseTextDeltaEvent
from sqlalchemy.ext.asyncio import create_async_engine


@asynccontextmanager
async def agent(script, url, db):
    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=url, api_key="none")
    desk = agents.Agent(
        name="desk",
        model=agents.OpenAIChatCompletionsModel(model="gpt-4o", openai_client=client),
        instructions=script.instruction,
        tools=[agents.function_tool(f, strict_mode=False) for f in script.tools],
    )

    async def reply(session, text):
        if engine:
            memory = SQLAlchemySession(session, engine=engine)
        else:
            memory = agents.SQLiteSession(session, db_path=db)
        run = agents.Runner.run_streamed(desk, text, session=memory, max_turns=1000)
        async for event in run.stream_events():
            if isinstance(getattr(event, "data", None), ResponseTextDeltaEvent):
                yield event.data.delta
        if not engine:
            memory.close()

    async with AsyncExitStack() as stack:
        engine = None
        if "://" in db:
            engine = create_async_engine(db.replace("://", "+asyncpg://"), pool_size=10)
            stack.push_async_callback(engine.dispose)
            await SQLAlchemySession("schema", engine=engine, create_tables=True).get_items()
        yield reply
