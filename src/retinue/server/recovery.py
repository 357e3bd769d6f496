"""Finding, at start-up, the runs that a crash or a shutdown cut short."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from retinue.kernel import Decided, Done, Resumed, RetinueError, RunStart, RunStop
from retinue.server.errors import NotFound, Overloaded, ShuttingDown, logger
from retinue.server.jobs import SHUTDOWN
from retinue.sessions import Header, Store

CUT_SHORT = ("crashed", "interrupted")
PAUSE = 0.5  # Seconds between looks at the runs that another process seems to hold.
MAX_TRIES = 5  # A run that kills its process would otherwise kill it at every start.


async def root_to_resume(store: Store, header: Header) -> str:
    """The name of the run's root, if the run should go on with nobody asking. Otherwise ""."""
    if header.status not in CUT_SHORT:
        return ""
    reading = Reading(header.uid, encoded=not store.in_process)
    records = await reading.read(await store.rows(header) or (), header.id)
    turn = reading.journal.turn
    # With no reason, its event loop was closed. With another, someone meant to stop it.
    if turn is None or (turn.stop and turn.stop.error not in (SHUTDOWN, "")):
        return ""
    tries = 0
    for record in reversed(records):
        if isinstance(record, RunStart | Done | Decided):
            break
        if isinstance(record, RunStop) and record.error == SHUTDOWN:
            break
        tries += isinstance(record, Resumed)
    if tries >= MAX_TRIES:
        logger.warning(
            "The run in session %r crashed on each of %d resumes and got no further, so it may be "
            "the cause. It is left as it is: resume or cancel it.",
            header.id,
            tries,
        )
        return ""
    return turn.start.agent


class Recovery:
    """Passes each such session to `revive`, in the background.

    A run that looks live is watched until it stops. Its holder may be dead, with a lease that has
    yet to end, or be the server that this one replaces.
    """

    def __init__(
        self, store: Store, app_name: str, revive: Callable[[Header], Awaitable[object]]
    ) -> None:
        self._store = store
        self._app_name = app_name
        self._resume_cut_short = revive
        self._left: set[str] | None = None  # Session ids. None until they have been listed.
        # A request may be what starts it, and must lend these runs nothing of its own.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def covers(self, session_id: str) -> bool:
        """Whether it may yet resume that session."""
        return not self._task.done() and (self._left is None or session_id in self._left)

    async def stop(self) -> None:
        if self._task.cancel():
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        self._left = await self._list()
        while self._left:
            for session_id in sorted(self._left):
                if await self._settle(session_id):
                    self._left.remove(session_id)
            await asyncio.sleep(PAUSE if self._left else 0)

    async def _list(self) -> set[str]:
        """It waits for a store that is away, as one may be after the crash of a whole machine."""
        statuses, told = ("running", "interrupted"), False
        while True:
            try:
                return {h.id for h in await self._store.headers(self._app_name, statuses=statuses)}
            except RetinueError as error:
                if not told:
                    logger.error("The runs that were cut short cannot be listed yet: %s", error)
                told = True
            await asyncio.sleep(PAUSE)

    async def _settle(self, session_id: str) -> bool:
        """Resume the session if it is time to. Says whether there is no more to do for it."""
        try:
            header = await self._store.header(self._app_name, session_id)
            if header and header.status in CUT_SHORT:
                await self._resume_cut_short(header)
            return header is None or header.status != "running"
        except Overloaded:
            return False
        except (NotFound, ShuttingDown):
            return True
        except RetinueError as error:
            logger.error("Session %r could not be resumed: %s", session_id, error)
            return True
