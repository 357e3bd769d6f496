"""`retinue worker`: do the work that is due in a database."""

import asyncio
import math
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

from typer import Option

from retinue.cli import options
from retinue.cli.loading import files
from retinue.cli.loading.agents import discover
from retinue.cli.render import output
from retinue.kernel import UsageError, get_logger
from retinue.runner import Runner, Scheduler
from retinue.runner.derived import runner_for
from retinue.runner.scheduler import until_reached
from retinue.sessions import SessionService

SIGNALS = signal.SIGTERM, signal.SIGINT

logger = get_logger("retinue.worker")


def worker(
    agents: options.Agents,
    db: Annotated[str, Option(metavar="URL", help="The database that all workers share.")],
    temporal: Annotated[
        str | None, Option(metavar="ADDRESS", help="Take runs from Temporal: HOST:PORT.")
    ] = None,
    task_queue: options.TaskQueue = "retinue",
    slots: Annotated[int, Option(metavar="N", min=1, help="Runs under way at once.")] = 100,
    drain: Annotated[
        float, Option(metavar="SECONDS", help="How long runs may go on after SIGTERM.")
    ] = 25,
    model: options.Model = None,
    app: options.App = "app",
    limit: options.Limit = None,
) -> None:
    """Carry out queued runs, wake waiting ones, and take over those of dead processes."""
    if not 0 <= drain < math.inf:
        raise UsageError(f"--drain is {drain}. Give seconds from 0 up.")
    limits = options.parse_limits(limit)
    files.load_env()
    service = SessionService(db)
    if service.store.in_process:
        raise UsageError("Nobody else can reach sessions in memory. Give --db a file or a URL.")
    runners = [
        runner_for(agent, app_name=app, session_service=service, model=model, limits=limits)
        for agent in discover(agents).values()
    ]
    work: Callable[[], Awaitable[None]]
    if temporal is None:
        stopped = asyncio.Event()
        work, stop = partial(_schedule, runners, slots, drain, stopped), stopped.set
    else:
        from retinue.temporal import Worker

        taker = Worker(runners, temporal=temporal, task_queue=task_queue, slots=slots, drain=drain)
        work, stop = taker.run, taker.stop
    output.show_logs("retinue.worker", "%(asctime)s %(message)s")
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        main = loop.create_task(_work(work, stop, service))
        while not main.done():
            # One agent's exit must not end the others' runs. Ctrl-C comes as a signal.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_until_complete(main)
        main.result()


async def _schedule(
    runners: list[Runner], slots: int, drain: float, stopped: asyncio.Event
) -> None:
    scheduler = Scheduler(runners, max_runs=slots)
    if not await until_reached(partial(scheduler.due, 1), stopped):
        return
    names = ", ".join(runner.agent.name for runner in runners)
    logger.info("Taking runs of %s, up to %d at once.", names, slots)
    running = asyncio.create_task(scheduler.run())
    running.add_done_callback(lambda _: stopped.set())
    await stopped.wait()
    scheduler.drain()
    logger.info("Draining: work under way has %g s to end.", drain)
    await scheduler.stop(drain)
    await running


async def _work(
    work: Callable[[], Awaitable[None]], stop: Callable[[], None], service: SessionService
) -> None:
    loop = asyncio.get_running_loop()

    def drain(*_: object) -> None:
        for number in SIGNALS:  # A second signal ends the process. The runs survive that too.
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stop)

    for number in SIGNALS:
        signal.signal(number, drain)
        with suppress(NotImplementedError):  # This wakes the loop, whichever thread is signalled.
            loop.add_signal_handler(number, drain)
    try:
        await work()
    finally:
        await service.close()
