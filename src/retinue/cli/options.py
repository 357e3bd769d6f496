"""The arguments and options that several commands take."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from retinue.kernel import NAMES, Limits, UsageError, choices
from retinue.sessions.service import REMOTE

Agent = Annotated[str, Argument(metavar="AGENT", help="file.py[:name] or module[:name].")]
SessionId = Annotated[str, Argument(metavar="SESSION", help="The session's id.")]
Model = Annotated[
    str | None,
    Option("--model", metavar="MODEL", help="For agents that name none: openai:NAME, local, ..."),
]
Db = Annotated[str, Option("--db", metavar="DB", help="A SQLite file or postgresql:// URL.")]
OptionalDb = Annotated[
    str | None,
    Option("--db", metavar="DB", help="Keep the session in this SQLite file or postgresql:// URL."),
]
Session = Annotated[
    str | None, Option("--session", metavar="ID", help="Continue or begin this session.")
]
User = Annotated[str, Option("--user", metavar="ID", help="Whose session it is.")]
App = Annotated[str, Option("--app", metavar="NAME", help="The app that the session is in.")]
Limit = Annotated[
    list[str] | None,
    Option("--limit", metavar="NAME=N", help="Set a limit, such as model_calls=50 or depth=none."),
]
Json = Annotated[bool, Option("--json", help="Write JSON lines.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]


def parse_limits(given: Sequence[str]) -> Limits | None:
    """The limits that the `--limit` options set, or None if there are none."""
    values: dict[str, Any] = {}
    for each in given:
        name, _, number = each.partition("=")
        name, names = name.replace("-", "_"), NAMES
        if name not in names:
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
