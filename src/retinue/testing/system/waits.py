"""What a system under test waits for: the signals that the test sends, and a virtual clock."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from retinue.kernel import RetinueError, RunLog, UsageError, Wait, clock
from retinue.runner import Runner
from retinue.testing.clock import VirtualClock

Signals = Mapping[str, Any] | Iterable[tuple[str, Any]]
Sent = dict[str, list[dict[str, Any] | None]]  # By name: each {"payload": ...}, or None for none.

_lock = threading.Lock()
_tests: list[object] = []
_clock = ExitStack()


class StillWaiting(RetinueError):
    def __init__(self, waits: Sequence[Wait]) -> None:
        listed = "; ".join(f"{wait.agent} waits for {wait}" for wait in waits)
        super().__init__(f"The run would wait for ever: {listed}. Send that with signals=.")


@contextmanager
def virtual_time() -> Iterator[None]:
    """The process has one clock, which is virtual from the first test's start to the last's end."""
    with _lock:
        if not _tests:
            _clock.enter_context(VirtualClock())
        _tests.append(None)
    try:
        yield
    finally:
        with _lock:
            _tests.pop()
            if not _tests:
                _clock.close()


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


class Sender:
    """Sends each of `signals` once, when a run waits for it."""

    def __init__(self, signals: Sent) -> None:
        self.left = {name: list(payloads) for name, payloads in signals.items()}
        self._met: set[tuple[str, str]] = set()  # Each wait by its run and key.

    @property
    def unsent(self) -> list[str]:
        return [name for name, left in self.left.items() if any(left)]

    async def end_a_wait(self, runner: Runner, session_id: str, run: RunLog) -> bool:
        """Send what `run` waits for, or else move time to its next deadline. False if it can't."""
        waits, sent = run.waits(), False
        for key, step in run.steps().items():
            is_new = step.kind == "wait" and step.wait in waits and (run.id, key) not in self._met
            if is_new and key not in run.done and self.left.get(step.name):
                self._met.add((run.id, key))
                if signal := self.left[step.name].pop(0):
                    await runner.signal(session_id, step.name, signal["payload"])
                    sent = True
        deadlines = [wait.until for wait in waits if wait.until is not None]
        if deadlines and not sent:
            clock.skip(min(deadlines) - clock.time())
        return sent or bool(deadlines)
