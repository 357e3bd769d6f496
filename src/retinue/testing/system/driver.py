"""Taking a turn to its end with nobody there: decisions, signals, time and background tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from retinue.kernel import CycleEnd, Decision, Pending, RetinueError, RunLog, UsageError, clock
from retinue.runner import Runner, RunResult
from retinue.sessions.tasks import is_open

Signals = Mapping[str, Any] | Iterable[tuple[str, Any]]
Sent = dict[str, list[dict[str, Any] | None]]  # By name: each {"payload": ...}, or None for none.
Decide = Callable[[RunLog, Pending], Awaitable[Decision | None]]


class Paused(RetinueError):
    def __init__(self, pending: Sequence[Pending]) -> None:
        self.pending = pending
        waits = "; ".join(f"{item.agent} asks {item.prompt!r}" for item in pending)
        super().__init__(f"The run waits for a person: {waits}. Use --approve, or decide=.")


class StillWaiting(RetinueError):
    def __init__(self, run: RunLog) -> None:
        listed = "; ".join(f"{wait.agent} waits for {wait}" for wait in run.waits())
        super().__init__(f"The run would wait for ever: {listed}. Send that with signals=.")


def load_signals(given: Signals | None, recorded: Sent) -> Sent:
    """The signals that are `given`, or with None, those that were `recorded`."""
    if given is None:
        return recorded
    sent: Sent = {}
    try:
        for name, payload in given.items() if isinstance(given, Mapping) else given:
            sent.setdefault(name, []).append({"payload": payload})
    except (TypeError, ValueError):
        raise UsageError(
            f'signals= is {given!r:.80}. Give names and payloads, as in {{"delivered": "DHL"}}, '
            "or a list of such pairs."
        ) from None
    return sent


class SessionDriver:
    """Sees the turns of one session through. `result` is that of its latest run or resume.

    Each of `signals` is sent once, when a run waits for it. A run that can only wait for a
    deadline has the seconds until then given to `pass_time`.
    """

    def __init__(self, session_id: str, signals: Sent, decide: Decide, deps: Any) -> None:
        self.session_id, self.decide, self.deps = session_id, decide, deps
        self.signals = {name: list(payloads) for name, payloads in signals.items()}
        self.pass_time: Callable[[float], None] = clock.skip
        self.result: RunResult | None = None
        self.cycle_ends: list[CycleEnd] = []
        self._met: set[tuple[str, str]] = set()  # Each wait by its run and key.

    @property
    def unsent(self) -> list[str]:
        return [name for name, left in self.signals.items() if any(left)]

    def note(self, result: RunResult | None) -> None:
        """Only the latest result is kept, since each holds the whole conversation."""
        if result and result.session_id == self.session_id:
            self.result = result
            self.cycle_ends += (event for event in result.events if isinstance(event, CycleEnd))

    async def finish(self, runner: Runner, result: RunResult) -> None:
        """End the run, do its background tasks in turn, and have the result of each answered."""
        service, id = runner.session_service, self.session_id
        await self._see_through(runner, result)
        while tasks := await service.list_tasks(session_id=id):
            before = await service.require(runner.app_name, "user", id)
            if before.due is not None:
                await runner.advance(id)
                if (await runner.result(id)).run_id != before.run_id:
                    await self._take_over(runner, id)
                    continue
            if (task := next(filter(is_open, tasks), None)) is None:
                break
            await runner.advance(task.id)
            await self._take_over(runner, task.id)
        for task in tasks:  # A task begins at once, and so may have failed before the first look.
            if task.status == "failed":
                await self._take_over(runner, task.id)

    async def _take_over(self, runner: Runner, session_id: str) -> None:
        """Go on with a run that a scheduler began, which only stores a failure."""
        run = await _latest(runner, session_id)
        if run.stop is None:
            await asyncio.sleep(0.002)
        elif run.stop.failure:
            raise run.stop.failure.error()
        else:
            await self._see_through(runner, await runner.result(session_id))

    async def _see_through(self, runner: Runner, result: RunResult) -> None:
        id = result.session_id
        self.note(result)
        while result.pending or result.waits:
            run = await _latest(runner, id)
            decisions = {p.id: d for p in result.pending if (d := await self.decide(run, p))}
            if not (decisions or await self._end_a_wait(runner, id, run)):
                raise Paused(result.pending) if result.pending else StillWaiting(run)
            self.note(result := await runner.resume(id, decisions, deps=self.deps))

    async def _end_a_wait(self, runner: Runner, session_id: str, run: RunLog) -> bool:
        """Send what `run` waits for, or else move time to its next deadline. False if it can't."""
        waits, sent = run.waits(), False
        for key, step in run.steps().items():
            is_new = step.kind == "wait" and step.wait in waits and (run.id, key) not in self._met
            if is_new and key not in run.done and self.signals.get(step.name):
                self._met.add((run.id, key))
                if signal := self.signals[step.name].pop(0):
                    await runner.signal(session_id, step.name, signal["payload"])
                    sent = True
        deadlines = [wait.until for wait in waits if wait.until is not None]
        if deadlines and not sent:
            self.pass_time(min(deadlines) - clock.time())
        return sent or bool(deadlines)


async def _latest(runner: Runner, session_id: str) -> RunLog:
    service = runner.session_service
    header = await service.require(runner.app_name, "user", session_id)
    journal = await (await service.read(header)).journal()  # A doubt may be an earlier run's.
    assert journal.run
    return journal.run
