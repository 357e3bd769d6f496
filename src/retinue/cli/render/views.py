"""How a run is shown to a pipe. `live` has the view for a terminal."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from retinue.cli.render import output
from retinue.kernel import Event, ModelRetry, Progress, Usage, Warned, to_jsonable
from retinue.runner import RunResult


class View:
    """Shows one run, over all its pauses. This base class writes the reply and little else."""

    def __init__(self) -> None:
        self._tenths: dict[str, int] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps each stream of events, inside the event loop."""
        yield

    def show(self, event: Event) -> None:
        if isinstance(event, Warned):
            output.tell(f"Warning: {event.agent}: {event.text}")
        elif isinstance(event, ModelRetry):
            output.tell(f"{event.agent}: {retrying(event)}")
        elif isinstance(event, Progress):
            tenths = 10 * event.done // event.total if event.total else 0
            if self._tenths.get(event.text) != tenths:
                self._tenths[event.text] = tenths
                output.tell(f"{event.text}: {tenths * 10}%" if event.total else event.text)

    def note(self, text: str) -> None:
        """Show something that was logged, and is no event."""
        output.tell(text)

    def finish(self, result: RunResult, resume: str | None) -> None:
        """Show how the run ended. `resume` is the command that continues it, if one can."""
        if result.status in ("ok", "blocked"):
            output.write(result.text)


class JsonView(View):
    def show(self, event: Event) -> None:
        output.write_json(event)

    def finish(self, result: RunResult, resume: str | None) -> None:
        output.write_json(
            {
                "kind": "result",
                "status": result.status,
                "text": result.text,
                "output": to_jsonable(result.output, lenient=True),
                "agent": result.agent,
                "state": to_jsonable(result.state),
                "pending": result.pending,
                "waits": result.waits,
                "warnings": result.warnings,
                "usage": msgspec.structs.asdict(result.usage),
                "usage_by_agent": _whole(result.usage_by_agent),
                "usage_by_model": _whole(result.usage_by_model),
                "session_id": result.session_id,
                "run_id": result.run_id,
                "resume": resume,
            }
        )


def _whole(usages: dict[str, Usage]) -> dict[str, dict[str, Any]]:
    """With every field, so that an unknown cost is null and not missing."""
    return {name: msgspec.structs.asdict(usage) for name, usage in usages.items()}


def retrying(event: ModelRetry) -> str:
    return f"{event.reason.rstrip('.')}. Trying again in {event.delay:.1f} s."


class NoteHandler(logging.Handler):
    def __init__(self, view: View) -> None:
        super().__init__(logging.WARNING)
        self._view = view
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        # A record with a run's id repeats one of its warning events.
        if hasattr(record, "run_id"):
            return
        if threading.get_ident() == self._thread:  # A note put off might come after the run's end.
            self._view.note(record.getMessage())
        else:
            self._loop.call_soon_threadsafe(self._view.note, record.getMessage())


@contextmanager
def logging_to(view: View) -> Iterator[None]:
    """Show Retinue's log in `view`, and nowhere else."""
    logger, handler = logging.getLogger("retinue"), NoteHandler(view)
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
