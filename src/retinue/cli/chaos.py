"""`retinue chaos`: a system test under crashes and faults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Context, Option

from retinue.cli import multiagent, options
from retinue.cli.diff import contrast
from retinue.cli.errors import reporting
from retinue.cli.repeating import Seed, repeating
from retinue.cli.text import count, glimpse

if TYPE_CHECKING:
    from retinue.testing.chaos import ChaosReport


def chaos(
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
    fault: Annotated[
        list[str] | None,
        Option(
            "--fault", metavar="FAULT", help="Only this kind of fault, or this one. Repeatable."
        ),
    ] = None,
    max_faults: Annotated[
        int, Option(metavar="N", min=0, help="Sample this many faults, crashes aside (200).")
    ] = 200,
    seed: Seed = 0,
    strict: Annotated[
        bool, Option("--strict", help="Break on every finding, and on an output not compared.")
    ] = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Crash a system at every write, and inject faults. Exits with 9 if it is broken."""
    from retinue.testing.chaos import run_chaos

    with reporting(as_json, debug), repeating("chaos", ctx.params) as setup:
        test = setup.test
        report = run_chaos(
            test.orchestrator,
            test.crew,
            rebuild=setup.rebuild,
            faults=fault or (),
            max_faults=max_faults,
            seed=seed,
            strict=strict,
            **test.options,
        )
        commands = {
            result.fault: setup.command(fault=result.fault, seed=seed or None, strict=strict)
            for result in report.results
        }
        data = msgspec.to_builtins(report)
        for result in data["results"]:
            result["command"] = commands[result["fault"]]
        setup.finish(data, _lines(report, commands))


def _lines(report: ChaosReport, commands: Mapping[str, str]) -> Iterator[str]:
    for found in report.findings:
        yield glimpse(f"{'BROKEN' if found.breaks else 'warning'}: {found.what}: {found.effect}")
        if found.effect == "swallowed":
            yield "  The run gave its usual answer, and tried nothing again."
        yield from contrast(found.before, found.after, ("usually", "now    "))
        yield f"  reproduce: {commands[found.fault]}"
    effects = Counter(result.effect for result in report.results)
    if effects["not judged"]:
        yield "note: not judged are faults that led where the recording or the personas do not go"
    tally = ", ".join(f"{number} {effect}" for effect, number in effects.most_common())
    yield count(len(report.results), "fault") + (f": {tally}" if tally else "")
