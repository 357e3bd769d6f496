"""`retinue multiagent run`: a system test. `chaos` and `explore` take its options too."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from retinue.cli import files, loading, options, output
from retinue.cli.errors import reporting
from retinue.kernel import Allow, BaseAgent, Decision, Pending, UsageError, choices

if TYPE_CHECKING:
    from retinue.testing import system

BROKEN = 9

Orchestrator = Annotated[
    str,
    Option(
        "--orchestrator",
        "--agent",
        metavar="AGENT",
        help="An agent or a plain function: file.py[:name] or module[:name].",
    ),
]
Counterparties = Annotated[
    str | None, Option("--counterparties", metavar="FILE", help="The personas, in JSON or YAML.")
]
Input = Annotated[
    str | None,
    Option("--input", "-i", metavar="INPUT", help="A function's JSON, or an agent's message."),
]
Expect = Annotated[
    list[str] | None,
    Option("--expect", metavar="TEXT", help="The final output must contain this. Repeatable."),
]
Out = Annotated[str | None, Option("--out", metavar="FILE", help="Save the report as JSON.")]
Recording = Annotated[
    str | None, Option("--recording", metavar="FILE", help="Replay model and tool calls from it.")
]
Record = Annotated[
    str | None, Option("--record", metavar="FILE", help="Make live calls, and save them in it.")
]
Live = Annotated[
    bool, Option("--live", help="Make live calls, from the first one that is not recorded.")
]
LiveTools = Annotated[bool, Option("--live-tools", help="Let tools really run, but not models.")]
Real = Annotated[
    list[str] | None,
    Option("--real", metavar="AGENT", help="A real agent that a function may delegate to."),
]
Approve = Annotated[bool, Option("--approve", help="Allow each tool call that needs approval.")]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", help="By default 60, or no limit for a live run."),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Test a system of agents as a system.")
    group.command()(run)
    app.add_typer(group, name="multiagent")


def run(
    orchestrator: Orchestrator,
    counterparties: Counterparties = None,
    input: Input = None,
    expect: Expect = None,
    out: Out = None,
    recording: Recording = None,
    record: Record = None,
    live: Live = False,
    live_tools: LiveTools = False,
    real: Real = None,
    approve: Approve = False,
    timeout: Timeout = None,
    model: options.Model = None,
    limit: options.Limit = None,
    mermaid: Annotated[bool, Option("--mermaid", help="Write the messages as a diagram.")] = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Run an orchestrator against personas, and judge it. Exits with 9 if it is broken."""
    with reporting(as_json, debug):
        if as_json and mermaid:
            raise UsageError("Give one of --json and --mermaid. --out saves the JSON with either.")
        test = load_test(
            orchestrator,
            counterparties,
            input=input,
            expect=expect,
            recording=recording,
            live=live or record is not None,
            live_tools=live_tools,
            real=real,
            approve=approve,
            timeout=timeout,
            model=model,
            limit=limit,
        )
        report = test.run(record=record)
        if as_json:
            output.write_json(report)
        else:
            output.write(report.to_mermaid() if mermaid else str(report))
        if report.traceback and not as_json:
            output.tell(report.traceback.rstrip())
        say = output.tell if as_json or mermaid else output.write
        if record is not None and report.error is None:
            say(f"multiagent: recording -> {record}")
        if out is not None:
            save(out, report.to_json() + "\n")
            say(f"multiagent: report -> {out}")
        if (report.error or "").startswith("TimeoutError") and _threads_remain():
            os._exit(BROKEN)  # Python would wait for the orchestrator's stuck workers.
        if not report.healthy:
            raise typer.Exit(BROKEN)


def load_test(
    orchestrator: str,
    counterparties: str | None,
    *,
    input: str | None = None,
    expect: Sequence[str] | None = None,
    recording: str | None = None,
    live: bool = False,
    live_tools: bool = False,
    real: Sequence[str] | None = None,
    approve: bool = False,
    timeout: float | None = None,
    model: str | None = None,
    limit: Sequence[str] | None = None,
) -> system.SystemTest:
    """The test that these options describe. From here on, what user code prints goes to stderr."""
    from retinue.testing import system
    from retinue.testing.crew import load_crew

    files.load_env()
    output.reserve()
    crew, root = load_crew(counterparties), load_orchestrator(orchestrator)
    if real and isinstance(root, BaseAgent):
        raise UsageError("--real is for a function. An agent's own are real unless in the crew.")
    crew |= {agent.name: agent for agent in map(_load_agent, real or ())}
    settings = system.Options(
        name=orchestrator,
        input=_parse_input(input, root),
        expect=expect or (),
        recording=recording,
        live=live,
        live_tools=live_tools,
        decide=_approve if approve else None,
        model=model,
        limits=options.parse_limits(limit or ()),
    )
    if timeout is not None:
        settings["timeout"] = timeout
    return system.SystemTest(root, crew, **settings)


def load_orchestrator(spec: str) -> system.Orchestrator:
    """The agent or function that `spec` names. With no name it is the file's root agent."""
    source, colon, name = spec.rpartition(":")
    if not (colon and name) or spec.endswith(".py"):
        return _load_agent(spec)
    with loading.offline(spec):
        module = loading.import_source(source)
    found: object = module
    for part in name.split("."):
        if not hasattr(found, part):
            valid = [key for key, value in vars(module).items() if _could_run(value, module)]
            raise UsageError(f"{source} has no {name!r}. {choices(name, valid)}")
        found = getattr(found, part)
    if not (isinstance(found, BaseAgent) or callable(found)):
        raise UsageError(f"{spec} is a {type(found).__name__}. Name an agent or a function.")
    return found


def save(path: str, text: str) -> None:
    """Write a report, and the folders that lead to it."""
    with suppress(OSError):  # Writing the file then says what is wrong.
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    files.write_whole(path, text)


def _load_agent(spec: str) -> BaseAgent:
    with loading.offline(spec):
        return loading.load_agent(spec)


def _threads_remain() -> bool:
    others = set(threading.enumerate()) - {threading.main_thread()}
    # An executor's threads are waited for even if they are daemons.
    return any(not t.daemon or t.name.startswith(("ThreadPoolExecutor", "asyncio")) for t in others)


def _could_run(value: object, module: Any) -> bool:
    own = callable(value) and getattr(value, "__module__", None) == module.__name__
    return own or isinstance(value, BaseAgent)


def _parse_input(text: str | None, root: system.Orchestrator) -> Any:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if isinstance(root, BaseAgent):
            return text
        raise UsageError(
            f"--input is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            """A function takes JSON, such as '{"topic": "tides"}' or '"tides"'."""
        ) from None
    return value if isinstance(value, str) or not isinstance(root, BaseAgent) else text


def _approve(pending: Pending) -> Decision | None:
    return Allow() if pending.kind == "approval" else None
