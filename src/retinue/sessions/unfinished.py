"""Whether and when an unfinished run goes on, given that it is not live."""

from __future__ import annotations

from itertools import takewhile

from retinue.kernel import Decided, Done, Exited, ReplayMismatch, Resumed, RunLog, RunStop

MAX_CRASHES = 5  # A run that kills its process would otherwise kill every worker in turn.
FIRST_RETRY, LONGEST_RETRY = 60, 86_400  # Seconds. The pause doubles with each failure.


def goes_on(run: RunLog) -> bool:
    """Whether `run` was cut short, and is resumed with nobody asking. A crash loop is not."""
    if not run.was_cut_short:
        return False
    crashes = 0
    for record in reversed(run.records):
        if isinstance(record, Done | Decided) or (type(record) is RunStop and _is_calm(record)):
            break
        crashes += type(record) is Resumed
    return crashes < MAX_CRASHES


def _is_calm(stop: RunStop) -> bool:
    """Whether the run stopped in order, as opposed to being torn down."""
    return stop.status != "interrupted" or bool(stop.error)


def awaits_person(run: RunLog) -> bool:
    """Whether a decision must come before a new message."""
    if run.stop is None:
        return any(item.kind == "in_doubt" for item in run.pending())
    return run.status == "paused" and bool(run.pending())


def is_owed(run: RunLog) -> bool:
    """Whether a new message would drop a wait, or leave a queued message with no answer."""
    if run.is_suspended:
        return bool(run.waits())
    if retry_at(run) is not None:
        return True
    return bool(run.start.queued or run.waits()) and goes_on(run)


def awaits_old_code(run: RunLog) -> bool:
    """Whether changed code has failed `run`, though a decision was still open."""
    failure = run.stop and run.stop.failure
    return bool(failure and failure.code == ReplayMismatch.code and run.pending())


def retry_at(run: RunLog) -> float | None:
    """When to try again a run that nobody is there to resume, and whose replay failed.

    Changed code kept it from getting back to a wait, or from finishing a queued message.
    """
    if not (run.stop and run.status == "failed" and run.resumes and run.stop.failure):
        return None
    waits = {key for key in run.awaited if not run.is_closed(key)}
    if run.stop.failure.code == ReplayMismatch.code:
        is_stranded = bool(waits or run.start.queued)
    else:
        since = takewhile(lambda record: type(record) is not Resumed, reversed(run.records))
        missed = waits - {record.key for record in since if type(record) is Exited}
        is_stranded = bool(missed) and not run.stop.failure.aborted
    failures = sum(type(r) is RunStop and r.status == "failed" for r in run.records)
    delay = min(FIRST_RETRY << min(failures - 1, 20), LONGEST_RETRY)
    return run.stop.time + delay if is_stranded else None
