"""The table of commands, and the wrapper that they share."""

import asyncio
import dataclasses
import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from inspect import Parameter
from typing import Annotated, Any

import typer

from retinue.cli import options
from retinue.cli.commands import (
    analysis,
    demo,
    evaluation,
    mcp,
    new,
    run,
    serve,
    sessions,
    testing,
    worker,
)
from retinue.cli.errors import BROKEN, report, reporting
from retinue.cli.render import output

EXIT_GRACE = 3  # Seconds that a broken system's threads get to end.


def _command(function: Callable[..., Any]) -> Callable[..., None]:
    """`function`, plain or async, as a command that takes --debug and reports its errors.

    A parameter whose type is a dataclass stands for a set of options, one for each field.
    """
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat: dict[str, Parameter] = {}
    for name, parameter in own.items():
        flat |= inspect.signature(groups[name]).parameters if name in groups else {name: parameter}
    flat["debug"] = Parameter(
        "debug", Parameter.KEYWORD_ONLY, default=False, annotation=options.Debug
    )

    @wraps(function)
    def command(**given: Any) -> None:
        with reporting(given.get("as_json", False), given["debug"]):
            for name, group in groups.items():
                given[name] = group(**{f.name: given[f.name] for f in dataclasses.fields(group)})
            if inspect.iscoroutine(work := function(**{name: given[name] for name in own})):
                asyncio.run(work)

    parameters = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in flat.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    return command


def _group(*functions: Callable[..., Any], **settings: Any) -> typer.Typer:
    group = typer.Typer(no_args_is_help=True, **settings)
    for function in functions:
        group.command(function.__name__.removesuffix("_"))(_command(function))
    return group


app = _group(
    demo.demo,
    new.new,
    run.run,
    run.chat,
    run.resume,
    run.signal,
    analysis.check,
    analysis.graph,
    testing.chaos,
    testing.explore,
    evaluation.backtest,
    evaluation.eval_,
    serve.serve,
    mcp.mcp,
    worker.worker,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.add_typer(
    _group(*sessions.COMMANDS, name="sessions", help="List, show, total, copy and erase sessions.")
)
app.add_typer(_group(testing.run, name="multiagent", help="Test a system of agents as a system."))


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


def main() -> None:
    gc.freeze()  # The imported modules stay to the end, so no collection need visit them.
    output.prepare()
    try:
        app(prog_name="retinue")
    except OSError as error:  # Help is the one thing that is written outside a command.
        sys.exit(report(output.give_up(error)))
    except SystemExit as end:
        if end.code == BROKEN:  # Python would wait for ever for a thread that is stuck.
            deadline = threading.Timer(EXIT_GRACE, os._exit, [BROKEN])
            deadline.daemon = True
            deadline.start()
        raise
