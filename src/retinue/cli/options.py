"""The arguments and options that several commands take."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from retinue.kernel import Limits, UsageError, choices
from retinue.sessions.location import REMOTE

Many = list[str] | None  # The type of an option that may be repeated.

Agent = Annotated[str, Argument(metavar="AGENT", help="file.py[:name] or module[:name].")]
Agents = Annotated[
    list[str], Argument(metavar="AGENT...", help="A folder, file.py[:name] or module[:name].")
]
SessionId = Annotated[str, Argument(metavar="SESSION", help="The session's id.")]
Model = Annotated[
    str | None,
    Option("--model", metavar="MODEL", help="For agents that name none: openai:NAME, local, ..."),
]
Db = Annotated[str, Option("--db", metavar="DB", help="A SQLite file or postgresql:// URL.")]
User = Annotated[str, Option("--user", metavar="ID", help="Whose session it is.")]
App = Annotated[str, Option("--app", metavar="NAME", help="The app that the session is in.")]
Limit = Annotated[
    Many,
    Option(
        "--limit",
        metavar="NAME=N",
        help="Set a limit, such as model_calls=50 or depth=none. Repeatable.",
    ),
]
TaskQueue = Annotated[str, Option(metavar="NAME", help="The Temporal queue for these agents.")]
Json = Annotated[bool, Option("--json", help="Write JSON lines.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]


def parse_limits(given: Many) -> Limits | None:
    """The limits that the `--limit` options set, or None if there are none."""
    values: dict[str, Any] = {}
    for each in given or ():
        name, _, number = each.partition("=")
        name = name.replace("-", "_")
        if name not in (names := Limits().changes()):
            raise UsageError(f"There is no limit {name!r}. {choices(name, names)}")
        kind = float if name in ("cost", "seconds") else int
        try:
            values[name] = None if number.lower() == "none" else kind(number)
            Limits(**values)
        except ValueError:
            raise UsageError(
                f"--limit {each} sets no limit. Give a {'whole ' * (kind is int)}number from 0 up, "
                f"as in {name}=50, or lift it with {name}=none."
            ) from None
    return Limits(**values) if values else None


def existing(db: str) -> str:
    """`db`, for a command that must not create it. A URL is for the store to judge."""
    if REMOTE.search(db):
        return db
    if not os.path.exists(db) or (os.path.isfile(db) and not os.path.getsize(db)):
        raise UsageError(
            f"There is no database {db!r}. Check the path: it is the --db that the run was given."
        )
    return db
