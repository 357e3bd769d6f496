"""One request: begin or resume a run, and stream it until it stops."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator, Set
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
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
from retinue.server.agui.encoder import AgUiEncoder, UiEvent
from retinue.server.agui.history import ClientHistory, is_admitted
from retinue.server.agui.inputs import (
    caller_of,
    content,
    conversation,
    own_state,
    parse_request,
    tool_results,
)
from retinue.server.agui.interrupts import as_decisions, as_interrupt
from retinue.server.agui.state import StateDeltas
from retinue.server.conversations import caller_calls
from retinue.server.errors import BadRequest, describe, status_of
from retinue.server.guard import path_param, read_body, view_of
from retinue.server.jobs import RunHandle
from retinue.server.service import RunService
from retinue.server.sse import EventStream, frame
from retinue.server.users import UserView
from retinue.sessions.feed import Feed

MAY_FOLLOW_WRITES = ("agent_start", "agent_end", "tool_executed", "model_start", "progress")

_encode = EventEncoder().encode


async def respond(service: RunService, request: Request) -> Response:
    name = path_param(request, "agent") if request.path_params else None
    if name is None and service.roots.default is None:
        raise BadRequest("This server has several agents, so post to /agui/NAME.")
    agent = service.roots.name_of(name, view_of(request))
    asked, messages = parse_request(await read_body(request))
    return EventStream(_frames(service, view_of(request), agent, asked, messages))


async def _frames(
    service: RunService, view: UserView, agent: str, asked: ui.RunAgentInput, sent: msgspec.Raw
) -> AsyncGenerator[bytes]:
    """A refusal that concerns the thread's runs is an event. Any other is an HTTP error."""
    started = _frame(ui.RunStartedEvent(thread_id=asked.thread_id, run_id=asked.run_id))
    async with service.follow(view, asked.thread_id) as feed:
        journal = await feed.log.journal()
        exchange = Exchange(service, view, agent, asked, journal, ClientHistory(sent, journal))
        try:
            handle = await exchange.begin(feed.header.user_id if feed.header else view.id)
        except RetinueError as error:
            if not (asked.resume and status_of(error) == 400) and status_of(error) != 409:
                raise
            yield started + _frame(_error(error))
            return
        yield started
        try:
            async with aclosing(exchange.batches(feed, handle)) as batches:
                async for batch in batches:
                    yield b"".join(map(_frame, batch))
        except Exception as error:
            yield _frame(_error(error))


@dataclass
class Exchange:
    """One AG-UI request, and the run that answers it. `journal` is the thread's."""

    service: RunService
    view: UserView
    agent: str
    asked: ui.RunAgentInput
    journal: Journal
    history: ClientHistory
    answered: Set[str] = frozenset()  # If any, the client has seen the run up to their pause.
    repeats: bool = False  # Whether the resume had been made already.

    async def batches(self, feed: Feed, handle: RunHandle) -> AsyncGenerator[list[UiEvent]]:
        """The encoder gets the whole run, and the client what follows the pause that it answers."""
        answered = self.answered if self.repeats else set()
        new, asked = not self.answered, False
        encoder = AgUiEncoder(handle.run_id, self.history)
        state = StateDeltas(feed, self.journal, self.view, handle.run_id, self.asked.state)
        async with aclosing(feed.events(run_id=handle.run_id, until=handle.result())) as events:
            async for event in events:
                asked = asked or (isinstance(event, Waiting) and event.pending.id in answered)
                new = new or (isinstance(event, RunStarted) and (asked or event.seq > feed.last))
                batch = list(encoder.encode(event))
                if new and event.kind in MAY_FOLLOW_WRITES:
                    batch += state.news()
                if new and batch:
                    yield batch
        result = await handle.result()
        yield [*self._end(encoder, result, self._calls_awaited(feed, result))]

    async def begin(self, owner: str) -> RunHandle:
        service, view, asked, run = self.service, self.view, self.asked, self.journal.run
        thread, entries, recent = asked.thread_id, asked.resume or (), self.history.recent
        if any(entry.status == "resolved" for entry in entries):
            self.history.correct_last()
        last = recent[-1] if recent else None
        text = content(last)[0] if isinstance(last, ui.UserMessage) else None
        if entries and run is None:
            raise SessionError(f"Thread {thread!r} has no run to resume. Check its id.")
        calls = caller_calls(run) if run else {}
        given = tool_results(recent, calls) if entries or text is None else {}
        if run and (entries or given):
            decisions = as_decisions(
                entries, run, lambda p: p.id not in calls and view.decides(p, owner)
            )
            if text is None or is_admitted(text, [run.message]):
                decisions |= {p.id: given[p.id] for p in run.pending() if p.id in given}
                self.answered = {*given, *(entry.interrupt_id for entry in entries)}
                self.repeats = not decisions
                if decisions:
                    return await service.resume(view, thread, decisions)
                return service.watch(view, thread, run.id)
            # The person has typed on instead of answering.
            if any(e.status == "resolved" for e in entries if e.interrupt_id in decisions):
                raise SessionPaused("A run takes answers or a new message. Send the answers first.")
            if decisions:
                await service.cancel(view, thread)
        if last is None or text is None:
            raise BadRequest("There is nothing to answer. End the messages with the user's.")
        about = [view.id, thread, asked.run_id, last.id]
        run_id = await service.id_for(thread, text, lambda said: digest([*about, said], 12))
        if run_id not in self.journal.run_ids:
            if run and run.pending() and all(item.id in calls for item in run.pending()):
                await service.cancel(view, thread)  # No interrupt was shown to answer.
            with suppress(RunExists):
                return await self._start(run_id)
        return service.watch(view, thread, run_id)

    async def _start(self, run_id: str) -> RunHandle:
        service, view, asked, journal = self.service, self.view, self.asked, self.journal
        shown = conversation(self.history.recent)
        keep, history = self.history.align(view, shown)
        caller = caller_of(asked, self.history.rules).replace(keep=keep, history=history)
        caller = caller.replace(message_id=self.history.recent[-1].id, shown=self.history.digest)
        # In JSON form, so that a Decimal or date that the client echoes as text keeps its type.
        state, messages = journal.outcome()
        stored, sent = own_state(view.state(visible(state.values))), own_state(asked.state)
        changes = {k: v for k, v in sent.items() if k not in stored or stored[k] != v}
        # A client has had every key only if it saw the last run to its end.
        if asked.state is not None and journal.run and journal.run.status == "ok":
            latest = view.messages(messages[len(journal.messages) - 1 :])[-1:]
            if any(m.text == n.text for m in latest for n in shown[:-1]):
                caller = caller.replace(cleared=tuple(key for key in stored if key not in sent))
        start = partial(service.start, view, self.asked.thread_id, shown[-1].text, agent=self.agent)
        return await start(state=changes, media=shown[-1].media, run_id=run_id, caller=caller)

    def _calls_awaited(self, feed: Feed, result: RunResult) -> dict[str, ToolCall]:
        """The calls of the client's own tools at which the run has paused, by pending id."""
        is_own = feed.header and feed.header.user_id == self.view.id
        number = feed.log.find(result.run_id) if result.status == "paused" and is_own else None
        calls = {} if number is None else caller_calls(feed.log.run(number))
        return {item.id: calls[item.id] for item in result.pending if item.id in calls}

    def _end(
        self, encoder: AgUiEncoder, result: RunResult, calls: dict[str, ToolCall]
    ) -> Iterator[UiEvent]:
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
        snapshot = self.repeats or result.status == "paused"
        last = self.history.recent[-1] if self.history.recent else None
        admitted = (m.text for m in result.messages if m.role == "user")
        if isinstance(last, ui.UserMessage) and not is_admitted(content(last)[0], admitted):
            last.content, snapshot = result.messages[start].text, True  # A guard changed it.
        yield from encoder.finish(result.messages[start:], snapshot=snapshot)
        yield ui.StateSnapshotEvent(snapshot=own_state(result.state))
        end = ui.RunFinishedEvent(
            thread_id=self.asked.thread_id, run_id=self.asked.run_id, metadata=metadata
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


def _frame(event: UiEvent) -> bytes:
    return frame(event) if isinstance(event, dict) else _encode(event).encode()
