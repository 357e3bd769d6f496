"""Seeing a run through from the command line, and saying how to go on from there."""

import asyncio
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Self

import typer

from retinue.cli import options
from retinue.cli.commands.background import finish_tasks
from retinue.cli.commands.launch import Launch
from retinue.cli.errors import BLOCKED, FAILED, PAUSED, Interrupted
from retinue.cli.render import output, pauses
from retinue.cli.render.views import JsonView, View, logging_to
from retinue.kernel import Decision, LimitExceeded, Pending, RetinueError, SessionPaused
from retinue.runner import RunResult, RunStream
from retinue.sessions.names import new_id
from retinue.sessions.tasks import parent_of

SUSPENDED = ("paused", "waiting")
EXIT_CODES = {"paused": PAUSED, "waiting": PAUSED, "blocked": BLOCKED, "failed": FAILED}


@contextmanager
def _interruptible() -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        raise Interrupted from None


class TurnDriver:
    """One agent on one session. Use it with `with`.

    The event loop runs only while a run does. So a prompt is a plain blocking read, and Ctrl-C
    in a run is asyncio's cancellation, on every system.
    """

    def __init__(self, launch: Launch, session_id: str | None, *, as_json: bool) -> None:
        self._launch = launch
        self._as_json = as_json
        self._terminal = output.stdout.isatty() and not as_json
        self.interactive = self._terminal and sys.stdin.isatty()
        if not self._terminal:
            output.reserve()
        self._runner = launch.runner()
        self._loop = asyncio.Runner()
        self._user = launch.user
        self.exit_code = 0  # What the latest turn and its background tasks call for.
        self.session_id = new_id() if session_id is None else session_id
        self._began = False  # Whether the latest run got far enough to leave something to resume.
        if session_id is not None and not launch.durable:
            output.tell("Warning: without --db, the session ends with this command.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._loop:
            self._loop.run(self._runner.close())

    def send(self, message: str) -> None:
        """Run one turn to its end. If it stays paused, this exits."""
        self._drive(self._runner.stream(message, session_id=self.session_id, user_id=self._user))

    def resume(self, decisions: Mapping[str, Decision]) -> None:
        self._drive(self._resumption(decisions))

    def cancel(self) -> bool:
        return self._loop.run(self._runner.cancel(self.session_id, user_id=self._user))

    def doubts(self) -> list[Pending]:
        """The effects that were under way when the session's run stopped."""
        session = self._loop.run(
            self._runner.session_service.get_session(
                app_name=self._launch.app, user_id=self._user, session_id=self.session_id
            )
        )
        return [item for item in session.pending if item.kind == "in_doubt"] if session else []

    def describe(self, doubts: list[Pending]) -> str:
        return pauses.cut_short(doubts, self._resume_command if self._launch.durable else None)

    def _resume_command(self, *flags: str) -> str:
        return self._launch.resume_command(self.session_id, *flags, *["--json"] * self._as_json)

    def _resumption(self, decisions: Mapping[str, Decision]) -> RunStream:
        limits = options.parse_limits(self._launch.limit)
        return self._runner.resume_stream(
            self.session_id, decisions, user_id=self._user, limits=limits
        )

    def _drive(self, stream: RunStream) -> None:
        """See a run through, and then the session's background tasks."""
        view, self._began, self.exit_code = self._view(), False, 0
        try:
            result = self._conclude(self._loop.run(self._watch(stream, view)), view)
            self._finish_tasks(result.run_id)
        except RetinueError as error:
            if self._launch.durable and (advice := self._advice(error)):
                error.add_note(advice)
            raise
        if result.status in SUSPENDED:
            raise typer.Exit(PAUSED)

    def _conclude(self, result: RunResult, view: View) -> RunResult:
        """Ask about what is pending for as long as somebody answers, and show the outcome."""
        while result.status == "paused" and (decisions := self._ask(result)):
            result = self._loop.run(self._watch(self._resumption(decisions), view))
        resumable = result.status in SUSPENDED and self._launch.durable
        view.finish(result, self._resume_command() if resumable else None)
        if result.status == "paused":
            output.tell(self._paused(result))
        elif result.status == "waiting":
            output.tell(self._waiting(result))
        elif result.status == "cancelled":  # Decisions on its doubts were taken, and nothing ran.
            output.tell(f"Recorded. The run stays cancelled.{self.describe(result.pending)}")
        self.exit_code = self.exit_code or EXIT_CODES.get(result.status, 0)
        return result

    def _finish_tasks(self, after: str) -> None:
        """Show each run that follows `after`. A decision at the terminal may bring more work."""
        parent_id, shown = parent_of(self.session_id) or self.session_id, {after}

        async def next_results() -> list[RunResult]:
            with logging_to(View()), _interruptible():
                results = await finish_tasks(self._runner, parent_id, self._user, after)
            return [result for result in results if result.run_id not in shown]

        while results := self._loop.run(next_results()):
            for result in results:
                shown.add(result.run_id)
                (driver := copy(self)).session_id = result.session_id
                driver._conclude(result, self._view())
                self.exit_code = driver.exit_code

    def _view(self) -> View:
        if self._as_json:
            return JsonView()
        is_dumb = not self._terminal or os.environ.get("TERM") == "dumb"
        if is_dumb or "utf" not in output.stdout.encoding.lower():
            return View()
        from retinue.cli.render.live import LiveView

        return LiveView()

    async def _watch(self, stream: RunStream, view: View) -> RunResult:
        with view.watching(), logging_to(view), _interruptible():
            async with stream:
                async for event in stream:
                    self._began = True
                    view.show(event)
        return stream.result

    def _ask(self, result: RunResult) -> dict[str, Decision]:
        """A decision for each pending item, or none if there is nobody to ask."""
        if not self.interactive:
            return {}
        try:
            decisions = {item.id: pauses.decide(item) for item in result.pending}
        except EOFError:
            return {}
        except KeyboardInterrupt:
            raise Interrupted(at_prompt=True) from None
        output.write("")
        return decisions

    def _paused(self, result: RunResult) -> str:
        if self._launch.durable:
            return "The run is paused.\n" + pauses.instructions(
                result.pending, self._resume_command
            )
        head = "The run paused, and without --db it cannot be resumed."
        fix = "Run it again with --db FILE to decide later, or in a terminal to decide in place."
        return "\n\n".join([head, *map(pauses.describe, result.pending), fix])

    def _waiting(self, result: RunResult) -> str:
        lines = [f"{wait.agent} waits for {wait}." for wait in result.waits]
        if not self._launch.durable:
            return "\n".join([*lines, "Without --db the run cannot go on. Run it with --db FILE."])
        for name in dict.fromkeys(wait.name for wait in result.waits if wait.name):
            lines.append(f"To send it: {self._launch.signal_command(self.session_id, name)}")
        lines.append(f"A worker or a server then goes on, or else: {self._resume_command()}")
        return "\n".join(lines)

    def _advice(self, error: RetinueError) -> str | None:
        if isinstance(error, SessionPaused):
            return pauses.instructions(error.pending, self._resume_command)
        if isinstance(error, LimitExceeded) and "value" in error.details:
            name, value = error.details["limit"], error.details["value"]
            raised = f"{name}={2 * value or 2}"
            return f"To go on: {self._resume_command('--limit', raised)}"
        if error.result is not None and error.result.status == "cancelled":
            return self.describe(error.result.pending)
        return f"To go on: {self._resume_command()}" if self._began else None
