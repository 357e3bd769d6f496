"""Sharing commits between the sessions of one store."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from retinue.sessions.postgres.pool import ConnectionPool
from retinue.sessions.postgres.schema import APPEND, DURABLE, Connection

MAX_JOBS = 100
MAX_SHARED = 100_000  # A job with more bytes goes alone, so that no other waits for its transfer.

# The usual append, as one statement. For a job that comes alone the procedure costs twice as much.
STATEMENT = re.sub(r"job\.(\w+)", r"%(\1)s", APPEND)
STATEMENT = f"""
WITH session AS ({STATEMENT} RETURNING number, records, sent, {DURABLE}),
added AS (INSERT INTO retinue.batches SELECT number, records, %(text)b FROM session)
"""
USAGE = """, used AS (
    INSERT INTO retinue.usage
    SELECT entry.* FROM session, json_populate_recordset(NULL::retinue.usage, %(usage)s) AS entry
)"""
USUAL = {"app", *re.findall(r"%\((\w+)\)s", STATEMENT + USAGE)}


@dataclass(slots=True)
class QueuedWrite:
    job: Mapping[str, Any]
    text: bytes
    answer: asyncio.Future[Any]


class Committer:
    """Sends jobs to the procedure `retinue.write`. Every job must be safe to repeat.

    Jobs that come in one turn of the loop share a commit.
    """

    def __init__(self, pool: ConnectionPool, held: Sized) -> None:
        self.pool = pool
        self._held = held
        self._queue: list[QueuedWrite] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def write(self, job: Mapping[str, Any], text: bytes = b"", **arrays: Any) -> Any:
        """The job's answer. `arrays` are the further arguments of the procedure."""
        loop = asyncio.get_running_loop()
        write = QueuedWrite(job, text, loop.create_future())
        if arrays or len(text) > MAX_SHARED or len(self._held) == 1:
            return (await self.pool.run(partial(_call, [write], arrays)))[0]
        if not self._queue:
            loop.call_soon(self._flush)
        self._queue.append(write)
        return await write.answer

    def _flush(self) -> None:
        writes, self._queue = self._queue, []
        for first in range(0, len(writes), MAX_JOBS):
            sending = self._send(writes[first : first + MAX_JOBS], self.pool.deadline())
            self._tasks.add(task := asyncio.create_task(sending))
            task.add_done_callback(self._tasks.discard)

    async def _send(self, writes: list[QueuedWrite], deadline: float) -> None:
        call = partial(_call, writes, {})
        try:
            if len(writes) == 1:
                answers = await self.pool.run(call, deadline)
            else:
                answers = await self.pool.attempt(call, deadline=deadline)
        except Exception as error:
            if len(writes) == 1:
                writes[0].answer.set_exception(error)
            else:  # One job's failure is not its neighbours'.
                await asyncio.gather(*(self._send([write], deadline) for write in writes))
        else:
            for write, answer in zip(writes, answers, strict=True):
                write.answer.set_result(answer)


async def _call(
    writes: Sequence[QueuedWrite], arrays: Mapping[str, Any], db: Connection
) -> list[Any]:
    job, text = writes[0].job, writes[0].text
    if len(writes) == 1 and text and job.keys() <= USUAL and not (arrays or db.pooled):
        usage = msgspec.json.encode(job.get("usage")).decode()
        query = f"{STATEMENT}{USAGE if 'usage' in job else ''} SELECT sent FROM session"
        found = await db.execute(query, {**job, "text": text, "usage": usage}, binary=True)
        return list(await found.fetchone() or [None])
    jobs, start = [], 1
    for write in writes:
        jobs.append({**write.job, "start": start, "size": len(write.text)})
        start += len(write.text)
    texts = b"".join(write.text for write in writes)  # psycopg is slow to adapt a list.
    named = "".join(f", {name} => %b" for name in arrays)
    found = await db.execute(
        f"CALL retinue.write(NULL, %s, %s, %s, %b{named})",
        [msgspec.json.encode(jobs).decode(), len(jobs) > 1, db.system, texts, *arrays.values()],
        binary=True,
    )
    ((answers,),) = await found.fetchall()
    return msgspec.json.decode(answers, type=list[Any])
