"""`retinue multiagent run`, `chaos` and `explore`: a system test, run once or many times."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Exit, Option

from retinue.cli import options
from retinue.cli.errors import BROKEN
from retinue.cli.loading import agents, files, modules
from retinue.cli.options import Many
from retinue.cli.render import output, reports
from retinue.cli.render.text import as_flags, command, safe
from retinue.kernel import Allow, BaseAgent, Decision, Pending, UsageError
from retinue.runner.derived import agent_of

if TYPE_CHECKING:
    from retinue.testing.chaos import ChaosReport
    from retinue.testing.explore import ExploreReport
    from retinue.testing.system.run import Orchestrator, SystemTest

Seed = Annotated[int, Option(metavar="N", help="Decides all that is drawn by chance.")]


@dataclass(frozen=True, kw_only=True)
class SystemFlags:
    """The options that describe a system test. Each field is named as its flag."""

    orchestrator: Annotated[
        str,
        Option(
            "--orchestrator",
            "--agent",
            metavar="AGENT",
            help="An agent or a plain function: file.py[:name] or module[:name].",
        ),
    ]
    counterparties: Annotated[
        str | None, Option(metavar="FILE", help="The personas, in JSON or YAML.")
    ] = None
    input: Annotated[
        str | None,
        Option("--input", "-i", metavar="INPUT", help="A function's JSON, or an agent's message."),
    ] = None
    expect: Annotated[
        Many, Option(metavar="TEXT", help="The final output must contain this. Repeatable.")
    ] = None
    out: Annotated[str | None, Option(metavar="FILE", help="Save the report as JSON.")] = None
    recording: Annotated[
        str | None, Option(metavar="FILE", help="Replay models, tools and steps from it.")
    ] = None
    record: Annotated[
        str | None, Option(metavar="FILE", help="Ask live models, and save the run in it.")
    ] = None
    live: Annotated[
        bool, Option("--live", help="Ask live models, from the first call not recorded.")
    ] = False
    live_tools: Annotated[
        bool, Option("--live-tools", help="Let tools and steps really run, effects and all.")
    ] = False
    tool: Annotated[
        Many, Option(metavar="MODULE:FUNCTION", help="Record and replay it. Repeatable.")
    ] = None
    allow_tool: Annotated[
        Many, Option(metavar="NAME", help="Let a crew run this tool unseen. Repeatable.")
    ] = None
    real: Annotated[
        Many, Option(metavar="AGENT", help="A real agent that a function may delegate to.")
    ] = None
    approve: Annotated[
        bool, Option("--approve", help="Allow each tool call that needs approval.")
    ] = False
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="By default 60, or no limit for a live run.")
    ] = None
    model: options.Model = None
    limit: options.Limit = None

    @contextmanager
    def loaded(self) -> Iterator["SystemTest"]:
        """From here on, what the user's code prints goes to standard error."""
        from retinue.testing.system.inputs import load_crew
        from retinue.testing.system.run import Options, SystemTest, loaded

        files.load_env()
        output.reserve()
        crew = load_crew(self.counterparties)
        settings = Options(
            expect=self.expect or (),
            recording=self.recording,
            live=self.live or self.record is not None,
            live_tools=self.live_tools,
            tools=self.tool,
            allow_tools=self.allow_tool or (),
            decide=_approve if self.approve else None,
            model=self.model,
            limits=options.parse_limits(self.limit),
        )
        if self.timeout is not None:
            settings["timeout"] = self.timeout
        with loaded(self.orchestrator, settings, _load_root) as root:
            is_agent = isinstance(agent_of(root), BaseAgent)
            if self.real and is_agent:
                raise UsageError(
                    "--real is for a function. An agent's own are real unless in the crew."
                )
            for spec in self.real or ():
                with agents.offline(spec):
                    agent = agents.as_agent(agents.load_agent(spec))
                crew[agent.name] = agent
            settings["input"] = _parse_input(self.input, for_agent=is_agent)
            yield SystemTest(root, crew, **settings)


def _load_root(spec: str) -> "Orchestrator":
    with agents.offline(spec):
        return agents.load(spec, functions=True)


def run(
    flags: SystemFlags,
    mermaid: Annotated[bool, Option("--mermaid", help="Write the messages as a diagram.")] = False,
    as_json: options.Json = False,
) -> None:
    """Run an orchestrator against personas, and judge it. Exits with 9 if it is broken."""
    if as_json and mermaid:
        raise UsageError("Give one of --json and --mermaid. --out saves the JSON with either.")
    with flags.loaded() as test:
        report = test.run(record=flags.record)
    output.write_either(as_json, report, report.to_mermaid() if mermaid else str(report))
    if report.traceback and not as_json:
        output.tell(report.traceback.rstrip())
    say = output.tell if as_json or mermaid else output.write
    if flags.record is not None and report.error is None:
        say(f"multiagent: recording -> {flags.record}")
    if flags.out is not None:
        _save(flags.out, report)
        say(f"multiagent: report -> {flags.out}")
    if not report.healthy:
        raise Exit(BROKEN)


def chaos(
    flags: SystemFlags,
    fault: Annotated[
        Many,
        Option(
            "--fault", metavar="FAULT", help="Only this kind of fault, or this one. Repeatable."
        ),
    ] = None,
    max_faults: Annotated[
        int, Option(metavar="N", min=0, help="Sample this many faults, crashes aside.")
    ] = 200,
    seed: Seed = 0,
    strict: Annotated[
        bool, Option("--strict", help="Break on every finding, and on an output not compared.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Crash a system at every write, and inject faults. Exits with 9 if it is broken."""
    from retinue.testing.chaos import run_chaos

    runs = ManyRuns("chaos", flags, as_json)
    with runs.loaded() as test:
        report = run_chaos(
            test.given,
            test.crew,
            rebuild=runs.rebuild,
            faults=fault or (),
            max_faults=max_faults,
            seed=seed,
            strict=strict,
            **test.options,
        )
    data = msgspec.to_builtins(report)
    for result in data["results"]:
        result["command"] = runs.command(fault=result["fault"], seed=seed or None, strict=strict)
    commands = {result["fault"]: result["command"] for result in data["results"]}
    runs.finish(report, data, reports.chaos_lines(report, commands))


def explore(
    flags: SystemFlags,
    order: Annotated[Many, Option(metavar="ID", help="Only this order. Repeatable.")] = None,
    max_orders: Annotated[
        int, Option(metavar="N", min=1, help="Try this many orders one by one.")
    ] = 200,
    samples: Annotated[
        int, Option(metavar="N", min=0, help="If there are more, draw this many.")
    ] = 100,
    seed: Seed = 0,
    patience: Annotated[
        float, Option(metavar="SECONDS", help="Wait so long for a branch's next call.")
    ] = 0.5,
    as_json: options.Json = False,
) -> None:
    """Run a system's parallel work in every order. Exits with 9 if two disagree."""
    from retinue.testing.explore import PATIENCE, run_explore

    runs = ManyRuns("explore", flags, as_json)
    with runs.loaded() as test:
        report = run_explore(
            test.given,
            test.crew,
            rebuild=runs.rebuild,
            orders=order or (),
            max_orders=max_orders,
            samples=samples,
            seed=seed,
            patience=patience,
            **test.options,
        )
    data, again = msgspec.to_builtins(report), ""
    if found := report.disagreement:
        waits = None if patience == PATIENCE else patience
        again = runs.command(order=[found.a.id, found.b.id], patience=waits)
        data["disagreement"]["command"] = again
    runs.finish(report, data, reports.explore_lines(report, again))


class ManyRuns:
    """What `chaos` and `explore` share: loading the test afresh, and reporting on it."""

    def __init__(self, name: str, flags: SystemFlags, as_json: bool) -> None:
        if flags.live_tools:
            output.tell(f"{name}: tools and steps really run, once or more in each of many runs.")
        # A run's warnings would be logged again by every run after it.
        logging.getLogger("retinue").addHandler(logging.NullHandler())
        self._forget_modules = modules.checkpoint(agents.split(flags.orchestrator)[0])
        self._name, self._flags, self._as_json = name, flags, as_json

    @contextmanager
    def loaded(self) -> Iterator["SystemTest"]:
        """The test, on the recording that it has first made if it was asked to."""
        if (record := self._flags.record) is not None:
            with self._flags.loaded() as test:
                test.run(record=record)
            self._flags = replace(self._flags, recording=record, record=None)
            self._forget_modules()
        with self._flags.loaded() as test:
            if not (self._flags.input or "").isprintable():  # As JSON it can be shown and pasted.
                self._flags = replace(self._flags, input=json.dumps(test.options["input"]))
            yield test

    def rebuild(self) -> "Orchestrator":
        """Import the user's code afresh, so that its globals are as in a new process."""
        self._forget_modules()
        return _load_root(self._flags.orchestrator)

    def command(self, **more: Any) -> str:
        """This test as a command, with `more` options."""
        return command(self._name, *as_flags(**asdict(self._flags) | {"out": None} | more))

    def finish(
        self, report: "ChaosReport | ExploreReport", data: Any, lines: Iterable[str]
    ) -> None:
        """Write the report, which is `data` as JSON and `lines` as text, and exit as it says."""
        lines = reports.with_verdict(report, lines, self.command())
        text = "\n".join(safe(f"{self._name}: {line}") for line in lines)
        output.write_either(self._as_json, data, text)
        if self._flags.out is not None:
            _save(self._flags.out, data)
        if not report.healthy:
            raise Exit(BROKEN)


def _save(path: str, report: object) -> None:
    with suppress(OSError):  # Writing the file then says what is wrong.
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    output.write_file(path, msgspec.json.format(msgspec.json.encode(report)).decode() + "\n")


def _parse_input(text: str | None, *, for_agent: bool) -> Any:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if for_agent:
            return text
        raise UsageError(
            f"--input is not valid JSON: {error}. "
            """A function takes JSON, such as '{"topic": "tides"}' or '"tides"'."""
        ) from None
    return text if for_agent and not isinstance(value, str) else value


def _approve(pending: Pending) -> Decision | None:
    return Allow() if pending.kind == "approval" else None
