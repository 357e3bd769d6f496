"""A SQLite store's files: nothing else of ours opens them, and losing one is never silent."""

import asyncio
import gc
import os
import subprocess
import sys
from itertools import product

import pytest

from retinue import FunctionAgent, Media, Runner, SessionService, StoreError, UsageError
from retinue._util.files import read_text, write_atomically
from retinue._util.store_files import is_store_file
from retinue.sessions.sqlite import worker
from tests.sessions.test_sqlite import posix


async def test_a_stores_files_are_known_under_any_name(stored, path, tmp_path):
    assert is_store_file(path), "It is known before it is made."
    await stored.create_session()
    (tmp_path / "soft").symlink_to(f"{path}-shm")
    (tmp_path / "dangling").symlink_to(f"{path}-journal")
    os.link(path, tmp_path / "hard")
    (tmp_path / "desk.db.txt").write_text("notes")
    for name in "desk.db", "desk.db-wal", "soft", "hard":
        assert is_store_file(tmp_path / name)
        assert is_store_file((tmp_path / name).stat())
    assert is_store_file(tmp_path / "dangling")
    for name in "desk.db.txt", "absent", ".":
        assert not is_store_file(tmp_path / name)
    assert is_store_file(path.rename(tmp_path / "moved"))


async def test_the_file_of_a_store_that_is_gone_is_an_ordinary_file(path):
    service = SessionService(path)
    await service.create_session()
    await service.close()
    del service
    gc.collect()
    assert not is_store_file(path)


def replace_with_a_copy(file):
    code = "import shutil, sys; shutil.copy(*sys.argv[1:])"  # Here it would drop the locks.
    subprocess.run([sys.executable, "-c", code, file, f"{file}.copy"], check=True)
    os.replace(f"{file}.copy", file)


def empty(file):
    os.truncate(file, 0)


@posix
@pytest.mark.parametrize(
    ("suffix", "harm"),
    [*product(["", "-wal", "-shm"], [os.remove, replace_with_a_copy]), ("-wal", empty)],
)
async def test_no_effect_starts_once_a_file_is_lost(path, stored, suffix, harm):
    paid = []

    @FunctionAgent
    async def payer(ctx):
        await ctx.step("first", paid.append, 1)
        await ctx.step("harm", harm, f"{path}{suffix}")
        await ctx.step("second", paid.append, 2)

    with pytest.raises(StoreError, match=f"desk.db{suffix} was deleted, emptied or replaced"):
        await Runner(payer, session_service=stored).run("Pay")
    assert paid == [1]
    with pytest.raises(StoreError, match="Stop every process"):
        await stored.create_session()


@posix
async def test_closing_saves_the_commits_of_a_log_that_was_deleted(path, stored):
    await stored.create_session(session_id="before")
    os.remove(f"{path}-wal")
    with pytest.raises(StoreError):
        await stored.create_session(session_id="after")
    await stored.close()
    assert [header.id for header in await stored.list_sessions()] == ["before"]


@posix
async def test_a_users_code_that_drops_the_locks_loses_no_commit_silently(path, stored):
    await stored.create_session(session_id="before")
    path.read_bytes()
    code = "import sqlite3, sys; d = sqlite3.connect(sys.argv[1]); d.execute('ANALYZE'); d.close()"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    with pytest.raises(StoreError, match="opened the database as a plain file"):
        await stored.create_session(session_id="after")


async def test_an_idle_store_does_not_start_afresh_when_its_file_is_gone(path, stored, monkeypatch):
    monkeypatch.setattr(worker, "IDLE", 0)
    await stored.create_session()
    async with asyncio.timeout(60):
        while os.path.exists(f"{path}-wal"):
            await asyncio.sleep(0.01)
    path.unlink()
    with pytest.raises(StoreError, match="was deleted"):
        await stored.create_session()
    assert not path.exists()


def write(file):
    write_atomically(file, b"{}")


@pytest.mark.parametrize("use", [lambda file: read_text(file, "it", 2**30), write, Media.from_file])
@pytest.mark.parametrize("name", ["desk.db", "desk.db-shm", "link.png"])
async def test_nothing_of_ours_opens_a_stores_file(path, stored, use, name):
    await stored.create_session()
    os.link(path, path.with_name("link.png"))
    with pytest.raises((UsageError, OSError), match="session store that is in use"):
        use(path.with_name(name))
