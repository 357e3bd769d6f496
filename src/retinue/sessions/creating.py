"""Storing a session that begins with records, and no second copy of work that is unfinished."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from retinue.kernel import (
    Codec,
    Record,
    RunLog,
    RunStart,
    SessionError,
    SessionLog,
    digest,
)
from retinue.sessions import export, tasks
from retinue.sessions.items import MessageItem
from retinue.sessions.session import Session, session_of
from retinue.sessions.store import (
    Header,
    Item,
    Store,
    run_key,
)
from retinue.sessions.terms import terms_in
from retinue.sessions.unfinished import goes_on


async def create(
    store: Store,
    header: Header,
    records: Sequence[Record],
    publish: Mapping[str, bytes | None],
    inbox: Sequence[Item] = (),
    message_claim: str | None = None,
) -> Session:
    journal = await SessionLog(records, header.id).journal()
    if run := journal.run:
        header = header.replace(status=run.status, run_id=run.id)
    if (run and (run.is_suspended or goes_on(run))) or any(item.outcome is None for item in inbox):
        header = header.replace(due=header.last_update_time)  # A scheduler works out the rest.
    unfinished = run if run and not run.over else None
    if unfinished and not await store.header(header.app_name, header.id):
        await _refuse_second_copy(store, unfinished)
    rows = records if store.in_process else Codec().encode_all(records)
    runs = [run_key(record) for record in records if isinstance(record, RunStart)]
    runs += _message_keys(inbox)
    claim = run_key(unfinished.start) if unfinished else message_claim
    terms = () if tasks.parent_of(header.id) else terms_in(journal.outcome()[1])
    # The claim decides between imports that race.
    if not await store.create(header, rows, publish, runs, claim, inbox, terms):
        if claim and not await store.header(header.app_name, header.id):
            rival = "another import"
            raise _second_copy(unfinished, rival) if unfinished else _second_message(rival)
        raise SessionError(
            f"Session {header.id!r} exists already in app {header.app_name!r}. "
            "Give another id, or delete that session first."
        )
    if header.status == "running":
        header = header.replace(status="crashed")
    return session_of(journal, header, await store.shared(header.app_name, header.user_id))


async def create_from_export(
    store: Store, header: Header, cover: export.ExportHeader, rows: Sequence[bytes]
) -> Session:
    records, inbox = list(SessionLog(rows, cover.id).records()), cover.inbox or ()
    present = await store.shared(header.app_name, header.user_id)
    publish = {
        key: msgspec.json.encode(value)
        for key, value in cover.shared.items()
        if key.startswith("user:") and key not in present
    }
    queued = _message_keys(item for item in inbox if item.outcome is None)
    if queued and not await store.header(header.app_name, header.id):
        await _refuse_sent_again(store, cover, queued)
    return await create(store, header, records, publish, inbox, queued[0] if queued else None)


async def _refuse_second_copy(store: Store, run: RunLog) -> None:
    for first in await store.copies(run_key(run.start)):
        log = SessionLog(await store.rows(first) or (), first.id)
        number = log.find(run.id)
        if number is None:
            continue  # That session was deleted meanwhile.
        # A run that a newer message closed goes no further. Unless it went beyond this copy
        # first, resuming the copy repeats nothing.
        closed = number < len(log) - 1 and not log.run(number).over
        if not closed or run.pending() or _progress(log.run(number)) != _progress(run):
            raise _second_copy(run, f"session {first.id!r} in app {first.app_name!r}")


async def _refuse_sent_again(store: Store, cover: export.ExportHeader, queued: list[str]) -> None:
    original = await store.header(cover.app_name, cover.id)
    own = _message_keys(await store.items(original, closed=True)) if original else []
    for key in queued:
        for first in [original] if original and key in own else await store.copies(key):
            raise _second_message(f"session {first.id!r} in app {first.app_name!r}")


def _progress(run: RunLog) -> tuple[int, int]:
    """How many effects a run has started, and how many decisions it has had."""
    return sum(map(len, run.effects.attempts.values())), len(run.decisions)


def _second_copy(run: RunLog, holder: str) -> SessionError:
    return SessionError(
        f"Run {run.id!r} is unfinished in the export, and this store has it already, through "
        f"{holder}. A second copy could repeat its effects and approvals, so nothing was imported. "
        "Use the first copy, or delete it and import again."
    )


def _message_keys(inbox: Iterable[Item]) -> list[str]:
    """What every copy of each message has in common, and no other message."""
    messages = (item for item in inbox if item.id.startswith(MessageItem.prefix))
    return [digest([item.id, item.digest, item.time], size=16) for item in messages]


def _second_message(holder: str) -> SessionError:
    return SessionError(
        f"The export has a queued message that this store has already, through {holder}. It would "
        "be run twice, so nothing was imported. Use the first copy, or delete it and import again."
    )
