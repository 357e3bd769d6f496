"""`retinue resume`: decide what is pending, and go on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
from typer import Option

from retinue.cli import options, output
from retinue.cli.driver import Driver
from retinue.cli.errors import reporting
from retinue.cli.launch import Launch
from retinue.kernel import Allow, Answer, Decision, Deny, Retry, UsageError

Many = list[str] | None


def resume(
    agent: options.Agent,
    session: options.SessionId,
    db: options.Db,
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
    model: options.Model = None,
    user: options.User = "user",
    app: options.App = "app",
    limit: options.Limit = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Go on with a paused, failed or interrupted run."""
    with reporting(as_json, debug):
        flags = {"allow": allow, "deny": deny, "retry": retry, "answer": answer}
        decisions: dict[str, Decision] = {}
        for id, decision in _parse({**flags, "answer-json": answer_json}):
            if id in decisions:
                raise UsageError(f"There are two decisions on {id!r}. Give one for each id.")
            decisions[id] = decision
        if cancel and decisions:
            raise UsageError("--cancel voids what is pending. Give it or decisions, not both.")
        launch = Launch(agent, model, options.existing(db), user, app, limit)
        with Driver(launch, session, as_json=as_json) as driver:
            if cancel:
                _cancel(driver, as_json)
            else:
                driver.resume(decisions)


def _cancel(driver: Driver, as_json: bool) -> None:
    cancelled = driver.cancel()
    if as_json:
        output.write_json({"session_id": driver.session_id, "cancelled": cancelled})
    else:
        output.write("Cancelled the run." if cancelled else "There is no run to cancel.")


def _parse(flags: Mapping[str, Many]) -> Iterator[tuple[str, Decision]]:
    for flag, values in flags.items():
        for given in values or ():
            id, equals, value = given.partition("=")
            if flag in ("allow", "retry"):
                yield given, Allow() if flag == "allow" else Retry()
            elif flag == "deny":
                yield id, Deny(value)
            elif not equals:
                raise UsageError(f"--{flag} {given} has no value. Write --{flag} ID=VALUE.")
            else:
                yield id, Answer(value if flag == "answer" else _from_json(value))


def _from_json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"--answer-json got {text!r:.80}, which is not JSON ({error}). For text, use --answer."
        ) from None
