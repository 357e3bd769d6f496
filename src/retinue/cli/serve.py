"""`retinue serve`: agents behind the HTTP API, A2A, AG-UI and the Studio."""

from __future__ import annotations

import logging
import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from retinue.cli import files, options, output, worker
from retinue.cli.discovery import discover, watched
from retinue.cli.errors import INTERRUPTED, reporting
from retinue.cli.text import glimpse
from retinue.kernel import RetinueError, UsageError
from retinue.sessions.service import new_id

if TYPE_CHECKING:
    from retinue.server import App
    from retinue.server.service import RunService

Agents = Annotated[
    list[str], Argument(metavar="AGENT...", help="A folder, file.py[:name] or module[:name].")
]
Host = Annotated[
    str, Option("--host", metavar="ADDRESS", help="Any but loopback needs RETINUE_TOKEN.")
]
Port = Annotated[int, Option("--port", metavar="N", min=0, max=65535, help="0 takes a free one.")]
Demo = Annotated[
    str | None, Option("--demo", metavar="MESSAGE", help="Send this at start-up. Or RETINUE_DEMO.")
]
Reload = Annotated[bool, Option("--reload", help="Start again when a Python file changes.")]
Hosts = Annotated[
    list[str] | None, Option("--allow-host", metavar="NAME", help="Also answer to this Host.")
]
Origins = Annotated[
    list[str] | None, Option("--allow-origin", metavar="URL", help="Let this site's pages call it.")
]
MaxRuns = Annotated[
    int, Option("--max-runs", metavar="N", min=1, help="Past this many at once, answer 429.")
]
Temporal = Annotated[
    str | None, Option("--temporal", metavar="ADDRESS", help="Hand runs to workers: HOST:PORT.")
]


@dataclass(frozen=True, kw_only=True)
class Settings:
    agents: list[str]
    host: str
    port: int
    model: str | None
    db: str
    app: str
    limit: list[str]
    demo: str | None
    hosts: list[str]
    origins: list[str]
    max_runs: int
    temporal: str | None
    task_queue: str
    debug: bool


def serve(
    agents: Agents,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    model: options.Model = None,
    db: options.Db = "retinue.db",
    app: options.App = "app",
    limit: options.Limit = None,
    demo: Demo = None,
    reload: Reload = False,
    allow_host: Hosts = None,
    allow_origin: Origins = None,
    max_runs: MaxRuns = 1000,
    temporal: Temporal = None,
    task_queue: worker.TaskQueue = "retinue",
    debug: options.Debug = False,
) -> None:
    """Serve agents over HTTP, A2A and AG-UI, with the Studio."""
    with reporting(debug=debug):
        files.load_env()
        settings = Settings(
            agents=agents,
            host=host,
            port=port,
            model=model,
            db=db,
            app=app,
            limit=limit or [],
            demo=os.environ.get("RETINUE_DEMO") if demo is None else demo,
            hosts=allow_host or [],
            origins=allow_origin or [],
            max_runs=max_runs,
            temporal=temporal,
            task_queue=task_queue,
            debug=debug,
        )
        if reload:
            _supervise(settings)
        else:
            _serve(settings)


def _serve(settings: Settings) -> None:
    from retinue.server.guard import is_loopback
    from retinue.server.process import DrainingServer, listen, url_of

    with listen(settings.host, settings.port, secured=_has_token()) as listener:
        # Elsewhere it has a token, and is reached by names that it cannot know.
        unknown = [] if is_loopback(listener.getsockname()[0]) else ["*"]
        app, url = _app(settings, settings.hosts or unknown), url_of(listener)

        async def ready(service: RunService) -> None:
            needs = ", with the token in RETINUE_TOKEN" if service.secured else ""
            output.tell(f"Serving {', '.join(service.dispatchers)} at {url}{needs}")
            if settings.demo:
                await _demo(service, settings.demo)

        _show_logs()
        server = DrainingServer(app, ready)
        server.run([listener])
    if server.interrupted:
        raise typer.Exit(INTERRUPTED)


def _app(settings: Settings, hosts: list[str]) -> App:
    from retinue.server import create_app

    if settings.temporal is not None and (settings.model or settings.limit):
        raise UsageError("With --temporal, workers run the agents. Give them --model and --limit.")
    agents = discover(settings.agents, lambda fault: output.tell(f"Warning: {fault}"))
    clients = None
    if settings.temporal is not None:
        clients = worker.clients(
            agents, settings.db, settings.app, settings.temporal, settings.task_queue
        )
    return create_app(
        clients or agents,
        app_name=settings.app,
        session_service=None if clients else settings.db,
        model=settings.model,
        limits=options.parse_limits(settings.limit),
        allow_hosts=hosts,
        allow_origins=settings.origins,
        max_runs=settings.max_runs,
    )


async def _demo(service: RunService, message: str) -> None:
    session_id, root = new_id(), next(iter(service.dispatchers))
    output.tell(f"Demo, in session {session_id}, to {root}: {glimpse(message)}")
    try:
        result = await (await service.start("user", session_id, message, agent=root)).result()
    except RetinueError as error:
        output.tell(f"The demo was not run: {error}")
        return
    if result.status == "ok":
        output.tell(f"{result.agent}: {result.text}")
    for item in result.pending if result.status == "paused" else ():
        output.tell(f"{item.agent} waits for you in the Studio: {glimpse(item.prompt)}")


def _supervise(settings: Settings) -> None:
    """Serve from a child process, and replace it at each edit. A broken edit waits for the next."""
    from retinue.server.process import listen

    with listen(settings.host, settings.port, secured=_has_token()) as listener:
        settings = replace(settings, port=listener.getsockname()[1])

    from watchfiles import PythonFilter, run_process

    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    run_process(
        *watched(settings.agents),
        target=_child,
        args=(settings,),
        watch_filter=PythonFilter(),
        callback=lambda changes: output.tell(f"Reloading: {min(changes)[1]} changed."),
        sigint_timeout=10,
        ignore_permission_denied=True,
    )


def _child(settings: Settings) -> None:
    output.prepare()
    sys.dont_write_bytecode = True  # A cached file can hide an edit made within the same second.
    if os.environ.get("WATCHFILES_CHANGES") != "[]":
        settings = replace(settings, demo=None)
    try:
        with reporting(debug=settings.debug):
            _serve(settings)
    except typer.Exit as end:
        if end.exit_code != INTERRUPTED:
            output.tell("Waiting for an edit.")


def _has_token() -> bool:
    return bool(os.environ.get("RETINUE_TOKEN"))


class _Told(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.tell(self.format(record))


def _show_logs() -> None:
    """Unless the user's code has set logging up, show it with nothing that a terminal obeys."""
    logging.basicConfig(handlers=[_Told()], format="%(message)s")
    logging.getLogger("retinue.server").setLevel(logging.INFO)
