"""`retinue chaos`: a system test under crashes and faults. `explore` is set up in the same way."""

from __future__ import annotations

import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Context, Exit, Option

from retinue.cli import multiagent, options, output
from retinue.cli.diff import contrast
from retinue.cli.errors import LIBRARIES, reporting
from retinue.cli.text import command, count, glimpse, safe

if TYPE_CHECKING:
    from retinue.testing import system
    from retinue.testing.chaos import ChaosReport

Seed = Annotated[int, Option("--seed", metavar="N", help="Decides all that is drawn by chance.")]
# The options that say which test this is, by the names that `load_test` takes.
TEST = (
    *("orchestrator", "counterparties", "input", "expect", "recording", "live", "real"),
    *("approve", "timeout", "model", "limit"),
)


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


@contextmanager
def repeating(name: str, given: Mapping[str, Any]) -> Iterator[Setup]:
    output.tell(f"{name}: function tools really run, once or more in each of many runs.")
    # A run's warnings would be logged again by every run after it.
    logger, quiet = logging.getLogger("retinue"), logging.NullHandler()
    logger.addHandler(quiet)
    try:
        yield Setup(name, given)
    finally:
        logger.removeHandler(quiet)


class Setup:
    """The test that the options `given` to the command `name` describe."""

    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        self.name = name
        self.given = given
        self.flags = {option: given[option] for option in TEST}
        self._modules, self._path = set(sys.modules), sys.path.copy()
        if given["record"] is not None:
            live = multiagent.load_test(**{**self.flags, "live": True})
            live.run(record=given["record"])
            self.flags["recording"] = given["record"]
            self._forget()
        self.test = multiagent.load_test(**self.flags)
        if not (self.flags["input"] or "").isprintable():  # As JSON it can be shown and pasted.
            self.flags["input"] = json.dumps(self.test.options["input"])

    def rebuild(self) -> system.Orchestrator:
        """Import the user's code afresh, so that its globals are as in a new process."""
        self._forget()
        return multiagent.load_orchestrator(self.flags["orchestrator"])

    def command(self, **more: Any) -> str:
        """This test as a command, with `more` options."""
        words = []
        for option, value in {**self.flags, **more}.items():
            for each in value if isinstance(value, list | tuple) else [value]:
                if each is not None and each is not False:
                    words += [f"--{option}"] if each is True else [f"--{option}", str(each)]
        return command(self.name, *words)

    def finish(self, data: dict[str, Any], lines: Iterator[str]) -> None:
        """Write the report, which is `data` as JSON and `lines` as text, and exit as it says."""
        if self.given["as_json"]:
            output.write_json(data)
        else:
            *findings, tally = lines
            if "output" in data["not_compared"]:
                tally += "; output not compared"
            if data["baseline"]["verdict"] != "healthy":
                findings[:0] = _broken(data["baseline"], self.command())
            notes = [line for note in data["notes"] for line in f"note: {note}".splitlines()]
            for line in *findings, *notes, f"{tally} -> {data['verdict'].upper()}":
                output.write(safe(f"{self.name}: {line}"))
        if (out := self.given["out"]) is not None:
            multiagent.save(out, msgspec.json.format(msgspec.json.encode(data)).decode() + "\n")
        if data["verdict"] != "healthy":
            raise Exit(multiagent.BROKEN)

    def _forget(self) -> None:
        # The orchestrator's own package is the user's even if it is installed.
        own = self.flags["orchestrator"].partition(":")[0].partition(".")[0]
        for name in set(sys.modules) - self._modules:
            file = str(getattr(sys.modules[name], "__file__", None) or "")
            package = name.partition(".")[0]
            installed = package == "retinue" or file.startswith(LIBRARIES) or "-packages" in file
            if file.endswith(".py") and (package == own or not installed):
                del sys.modules[name]
        sys.path[:] = self._path


def _broken(baseline: Mapping[str, Any], again: str) -> Iterator[str]:
    yield "BROKEN: the run is broken even when it is left alone"
    for name in "error", "unknown_agents", "missed":
        if baseline[name]:
            yield f"  {name.replace('_', ' ')}: {glimpse(str(baseline[name]))}"
    yield f"  reproduce: {again}"
