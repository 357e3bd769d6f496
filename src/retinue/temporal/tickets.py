"""What passes between a client and a worker. The store holds it, and Temporal only its id.

A ticket is a request, kept as a session of one row in an app of its own. The worker that serves
it holds its lease, and deletes it at the end. If the request ended in an error, that is first left
under the same id in a second such app. In both, the header's `user_id` is the real session's `uid`.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from datetime import timedelta
from typing import Any

import msgspec

from retinue.kernel import (
    Answer,
    Decision,
    Failure,
    Media,
    Pending,
    RetinueError,
    RunCancelled,
    SessionBusy,
    SessionError,
    SessionPaused,
    Value,
    join_types,
    split_types,
)
from retinue.sessions import Batch, Header, Lease, SessionService
from retinue.sessions.service import new_id
from retinue.temporal.connection import DispatchError

REQUESTS = "retinue:requests"
ERRORS = "retinue:errors"
KEPT = {REQUESTS: timedelta(days=30), ERRORS: timedelta(days=1)}
BEGUN = "ok"  # The status of a ticket whose run has begun: a status that `prune` may erase.
MAX_WAITING = 1000


class WorkerRequest(Value, frozen=True, kw_only=True):
    """A message, or with none, a resume."""

    agent: str
    app_name: str
    user_id: str
    session_id: str
    message: str | None = None
    state: dict[str, Any] = {}
    media: tuple[Media, ...] = ()
    decisions: dict[str, Decision] = {}
    limits: dict[str, Any] | None = None
    request_id: str | None = None
    by: str | None = None
    types: Any = None  # In the store, the types that JSON drops from `values`.

    @property
    def values(self) -> list[dict[str, Any]]:
        """The state, and the answers by pending id."""
        answers = {id: it.value for id, it in self.decisions.items() if isinstance(it, Answer)}
        return [self.state, answers]

    def with_values(self, values: list[dict[str, Any]], types: Any = None) -> WorkerRequest:
        answers: dict[str, Decision] = {id: Answer(value) for id, value in values[1].items()}
        return self.replace(state=values[0], decisions=self.decisions | answers, types=types)


class TicketFailure(Value, frozen=True):
    """The error in which a ticket ended. Unless the run had `begun`, it is a refusal."""

    begun: bool
    failure: Failure
    undispatched: bool = False
    pending: list[Pending] = []

    @classmethod
    def of(cls, error: RetinueError, *, begun: bool) -> TicketFailure:
        pending = error.pending if isinstance(error, SessionPaused) else []
        return cls(begun, Failure.of(error), isinstance(error, DispatchError), pending)

    def error(self) -> RetinueError:
        error = DispatchError(self.failure.message) if self.undispatched else self.failure.error()
        if isinstance(error, SessionPaused):
            error.pending = self.pending
        return error


class Tickets:
    def __init__(self, service: SessionService) -> None:
        self._service = service
        self._store = service.store

    async def new(self, session: Header, run_id: str) -> Header:
        """A ticket that is not stored yet."""
        if len(await self.open(session)) >= MAX_WAITING:
            raise SessionBusy(
                f"Session {session.id!r} has {MAX_WAITING:,} requests waiting already. "
                "Let the workers catch up, or cancel it."
            )
        return Header(
            app_name=REQUESTS,
            user_id=session.uid,
            id=new_id(),
            uid=new_id(),
            run_id=run_id,
            last_update_time=time.time(),
        )

    async def create(self, ticket: Header, request: WorkerRequest) -> None:
        plain = request.with_values(*split_types(request.values))
        await self._store.create(ticket, [msgspec.json.encode(plain)], {})

    async def get(self, ticket_id: str) -> Header | None:
        return await self._store.header(REQUESTS, ticket_id)

    async def open(self, session: Header) -> list[Header]:
        """The session's tickets that wait or are being served, oldest first."""
        return await self._store.headers(REQUESTS, user_id=session.uid)

    async def request(self, ticket: Header) -> WorkerRequest:
        rows = await self._store.rows(ticket)
        try:
            plain = msgspec.json.decode(rows[0] if rows else b"", type=WorkerRequest)
            return plain.with_values(join_types(plain.values, plain.types))
        except msgspec.DecodeError:
            raise DispatchError(
                "A worker could not read the request, which probably comes from a later version "
                "of Retinue. Upgrade the workers first, and send it again."
            ) from None

    def take(
        self, ticket: Header, on_withdrawn: Callable[[], None]
    ) -> AbstractAsyncContextManager[Lease]:
        return self._service.locks.lease(ticket, self._service.wait, on_withdrawn)

    async def mark_begun(self, lease: Lease) -> None:
        await self._store.append(lease, Batch([b"{}"], BEGUN, lease.header.run_id, time.time()))
        await self._announce(lease.header)

    async def close(self, lease: Lease, failure: TicketFailure | None) -> None:
        if failure is not None:
            header = lease.header.replace(
                app_name=ERRORS, uid=new_id(), status="new", last_update_time=time.time()
            )
            await self._store.create(header, [msgspec.json.encode(failure)], {})
        await self._store.delete(lease)
        await self._announce(lease.header)

    async def withdraw(self, ticket: Header, why: RetinueError | None = None) -> None:
        """Delete the ticket. A worker that serves it is first told to interrupt the run."""
        refusal = TicketFailure.of(why or RunCancelled("The request was withdrawn."), begun=False)
        deadline = time.monotonic() + self._service.wait
        while True:
            await self._store.flag_cancel(ticket)
            try:
                async with self._service.locks.lease(ticket, 0.5) as lease:
                    return await self.close(
                        lease, None if lease.header.status == BEGUN else refusal
                    )
            except SessionBusy:
                if time.monotonic() > deadline:
                    raise SessionBusy(
                        f"A worker was told to stop run {ticket.run_id!r}, and has not after "
                        f"{self._service.wait:g} s. Its code is probably blocking the event loop."
                    ) from None
            except SessionError:  # The ticket was served meanwhile.
                return

    async def failure(self, ticket_id: str) -> TicketFailure | None:
        header = await self._store.header(ERRORS, ticket_id)
        rows = await self._store.rows(header) if header else None
        try:
            return msgspec.json.decode(rows[0], type=TicketFailure) if rows else None
        except msgspec.DecodeError:  # Another version left it. The journal has the run's own error.
            return None

    async def failures(self, session: Header, run_id: str) -> list[TicketFailure]:
        """The failures still kept of the requests about one run, oldest first."""
        headers = await self._store.headers(ERRORS, user_id=session.uid)
        found = [await self.failure(header.id) for header in headers if header.run_id == run_id]
        return [failure for failure in found if failure is not None]

    def listen(
        self, ticket: Header, changed: Callable[[bytes], None]
    ) -> AbstractAsyncContextManager[None]:
        return self._store.listen(REQUESTS, ticket.id, changed)

    async def prune(self) -> None:
        """Erase old errors, and the tickets of clients that died before they had sent them."""
        for app_name, age in KEPT.items():
            await self._service.prune_sessions(older_than=age, app_name=app_name)

    async def _announce(self, ticket: Header) -> None:
        with suppress(RetinueError):  # A waiting client also polls.
            await self._store.announce(REQUESTS, ticket.id, b"{}")
