"""The table of commands."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from retinue.cli import (
    chaos,
    chat,
    check,
    diff,
    explore,
    graph,
    mcp,
    multiagent,
    new,
    output,
    resume,
    run,
    serve,
    sessions,
    worker,
)
from retinue.cli.errors import report, reporting

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(new.new)
app.command()(run.run)
app.command()(chat.chat)
app.command()(resume.resume)
app.add_typer(sessions.app, name="sessions")
sessions.app.command()(diff.diff)
app.command()(check.check)
app.command()(graph.graph)
multiagent.register(app)
app.command()(chaos.chaos)
app.command()(explore.explore)
app.command()(serve.serve)
app.command("mcp")(mcp.serve)
app.command()(worker.worker)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        with reporting():
            output.write(f"retinue {version('retinue')}")
        raise typer.Exit


@app.callback()
def _retinue(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run, pause, resume and test systems of LLM agents."""


def _leave_ascii() -> None:
    """Start again in UTF-8 mode, if in this locale no argument, path or variable can have an é."""
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def main() -> None:
    _leave_ascii()
    output.prepare()
    try:
        app(prog_name="retinue")
    except OSError as error:  # Help is the one thing that is written outside a command.
        sys.exit(report(output.give_up(error)))
