"""`retinue worker`: take runs from Temporal."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from retinue.cli import files, options, output
from retinue.cli.discovery import discover
from retinue.cli.errors import reporting
from retinue.runner import Runner
from retinue.sessions import SessionService

if TYPE_CHECKING:
    from retinue.kernel import BaseAgent
    from retinue.temporal import TemporalRunner, Worker

SIGNALS = signal.SIGTERM, signal.SIGINT

TaskQueue = Annotated[
    str, Option("--task-queue", metavar="NAME", help="The queue that these agents' runs go by.")
]


def worker(
    agents: Annotated[
        list[str], Argument(metavar="AGENT...", help="A folder, file.py[:name] or module[:name].")
    ],
    db: Annotated[str, Option("--db", metavar="URL", help="The database that all workers share.")],
    temporal: Annotated[str, Option("--temporal", metavar="ADDRESS", help="Temporal's HOST:PORT.")],
    task_queue: TaskQueue = "retinue",
    slots: Annotated[int, Option("--slots", metavar="N", help="Runs under way at once.")] = 100,
    drain: Annotated[
        float, Option("--drain", metavar="SECONDS", help="How long runs may go on after SIGTERM.")
    ] = 25,
    model: options.Model = None,
    app: options.App = "app",
    limit: options.Limit = None,
    debug: options.Debug = False,
) -> None:
    """Carry out the runs that servers and clients send through Temporal."""
    with reporting(debug=debug):
        from retinue.temporal import Worker

        limits = options.parse_limits(limit or ())
        files.load_env()
        service = SessionService(db)
        runners = [
            Runner(agent, app_name=app, session_service=service, model=model, limits=limits)
            for agent in discover(agents, lambda fault: output.tell(f"Warning: {fault}"))
        ]
        taker = Worker(runners, temporal=temporal, task_queue=task_queue, slots=slots, drain=drain)
        _log_to_standard_error()
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            main = loop.create_task(_work(taker, service))
            while not main.done():
                # One agent's exit must not end the others' runs. Ctrl-C comes as a signal.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(main)
            main.result()


def clients(
    agents: Iterable[BaseAgent], db: str, app: str, temporal: str, task_queue: str
) -> list[TemporalRunner]:
    """For `retinue serve`: one for each agent, once the database and Temporal have answered."""
    from retinue.temporal import TemporalRunner

    service = SessionService(db, wait=15)  # A request over HTTP should not wait a minute.
    made = [
        TemporalRunner(
            agent, temporal=temporal, session_service=service, app_name=app, task_queue=task_queue
        )
        for agent in agents
    ]
    for client in made:
        asyncio.run(client.connect())
    return made


async def _work(worker: Worker, service: SessionService) -> None:
    loop = asyncio.get_running_loop()

    def drain(*_: object) -> None:
        for number in SIGNALS:  # A second one ends the process, which its runs survive as well.
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(worker.stop)

    for number in SIGNALS:
        signal.signal(number, drain)
        with suppress(NotImplementedError):  # This wakes the loop, whichever thread is signalled.
            loop.add_signal_handler(number, drain)
    try:
        await worker.run()
    finally:
        await service.close()


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.tell(self.format(record))


def _log_to_standard_error() -> None:
    logger = logging.getLogger("retinue.worker")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():  # The agents' module may have set logging up in its own way.
        handler = _Lines()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
