"""The options that say what runs and where, as a runner and as the command that goes on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from retinue.cli import files
from retinue.cli.loading import load_agent
from retinue.cli.options import parse_limits
from retinue.cli.text import command
from retinue.kernel import Limits
from retinue.runner import Runner


@dataclass(frozen=True)
class Launch:
    agent: str
    model: str | None
    db: str | None
    user: str
    app: str
    limit: Sequence[str] | None

    @property
    def durable(self) -> bool:
        return self.db not in (None, ":memory:")

    @property
    def limits(self) -> Limits | None:
        return parse_limits(self.limit or ())

    def runner(self) -> Runner:
        """Read .env and import the user's code."""
        limits = self.limits  # A mistyped one is refused before any of that code runs.
        files.load_env()
        agent = load_agent(self.agent)
        return Runner(
            agent, app_name=self.app, session_service=self.db, model=self.model, limits=limits
        )

    def resume_command(self, session_id: str, *more: str) -> str:
        names, flags = [self.agent, session_id], [*self._flags(), *more]
        if any(name.startswith("-") for name in names):
            return command("resume", *flags, "--", *names)
        return command("resume", *names, *flags)

    def chat_command(self, session_id: str) -> str:
        return command("chat", self.agent, "--session", session_id, *self._flags())

    def _flags(self) -> list[str]:
        flags = []
        for flag, value, default in [
            ("--db", self.db and _without_password(self.db), None),
            ("--model", self.model, None),
            ("--user", self.user, "user"),
            ("--app", self.app, "app"),
            *(("--limit", limit, None) for limit in self.limit or ()),
        ]:
            if value is not None and value != default:
                flags += [flag, value]
        return flags


def _without_password(db: str) -> str:
    """A printed command ends up in logs. PostgreSQL also takes its password from PGPASSWORD."""
    if "://" not in db:
        return db
    place, _, query = re.sub(r"(://[^:/]*):[^/]*@", r"\1@", db, count=1).partition("?")
    kept = [pair for pair in query.split("&") if "password=" not in unquote(pair)]
    return f"{place}?{'&'.join(kept)}".removesuffix("?")
