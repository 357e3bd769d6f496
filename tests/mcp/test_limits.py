"""How long connections are kept, and how long a list may be."""

import pytest

from retinue import LlmAgent, RetinueError, Runner
from retinue.tools.mcp import connection
from tests.mcp.test_tools import calls_once
from tests.support.processes import eventually


def by_user(web):
    """A server with sessions, which logs whose session a client ends."""
    return web.http("/old", headers=lambda ctx: {"Authorization": ctx.user_id})


async def visit(server, *users):
    runner = Runner(LlmAgent("clerk", model=calls_once("whoami"), tools=[server]))
    for user in users:
        assert (await runner.run("Hi", user_id=user)).text == user


async def test_a_users_connection_ends_with_the_agent_and_a_shared_one_is_kept(web):
    async with web.http("/old", headers={"Authorization": "all"}) as shared, by_user(web) as own:
        await visit(shared, "all")
        await visit(own, "ann", "ann")
        await eventually(lambda: web.count("closed-ann") == 2)
        assert not web.count("closed-all")


async def test_a_list_may_have_so_many_pages_and_no_more(web, monkeypatch):
    async with web.http(headers={"Authorization": "ann"}) as server:
        monkeypatch.setattr(connection, "MAX_PAGES", 5)  # As many as the shop has.
        await visit(server, "ann")
        monkeypatch.setattr(connection, "MAX_PAGES", 4)
        with pytest.raises(RetinueError, match="has a list that goes on past 4 pages"):
            await visit(server, "ann")
