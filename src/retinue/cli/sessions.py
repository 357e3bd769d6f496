"""`retinue sessions`: look after the sessions in a database."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import datetime, timedelta
from textwrap import indent
from typing import Annotated, TypeVar

import msgspec
from typer import Argument, Option, Typer

from retinue.cli import files, options, output, pauses
from retinue.cli.errors import reporting
from retinue.cli.text import count, glimpse, label, literal, safe, signature
from retinue.kernel import Message, SessionError, UsageError
from retinue.sessions import Header, Session, SessionService

T = TypeVar("T")

AnyUser = Annotated[str | None, Option("--user", metavar="ID", help="Only this user's sessions.")]
NewId = Annotated[str | None, Option("--as", metavar="ID", help="The id of the new session.")]
UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

app = Typer(no_args_is_help=True, help="List, show, copy and erase stored sessions.")


@app.command("list")
def list_(
    db: options.Db,
    pending: Annotated[bool, Option("--pending", help="Only those that await a decision.")] = False,
    after: Annotated[str, Option(metavar="ID", help="Begin after this id.")] = "",
    limit: Annotated[int | None, Option(metavar="N", min=1, help="At most this many.")] = None,
    user: AnyUser = None,
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """List sessions by id."""

    async def find(service: SessionService) -> Sequence[Header | Session]:
        select = service.list_pending if pending else service.list_sessions
        return await select(app_name=app, user_id=user, after=after, limit=limit)

    with reporting(as_json, debug):
        found = with_service(options.existing(db), find)
        if as_json:
            for session in found:
                output.write_json(_summary(session))
        elif found:
            output.write("\n".join(_table(found)))
        else:
            output.tell(f"No sessions found in app {app!r}.")


@app.command()
def show(
    session: options.SessionId,
    db: options.Db,
    user: options.User = "user",
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show a session's messages, state and pending items."""

    async def get(service: SessionService) -> Session | None:
        await service.require(app, user, session)
        return await service.get_session(app_name=app, user_id=user, session_id=session)

    with reporting(as_json, debug):
        found = with_service(options.existing(db), get)
        if found is None:
            raise SessionError(f"Session {session!r} was deleted meanwhile.")
        if as_json:
            output.write_json(found)
        else:
            output.write(safe("\n".join(_transcript(found))))


@app.command()
def export(
    session: options.SessionId,
    db: options.Db,
    out: Annotated[str, Option(metavar="FILE", help="The file; - is standard output.")] = "-",
    user: options.User = "user",
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a whole session as JSON lines."""
    with reporting(as_json, debug):
        text = with_service(
            options.existing(db),
            lambda service: service.export_session(app_name=app, user_id=user, session_id=session),
        )
        if out == "-":
            output.write(text.removesuffix("\n"))
            return
        if os.path.realpath(out) in [os.path.realpath(db) + end for end in ("", "-wal", "-shm")]:
            raise UsageError(f"--out {out} would overwrite the database. Name another file.")
        files.write_whole(out, text)
        _done(as_json, {"id": session, "out": out}, f"Exported {session} to {out}.")


@app.command("import")
def import_(
    file: Annotated[str, Argument(metavar="FILE", help="An export; - is standard input.")],
    db: options.Db,
    new_id: NewId = None,
    user: Annotated[str | None, Option(metavar="ID", help="Give it to this user.")] = None,
    app: Annotated[str | None, Option(metavar="NAME", help="Put it in this app.")] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Store an exported session, and print its id."""
    with reporting(as_json, debug):
        data = files.read_text(file, files.MAX_IMPORT)
        made = with_service(
            db,
            lambda service: service.import_session(
                data, app_name=app, user_id=user, session_id=new_id
            ),
        )
        _done(as_json, _summary(made), made.id)


@app.command()
def fork(
    session: options.SessionId,
    db: options.Db,
    at: Annotated[
        str | None, Option(metavar="RUN", help="Copy up to this run, not the latest finished.")
    ] = None,
    new_id: NewId = None,
    user: options.User = "user",
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Copy a session, and print the copy's id."""
    with reporting(as_json, debug):
        made = with_service(
            options.existing(db),
            lambda service: service.fork_session(
                app_name=app, user_id=user, session_id=session, at=at, new_session_id=new_id
            ),
        )
        _done(as_json, _summary(made), made.id)


@app.command()
def delete(
    session: options.SessionId,
    db: options.Db,
    user: options.User = "user",
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Erase a session."""

    async def erase(service: SessionService) -> None:
        await service.require(app, user, session)
        await service.delete_session(app_name=app, user_id=user, session_id=session)

    with reporting(as_json, debug):
        with_service(options.existing(db), erase)
        _done(as_json, {"deleted": [session]}, f"Deleted {session}.")


@app.command()
def prune(
    db: options.Db,
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 90m, 12h, 30d or 8w.")],
    user: AnyUser = None,
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Erase old sessions, but none with an unfinished run."""
    with reporting(as_json, debug):
        age = _age(older_than)
        erased = with_service(
            options.existing(db),
            lambda service: service.prune_sessions(older_than=age, app_name=app, user_id=user),
        )
        _done(as_json, {"deleted": erased}, f"Deleted {count(len(erased), 'session')}.")


def with_service(db: str, work: Callable[[SessionService], Awaitable[T]]) -> T:
    async def main() -> T:
        service = SessionService(db)
        try:
            return await work(service)
        finally:
            await service.close()

    return asyncio.run(main())


def _done(as_json: bool, facts: object, text: str) -> None:
    if as_json:
        output.write_json(facts)
    else:
        output.write(text)


def _age(text: str) -> timedelta:
    if match := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", text):
        return timedelta(**{UNITS[match[2]]: float(match[1])})
    raise UsageError(f"{text!r} is no age. Give a number and a unit (s, m, h, d or w), as in 30d.")


def _summary(session: Header | Session) -> dict[str, object]:
    shown = ("id", "app_name", "user_id", "status", "last_update_time", "pending")
    return {key: value for key, value in msgspec.structs.asdict(session).items() if key in shown}


def _when(session: Header | Session) -> str:
    return f"{datetime.fromtimestamp(session.last_update_time):%Y-%m-%d %H:%M:%S}"


def _table(sessions: Sequence[Header | Session]) -> Iterator[str]:
    from rich.cells import cell_len, set_cell_size

    titles = ("SESSION", "USER", "STATUS", "UPDATED")
    rows = [(each.id, each.user_id, each.status, _when(each)) for each in sessions]
    widths = [max(map(cell_len, column)) for column in zip(titles, *rows, strict=True)]
    yield "  ".join(map(set_cell_size, titles, widths)).rstrip()
    for session, row in zip(sessions, rows, strict=True):
        yield "  ".join(map(set_cell_size, row, widths))
        for item in session.pending if isinstance(session, Session) else ():
            yield f"  {item.id}  {item.kind}: {glimpse(item.prompt, 80)}"


def _transcript(session: Session) -> Iterator[str]:
    yield f"Session {session.id} of {session.user_id}: {session.status}, updated {_when(session)}"
    yield f"Runs: {', '.join(session.runs) or 'none'}\n"
    for message in session.messages:
        yield from _said(message)
    if session.state:
        yield "\nState:"
        yield from (f"  {label(key)}: {literal(value)}" for key, value in session.state.items())
    for item in session.pending:
        yield f"\nPending {item.id}: {pauses.describe(item)}"


def _said(message: Message) -> Iterator[str]:
    # Later lines are indented, so that no text can pose as another speaker's.
    text = indent(message.text.strip(), "    ").lstrip()
    if message.role == "user":
        yield f"to {message.agent}: {text}" if message.agent else f"user: {text}"
    elif message.role == "tool":
        if not message.quiet:
            yield f"  {'error' if message.is_error else 'result'}: {text}"
    elif text:
        yield f"{message.agent}: {text}"
    for call in message.tool_calls:
        if call.name != "transfer_to_agent":
            yield f"{message.agent} calls {label(call.name)}{signature(call.arguments)}"
    if message.transfer:
        yield f"{message.agent} transfers to {message.transfer}"
