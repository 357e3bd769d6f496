"""What `chaos` and `explore` share: a system test that is run many times, and its report."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Exit, Option

from retinue.cli import multiagent, output
from retinue.cli.errors import LIBRARIES
from retinue.cli.text import command, glimpse, safe

if TYPE_CHECKING:
    from retinue.testing import system

Seed = Annotated[int, Option("--seed", metavar="N", help="Decides all that is drawn by chance.")]
# The options that say which test this is, by the names that `load_test` takes.
TEST = (
    *("orchestrator", "counterparties", "input", "expect", "recording", "live", "real"),
    *("approve", "timeout", "model", "limit"),
)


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
