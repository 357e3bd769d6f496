"""One request: begin or resume a run, and stream it until it stops."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

import msgspec
from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from retinue.kernel import (
    Journal,
    RetinueError,
    RunExists,
    RunStarted,
    SessionError,
    SessionPaused,
    ToolCall,
    Waiting,
    digest,
    to_jsonable,
    visible,
)
from retinue.runner import RunResult
from retinue.server.agui.encoder import AgUiEncoder
from retinue.server.agui.inputs import caller_of, content, conversation, own_state, tool_results
from retinue.server.agui.interrupts import as_decisions, as_interrupt
from retinue.server.agui.state import StateDeltas
from retinue.server.conversations import align, caller_calls, is_admitted
from retinue.server.errors import BadRequest, NotFound, describe, status_of
from retinue.server.guard import MAX_SDK_PARTS, check_parts, read_body, view_of
from retinue.server.jobs import RunHandle
from retinue.server.paths import path_param
from retinue.server.service import RunService
from retinue.server.sse import EventStream
from retinue.server.users import UserView
from retinue.sessions.feed import Feed

MAY_FOLLOW_WRITES = ("agent_start", "agent_end", "tool_executed", "model_start", "progress")

_encode = EventEncoder().encode


async def respond(service: RunService, request: Request) -> Response:
    name = path_param(request, "agent") if request.path_params else None
    if name is None and service.default is None:
        raise BadRequest("This server has several agents, so post to /agui/NAME.")
    agent = service.name_of(name, view_of(request))
    body = await read_body(request)
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        fields.pop("state", None)  # Pydantic does not validate the state, and a client echoes it.
        check_parts(b",".join(fields.values()), MAX_SDK_PARTS)
        asked = ui.RunAgentInput.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise BadRequest(f"This is no RunAgentInput. At {place}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"This is no RunAgentInput, which is a JSON object: {error}.") from None
    return EventStream(Exchange(service, view_of(request), agent, asked).frames())


class Exchange:
    """One AG-UI request, and the stream that answers it."""

    def __init__(
        self, service: RunService, view: UserView, agent: str, asked: ui.RunAgentInput
    ) -> None:
        self._service = service
        self._view = view
        self._agent = agent
        self._asked = asked
        self._thread = asked.thread_id
        self._answered: set[str] = set()  # If any, the client has seen the run up to their pause.
        self._repeats = False  # Whether the resume had been made already.

    async def frames(self) -> AsyncGenerator[bytes]:
        """A refusal that concerns the thread's runs is an event. Any other is an HTTP error."""
        started = _frame(ui.RunStartedEvent(thread_id=self._thread, run_id=self._asked.run_id))
        async with self._service.follow(self._view, self._thread) as feed:
            try:
                handle = await self._begin()
            except RetinueError as error:
                if not (self._asked.resume and status_of(error) == 400) and status_of(error) != 409:
                    raise
                yield started + _frame(_error(error))
                return
            yield started
            encoder = AgUiEncoder(handle.run_id, self._asked.messages)
            try:
                async with aclosing(self._batches(feed, handle, encoder)) as batches:
                    async for batch in batches:
                        yield b"".join(map(_frame, batch))
                result = await handle.result()
                ending = self._end(encoder, result, await self._calls_awaited(result))
                yield b"".join(map(_frame, ending))
            except Exception as error:
                yield _frame(_error(error))

    async def _batches(
        self, feed: Feed, handle: RunHandle, encoder: AgUiEncoder
    ) -> AsyncGenerator[list[ui.BaseEvent]]:
        """`encoder` gets the whole run, and the client what follows the pause that it answers."""
        answered = self._answered if self._repeats else set()
        new, asked = not self._answered, False
        header = await self._service.header(self._view, self._thread)
        state = StateDeltas(
            self._service.sessions, self._view, header, handle.run_id, self._asked.state
        )
        async with aclosing(feed.events(run_id=handle.run_id, until=handle.result())) as events:
            async for event in events:
                asked = asked or (isinstance(event, Waiting) and event.pending.id in answered)
                new = new or (isinstance(event, RunStarted) and (asked or event.seq > feed.last))
                batch = list(encoder.encode(event))
                if new and event.kind in MAY_FOLLOW_WRITES:
                    batch += await state.news()
                if new and batch:
                    yield batch

    async def _begin(self) -> RunHandle:
        service, asked = self._service, self._asked
        owner, journal = await self._journal()
        last = asked.messages[-1] if asked.messages else None
        text = content(last)[0] if isinstance(last, ui.UserMessage) else None
        run = journal.run
        if asked.resume and run is None:
            raise SessionError(f"Thread {self._thread!r} has no run to resume. Check its id.")
        calls, results = caller_calls(run) if run else {}, tool_results(asked.messages)
        given = {id: results[call.id] for id, call in calls.items() if call.id in results}
        if run and (asked.resume or (given and text is None)):
            decides = partial(self._view.decides, owner=owner)
            decisions = as_decisions(
                asked.resume or (), run, lambda p: p.id not in calls and decides(p)
            )
            if text is None or is_admitted(text, [run.message]):
                decisions |= {p.id: given[p.id] for p in run.pending() if p.id in given}
                self._answered = {*given, *(entry.interrupt_id for entry in asked.resume or ())}
                self._repeats = not decisions
                if decisions:
                    return await service.resume(self._view, self._thread, decisions)
                return service.watch(self._view, self._thread, run.start.run_id)
            # The person has typed on instead of answering.
            entries = asked.resume or ()
            if any(e.status == "resolved" for e in entries if e.interrupt_id in decisions):
                raise SessionPaused("A run takes answers or a new message. Send the answers first.")
            if decisions:
                await service.cancel(self._view, self._thread)
        if last is None or text is None:
            raise BadRequest("There is nothing to answer. End the messages with the user's.")
        run_id = digest([self._view.id, self._thread, asked.run_id, last.id, text], 12)
        is_at_tools = run and run.pending() and all(item.id in calls for item in run.pending())
        if is_at_tools and run_id not in journal.run_ids:
            await service.cancel(self._view, self._thread)  # No interrupt was shown to answer.
        return await self._start(journal, run_id)

    async def _start(self, journal: Journal, run_id: str) -> RunHandle:
        service, view, asked = self._service, self._view, self._asked
        shown, caller = conversation(asked.messages), caller_of(asked)
        keep, history = align(view, journal, shown, caller.message_id)
        # In JSON form, so that a Decimal or date that the client echoes as text keeps its type.
        state, messages = journal.outcome()
        stored = own_state(view.state(visible(state.values)))
        sent = own_state(asked.state)
        changes = {k: v for k, v in sent.items() if k not in stored or stored[k] != v}
        caller = caller.replace(keep=keep, history=history)
        # A client has had every key only if it saw the last run to its end.
        latest = view.messages(messages)[-1:] if journal.run and journal.run.status == "ok" else []
        if asked.state is not None and any(m.text == n.text for m in latest for n in shown[:-1]):
            caller = caller.replace(cleared=tuple(key for key in stored if key not in sent))
        start = partial(service.start, view, self._thread, shown[-1].text, agent=self._agent)
        try:
            return await start(state=changes, media=shown[-1].media, run_id=run_id, caller=caller)
        except RunExists:
            return service.watch(view, self._thread, run_id)

    async def _calls_awaited(self, result: RunResult) -> dict[str, ToolCall]:
        """The calls of the client's own tools at which the run has paused, by pending id."""
        header = await self._service.header(self._view, self._thread)
        if result.status != "paused" or header.user_id != self._view.id:
            return {}
        _, (run,) = await self._service.runs(header, result.run_id)
        calls = caller_calls(run.log)
        return {item.id: calls[item.id] for item in result.pending if item.id in calls}

    async def _journal(self) -> tuple[str, Journal]:
        """The thread's owner, and its whole journal."""
        try:
            header = await self._service.header(self._view, self._thread)
        except NotFound:
            return self._view.id, Journal()
        return header.user_id, await (await self._service.sessions.read(header)).journal()

    def _end(
        self, encoder: AgUiEncoder, result: RunResult, calls: dict[str, ToolCall]
    ) -> Iterator[ui.BaseEvent]:
        yield from encoder.close()
        for item in result.pending:
            if item.id in calls:  # The view may have hidden the call, but the client must run it.
                yield from encoder.call(item.id, item.agent, calls[item.id])
        facts = {"warnings": result.warnings, "error_code": result.error_code}
        if result.status in ("blocked", "waiting"):
            facts["status"] = result.status
        facts["waits"] = to_jsonable(result.waits)
        if result.status == "cancelled":  # The outcome has no place for effects in doubt.
            facts["pending"] = to_jsonable(result.pending)
        metadata = {name: fact for name, fact in facts.items() if fact} or None
        if result.status not in ("ok", "blocked", "waiting", "paused", "cancelled"):
            message = result.error or "The run was cut short. Send the request again to follow it."
            yield ui.RunErrorEvent(message=message, code=result.status, metadata=metadata)
            return
        start = max(n for n, m in enumerate(result.messages) if m.role == "user" and not m.agent)
        snapshot = self._repeats or result.status == "paused"
        last = self._asked.messages[-1] if self._asked.messages else None
        admitted = (m.text for m in result.messages if m.role == "user")
        if isinstance(last, ui.UserMessage) and not is_admitted(content(last)[0], admitted):
            last.content, snapshot = result.messages[start].text, True  # A guard changed it.
        yield from encoder.finish(result.messages[start:], snapshot=snapshot)
        yield ui.StateSnapshotEvent(snapshot=own_state(result.state))
        end = ui.RunFinishedEvent(
            thread_id=self._thread, run_id=self._asked.run_id, metadata=metadata
        )
        if result.status in ("ok", "blocked", "waiting"):
            end.outcome, end.result = ui.RunFinishedSuccessOutcome(), to_jsonable(result.output)
        elif result.status == "paused" and len(calls) == len(result.pending):
            ids = [call.id for call in calls.values()]
            end.outcome = ui.RunFinishedSuccessOutcome(pending_tool_call_ids=ids)
        elif result.status == "paused":
            waiting = [
                as_interrupt(p, encoder.call_of(p)) for p in result.pending if p.id not in calls
            ]
            end.outcome = ui.RunFinishedInterruptOutcome(interrupts=waiting)
        else:
            end.outcome = ui.RunFinishedCancelledOutcome()
        yield end


def _error(error: Exception) -> ui.RunErrorEvent:
    problem = describe(error)
    return ui.RunErrorEvent(message=problem.message, code=problem.type)


def _frame(event: ui.BaseEvent) -> bytes:
    return _encode(event).encode()
