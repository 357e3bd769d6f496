"""`retinue run`: one turn."""

from __future__ import annotations

import sys
from typing import Annotated

from typer import Argument, Option

from retinue.cli import files, options, output
from retinue.cli.driver import Driver
from retinue.cli.errors import reporting
from retinue.cli.launch import Launch
from retinue.kernel import UsageError


def run(
    agent: options.Agent,
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="With none, or -, standard input is read.")
    ] = None,
    file: Annotated[
        str | None, Option("--file", metavar="FILE", help="Read the message from this file.")
    ] = None,
    model: options.Model = None,
    db: options.OptionalDb = None,
    session: options.Session = None,
    user: options.User = "user",
    app: options.App = "app",
    limit: options.Limit = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Send an agent one message and show its reply."""
    with reporting(as_json, debug):
        text = _message(message, file)
        launch = Launch(agent, model, db, user, app, limit)
        with Driver(launch, session, as_json=as_json) as driver:
            driver.send(text)
            if launch.durable and session is None and not as_json:
                output.tell(f"Session: {driver.session_id}")


def _message(message: str | None, file: str | None) -> str:
    if message is not None and file is not None:
        raise UsageError("There is both a MESSAGE and a --file. Give one of them.")
    if message == "-" or (message is None and file is None and not sys.stdin.isatty()):
        file = "-"
    if file is not None:
        message = files.read_message(file)
    if not message or message.isspace():
        raise UsageError(
            "There is no message, or it is empty. Give it in quotes after AGENT, with --file, "
            "or on standard input. For a conversation, use `retinue chat`."
        )
    return message
