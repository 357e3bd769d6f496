"""`retinue explore`: a system test in each order of its parallel work."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Context, Option

from retinue.cli import multiagent, options
from retinue.cli.diff import contrast, parting
from retinue.cli.errors import reporting
from retinue.cli.repeating import Seed, repeating
from retinue.cli.text import count, glimpse

if TYPE_CHECKING:
    from retinue.testing.explore import ExploreReport


def explore(
    ctx: Context,
    orchestrator: multiagent.Orchestrator,
    counterparties: multiagent.Counterparties = None,
    input: multiagent.Input = None,
    expect: multiagent.Expect = None,
    out: multiagent.Out = None,
    recording: multiagent.Recording = None,
    record: multiagent.Record = None,
    live: multiagent.Live = False,
    live_tools: Annotated[bool, Option("--live-tools", hidden=True)] = True,
    real: multiagent.Real = None,
    approve: multiagent.Approve = False,
    timeout: multiagent.Timeout = None,
    model: options.Model = None,
    limit: options.Limit = None,
    order: Annotated[
        list[str] | None, Option("--order", metavar="ID", help="Only this order. Repeatable.")
    ] = None,
    max_orders: Annotated[
        int, Option(metavar="N", min=1, help="Try this many orders one by one (200).")
    ] = 200,
    samples: Annotated[
        int, Option(metavar="N", min=0, help="If there are more, draw this many (100).")
    ] = 100,
    seed: Seed = 0,
    patience: Annotated[
        float, Option(metavar="SECONDS", help="Wait so long for a branch's next call (0.5).")
    ] = 0.5,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Run a system's parallel work in every order. Exits with 9 if two disagree."""
    from retinue.testing.explore import PATIENCE, run_explore

    with reporting(as_json, debug), repeating("explore", ctx.params) as setup:
        report = run_explore(
            setup.test.orchestrator,
            setup.test.crew,
            rebuild=setup.rebuild,
            orders=order or (),
            max_orders=max_orders,
            samples=samples,
            seed=seed,
            patience=patience,
            **setup.test.options,
        )
        data, again = msgspec.to_builtins(report), ""
        if found := report.disagreement:
            waits = None if patience == PATIENCE else patience
            again = setup.command(order=[found.a.id, found.b.id], patience=waits)
            data["disagreement"]["command"] = again
        setup.finish(data, _lines(report, again))


def _lines(report: ExploreReport, again: str) -> Iterator[str]:
    if found := report.disagreement:
        yield "BROKEN: two orders disagree"
        for side, order in ("A", found.a), ("B", found.b):
            calls = ", ".join(order.calls) or "all branches at once, as they come"
            yield f"  {side} is order {order.id}: {glimpse(calls)}"
        yield from contrast(found.a.outcome, found.b.outcome)
        yield from (f"  {line}" for line in (parting(found.difference) if found.difference else ()))
        yield f"  reproduce: {again}"
    rest = "" if found else ", which is all" if report.complete else ", and there may be more"
    yield f"{count(report.orders, 'order')} tried{rest}"
