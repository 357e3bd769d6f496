"""Talking to one A2A server, through the official SDK.

No error here is chained to one of the HTTP client's, since those hold the request's headers.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

import httpx
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.client.interceptors import AfterArgs, BeforeArgs, ClientCallInterceptor
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    StreamResponse,
    Task,
    TaskState,
    TaskStatus,
)
from a2a.utils.errors import UnsupportedOperationError

from retinue._util.backoff import backoff
from retinue.agents.remote import wire
from retinue.agents.remote.address import CARD_PATH, MessageNotSent, RemoteAddress, RemoteError
from retinue.agents.remote.conversation import SendResult
from retinue.agents.remote.progress import FAILURES, Emit, RemoteTask
from retinue.kernel import RetinueError

IsOurs = Callable[[str], bool]

BINDINGS = ["JSONRPC", "HTTP+JSON"]
CANCEL_SECONDS = 2.0  # A stopping run waits this long for its task's id, and again to cancel it.
DRAIN_SECONDS = 0.25
FIRST_POLL = 0.05
SLOWEST_POLL = 2.0
FAILED_POLLS = 5


class A2aPeer:
    """One A2A server. Only its card is kept, so a peer may serve any loop or thread."""

    def __init__(
        self, address: RemoteAddress, timeout: float | None, connect_timeout: float
    ) -> None:
        self._address = address
        self._timeout = timeout
        self._connect_timeout = connect_timeout
        self._card: AgentCard | None = None
        wire.certificates()

    async def describe(self) -> str:
        self._card = None
        return (await self.find_card()).description

    async def find_card(self) -> AgentCard:
        if (card := self._card) is not None:
            return card
        try:
            async with self._http() as http, asyncio.timeout(self._connect_timeout):
                card = await A2ACardResolver(http, self._address.url).get_agent_card()
                _confine(card, wire.origin(self._address.url))
                _client(card, http)  # The SDK refuses versions of the protocol that it lacks.
            self._card = card
            return card
        except Exception as error:
            detail = wire.reason(error)
        raise RemoteError(self._address.explain(f"gave no usable card at {CARD_PATH}", detail))

    async def send(
        self, text: str, message_id: str, last: SendResult, emit: Emit, is_ours: IsOurs
    ) -> SendResult:
        """Send `text` and wait until the task has completed or asks. If not, cancel the task.

        `is_ours` tells, by its id, a message of the run under way.
        """
        try:
            card = await self.find_card()
        except RemoteError as error:
            raise MessageNotSent(error.message) from None
        message = Message(
            role=Role.ROLE_USER,
            message_id=message_id,
            context_id=last.context,
            task_id=last.task,
            parts=[Part(text=text)],
        )
        progress = RemoteTask(last, emit)
        try:
            exchange = await self._supervise(card, message, progress, is_ours)
        except asyncio.CancelledError:
            if not progress.over:
                await self.cancel(progress.task)
            raise
        if progress.state in FAILURES:
            raise self._error(FAILURES[progress.state], progress.said)
        if progress.settled:
            return progress.conclude()
        # A task that has shown no sign of getting its answer is left waiting for another try.
        if progress.state or exchange.cancelled():
            await self.cancel(progress.task)
        self._card = None  # The remote may come back changed.
        if exchange.cancelled():
            raise self._error(f"gave no answer within its timeout of {self._timeout:g} s")
        raise exchange.result() or self._error("gave no answer")

    async def cancel(self, task: str) -> None:
        """Ask for `task` to be cancelled. A remote is free to refuse, or to be gone."""
        if task:
            with suppress(Exception):
                async with asyncio.timeout(CANCEL_SECONDS):
                    card = await self.find_card()
                    async with self._http() as http:
                        await _client(card, http).cancel_task(CancelTaskRequest(id=task))

    async def _supervise(
        self, card: AgentCard, message: Message, progress: RemoteTask, is_ours: IsOurs
    ) -> asyncio.Task[RetinueError | None]:
        """Run the exchange until it ends or its time is up, and return its finished task."""
        async with self._http() as http, asyncio.TaskGroup() as group:
            client = _client(card, http)
            exchange = group.create_task(self._exchange(client, message, progress, is_ours))
            exchange.add_done_callback(lambda _: progress.named.set())
            try:
                await asyncio.wait([exchange], timeout=self._timeout)
            except asyncio.CancelledError:
                # Only the remote's first event tells which task there is to cancel.
                with suppress(TimeoutError):
                    async with asyncio.timeout(CANCEL_SECONDS):
                        await progress.named.wait()
                raise
            exchange.cancel()
        return exchange

    async def _exchange(
        self, client: Client, message: Message, progress: RemoteTask, is_ours: IsOurs
    ) -> RetinueError | None:
        """Follow the task until it settles, or return why that cannot be done."""
        # A person may take days to answer, and meanwhile the task may have stopped waiting.
        if message.task_id and (error := await self._look(client, progress)):
            fact = "could not show the task that awaits this answer"
            return MessageNotSent(self._address.explain(fact, wire.reason(error)))
        if not progress.state:
            error = await _deliver(client, message, progress)
            if _refused(error, progress) and await self._clear(client, message, is_ours):
                error = await _deliver(client, message, progress)
            if error and (wire.never_arrived(error) or _refused(error, progress)):
                return MessageNotSent(self._address.explain("took no message", wire.reason(error)))
            if isinstance(error, wire.UnreadableResponse) or not progress.task:
                return self._error("gave no answer", wire.reason(error) if error else "")
            if error and not progress.state:
                await self._look(client, progress)
                if not progress.state:
                    return self._error("gave no answer", wire.reason(error))
        return await self._poll(client, progress)

    async def _clear(self, client: Client, message: Message, is_ours: IsOurs) -> bool:
        """Cancel the tasks that earlier runs left waiting in the context. Were there any?

        The remote may have been down when such a run was cancelled, or not known to its process.
        """
        cleared = False
        waiting = ListTasksRequest(
            context_id=message.context_id, status=TaskState.TASK_STATE_INPUT_REQUIRED
        )
        with suppress(Exception):
            async with asyncio.timeout(self._connect_timeout):
                for task in (await client.list_tasks(waiting)).tasks if message.context_id else ():
                    ours = [is_ours(told.message_id) for told in task.history]
                    if task.context_id == message.context_id and ours and not any(ours):
                        await client.cancel_task(CancelTaskRequest(id=task.id))
                        cleared = True
        return cleared

    async def _poll(self, client: Client, progress: RemoteTask) -> RetinueError | None:
        """Unlike a new subscription, polling works on every server, and on a finished task."""
        pauses, failures = backoff(FIRST_POLL, SLOWEST_POLL), 0
        while not progress.settled:
            await asyncio.sleep(next(pauses))
            error = await self._look(client, progress)
            failures = failures + 1 if error else 0
            if error and (failures == FAILED_POLLS or isinstance(error, wire.UnreadableResponse)):
                return self._error("was lost before its task had ended", wire.reason(error))
        return None

    async def _look(self, client: Client, progress: RemoteTask) -> Exception | None:
        try:
            async with asyncio.timeout(self._connect_timeout):
                task = await client.get_task(GetTaskRequest(id=progress.task, history_length=0))
            progress.take_task(task)
        except Exception as error:
            return error
        return None

    def _http(self) -> httpx.AsyncClient:
        return wire.new_client(self._address, self._connect_timeout)

    def _error(self, fact: str, detail: str = "") -> RemoteError:
        return RemoteError(self._address.explain(fact, detail))


async def _deliver(client: Client, message: Message, progress: RemoteTask) -> Exception | None:
    """Send `message` and read the response to its end. Return the error that cut it short."""
    try:
        async with asyncio.timeout(None) as clock:
            # Leaving the loop early would abandon the SDK's nested generators to the collector.
            async for event in client.send_message(SendMessageRequest(message=message)):
                if not progress.over:
                    progress.take(event)
                    closing = asyncio.get_running_loop().time() + DRAIN_SECONDS
                    clock.reschedule(closing if progress.settled else None)
    except Exception as error:
        return error
    return None


def _refused(error: Exception | None, progress: RemoteTask) -> bool:
    return isinstance(error, UnsupportedOperationError) and not progress.task


def _client(card: AgentCard, http: httpx.AsyncClient) -> Client:
    # A remote that cannot stream is polled, since a blocking call names no task to cancel.
    config = ClientConfig(
        httpx_client=http,
        polling=not card.capabilities.streaming,
        supported_protocol_bindings=BINDINGS,
    )
    return ClientFactory(config).create(card, [_MessageAsTask()])


class _MessageAsTask(ClientCallInterceptor):
    """Shows a direct reply as a completed task. At a message, the SDK walks out of its stream
    unclosed, and the clean-up would outlive the run."""

    async def before(self, args: BeforeArgs) -> None:
        return

    async def after(self, args: AfterArgs) -> None:
        if isinstance(args.result, StreamResponse) and args.result.HasField("message"):
            reply = args.result.message
            status = TaskStatus(state=TaskState.TASK_STATE_COMPLETED, message=reply)
            args.result = StreamResponse(task=Task(context_id=reply.context_id, status=status))


def _confine(card: AgentCard, origin: str) -> None:
    """Leave `card` only interfaces at `origin`.

    Behind a proxy or in a container, a server often names an address that is right for itself
    alone. So a card that names none at `origin` is believed about its paths and no more.
    """
    usable = [i for i in card.supported_interfaces if i.protocol_binding in BINDINGS and i.url]
    if not usable:
        raise ValueError(f"it offers no {' or '.join(BINDINGS)} interface")
    kept = [interface for interface in usable if wire.origin(interface.url) == origin] or usable
    for interface in kept:
        interface.url = f"{origin}/{httpx.URL(interface.url).raw_path.decode().lstrip('/')}"
    del card.supported_interfaces[:]
    card.supported_interfaces.extend(kept)
