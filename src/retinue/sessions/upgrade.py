"""Filling the tables that format 2 adds, from the journals of format 1.

Progress goes to the logger "retinue.sessions.upgrade" at level INFO: at the start, at most once a
second after that, and at the end. Each log record has `done` and `total`, which count sessions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from retinue.kernel import (
    FORMAT,
    Journal,
    Requested,
    Resumed,
    RunStart,
    SessionLog,
    StoreError,
    get_logger,
    reading,
)
from retinue.sessions.store import run_key
from retinue.sessions.terms import terms_in
from retinue.sessions.usage import UsageTotal, usage_of

logger = get_logger(__name__)


class Backfill:
    """Reads each of the `total` sessions of the store at `location`, oldest first."""

    def __init__(self, location: str, total: int) -> None:
        self._location = location
        self._total = total
        self._done = 0
        self._counted: Counter[str] = Counter()  # By run: a fork repeats its original's requests.
        self._report("Upgrading")

    def read(
        self, user_id: str, commits: Iterable[bytes]
    ) -> tuple[list[str], list[tuple[float, UsageTotal]], set[str]]:
        """A session's runs, its usage, dated by the start or resume before it, and its terms."""
        if monotonic() - self._reported >= 1:
            self._report("Upgrading")
        run, time, usage = "", 0.0, []
        requests: Counter[str] = Counter()
        journal, terms = Journal(), set[str]()
        # A damaged session must not keep the others from opening. Its reader reports the damage.
        with suppress(StoreError), reading("", lambda: 0):
            rows = [row for lines in commits for row in lines.split(b"\n")]
            for record in SessionLog(rows).records():
                journal.add(record)
                match record:
                    case RunStart(time=time) as start:
                        run = run_key(start)
                        requests[run] = 0
                    case Resumed(time=time):
                        pass
                    case Requested() as request:
                        requests[run] += 1
                        if requests[run] > self._counted[run]:
                            self._counted[run] += 1
                            used = usage_of(user_id, request, request.model, request.usage)
                            usage.append((time, used))
            terms = terms_in(journal.outcome()[1])
        self._done += 1
        return list(requests), usage, terms

    def finish(self) -> None:
        self._report("Upgraded")

    def _report(self, verb: str) -> None:
        self._reported = monotonic()
        if self._total:
            counts = {"done": self._done, "total": self._total}
            message = "%s %s to format %d: %d of %d sessions"
            logger.info(message, verb, self._location, FORMAT, *counts.values(), extra=counts)


def newer_format(location: str, version: int) -> StoreError:
    return StoreError(
        f"{location} has format {version}, and this version of Retinue reads up to {FORMAT}. "
        "A newer version wrote it, and it was not changed. Upgrade Retinue."
    )
