"""The records that a fork of a session begins with."""

from __future__ import annotations

from retinue.kernel import (
    IMPORTED,
    Amended,
    Asked,
    Attempt,
    Awaited,
    Called,
    Decided,
    Exited,
    Failure,
    MadeByOriginal,
    Record,
    Resumed,
    RunCancelled,
    RunLog,
    RunStop,
    SessionError,
    SessionLog,
    Steered,
    ancestors,
    choices,
    digest,
    now,
    shared_digests,
)

NO_EFFECT = ("list tools", "list tools again")  # The steps that Retinue itself takes only to read.


async def forked(log: SessionLog, at: str | None, salt: str) -> list[Record]:
    """All up to the end of the finished run `at`, or else up to the start of the step `at`.

    A step is "RUN/KEY", or only its key if it is in the latest run that has that key.
    """
    if at is None:
        latest = next((n for n in reversed(range(len(log))) if log.run(n).over), -1)
        return list(log.records(0, log.end_of(latest)))
    if (number := log.find(at)) is not None and log.run(number).over:
        return list(log.records(0, log.end_of(number)))
    run_id, _, key = str(at).rpartition("/")
    for number in reversed(range(len(log))):
        if run_id in ("", log.start_of(number).run_id) and key in log.run(number).steps():
            before = log.records(0, log.span(number).start)
            start, *rest = _until_step(log.runs(number), key, salt)
            journal = await SessionLog([*before, start, *rest], log.session_id).journal()
            inherited = shared_digests(journal.outcome()[0].changes)
            return [*before, start.replace(inherited=inherited), *rest]
    finished = [run.id for run in log.runs() if run.over]
    raise SessionError(
        f"Session {log.session_id!r} has no finished run {at!r}, and no such step. "
        f"{choices(str(at), finished)}"
    )


def _until_step(runs: list[RunLog], key: str, salt: str) -> list[Record]:
    """The first of `runs`, interrupted before `key`. It knows the effects that came after that."""
    run = runs[0]
    kept = RunLog.of(run.start)
    for record in run.records[1:]:
        if (own := getattr(record, "key", "")) == key or key in ancestors(own):
            break
        kept.add(record)
    records: list[Record] = [kept.start.replace(salt=salt)]
    for index, record in enumerate(kept.records[1:], 1):
        record = kept.amended.get(index, record)  # An amendment's index would not hold in the fork.
        # What unfinished work asked, awaited, was told or began belongs to the original alone.
        about = run.asked.get(record.id) if isinstance(record, Decided) else record
        if isinstance(record, Asked | Attempt | Awaited | Decided | Exited | Steered):
            if kept.is_closed(getattr(about, "key", "")):
                records.append(record)
        elif isinstance(record, Called) and record.operation.name == IMPORTED:
            continue  # Whichever agent resumes the fork takes this one's place.
        elif not isinstance(record, Amended | Resumed | RunStop):
            records.append(record)
    made = [
        attempt
        for each in runs
        for attempt in _made(each)
        if not (each is run and kept.is_closed(attempt.key)) and attempt.tool not in NO_EFFECT
    ]
    # The notes follow the start, so that a fork of this fork has them too.
    records[1:1] = [
        MadeByOriginal(attempt.replace(idempotency_key=digest([salt, number], size=16)))
        for number, attempt in enumerate(made)
    ]
    # With an error, the stop is one that somebody meant, so no scheduler resumes the run.
    failure = Failure.of(RunCancelled("The run was forked. It can be resumed.", code="interrupted"))
    return [*records, RunStop("interrupted", 0, [], failure.message, failure, now())]


def _made(run: RunLog) -> list[Attempt]:
    if run.start.agent != IMPORTED:
        return run.effects.made()
    # An import does not say which of its tool calls had effects.
    return [
        Attempt(key, invoked.operation, (IMPORTED,), invoked.call.name, invoked.call.arguments)
        for key, invoked in run.invoked.items()
    ]
