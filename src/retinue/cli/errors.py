"""How a command ends badly: one message, and an exit code."""

from __future__ import annotations

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from retinue.cli.render import output, pauses
from retinue.kernel import AgentError, LimitExceeded, RetinueError, SessionError, UsageError

FAILED = 1
BAD_USAGE = 2
PAUSED = 3
BLOCKED = 4
BROKEN = 9
INTERRUPTED = 130
PIPE_CLOSED = 141

LIBRARIES = ("<", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class Interrupted(RetinueError):
    """The user pressed Ctrl-C. If that was `at_prompt`, the run is still paused."""

    code = "interrupted"

    def __init__(self, *, at_prompt: bool = False) -> None:
        super().__init__("Interrupted.")
        self.at_prompt = at_prompt


@contextmanager
def reporting(as_json: bool = False, debug: bool = False) -> Iterator[None]:
    """Report whatever the body raises, and exit with its code."""
    try:
        yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        raise typer.Exit(report(Interrupted(), as_json)) from None
    except (Exception, SystemExit) as error:
        raise typer.Exit(report(error, as_json, debug)) from None


def report(error: BaseException, as_json: bool = False, debug: bool = False) -> int:
    """Show `error`, then its notes, and return its exit code."""
    message, notes = explain(error), getattr(error, "__notes__", [])
    if debug:
        output.tell("".join(traceback.format_exception(error)))
    if as_json:
        result = error.result if isinstance(error, RetinueError) else None
        line = {
            "kind": "error",
            "type": error.type_name if isinstance(error, AgentError) else type(error).__name__,
            "code": error.code if isinstance(error, RetinueError) else "exception",
            "message": "\n".join([message, *notes]).encode(errors="backslashreplace").decode(),
            "path": error.path if isinstance(error, RetinueError) else (),
            "pending": result.pending if result else [],
            "session_id": result and result.session_id,
        }
        with suppress(output.OutputError):
            output.write_json(line)
    if not (as_json and output.stdout.isatty()):
        prefix = "" if isinstance(error, Interrupted) else "Error: "
        output.tell("\n".join([prefix + message, *notes]))
    if isinstance(error, Interrupted):
        return INTERRUPTED
    if isinstance(error, output.PipeClosed):
        return PIPE_CLOSED
    return BAD_USAGE if isinstance(error, UsageError) else FAILED


def origin(error: BaseException) -> str:
    """The innermost line of the user's own code that `error` passed, as " (FILE, line N)"."""
    package = f"{Path(__file__).parents[1]}{os.sep}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((package, *LIBRARIES)):
            return f" ({frame.filename}, line {frame.lineno})"
    return ""


def explain(error: BaseException) -> str:
    more = "Pass --debug for the traceback."
    if isinstance(error, SystemExit):
        return f"The agent's code called sys.exit{origin(error)}. Raise an error there instead."
    if not isinstance(error, RetinueError):
        return f"Unexpected {type(error).__name__}: {error}{origin(error)}. {more}"
    if isinstance(error, LimitExceeded) and (name := error.details.get("limit")):
        return f"{error} On the command line that is --limit {name}=N."
    if isinstance(error, SessionError) and "user_id" in error.details:
        return f"{error} Give the user with --user; `retinue sessions list` shows who it is."
    if kind := error.details.get("pending_kind"):
        flags = ", ".join(flag for _, flag, _ in pauses.CHOICES[kind])
        return f"The {kind} {error.details['pending_id']} takes one of {flags}."
    cause = error.__cause__
    if isinstance(error, AgentError) and isinstance(cause, RetinueError):
        return f"{' > '.join(error.path)}: {error.message}"
    if isinstance(error, AgentError) and cause is not None:
        return f"{str(error).rstrip('.')}{origin(cause)}. {more}"
    return str(error)
