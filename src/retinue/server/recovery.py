"""Finding, at start-up, the runs that a crash or a shutdown cut short."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from itertools import takewhile

from retinue.kernel import Decided, Done, Record, Resumed, RetinueError, RunLog, RunStop
from retinue.server.errors import NotFound, Overloaded, ShuttingDown, logger
from retinue.server.jobs import SHUTDOWN
from retinue.sessions import Header, Store

CUT_SHORT = ("crashed", "interrupted")
PAUSE = 0.5  # Seconds between looks at the runs that another process seems to hold.
MAX_TRIES = 5  # A run that kills its process would otherwise kill it at every start.


def should_resume(run: RunLog, session_id: str) -> bool:
    """Whether a run that was cut short goes on with nobody asking.

    One with a step in doubt does too: its `reconcile` check may settle the doubt.
    """
    # A stop with no error is that of a closed event loop. Any other, someone meant.
    if run.stop and run.stop.error and not _is_shutdown(run.stop):
        return False
    since_progress = takewhile(
        lambda record: not (isinstance(record, Done | Decided) or _is_shutdown(record)),
        reversed(run.records),
    )
    if (tries := sum(isinstance(record, Resumed) for record in since_progress)) >= MAX_TRIES:
        logger.warning(
            "The run in session %r crashed on each of %d resumes and got no further, so it may be "
            "the cause. It is left as it is: resume or cancel it.",
            session_id,
            tries,
        )
    return tries < MAX_TRIES


def _is_shutdown(record: Record) -> bool:
    failure = record.failure if isinstance(record, RunStop) else None
    return failure is not None and failure.code == SHUTDOWN["code"]


class Recovery:
    """Passes each session whose run was cut short to `resume`, in the background.

    A run that looks live is watched until it stops. The lease's holder may be dead, or
    be the server that this one replaces.
    """

    def __init__(
        self, store: Store, app_name: str, resume: Callable[[Header], Awaitable[object]]
    ) -> None:
        self._store = store
        self._app_name = app_name
        self._resume_cut_short = resume
        self._left: set[str] | None = None  # Session ids. None until they have been listed.
        # A request may start the recovery, and its context must not reach the resumed runs.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def covers(self, session_id: str) -> bool:
        """Whether the recovery may yet resume that session."""
        return not self._task.done() and (self._left is None or session_id in self._left)

    async def stop(self) -> None:
        if self._task.cancel():
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        self._left = await self._list()
        while self._left:
            for session_id in sorted(self._left):
                if await self._visit(session_id):
                    self._left.remove(session_id)
            await asyncio.sleep(PAUSE if self._left else 0)

    async def _list(self) -> set[str]:
        """Waits for a store that is away, as one may be after the crash of a whole machine."""
        statuses, logged = ("running", "interrupted"), False
        while True:
            try:
                return {h.id for h in await self._store.headers(self._app_name, statuses=statuses)}
            except RetinueError as error:
                if not logged:
                    logger.error("The runs that were cut short cannot be listed yet: %s", error)
                logged = True
            await asyncio.sleep(PAUSE)

    async def _visit(self, session_id: str) -> bool:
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
