"""`retinue serve`: agents behind the HTTP API, A2A, AG-UI and the Studio."""

import asyncio
import logging
import os
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from retinue.cli import options
from retinue.cli.errors import INTERRUPTED, explain, report
from retinue.cli.loading import files
from retinue.cli.loading.agents import apps, discover, find_pool, names_app, split
from retinue.cli.options import Many
from retinue.cli.render import output
from retinue.cli.render.text import preview
from retinue.kernel import RetinueError, UsageError, mask
from retinue.pool.serving import ServedPool
from retinue.runner import Runner
from retinue.runner.derived import agent_of, runner_for
from retinue.sessions import SessionService
from retinue.sessions.names import new_id

if TYPE_CHECKING:
    from retinue.server import App
    from retinue.server.service import RunService
    from retinue.temporal import TemporalRunner

DEFAULT_DB = "retinue.db"


@dataclass(frozen=True, kw_only=True)
class ServeFlags:
    agents: options.Agents
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs RETINUE_TOKEN.")
    ] = "127.0.0.1"
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000
    model: options.Model = None
    db: options.Db = DEFAULT_DB
    app: options.App = "app"
    limit: options.Limit = None
    demo: Annotated[
        str | None, Option(metavar="MESSAGE", help="Send this at start-up. Or RETINUE_DEMO.")
    ] = None
    reload: Annotated[bool, Option("--reload", help="Start again when a Python file changes.")] = (
        False
    )
    allow_host: Annotated[Many, Option(metavar="NAME", help="Also answer to this Host.")] = None
    allow_origin: Annotated[Many, Option(metavar="URL", help="Let this site call it.")] = None
    max_runs: Annotated[
        int, Option(metavar="N", min=1, help="Past this many at once, answer 429.")
    ] = 1000
    temporal: Annotated[
        str | None, Option(metavar="ADDRESS", help="Hand runs to workers: HOST:PORT.")
    ] = None
    task_queue: options.TaskQueue = "retinue"


def serve(flags: ServeFlags, debug: options.Debug = False) -> None:
    """Serve agents over HTTP, A2A, AG-UI and OpenAI's protocol, with the Studio."""
    if flags.temporal is not None and (flags.model or flags.limit):
        raise UsageError("With --temporal, workers run the agents. Give them --model and --limit.")
    files.load_env()
    if flags.demo is None:
        flags = replace(flags, demo=os.environ.get("RETINUE_DEMO"))
    if flags.reload:
        _supervise(flags, debug)
    else:
        _serve(flags)


def _serve(flags: ServeFlags) -> None:
    from retinue.server.process import DrainingServer, listen, url_of

    with listen(flags.host, flags.port, secured=_has_token()) as listener:
        (app, sessions), url = _app(flags, _hosts(flags, listener)), url_of(listener)

        async def ready(service: "RunService") -> None:
            needs = ", with the token in RETINUE_TOKEN" if service.secured else ""
            names = [service.roots.default] if service.roots.default else _names(service)
            output.tell(f"Serving {', '.join(names) or 'an empty pool'} at {url}{needs}")
            if others := [name for name in _names(service) if name not in names]:
                output.tell(f"Also offered by name: {', '.join(others)}")
            if flags.demo:
                await _demo(service, flags.demo)

        output.show_logs("retinue.server", "%(message)s")
        server = DrainingServer(app, ready)
        server.run([listener])
    for pool in filter(None, map(find_pool, flags.agents)):
        asyncio.run(pool.close(timeout=0))
    asyncio.run(sessions.close())
    if server.interrupted:
        raise Exit(INTERRUPTED)


def _app(flags: ServeFlags, hosts: list[str]) -> "tuple[App, SessionService]":
    from retinue.server import create_app

    for spec in filter(names_app, flags.agents):
        raise UsageError(f"{spec} is an app already. Start it with `{_uvicorn(spec)}`.")
    pools = {spec: pool for spec in flags.agents if (pool := find_pool(spec))}
    found = discover([spec for spec in flags.agents if spec not in pools])
    for place in (place for place, own in apps().items() if own.many_users):
        output.tell(
            f"This server has one user, who sees and decides everything. To serve the users of "
            f"{place}, run `{_uvicorn(place)}` instead."
        )
    app_name = flags.app
    store: SessionService | None = None
    if pools and flags.temporal is not None:
        raise UsageError("A pool runs its agents itself, so it cannot be served with --temporal.")
    for pool in pools.values():
        ServedPool(pool).give_defaults(flags.db, flags.model)
        store = pool.session_service if flags.db == DEFAULT_DB else store
        app_name = pool.app_name if flags.app == "app" else app_name
    limits = options.parse_limits(flags.limit)
    # A request over HTTP should not wait a minute for its session.
    service = store or SessionService(flags.db, wait=15)
    runners = [
        runner_for(
            root, app_name=app_name, session_service=service, model=flags.model, limits=limits
        )
        for root in found.values()
    ]
    clients = flags.temporal is not None and _clients(runners, flags, flags.temporal)
    app = create_app(
        clients or [*runners, *pools.values()],
        app_name=app_name,
        session_service=service,
        limits=None if found else limits,  # A pool refuses them.
        allow_hosts=hosts,
        allow_origins=flags.allow_origin or [],
        max_runs=flags.max_runs,
        sources={agent_of(root).name: place for place, root in found.items()},
    )
    return app, service


def _uvicorn(spec: str) -> str:
    """The command that serves the app which `spec` names."""
    source, name = split(spec)
    folder, file = os.path.split(source.removesuffix(".py"))
    return shlex.join(["uvicorn", f"{file}:{name}", *(["--app-dir", folder] if folder else [])])


def _clients(runners: Iterable[Runner], flags: ServeFlags, address: str) -> "list[TemporalRunner]":
    """One for each agent, once the database and Temporal have answered."""
    from retinue.temporal import TemporalRunner

    clients = [
        TemporalRunner(
            runner.agent,
            temporal=address,
            session_service=runner.session_service,
            app_name=flags.app,
            task_queue=flags.task_queue,
        )
        for runner in runners
    ]
    for client in clients:
        asyncio.run(client.connect())
    return clients


def _names(service: "RunService") -> list[str]:
    pooled = service.roots.pool.agents() if service.roots.pool else []
    return [*service.roots.dispatchers, *(agent.id for agent in pooled)]


async def _demo(service: "RunService", message: str) -> None:
    from retinue.server.users import ONLY_USER, UserView

    if not (root := next(iter(_names(service)), None)):
        return output.tell("The demo was not run: the pool has no agent.")
    session_id = root if service.roots.pooled(root) else new_id()
    output.tell(f"Demo, in session {session_id}, to {root}: {preview(message)}")
    try:
        handle = await service.start(UserView(ONLY_USER), session_id, message, agent=root)
        result = await handle.result()
    except RetinueError as error:
        output.tell(f"The demo was not run: {error}")
        return
    if result.status in ("ok", "blocked"):
        output.tell(f"{result.agent}: {result.text}")
    for wait in result.waits:
        output.tell(f"{wait.agent} waits for {wait}.")
    for item in result.pending if result.status == "paused" else ():
        output.tell(f"{item.agent} waits for you in the Studio: {preview(item.prompt)}")


def _supervise(flags: ServeFlags, debug: bool) -> None:
    """Serve from a child process, and replace it at each edit. A broken edit waits for the next."""
    from retinue.server.process import listen

    with listen(flags.host, flags.port, secured=_has_token()) as listener:
        flags = replace(flags, port=listener.getsockname()[1])

    from watchfiles import PythonFilter, run_process

    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    run_process(
        *{_folder_of(spec) for spec in flags.agents},
        target=_child,
        args=(flags, debug),
        watch_filter=PythonFilter(),
        callback=lambda changes: output.tell(f"Reloading: {min(changes)[1]} changed."),
        sigint_timeout=10,
        ignore_permission_denied=True,
    )


def _folder_of(spec: str) -> str:
    source = split(spec)[0]
    return os.path.abspath(next(filter(os.path.isdir, [source, os.path.dirname(source), "."])))


def _child(flags: ServeFlags, debug: bool) -> None:
    output.prepare()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    sys.dont_write_bytecode = True  # A cached file can hide an edit made within the same second.
    if os.environ.get("WATCHFILES_CHANGES") != "[]":
        flags = replace(flags, demo=None)
    try:
        _serve(flags)
    except (Exit, KeyboardInterrupt):
        return
    except (Exception, SystemExit) as error:
        report(error, debug=debug)
        output.tell("Waiting for an edit.")
        with suppress(UsageError, KeyboardInterrupt):  # The port may be what failed.
            _serve_failure(flags, "\n".join([explain(error), *getattr(error, "__notes__", [])]))


def _serve_failure(flags: ServeFlags, reason: str) -> None:
    """Hold the port until the next edit, so that the Studio can show what is wrong."""
    import uvicorn

    from retinue.server.process import listen
    from retinue.server.studio.broken import broken_app

    with listen(flags.host, flags.port, secured=_has_token()) as listener:
        app = broken_app(mask(reason), os.environ.get("RETINUE_TOKEN"), _hosts(flags, listener))
        config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
        uvicorn.Server(config).run([listener])


def _hosts(flags: ServeFlags, listener: socket.socket) -> list[str]:
    from retinue.server.guard import is_loopback

    # Off loopback the server has a token, and is reached by names that it cannot know.
    return flags.allow_host or ([] if is_loopback(listener.getsockname()[0]) else ["*"])


def _stop_with_parent() -> None:
    """A supervisor that is killed cannot stop its child, which would keep the port."""
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        signal.raise_signal(signal.SIGINT)


def _has_token() -> bool:
    return bool(os.environ.get("RETINUE_TOKEN"))
