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

    def conflict(self) -> StateConflict | None:
        """After that commit: the changes that could not be kept, unless the run has said so."""
        run = self._run
        if run.stop and run.stop.failure and run.stop.failure.code == StateConflict.code:
            return None
        if not (keys := [*self._ending.conflicts, *sorted(run.clashed)]):
            return None
        rival = "another session" if self._ending.conflicts else "two of its branches"
        return StateConflict(
            f"Run {run.id!r} was closed before it finished, without its changes to "
            f"{', '.join(map(repr, keys))}: {rival} had changed the same parts. Set those keys "
            "right if need be, and go on with a new message. To avoid this, count with state.add, "
            "or use reducers=.",
            key=keys[0],
            run_id=run.id,
        )

    async def report(self) -> None:
        """A cancel or a block cannot be refused, so its run keeps the conflict as a warning."""
        if conflict := self.conflict():
            logger.warning("%s", conflict, extra={"run_id": self._run.id})
            self._writer.append(WarningRecord("", self._run.start.agent, conflict.message))
            await self._writer.commit()
