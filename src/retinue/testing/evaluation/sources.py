"""The conversations that a backtest reads, from a store or a file that it never changes."""

from __future__ import annotations

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from retinue._util.store_files import is_store_file
from retinue.kernel import StoreError, UsageError
from retinue.sessions import Header, SessionService, Store
from retinue.sessions.location import REMOTE
from retinue.sessions.tasks import parent_of
from retinue.sessions.transcripts import conversations_in
from retinue.testing.files import File, read_text

Source = SessionService | Store | File


@asynccontextmanager
async def opened(
    source: Source, app_name: str, limit: int | None
) -> AsyncIterator[tuple[SessionService, list[Header]]]:
    """A store's latest `limit` sessions and their tasks, or a file's first, with their service."""
    async with AsyncExitStack() as stack:
        if isinstance(source, SessionService | Store):
            service = source if isinstance(source, SessionService) else SessionService(source)
        elif not isinstance(source, str | os.PathLike):
            raise UsageError(f"The source is {source!r:.60}. Give a database, or a file's path.")
        elif REMOTE.search(os.fspath(source)) or _is_sqlite(source):
            service = await stack.enter_async_context(unchanged(source))
        else:
            service, text = SessionService(), read_text(source, "source")
            lines = conversations_in(text)
            for line in lines[:limit]:
                await service.import_messages(
                    line.messages, app_name=app_name, session_id=str(line.id)
                )
            if text.strip() and not lines:
                try:
                    await service.import_session(text, app_name=app_name)
                except StoreError as error:
                    raise UsageError(f"Cannot backtest {os.fspath(source)!r}. {error}") from None
        headers = [h for h in await service.list_sessions(app_name=app_name) if h.status != "new"]
        if not headers:
            raise UsageError(
                f"The source has no conversation in app {app_name!r}. If they are in another app, "
                "name it with app_name= (--app)."
            )
        headers.sort(key=lambda header: -header.last_update_time)
        latest = set([header.id for header in headers if not parent_of(header.id)][:limit])
        chosen = (header for header in headers if (parent_of(header.id) or header.id) in latest)
        yield service, sorted(chosen, key=lambda header: header.id)


@asynccontextmanager
async def unchanged(db: File) -> AsyncIterator[SessionService]:
    """A database to read. Opening it as usual would upgrade one of an earlier format."""
    async with AsyncExitStack() as stack:
        place: Store | File = db
        if not REMOTE.search(os.fspath(db)):
            place = Path(stack.enter_context(TemporaryDirectory()), "copy.db")
            await asyncio.to_thread(_copy, db, place)
        elif os.fspath(db).lower().startswith("postgres"):
            from retinue.sessions.postgres import PostgresStore

            place = PostgresStore(os.fspath(db), upgrade=False)
        stack.push_async_callback((service := SessionService(place)).close)
        yield service


def _is_sqlite(path: File) -> bool:
    if is_store_file(path):  # Closing a file that this process has open would drop its locks.
        return True
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return False


def _copy(source: File, copy: Path) -> None:
    try:
        original = sqlite3.connect(f"{Path(source).absolute().as_uri()}?mode=ro", uri=True)
        with closing(original), closing(sqlite3.connect(copy)) as target:
            original.backup(target)
    except sqlite3.Error as error:
        raise StoreError(f"Cannot read {os.fspath(source)!r}: {error}. Check the file.") from None
