"""The protocol's operations, done through the service. A handler serves one request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext as Context
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length
from google.protobuf.json_format import MessageToDict

from retinue.agents.remote.progress import whole
from retinue.kernel import (
    Caller,
    InboxFull,
    RunExists,
    RunStarted,
    SessionBusy,
    SessionPaused,
    UsageError,
    digest,
)
from retinue.runner import RunResult
from retinue.server.a2a.listing import TaskPage
from retinue.server.a2a.parts import read_content, read_decisions
from retinue.server.a2a.tasks import (
    TaskView,
    last_updates,
    read_task,
    run_id_for,
    split_id,
    task_id_of,
    text_update,
)
from retinue.server.conversations import Speech
from retinue.server.errors import Forbidden, Overloaded, ShuttingDown, describe, status_of
from retinue.server.jobs import RunHandle
from retinue.server.reading import stored_run
from retinue.server.service import RunService
from retinue.server.users import UserView
from retinue.sessions import Feed, Header
from retinue.sessions.names import new_id

POLL = 0.25  # Seconds between looks at a task that awaits input, a signal or a time.


class TaskHandler(RequestHandler):
    """Acts for one user on the tasks of the root `agent`."""

    def __init__(self, service: RunService, agent: str, view: UserView) -> None:
        self._service = service
        self._agent = agent
        self._view = view
        self._refusal: Exception | None = None
        self._stream: AsyncGenerator[Event] | None = None
        self._held: list[Event | Exception | None] = []  # What `more_text` read and left.

    def raise_for_status(self) -> None:
        """JSON-RPC has no code for overload or for a lack of rights, so an HTTP status says so."""
        if refusal := self._refusal:
            self._refusal = None
            raise refusal

    async def aclose(self) -> None:
        """The SDK leaves a stream open when its client goes."""
        if self._stream:
            await self._stream.aclose()

    async def more_text(self) -> str | None:
        """The stream's next update, if it only appends text. Any other is left for the SDK."""
        assert self._stream is not None
        try:
            event = await anext(self._stream, None)
        except errors.A2AError as error:
            self._held.append(error)
            return None
        if (
            isinstance(event, types.TaskArtifactUpdateEvent)
            and event.append
            and not event.last_chunk
        ):
            return event.artifact.parts[0].text
        self._held.append(event)
        return None

    async def _for_sdk(self, stream: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
        self._stream = stream
        while event := self._held.pop() if self._held else await anext(stream, None):
            if isinstance(event, Exception):
                raise event
            yield event

    async def on_message_send(
        self, params: types.SendMessageRequest, context: Context
    ) -> types.Task:
        with self._translated():
            handle = await self._send(params, await self._context(params))
            if not params.configuration.return_immediately:
                await handle.result()
            run = await self._run(handle.session_id, handle.run_id)
            return apply_history_length(run.task(), params.configuration)

    def on_message_send_stream(
        self, params: types.SendMessageRequest, context: Context
    ) -> AsyncGenerator[Event]:
        return self._for_sdk(self._send_stream(params))

    def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: Context
    ) -> AsyncGenerator[Event]:
        return self._for_sdk(self._subscribe(params.id))

    async def on_get_task(self, params: types.GetTaskRequest, context: Context) -> types.Task:
        with self._translated():
            validate_history_length(params)
            return apply_history_length((await self._task(params.id)).task(), params)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: Context
    ) -> types.ListTasksResponse:
        with self._translated():
            return await TaskPage(self._service, self._agent, self._view, params).read()

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: Context) -> types.Task:
        with self._translated():
            run = await self._task(params.id)
            if not run.over:
                if run.status == "queued":
                    await self._service.withdraw(self._view, run.session_id, run.log.id)
                    run = await self._task(params.id)
                if not run.over:
                    await self._service.cancel(self._view, run.session_id)
                if (run := await self._task(params.id)).status == "cancelled":
                    return run.task()
            raise errors.TaskNotCancelableError("The task has ended already.")

    async def _no_push(self, params: Any, context: Context) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: Any, context: Context) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card. Use the public one.")

    async def _send_stream(self, params: types.SendMessageRequest) -> AsyncGenerator[Event]:
        with self._translated():
            session_id = await self._context(params)
            async with self._service.follow(self._view, session_id) as feed:
                handle = await self._send(params, session_id)
                run = await self._run(session_id, handle.run_id, feed.header)
                yield apply_history_length(run.working(), params.configuration)
                async with aclosing(self._updates(feed, run, handle.result())) as updates:
                    async for update in updates:
                        yield update

    async def _subscribe(self, task_id: str) -> AsyncGenerator[Event]:
        with self._translated():
            run = await self._task(task_id)
            async with self._service.follow(self._view, run.session_id) as feed:
                if run.over:
                    raise errors.UnsupportedOperationError("The task has ended. Get it instead.")
                yield run.task()
                async with aclosing(self._updates(feed, run, self._next_stop(run))) as updates:
                    async for update in updates:
                        yield update

    async def _next_stop(self, run: TaskView) -> None:
        """Wait until the run stops. One that has stopped must first go on, by whoever."""
        service, seen, now = self._service, None, run
        while (now.waits or now.status == "waiting") and now.log.resumes == run.log.resumes:
            if service.jobs.draining:
                return
            await asyncio.sleep(POLL)
            if seen != (header := await service.header(self._view, run.session_id)):
                seen, now = header, await self._task(run.task_id)
        await service.watch(self._view, run.session_id, run.log.id).result()

    async def _updates(self, feed: Feed, run: TaskView, until: Any) -> AsyncGenerator[Event]:
        speech = Speech()
        async with aclosing(feed.events(run_id=run.log.id, until=until)) as events:
            async for event in events:
                past = 0 < event.seq <= feed.last
                if isinstance(event, RunStarted) and not past:
                    yield _status_update(run.working())
                elif text := speech.hear(event, past=past):
                    yield text_update(run, text, append=len(speech.pieces) > 1, last=False)
        number = feed.log.find(run.log.id)
        if feed.header and number is not None and (last := stored_run(feed.log, number)).log.over:
            run = await TaskView(self._view, feed.header, last).with_files(self._service)
        else:  # Only the store can tell whether it is queued, live or crashed.
            run = await self._task(run.task_id)
        for update in last_updates(run, speech):
            yield update
        yield _status_update(run.task())

    async def _context(self, params: types.SendMessageRequest) -> str:
        """Check the request, and give the id of its session."""
        validate_proto_required_fields(params)
        validate_history_length(params.configuration)
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if message.role != types.Role.ROLE_USER:
            raise errors.InvalidParamsError("A message to an agent has the user's role.")
        if not message.task_id:
            is_pooled = self._service.roots.pooled(self._agent)
            return message.context_id or (self._agent if is_pooled else new_id())
        session_id = (await self._task(message.task_id)).session_id
        if message.context_id not in ("", session_id):
            raise errors.InvalidParamsError("The task is in another context. Leave out contextId.")
        return session_id

    async def _send(self, params: types.SendMessageRequest, session_id: str) -> RunHandle:
        if params.message.task_id:
            return await self._answer(params.message)
        return await self._start(params, session_id)

    async def _start(self, params: types.SendMessageRequest, session_id: str) -> RunHandle:
        """A repeated message gets the task that it began, unless that failed or was cancelled."""
        service, message = self._service, params.message
        text, media = read_content(message)
        metadata = whole(MessageToDict(params.metadata) | MessageToDict(message.metadata))
        caller = Caller(message_id=message.message_id, metadata=metadata)
        place = [self._view.id, self._agent, session_id]
        rest: list[object] = [[file.data for file in media]]
        header = await service.find(self._view, session_id)
        while True:
            run_id = await service.id_for(
                session_id, text, lambda said: run_id_for(message.message_id, *place, said, *rest)
            )
            run = (
                header
                and message.context_id
                and await read_task(service, self._view, header, run_id)
            )
            if not (run and run.over and run.status not in ("ok", "blocked")):
                break
            rest.append("again")
        start = partial(service.start, self._view, session_id, text, agent=self._agent)
        start = partial(start, media=media, run_id=run_id, caller=caller)
        try:
            with suppress(SessionBusy):
                if not header or header.due is None or header.status == "paused":
                    return await start()
            handle = await start(queue=True)
            return handle._replace(result=partial(self._unless_held_up, handle))
        except RunExists:
            return service.watch(self._view, session_id, run_id)
        except SessionPaused:
            raise await self._awaits_input(session_id) from None

    async def _unless_held_up(self, handle: RunHandle) -> RunResult:
        """The result of a queued message. It is taken back if the task ahead comes to await input.

        The caller may be the one to give that input, and would wait for ever.
        """
        service, result = self._service, asyncio.ensure_future(handle.result())
        try:
            while not (await asyncio.wait([result], timeout=POLL))[0]:
                header = await service.header(self._view, handle.session_id)
                if header.status == "paused" and header.run_id != handle.run_id:
                    await service.withdraw(self._view, handle.session_id, handle.run_id)
                    raise await self._awaits_input(handle.session_id)
            return result.result()
        finally:
            result.cancel()

    async def _awaits_input(self, session_id: str) -> errors.A2AError:
        waiting = task_id_of(
            session_id, (await self._service.header(self._view, session_id)).run_id
        )
        return errors.UnsupportedOperationError(
            f"The task {waiting} awaits input, so its context takes no new one. "
            "Answer with its taskId, or cancel it."
        )

    async def _answer(self, message: types.Message) -> RunHandle:
        run = await self._task(message.task_id)
        # Text names no pending id, so a "yes" that is sent twice would also decide the next one.
        # The runner stores this id with the decision, and takes it only once.
        sent_as = digest([run.task_id, message.message_id], 12)
        text = read_content(message)[0]
        # A guard may erase an answer, and its digest would let anyone test guesses at it.
        request_id = f"{sent_as}-{digest(len(text) if self._service.roots.guards_input else text)}"
        for resume in run.log.resumes:
            if resume.request_id == request_id:
                return self._service.watch(self._view, run.session_id, run.log.id)
            if resume.request_id.startswith(sent_as):
                raise errors.InvalidParamsError(
                    "This messageId came with another answer, so nothing was decided. "
                    "Give each message its own id."
                )
        if not run.waits:
            raise errors.UnsupportedOperationError(
                "The task has ended. Leave out taskId to begin another in its context."
                if run.over
                else "The task is at work, and takes a message only when it asks for one."
            )
        decisions = read_decisions(message, run.pending())
        return await self._service.resume(self._view, run.session_id, decisions, request_id)

    async def _task(self, task_id: str) -> TaskView:
        if not task_id:
            raise errors.InvalidParamsError("The task's id is missing.")
        return await self._run(*split_id(task_id))

    async def _run(self, session_id: str, run_id: str, header: Header | None = None) -> TaskView:
        service = self._service
        with suppress(UsageError):
            header = header or await service.find(self._view, session_id)
        if header:
            read = partial(read_task, service, self._view, header, run_id)
            run = await read() or await read()  # A queued message's run may begin during a read.
            if run and service.roots.is_run_of(self._agent, session_id, run.log.start):
                return run
        raise errors.TaskNotFoundError("You have no such task with this agent. Check its id.")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """The SDK would show a client the text of any other error, a store's included."""
        try:
            yield
        except errors.A2AError:
            raise
        except Exception as error:
            if isinstance(error, Forbidden | InboxFull | Overloaded | ShuttingDown):
                self._refusal = error
            status, message = status_of(error), describe(error).message
            if status == 409:
                raise errors.UnsupportedOperationError(message) from None
            kind = errors.InternalError if status >= 429 else errors.InvalidParamsError
            raise kind(message) from None


def _status_update(task: types.Task) -> Event:
    return types.TaskStatusUpdateEvent(
        task_id=task.id, context_id=task.context_id, status=task.status
    )
