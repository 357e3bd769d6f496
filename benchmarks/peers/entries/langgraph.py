"""LangChain's agent on LangGraph. `durability="sync"` stores each step before the next begins."""

from contextlib import AsyncExitStack, asynccontextmanager

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool


@asynccontextmanager
async def agent(script, url, db):
    async def reply(session, text):
        events = graph.astream(
            {"messages": [{"role": "user", "content": text}]},
            {"configurable": {"thread_id": session}},
            stream_mode="messages",
            durability="sync",
        )
        async for message, origin in events:
            if origin["langgraph_node"] == "model":
                yield message.content

    async with AsyncExitStack() as stack:
        if "://" in db:
            settings = {"autocommit": True, "row_factory": dict_row, "prepare_threshold": 0}
            pool = AsyncConnectionPool(db, kwargs=settings, max_size=10, open=False)
            saver = AsyncPostgresSaver(await stack.enter_async_context(pool))
        else:
            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(db))
        await saver.setup()
        graph = create_agent(
            ChatOpenAI(model="gpt-4o", base_url=url, api_key="none", use_responses_api=False),
            tools=script.tools,
            system_prompt=script.instruction,
            checkpointer=saver,
        )
        yield reply
