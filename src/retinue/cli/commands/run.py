"""`retinue run`, `chat`, `resume` and `signal`: turns of one agent on one session."""

import sys
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
from typer import Argument, Exit, Option

from retinue._util.text import decode
from retinue.cli import options
from retinue.cli.commands.driver import TurnDriver
from retinue.cli.commands.launch import Launch
from retinue.cli.commands.sessions import opened
from retinue.cli.errors import Interrupted, report
from retinue.cli.loading import files
from retinue.cli.options import Many
from retinue.cli.render import output
from retinue.cli.render.pauses import cut_short, read_line
from retinue.cli.render.text import safe
from retinue.kernel import (
    AgentError,
    Allow,
    Answer,
    Decision,
    Deny,
    LimitExceeded,
    Retry,
    UsageError,
)
from retinue.runner.arguments import signal_item
from retinue.sessions import items

Session = Annotated[str | None, Option(metavar="ID", help="Continue or begin this session.")]


def run(
    launch: Launch,
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="With none, or -, standard input is read.")
    ] = None,
    file: Annotated[
        str | None, Option("--file", metavar="FILE", help="Read the message from this file.")
    ] = None,
    session: Session = None,
    as_json: options.Json = False,
) -> None:
    """Send an agent one message and show its reply."""
    text = read_message(message, file)
    with TurnDriver(launch, session, as_json=as_json) as driver:
        driver.send(text)
        if launch.durable and session is None and not as_json:
            output.tell(f"Session: {driver.session_id}")
    raise Exit(driver.exit_code)


def read_message(message: str | None, file: str | None) -> str:
    if message is not None and file is not None:
        raise UsageError("There is both a MESSAGE and a --file. Give one of them.")
    if message == "-" or (message is None and file is None and not sys.stdin.isatty()):
        file = "-"
    if file is not None:
        message = files.read_message(file)
    elif message:  # Python keeps an argument's bytes as surrogates if the locale cannot read them.
        message = decode(message.encode(errors="surrogateescape"), "MESSAGE")
    if not message or message.isspace():
        raise UsageError(
            "There is no message, or it is empty. Give it in quotes after AGENT, with --file, "
            "or on standard input. For a conversation, use `retinue chat`."
        )
    return message


def chat(
    launch: Launch,
    session: Session = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Talk with an agent. From a pipe, each line is a message."""
    with TurnDriver(launch, session, as_json=as_json) as driver:
        if launch.durable and not as_json:
            again = launch.chat_command(driver.session_id)
            output.tell(f"To come back to this conversation: {again}")
        if driver.interactive:
            _converse(driver, debug)
        else:
            for message in files.read_messages():
                driver.send(message)


def _converse(driver: TurnDriver, debug: bool) -> None:
    output.tell("Ctrl-C stops a turn. Ctrl-D or /exit leaves.")
    for message in filter(None, iter(_next_message, "/exit")):
        try:
            driver.send(message)
        except Interrupted as interruption:
            if interruption.at_prompt:  # A paused session would take no new message.
                driver.cancel()
            output.tell(f"Stopped. The conversation is kept.{cut_short(driver.doubts(), None)}")
        except (AgentError, LimitExceeded) as error:
            report(error, debug=debug)
        output.write("")


def _next_message() -> str:
    try:
        return read_line("> ")
    except EOFError:
        return "/exit"


@dataclass(frozen=True, kw_only=True)
class StoredLaunch(Launch):
    db: options.Db = field()  # With no default, unlike its base's.


def resume(
    launch: StoredLaunch,
    session: options.SessionId,
    allow: Annotated[Many, Option(metavar="ID", help="Run the tool that awaits approval.")] = None,
    deny: Annotated[Many, Option(metavar="ID[=NOTE]", help="Say no, and why.")] = None,
    retry: Annotated[Many, Option(metavar="ID", help="Run the step in doubt again.")] = None,
    answer: Annotated[
        Many, Option(metavar="ID=TEXT", help="Answer a question, or give a tool's result.")
    ] = None,
    answer_json: Annotated[
        Many, Option(metavar="ID=JSON", help="The same, for a value that is not text.")
    ] = None,
    cancel: Annotated[bool, Option("--cancel", help="End the run; void what is pending.")] = False,
    as_json: options.Json = False,
) -> None:
    """Go on with a paused, waiting, failed or interrupted run."""
    flags = {"allow": allow, "deny": deny, "retry": retry, "answer": answer}
    flags["answer-json"] = answer_json
    decisions: dict[str, Decision] = {}
    for id, decision in (_decision(flag, each) for flag in flags for each in flags[flag] or ()):
        if id in decisions:
            raise UsageError(f"There are two decisions on {id!r}. Give one for each id.")
        decisions[id] = decision
    if cancel and decisions:
        raise UsageError("--cancel voids what is pending. Give it or decisions, not both.")
    options.existing(launch.db)
    with TurnDriver(launch, session, as_json=as_json) as driver:
        if cancel:
            cancelled, doubts = driver.cancel(), driver.doubts()
            facts = {"session_id": session, "cancelled": cancelled, "pending": doubts}
            text = "Cancelled the run." if cancelled else "There is no run to cancel."
            output.write_either(as_json, facts, safe(f"{text}\n{driver.describe(doubts)}".strip()))
        else:
            driver.resume(decisions)
    raise Exit(driver.exit_code)


async def signal(
    session: options.SessionId,
    name: Annotated[str, Argument(metavar="NAME", help="The name that the run waits for.")],
    db: options.Db,
    payload: Annotated[
        str | None, Argument(metavar="PAYLOAD", help="As JSON. By default null.")
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="A repeat of this id is dropped.")
    ] = None,
    user: options.User = "user",
    app: options.App = "app",
    as_json: options.Json = False,
) -> None:
    """Send a signal to a session. A worker, a server or `resume` then goes on with its run."""
    hint = """Put a text in double quotes, as in '"text"'."""
    value = None if payload is None else _from_json("PAYLOAD", payload, hint)
    content, id = signal_item(name, value, id)
    async with opened(db) as service:
        await items.send(service.store, await service.require(app, user, session), content, id)
    facts = {"session_id": session, "name": name, "id": id}
    output.write_either(as_json, facts, safe(f"Sent the signal {name!r} to session {session}."))


def _decision(flag: str, given: str) -> tuple[str, Decision]:
    if flag in ("allow", "retry"):
        return given, Allow() if flag == "allow" else Retry()
    id, equals, value = given.partition("=")
    if flag == "deny":
        return id, Deny(value)
    if not equals:
        raise UsageError(f"--{flag} {given} has no value. Write --{flag} ID=VALUE.")
    if flag == "answer":
        return id, Answer(value)
    return id, Answer(_from_json(f"--{flag}", value, "For text, use --answer."))


def _from_json(place: str, text: str, hint: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} got {text!r:.80}, which is not JSON ({error}). {hint}") from None
