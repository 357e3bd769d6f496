"""`retinue chat`: many turns on one session."""

from __future__ import annotations

from retinue.cli import files, options, output
from retinue.cli.driver import Driver
from retinue.cli.errors import Interrupted, report, reporting
from retinue.cli.launch import Launch
from retinue.cli.pauses import read_line
from retinue.kernel import AgentError, LimitExceeded


def chat(
    agent: options.Agent,
    model: options.Model = None,
    db: options.OptionalDb = None,
    session: options.Session = None,
    user: options.User = "user",
    app: options.App = "app",
    limit: options.Limit = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Talk with an agent. From a pipe, each line is a message."""
    launch = Launch(agent, model, db, user, app, limit)
    with reporting(as_json, debug), Driver(launch, session, as_json=as_json) as driver:
        if launch.durable and not as_json:
            again = launch.chat_command(driver.session_id)
            output.tell(f"To come back to this conversation: {again}")
        if driver.interactive:
            _converse(driver, debug)
        else:
            for message in files.read_messages():
                driver.send(message)


def _converse(driver: Driver, debug: bool) -> None:
    output.tell("Ctrl-C stops a turn. Ctrl-D or /exit leaves.")
    while (message := _next_message()) != "/exit":
        if not message:
            continue
        try:
            driver.send(message)
        except Interrupted as interruption:
            if interruption.at_prompt:  # A paused session would take no new message.
                driver.cancel()
            output.tell("Stopped. The conversation is kept.")
        except (AgentError, LimitExceeded) as error:
            report(error, debug=debug)
        output.write("")


def _next_message() -> str:
    try:
        return read_line("> ")
    except EOFError:
        return "/exit"
