"""`retinue sessions`: look after the sessions in a database."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Annotated, Any

import msgspec
from typer import Argument, Option

from retinue._util.store_files import is_store_file
from retinue.cli import options
from retinue.cli.loading import files
from retinue.cli.options import App, Db, Json, SessionId, User
from retinue.cli.render import output, reports
from retinue.cli.render.sessions import listing, run_summaries, summary, transcript, usage_table
from retinue.cli.render.text import count, safe
from retinue.kernel import SessionError, UsageError, choices, to_jsonable
from retinue.sessions import Header, Session, SessionService
from retinue.sessions.names import check_name
from retinue.sessions.transcripts import conversations_in
from retinue.sessions.usage import GROUPS

AnyUser = Annotated[str | None, Option("--user", metavar="ID", help="Only this user's sessions.")]
NewId = Annotated[str | None, Option("--as", metavar="ID", help="The id of the new session.")]
AGE = re.compile(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])")
UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


async def list_(
    db: Db,
    pending: Annotated[bool, Option("--pending", help="Only those that await a decision.")] = False,
    query: Annotated[str, Option(metavar="TEXT", help="Only those with all of these words.")] = "",
    status: Annotated[str | None, Option(metavar="NAME", help="Only those of this status.")] = None,
    since: Annotated[
        str | None, Option(metavar="WHEN", help="Last used since this age (30d) or date.")
    ] = None,
    until: Annotated[str | None, Option(metavar="WHEN", help="Last used before this.")] = None,
    after: Annotated[str, Option(metavar="ID", help="Begin after this id.")] = "",
    limit: Annotated[int | None, Option(metavar="N", min=1, help="At most this many.")] = None,
    user: AnyUser = None,
    app: App = "app",
    as_json: Json = False,
) -> None:
    """List or search sessions, by id."""
    start, end = (None if text is None else _moment(text) for text in (since, until))
    found: Sequence[Header | Session]
    async with opened(db) as service:
        page: dict[str, Any] = {"app_name": app, "user_id": user, "after": after}
        search = partial(service.list_sessions, query=query, status=status, since=start, until=end)
        if not pending:
            found = await search(**page, limit=limit)
        elif query or status or since or until:
            ids = {header.id for header in await search(**page)}
            found = [each for each in await service.list_pending(**page) if each.id in ids][:limit]
        else:
            found = await service.list_pending(**page, limit=limit)
    if as_json:
        for session in found:
            output.write_json(summary(session))
    elif found:
        output.write("\n".join(listing(found)))
    else:
        output.tell(f"No sessions found in app {app!r}.")


async def show(
    session: SessionId, db: Db, user: User = "user", app: App = "app", as_json: Json = False
) -> None:
    """Show a session's runs, messages, state and pending items."""
    async with opened(db) as service:
        header = await service.require(app, user, session)
        found = await service.get_session(app_name=app, user_id=user, session_id=session)
        log = await service.read(header)
    if found is None:
        raise SessionError(f"Session {session!r} was deleted meanwhile.")
    runs = run_summaries(found, log)
    facts = msgspec.structs.asdict(found) | {
        "state": to_jsonable(found.state),
        "run_summaries": runs,
    }
    output.write_either(as_json, facts, safe("\n".join(transcript(found, runs))))


async def export(
    session: SessionId,
    db: Db,
    out: Annotated[str, Option(metavar="FILE", help="The file; - is standard output.")] = "-",
    user: User = "user",
    app: App = "app",
    as_json: Json = False,
) -> None:
    """Write a whole session as JSON lines. Only its owner can read a file of --out."""
    async with opened(db) as service:
        text = await service.export_session(app_name=app, user_id=user, session_id=session)
        if out != "-" and is_store_file(out):
            raise UsageError(f"--out {out} would overwrite the database. Name another file.")
    if out == "-":
        output.write(text.removesuffix("\n"))
        return
    output.write_file(out, text)
    output.write_either(as_json, {"id": session, "out": out}, f"Exported {session} to {out}.")


async def import_(
    file: Annotated[str, Argument(metavar="FILE", help="JSON lines; - is standard input.")],
    db: Db,
    new_id: NewId = None,
    user: Annotated[str | None, Option(metavar="ID", help="Give it to this user.")] = None,
    app: Annotated[str | None, Option(metavar="NAME", help="Put it in this app.")] = None,
    as_json: Json = False,
) -> None:
    """Store an exported session, or a conversation for each line of {"id", "messages"}.

    It prints each new id, and never replaces a session.
    """
    text = files.read_text(file, files.MAX_IMPORT)
    found = conversations_in(text)
    if found and new_id is not None:
        if found[1:]:
            raise UsageError(f"--as names one session, and {file} has {len(found)}. Leave it out.")
        found = [found[0].replace(id=new_id)]
    async with opened(db, create=True) as service:
        if not found:
            made = await service.import_session(text, app_name=app, user_id=user, session_id=new_id)
            output.write_either(as_json, summary(made), made.id)
        app, user = app or "app", user or "user"
        for each in found:  # A taken id is found before anything is stored.
            if await service.store.header(app, check_name("session_id", str(each.id))):
                raise SessionError(
                    f"Session {each.id!r} exists already in app {app!r}, so nothing was imported. "
                    "Remove its line, or delete that session first."
                )
        for each in found:
            made = await service.import_messages(
                each.messages, app_name=app, user_id=user, session_id=str(each.id)
            )
            output.write_either(as_json, summary(made), made.id)


async def fork(
    session: SessionId,
    db: Db,
    at: Annotated[
        str | None,
        Option(
            metavar="PLACE", help="A run, or a step as [RUN/]KEY. By default the last finished run."
        ),
    ] = None,
    new_id: NewId = None,
    user: User = "user",
    app: App = "app",
    as_json: Json = False,
) -> None:
    """Copy a session, and print the copy's id."""
    async with opened(db) as service:
        made = await service.fork_session(
            app_name=app, user_id=user, session_id=session, at=at, new_session_id=new_id
        )
    output.write_either(as_json, summary(made), made.id)


async def diff(
    a: Annotated[str, Argument(metavar="A", help="A session's id.")],
    b: Annotated[str, Argument(metavar="B", help="Another's, or the same.")],
    db: Db,
    run_a: Annotated[str | None, Option(metavar="RUN", help="Only this run of A.")] = None,
    run_b: Annotated[str | None, Option(metavar="RUN", help="Only this run of B.")] = None,
    user: User = "user",
    app: App = "app",
    as_json: Json = False,
) -> None:
    """Show the first step at which two sessions part."""
    from retinue import analysis

    async with opened(db) as service:
        first = await service.export_session(app_name=app, user_id=user, session_id=a)
        second = await service.export_session(app_name=app, user_id=user, session_id=b)
    found = analysis.diff(first, second, run_a=run_a, run_b=run_b)
    lines = (
        reports.parting(found) if found else ["They took the same steps, with the same results."]
    )
    output.write_either(as_json, {"same": found is None, "difference": found}, "\n".join(lines))


async def delete(
    db: Db,
    session: Annotated[
        str | None, Argument(metavar="SESSION", help="With none, all that --user has is erased.")
    ] = None,
    user: Annotated[str | None, Option(metavar="ID", help="Whose session, or data.")] = None,
    app: App = "app",
    as_json: Json = False,
) -> None:
    """Erase a session, or a user's sessions and state, without asking."""
    async with opened(db) as service:
        if session is not None:
            user = "user" if user is None else user
            if not await service.delete_session(app_name=app, user_id=user, session_id=session):
                await service.require(app, user, session)  # This says why there was none.
            erased, text = [session], f"Deleted {session}."
        elif user is not None:
            erased = await service.delete_user(user, app_name=app)
            text = f"Deleted {count(len(erased), 'session')} and the state of user {user!r}."
        else:
            raise UsageError("Nothing is named. Give a SESSION, or --user ID for all of a user's.")
    output.write_either(as_json, {"deleted": erased}, text)


async def prune(
    db: Db,
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 90m, 12h, 30d or 8w.")],
    user: AnyUser = None,
    app: App = "app",
    as_json: Json = False,
) -> None:
    """Erase old sessions, unless running, crashed or awaiting a decision."""
    age = _age(older_than)
    async with opened(db) as service:
        erased = await service.prune_sessions(older_than=age, app_name=app, user_id=user)
    output.write_either(as_json, {"deleted": erased}, f"Deleted {count(len(erased), 'session')}.")


async def usage(
    db: Db,
    since: Annotated[
        str | None, Option(metavar="WHEN", help="An age such as 30d, or a date such as 2026-01-31.")
    ] = None,
    by: Annotated[
        options.Many, Option(metavar="GROUP", help="user, agent or model. By default all three.")
    ] = None,
    user: AnyUser = None,
    app: App = "app",
    as_json: Json = False,
) -> None:
    """Total the requests, tokens and cost of model calls."""
    start = None if since is None else _moment(since)
    groups = [name.strip() for names in by or GROUPS for name in names.split(",")]
    for name in groups:
        if name not in GROUPS:
            raise UsageError(f"Usage cannot be totalled by {name!r}. {choices(name, GROUPS)}")
    async with opened(db) as service:
        totals = await service.usage(since=start, by=groups, app_name=app, user_id=user)
    if as_json:
        for total in totals:
            output.write_json(msgspec.structs.asdict(total) | {"cost": total.cost})
    elif totals:
        output.write("\n".join(usage_table(totals, [name for name in GROUPS if name in groups])))
    else:
        output.tell(f"No model calls found in app {app!r}.")


COMMANDS = (list_, show, usage, export, import_, fork, diff, delete, prune)


@asynccontextmanager
async def opened(db: str, *, create: bool = False) -> AsyncIterator[SessionService]:
    service = SessionService(db if create else options.existing(db))
    try:
        yield service
    finally:
        await service.close()


def _age(text: str) -> timedelta:
    if match := AGE.fullmatch(text):
        return timedelta(**{UNITS[match[2]]: float(match[1])})
    raise UsageError(f"{text!r} is no age. Give a number and a unit (s, m, h, d or w), as in 30d.")


def _moment(text: str) -> timedelta | datetime:
    try:
        return _age(text) if AGE.fullmatch(text) else datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{text!r} is no age or date. Give one such as 30d, 2026-01-31 or 2026-01-31T09:00."
        ) from None
