import asyncio

from tests.support.processes import PATIENCE

DAY = 86_400


class Gate:
    """Holds whoever passes it until it is opened."""

    def __init__(self):
        self._reached, self._opened = asyncio.Event(), asyncio.Event()

    async def hold(self):
        """Wait until the gate is open."""
        self._reached.set()
        await soon(self._opened.wait())

    async def reached(self):
        await soon(self._reached.wait())

    def open(self):
        self._opened.set()


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, PATIENCE)


async def echo(ctx):
    return f"re: {ctx.message}"


async def session_of(runner, session_id="s"):
    return await runner.session_service.get_session(app_name=runner.app_name, session_id=session_id)


async def said(runner, session_id="s"):
    return [message.text for message in (await session_of(runner, session_id)).messages]


async def reaches(runner, status, session_id="s", runs=None):
    """The session once it has that status, and that many runs. This does none of the work."""
    async with asyncio.timeout(PATIENCE):
        while True:
            session = await session_of(runner, session_id)
            if session and session.status == status and runs in (None, len(session.runs)):
                return session
            await asyncio.sleep(0.005)


async def pending_of(runner):
    """The first item that a live run comes to store as pending."""
    async with asyncio.timeout(PATIENCE):
        while not (pending := (await session_of(runner)).pending):
            await asyncio.sleep(0.005)
    return pending[0]


async def due(runner):
    found = await runner.session_service.store.due(runner.app_name, [runner.agent.name], 100)
    return [header.id for header in found]
