"""One budget for a run and the background tasks that come of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import astuple

from retinue.kernel import (
    BaseFilter,
    InvocationContext,
    Limits,
    ModelRequest,
    ModelResponse,
    RunLog,
    SessionError,
    StoreError,
    ToolRequest,
    Value,
)
from retinue.sessions import Header, SessionService, tasks


class Spent(Value, frozen=True):
    """What one run has used, under the names of the limits."""

    model_calls: int = 0
    tool_calls: int = 0
    tokens: int = 0
    cost: float = 0.0

    @classmethod
    def by(cls, run: RunLog) -> Spent:
        usage, is_task = run.usage, tasks.ticket_of(run.start) is not None
        calls = max(len(run.invoked) - is_task, 0)  # The parent has counted a task's own call.
        return cls(usage.requests, calls, usage.input_tokens + usage.output_tokens, usage.cost or 0)

    def at_least(self, other: Spent) -> Spent:
        return Spent(*map(max, astuple(self), astuple(other)))


class Tally(dict[str, Spent]):
    """By run id. A process's runs share one, so they also count each other's calls under way."""

    def note(self, run_id: str, spent: Spent) -> None:
        self[run_id] = spent.at_least(self.get(run_id, spent))


_tallies: WeakValueDictionary[tuple[str, str], Tally] = WeakValueDictionary()


class TaskBudget(BaseFilter):
    """Holds `run`, of the session `parent` or of one of its tasks, to the `limits` of them all.

    The runs that answer a task's result count too, since they may start more tasks.
    """

    observes_only = True

    def __init__(
        self, service: SessionService, parent: Header, run: RunLog, limits: Limits
    ) -> None:
        self.id = tasks.budget_of(run.start)
        self.has_tasks = bool(run.resumes) or self.id != run.id  # If not, nothing need be read.
        self._service = service
        self._parent = parent
        self._run = run
        self._limits = limits
        self._tally = _tallies.setdefault((parent.uid, self.id), Tally())
        self._model_calls = run.usage.requests
        self._run_numbers: set[int] = set()  # Those of the parent's runs that share this budget.
        self._read: dict[str, Header] = {}  # By id, each session as it was when it was counted.

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        await self.check(ctx, "model_calls", "tokens", "cost")
        self._model_calls += 1
        self._note_own()
        return await call_next(request)

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        await self.check(ctx, "tool_calls")
        return await call_next(request)

    async def check(self, ctx: InvocationContext, *names: str) -> None:
        """Abort the run if the call that `ctx` is about to make would pass one of these limits."""
        if not self.has_tasks:
            return
        try:
            await self._count_others()
        except StoreError as error:
            ctx.abort(error)
        self._note_own()
        for name in names:
            limit = getattr(self._limits, name)
            used = sum(getattr(spent, name) for spent in self._tally.copy().values())
            is_counted = name == "tool_calls"  # A tool's call is recorded before its hooks run.
            if limit is not None and used - is_counted >= limit:
                ctx.abort(self._limits.exceeded(name, (), ctx.path))

    def _note_own(self) -> None:
        self._tally.note(self._run.id, Spent.by(self._run).replace(model_calls=self._model_calls))

    async def _count_others(self) -> None:
        store, parent = self._service.store, self._parent
        await self._count(await store.header(parent.app_name, parent.id) or parent)
        for task in await tasks.tasks_of(store, parent):
            if tasks.run_number_of(task.id) in self._run_numbers and task.run_id != self._run.id:
                await self._count(task)

    async def _count(self, header: Header) -> None:
        is_own = header.run_id == self._run.id and header.id in self._read
        if is_own or self._read.get(header.id) == header:
            return
        with suppress(SessionError):  # It was deleted meanwhile.
            log, is_parent = await self._service.read(header), header.id == self._parent.id
            first = (log.find(self.id) or 0) if is_parent else 0
            for number in range(first, len(log)):
                if tasks.budget_of(log.start_of(number)) == self.id:
                    self._tally.note((run := log.run(number)).id, Spent.by(run))
                    self._run_numbers.update([number + 1] * is_parent)
        self._read[header.id] = header
