"""The options that say what runs and where."""

import re
from dataclasses import dataclass, replace
from typing import Annotated
from urllib.parse import unquote

from typer import Option

from retinue.cli import options
from retinue.cli.loading import files
from retinue.cli.loading.agents import load_agent
from retinue.cli.render.text import as_flags, command
from retinue.runner import Runner
from retinue.runner.derived import runner_for


@dataclass(frozen=True, kw_only=True)
class Launch:
    """They make a runner, and the commands that go on with its sessions."""

    agent: options.Agent
    model: options.Model = None
    db: Annotated[
        str | None,
        Option(
            "--db", metavar="DB", help="Keep the session in this SQLite file or postgresql:// URL."
        ),
    ] = None
    user: options.User = "user"
    app: options.App = "app"
    limit: options.Limit = None

    @property
    def durable(self) -> bool:
        return self.db not in (None, ":memory:")

    def runner(self) -> Runner:
        """Read .env and import the user's code."""
        # A mistyped limit is refused before that code runs.
        limits = options.parse_limits(self.limit)
        files.load_env()
        agent = load_agent(self.agent)
        return runner_for(
            agent, app_name=self.app, session_service=self.db, model=self.model, limits=limits
        )

    def resume_command(self, session_id: str, *more: str) -> str:
        return _with_arguments("resume", [self.agent, session_id], [*self._flags(), *more])

    def signal_command(self, session_id: str, name: str) -> str:
        flags = replace(self, model=None, limit=None)._flags()
        return _with_arguments("signal", [session_id, name], flags)

    def chat_command(self, session_id: str) -> str:
        return command("chat", self.agent, "--session", session_id, *self._flags())

    def _flags(self) -> list[str]:
        return as_flags(
            db=self.db and _without_password(self.db),
            model=self.model,
            user=self.user != "user" and self.user,
            app=self.app != "app" and self.app,
            limit=self.limit,
        )


def _with_arguments(name: str, arguments: list[str], flags: list[str]) -> str:
    if any(argument.startswith("-") for argument in arguments):
        return command(name, *flags, "--", *arguments)
    return command(name, *arguments, *flags)


def _without_password(db: str) -> str:
    """A printed command ends up in logs. PostgreSQL also takes its password from PGPASSWORD."""
    if "://" not in db:
        return db
    place, _, query = re.sub(r"(://[^:/]*):[^/]*@", r"\1@", db, count=1).partition("?")
    kept = [pair for pair in query.split("&") if "password=" not in unquote(pair)]
    return f"{place}?{'&'.join(kept)}".removesuffix("?")
