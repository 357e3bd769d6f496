"""`retinue backtest` and `retinue eval`: what a change does, before it ships."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Argument, Exit, Option

from retinue.cli import options
from retinue.cli.errors import BROKEN, FAILED
from retinue.cli.loading import agents, files
from retinue.cli.options import Many
from retinue.cli.render import output
from retinue.kernel import BaseAgent, UsageError, to_jsonable
from retinue.runner import Runner

if TYPE_CHECKING:
    from retinue.testing import Case, EvalReport, WorkProgress

Model = Annotated[
    str | None, Option("--model", metavar="MODEL", help="Answers in place of every agent's own.")
]
Db = Annotated[
    str | None, Option("--db", metavar="DB", help="Keep the work here, to go on with it later.")
]
Concurrency = Annotated[int, Option(metavar="N", min=1, help="Work on this many at once.")]


async def backtest(
    agent: options.Agent,
    source: Annotated[str, Argument(metavar="SOURCE", help="A database, or JSON lines.")],
    model: Model = None,
    trials: Annotated[
        int, Option(metavar="N", min=0, help="Ask again so often where a step differs.")
    ] = 3,
    judge: Annotated[str | None, Option(metavar="MODEL", help="Compares wording.")] = None,
    max_changed: Annotated[
        int, Option(metavar="N", min=0, help="So many conversations may change.")
    ] = 0,
    limit: Annotated[
        Many, Option(metavar="N|NAME=N", help="Only N conversations, or a limit such as cost=5.")
    ] = None,
    db: Db = None,
    app: options.App = "app",
    concurrency: Concurrency = 8,
    as_json: options.Json = False,
) -> None:
    """Ask today's agent at each recorded model call. Exits with 9 if it acts otherwise."""
    from retinue.testing import backtest_async

    counts = [int(each) for each in limit or () if each.isdecimal()]
    report = await backtest_async(
        _load(agent),
        source,
        model=model,
        limit=counts[-1] if counts else None,
        trials=trials,
        judge=judge,
        db=db,
        app_name=app,
        limits=options.parse_limits([each for each in limit or () if not each.isdecimal()]),
        concurrency=concurrency,
        progress=_tell,
    )
    output.write_either(as_json, to_jsonable(report) | {"changed": report.changed}, str(report))
    if len({*report.changed, *(gap.session_id for gap in report.unfollowed)}) > max_changed:
        raise Exit(BROKEN)
    if report.errors:
        raise Exit(FAILED)


@dataclass(frozen=True, kw_only=True)
class EvalFlags:
    agent: options.Agent
    cases: Annotated[str, Argument(metavar="CASES", help="JSON lines, or YAML.")]
    trials: Annotated[int, Option(metavar="N", min=1, help="Try each case so often.")] = 1
    model: Model = None
    user_model: Annotated[
        str | None, Option(metavar="MODEL", help="Plays the simulated users.")
    ] = None
    scorer: Annotated[
        Many, Option(metavar="FILE:NAME", help="A function that scores a trial. Repeatable.")
    ] = None
    stand_in: Annotated[
        Many, Option(metavar="FILE:NAME", help="Stands in for the tool of its name. Repeatable.")
    ] = None
    live_tools: Annotated[
        bool, Option("--live-tools", help="Let tools and steps with effects really run.")
    ] = False
    baseline: Annotated[
        str | None, Option(metavar="FILE", help="Compare with this report of --json.")
    ] = None
    min_pass: Annotated[
        float, Option(metavar="RATE", min=0, max=1, help="The lowest pass rate, as in 0.9.")
    ] = 0
    junit: Annotated[str | None, Option(metavar="FILE", help="Save the trials as XML.")] = None
    limit: options.Limit = None
    db: Db = None
    concurrency: Concurrency = 8


async def eval_(flags: EvalFlags, as_json: options.Json = False) -> None:
    """Try an agent on cases. Exits with 9 below --min-pass, or if it is worse than --baseline."""
    from retinue.testing import evaluate_async
    from retinue.testing.evaluation.cases import as_junit, load_cases

    root, cases = _load(flags.agent), load_cases(flags.cases)
    before = None if flags.baseline is None else _read_baseline(flags.baseline, cases)
    report = await evaluate_async(
        root,
        cases,
        trials=flags.trials,
        scorers=[_function(spec) for spec in flags.scorer or ()],
        tools={spec.rpartition(":")[2]: _function(spec) for spec in flags.stand_in or ()},
        live_tools=flags.live_tools,
        model=flags.model,
        user_model=flags.user_model,
        db=flags.db,
        limits=options.parse_limits(flags.limit),
        concurrency=flags.concurrency,
        progress=_tell,
    )
    comparison = report.compare(before) if before else None
    figures = {
        "pass_rate": report.pass_rate,
        "interval": report.interval,
        "pass_k": {k: report.pass_k(k) for k in range(1, flags.trials + 1)},
        "errors": report.errors,
        "comparison": comparison,
    }
    text = f"{report}\n{comparison}" if comparison else str(report)
    output.write_either(as_json, to_jsonable(report) | figures, text)
    if flags.junit is not None:
        output.write_file(flags.junit, as_junit(report))
    if report.pass_rate < flags.min_pass or (comparison and comparison.verdict == "worse"):
        raise Exit(BROKEN)
    if report.errors and not flags.min_pass:
        raise Exit(FAILED)


def _load(spec: str) -> BaseAgent | Runner:
    files.load_env()
    output.reserve()
    with agents.offline(spec):
        return agents.load_agent(spec)


def _function(spec: str) -> Callable[..., Any]:
    found = agents.split(spec)[1] and agents.load(spec, functions=True)
    if not callable(found):
        raise UsageError(f"{spec} names no function. Write it as file.py:name.")
    return found


def _read_baseline(path: str, cases: "Sequence[Case]") -> "EvalReport":
    from retinue.testing import EvalReport

    try:
        report = msgspec.json.decode(files.read_text(path, files.MAX_IMPORT), type=EvalReport)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is no report: {error}. Save one with eval --json.") from None
    if {trial.case.id for trial in report.trials}.isdisjoint(case.id for case in cases):
        raise UsageError(f"{path} has none of these cases. Evaluate it on the same ones.")
    return report


def _tell(progress: "WorkProgress") -> None:
    """At most ten lines and the estimate, so that a log stays short."""
    if progress.done * 10 // progress.total != (progress.done - 1) * 10 // progress.total:
        output.tell(str(progress))
