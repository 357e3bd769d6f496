"""`retinue worker`: take runs from Temporal."""

import asyncio
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from retinue.cli import options
from retinue.cli.loading import files
from retinue.cli.loading.agents import discover
from retinue.cli.render import output
from retinue.runner import Runner
from retinue.sessions import SessionService

if TYPE_CHECKING:
    from retinue.temporal import Worker

SIGNALS = signal.SIGTERM, signal.SIGINT


def worker(
    agents: options.Agents,
    db: Annotated[str, Option(metavar="URL", help="The database that all workers share.")],
    temporal: Annotated[str, Option(metavar="ADDRESS", help="Temporal's HOST:PORT.")],
    task_queue: options.TaskQueue = "retinue",
    slots: Annotated[int, Option(metavar="N", help="Runs under way at once.")] = 100,
    drain: Annotated[
        float, Option(metavar="SECONDS", help="How long runs may go on after SIGTERM.")
    ] = 25,
    model: options.Model = None,
    app: options.App = "app",
    limit: options.Limit = None,
) -> None:
    """Carry out the runs that servers and clients send through Temporal."""
    from retinue.temporal import Worker

    limits = options.parse_limits(limit)
    files.load_env()
    service = SessionService(db)
    runners = [
        Runner(agent, app_name=app, session_service=service, model=model, limits=limits)
        for agent in discover(agents).values()
    ]
    taker = Worker(runners, temporal=temporal, task_queue=task_queue, slots=slots, drain=drain)
    output.show_logs("retinue.worker", "%(asctime)s %(message)s")
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        main = loop.create_task(_work(taker, service))
        while not main.done():
            # One agent's exit must not end the others' runs. Ctrl-C comes as a signal.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_until_complete(main)
        main.result()


async def _work(worker: "Worker", service: SessionService) -> None:
    loop = asyncio.get_running_loop()

    def drain(*_: object) -> None:
        for number in SIGNALS:  # A second signal ends the process. The runs survive that too.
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
