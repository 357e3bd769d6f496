"""Background tasks: starting one, making its call, and telling its parent how that ended."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from retinue.kernel import (
    AgentNode,
    BaseAgent,
    BaseFilter,
    BaseTool,
    Caller,
    CallSite,
    InvocationContext,
    Limits,
    Message,
    ModelChoice,
    ReplayMismatch,
    RetinueError,
    Rule,
    RunCancelled,
    RunLog,
    RunSettings,
    RunStop,
    SessionError,
    StoreError,
    ToolCall,
    ToolError,
    ToolResult,
    hooks_of,
    mask,
    out_of_reach,
)
from retinue.runner.budget import TaskBudget
from retinue.sessions import Header, SessionService, items, tasks
from retinue.sessions.items import MessageItem, StopItem
from retinue.sessions.names import MAX_ID, new_header
from retinue.sessions.tasks import TaskTicket
from retinue.sessions.writer import SessionWriter
from retinue.tools.chosen import ChosenTools
from retinue.tools.toolset import OpenToolsets

MAX_OPEN_TASKS = 20
# The user may read a task's session, so its message and its reply say nothing of the call.
MESSAGE = "A background task."
FINISHED = "The task has finished."
FAILED = "The task has failed."


class CallPlace(NamedTuple):
    """The agent that called a task's tool, with the rules and the model that it had there."""

    agent: BaseAgent
    rules: list[Rule]
    model: ModelChoice | None


def with_tasks(
    settings: RunSettings,
    service: SessionService,
    writer: SessionWriter,
    on_start: Callable[[Header], None] | None,
) -> RunSettings:
    """The settings for a run that is a task, or may start some. `on_start` hears of each."""
    run, header = writer.journal.run, writer.lease.header
    assert run is not None
    if ticket := tasks.ticket_of(run.start):
        settings = _for_task(settings, ticket)
        header = header.replace(id=tasks.parent_of(header.id) or "", uid=ticket.parent_uid)
    limits = Limits(**settings.limits.changes() | run.limits)
    budget = TaskBudget(service, header, run, limits)
    if not ticket:
        starter = TaskStarter(settings, service, writer, budget, on_start)
        settings = structs.replace(settings, start_task=starter.start)
    if run.start.task_id:  # A task's failure gets an answer, even if it used the budget up.
        return settings
    return structs.replace(settings, innermost=hooks_of([budget]).around(settings.innermost))


class TaskStarter:
    """Starts the tasks of one run."""

    def __init__(
        self,
        settings: RunSettings,
        service: SessionService,
        writer: SessionWriter,
        budget: TaskBudget,
        on_start: Callable[[Header], None] | None,
    ) -> None:
        self._settings = settings
        self._service = service
        self._writer = writer
        self._budget = budget
        self._on_start = on_start
        self._lock = asyncio.Lock()  # Branches must not pass the cap together.

    async def start(self, ctx: InvocationContext, site: CallSite) -> str:
        if not _is_within_reach(self._settings, ctx.agent, site):
            ctx.abort(out_of_reach(site.tool.name))
        try:
            async with self._lock:
                await self._budget.check(ctx, "model_calls", "tool_calls", "tokens", "cost")
                task = await self._find_or_send(ctx, site)
        except StoreError as error:
            ctx.abort(error)
        self._budget.has_tasks = True
        if self._on_start:
            self._on_start(task)
        return task.id

    async def _find_or_send(self, ctx: InvocationContext, site: CallSite) -> Header:
        store, parent, run_id = self._service.store, self._writer.lease.header, ctx.idempotency_key
        earlier = await tasks.tasks_of(store, parent)
        for task in earlier:
            if await tasks.run_id_of(store, task) == run_id:
                return task
        if sum(map(tasks.is_open, earlier)) >= MAX_OPEN_TASKS:
            raise ToolError(
                f"{MAX_OPEN_TASKS} background tasks are open, which is the most there may be, so "
                "this one was not started. Wait for the result of one."
            )
        id = tasks.task_id(parent.id, len(self._writer.journal.run_ids), ctx.key)
        if len(id) > MAX_ID:
            raise ToolError("This session's id is too long to name a task, so none was started.")
        ticket = TaskTicket(
            parent_uid=parent.uid,
            tool=site.tool.name,
            arguments=site.call.arguments,
            route=site.route,
            depth=site.depth,
            limits=site.limits.changes(),
        )
        data = {tasks.TICKET: msgspec.to_builtins(ticket), tasks.BUDGET: self._budget.id}
        await store.create(
            new_header(parent.app_name, parent.user_id, id, may_be_task=True), [], {}
        )
        task = await self._service.require(parent.app_name, parent.user_id, id)
        content = MessageItem(ctx.run_log.start.agent, MESSAGE, site.state, data=data)
        if ctx.run_log.start.caller:  # The rest of it is about the parent's conversation.
            content = content.replace(caller=Caller(metadata=ctx.caller.metadata))
        await items.send(store, task, content, run_id)
        return await items.current(store, task)


class TaskAgent(BaseAgent):
    """Makes a task's one call, under the name and the tool hooks of the agent that asked for it."""

    stands_in = True

    def __init__(self, ticket: TaskTicket, caller: BaseAgent | None) -> None:
        super().__init__(caller.name if caller else "background task")
        self.ticket = ticket
        self.caller = caller
        if caller:
            self.identity, self.hooks = caller.identity, caller.hooks

    async def run(self, ctx: InvocationContext) -> str:
        if self.caller is None:
            raise out_of_reach(self.ticket.tool)
        call = ToolCall(self.ticket.tool, self.ticket.arguments, f"call_{ctx.run_id[:24]}")
        with ExitStack() as stack:
            tools = _listed(self.caller)
            if call.name not in tools and (chosen := _chosen(self.caller)):
                current, _ = await OpenToolsets(chosen, stack).current(ctx)
                tools = {tool.name: tool for tool in current}
            ctx.say(Message("assistant", agent=self.name, tool_calls=(call,)))
            result = await ctx.call_tool(tools.values(), call)
        return FAILED if result.is_error else FINISHED


def _for_task(settings: RunSettings, ticket: TaskTicket) -> RunSettings:
    caller = _retrace(settings, ticket.route)
    agent = TaskAgent(ticket, caller.agent if caller else None)
    return structs.replace(
        settings,
        root=AgentNode(agent=agent, depth=ticket.depth - 1),
        rules=caller.rules if caller else [],
        model=caller.model if caller else None,
        limits=Limits(**ticket.limits),  # type: ignore[arg-type]
        is_task=True,
    )


def _retrace(settings: RunSettings, route: Iterable[tuple[str, str]]) -> CallPlace | None:
    """Follow `route` through the system as it is declared. None if that has no such way."""
    agents: Mapping[str, BaseAgent] = settings.agents
    agent, rules, model = None, settings.rules, settings.model
    tool: BaseTool | None = None
    for kind, name in route:
        if kind == "tool":
            tool = _listed(agent).get(name) if agent else None
            rules = rules + _rules(tool.filters if tool else ())
            continue
        agent, tool = (tool and tool.made_agent(name)) or agents.get(name), None
        if agent is None:
            return None
        rules = rules + _rules(agent.filters)
        model = model if agent.model is None else agent.model
    return CallPlace(agent, rules, model) if agent else None


def _is_within_reach(settings: RunSettings, agent: BaseAgent, site: CallSite) -> bool:
    """Whether the task would find this tool, under these very rules."""
    caller = _retrace(settings, site.route)
    if caller is None or caller.agent.identity is not agent.identity:
        return False
    has_tool = site.tool.name in _listed(caller.agent) or bool(_chosen(caller.agent))
    found, actual = ([(type(r), vars(r)) for r in rules] for rules in (caller.rules, site.rules))
    return has_tool and found == actual and caller.agent.hooks.tool == agent.hooks.tool


def _listed(agent: BaseAgent) -> dict[str, BaseTool]:
    return {tool.name: tool for tool in agent.tools or () if isinstance(tool, BaseTool)}


def _chosen(agent: BaseAgent) -> list[ChosenTools]:
    return [each for each in getattr(agent, "toolsets", ()) if isinstance(each, ChosenTools)]


def _rules(filters: Iterable[BaseFilter]) -> list[Rule]:
    return [found for found in filters if isinstance(found, Rule)]


def may_start_tasks(agents: Iterable[BaseAgent]) -> bool:
    return any(
        _chosen(agent) or any(tool.background for tool in _listed(agent).values())
        for agent in agents
    )


async def pass_on_end(writer: SessionWriter, error: BaseException | None) -> None:
    """Tell the parent of a task that `error` ends, or else the tasks of a run that it cancels.

    This comes before the run's end is stored, so a crash between the two loses nothing.
    """
    run = writer.journal.run
    assert run is not None
    is_cancelled = isinstance(error, RunCancelled) and error.code == RunCancelled.code
    if ticket := tasks.ticket_of(run.start):
        may_go_on = isinstance(error, RunCancelled | StoreError | ReplayMismatch) or run.pending()
        if error is None or is_cancelled or (isinstance(error, RetinueError) and not may_go_on):
            with suppress(SessionError):  # The parent was deleted meanwhile.
                await _report(writer, run, ticket, error)
    elif is_cancelled:
        await tasks.stop_tasks(writer.store, writer.lease.header)


async def _report(
    writer: SessionWriter, run: RunLog, ticket: TaskTicket, error: BaseException | None
) -> None:
    store, task = writer.store, writer.lease.header
    parent = await store.header(task.app_name, tasks.parent_of(task.id) or "")
    if parent is None or parent.uid != ticket.parent_uid:
        return
    if await store.item(task, StopItem.prefix + tasks.BY_PARENT):
        return
    # A task that failed reports again if someone resumes it.
    failures = sum(type(r) is RunStop and r.status == "failed" for r in run.records)
    id = f"task-{run.id}" + (f"-{failures}" if failures else "")
    if await store.item(parent, MessageItem.prefix + id):
        return
    key = next(iter(run.invoked), "")
    result: Any = run.steps()[key].result if key in run.done else None
    if isinstance(result, ToolResult):
        outcome = f"{'failed' if result.is_error else 'finished'}: {result.text}"
    elif isinstance(error, RunCancelled):
        outcome = "was cancelled." + " It may have taken effect." * bool(run.effects.attempts)
    else:
        outcome = f"failed: {mask(str(error))}"
    content = MessageItem(
        agent=run.start.agent,
        text=f"[Background task {task.id}] {ticket.tool} {outcome}",
        media=run.media(key),
        data={tasks.BUDGET: tasks.budget_of(run.start)},
        task_id=task.id,
    )
    await items.send(store, parent, content, id)
