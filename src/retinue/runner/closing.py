"""Ending a run that has no reply, by a cancel or by the next message."""

from __future__ import annotations

from retinue.kernel import StateConflict, WarningRecord, get_logger
from retinue.sessions.writer import SessionWriter

logger = get_logger("retinue")


def erase_unjudged(writer: SessionWriter) -> None:
    for amendment in writer.journal.unjudged():
        writer.append(amendment)


class Closing:
    """The end of the latest run, which goes with the next commit and publishes what can be."""

    def __init__(self, writer: SessionWriter) -> None:
        journal = writer.journal
        assert journal.run is not None
        self._writer = writer
        self._run = journal.run
        self._ending = writer.end_run(journal.unpublished(journal.outcome()[0]))

    async def report(self) -> None:
        """After that commit: give the latest run a warning for the changes that were not kept.

        They belong to a run that never replied, so they must not fail the message that follows.
        """
        run, shared = self._run, self._ending.conflicts
        has_said_so = run.stop and run.stop.failure and run.stop.failure.code == StateConflict.code
        if has_said_so or not (keys := [*shared, *sorted(run.clashed)]):
            return
        rival = "another session" if shared else "two of its branches"
        text = (
            f"Run {run.id!r} was closed before it finished, without its changes to "
            f"{', '.join(map(repr, keys))}: {rival} had changed the same parts. To avoid this, "
            "count with state.add, or use reducers=."
        )
        logger.warning("%s", text, extra={"run_id": run.id})
        self._writer.append(WarningRecord("", run.start.agent, text))
        await self._writer.commit()
