"""`retinue check` and `retinue graph`: look at a system without running it."""

import asyncio
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from retinue.cli import options
from retinue.cli.errors import FAILED
from retinue.cli.loading import files
from retinue.cli.loading.agents import as_agent, load_system, offline
from retinue.cli.render import output
from retinue.cli.render.text import command, count, safe
from retinue.kernel import BaseAgent, UsageError, choices
from retinue.pool.serving import PoolOutline
from retinue.runner import Runner
from retinue.runner.derived import agent_of

if TYPE_CHECKING:
    from retinue.testing.replay.unfinished import ReplayVerdict

FORMATS = ("tree", "mermaid", "dot")


def check(
    agent: options.Agent,
    state: Annotated[
        options.Many, Option(metavar="KEY", help="A state key that the caller gives.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on a warning too.")] = False,
    db: Annotated[
        str | None, Option("--db", metavar="DB", help="Also replay its unfinished runs.")
    ] = None,
    app: options.App = "app",
    as_json: options.Json = False,
) -> None:
    """Find mistakes in a system, with no model call."""
    from retinue.analysis import checks

    root, keys = as_agent(loaded := _load(agent)), state or []
    findings = checks.check(root, state=keys, defined=_beside(agent_of(loaded)))
    unlisted = checks.unlisted(root)
    errors = sum(finding.severity == "error" for finding in findings)
    warnings = len(findings) - errors
    facts = {
        "agent": root.name,
        "errors": errors,
        "warnings": warnings,
        "findings": findings,
        "servers_not_checked": unlisted,
        "command": command("check", *(f"--state={key}" for key in keys), "--", agent),
    }
    total = f"{count(errors, 'error')}, {count(warnings, 'warning')}."
    lines = [*map(str, findings), total if findings else f"No mistakes found in {root.name}."]
    lines += [
        f"Not checked: the tools of the MCP server {name!r}, and so the names in "
        "permissions. To have them checked, name its tools with only=."
        for name in unlisted
    ]
    if db is not None:
        runs = asyncio.run(_replayed(loaded, options.existing(db), app))
        unfit = [run for run in runs if run.verdict in ("mismatch", "broken")]
        foreign = [run for run in runs if run.verdict == "foreign"]
        facts["replayed"] = len(runs) - len(foreign)
        facts["runs"] = [run._asdict() for run in (*unfit, *foreign)]
        lines += _replay_lines(len(runs) - len(foreign), unfit, foreign)
        errors, warnings = errors + len(unfit), warnings + len(foreign)
    output.write_either(as_json, facts, safe("\n".join(lines)))
    if errors or (strict and warnings):
        raise Exit(FAILED)


async def _replayed(root: BaseAgent | Runner, db: str, app: str) -> "list[ReplayVerdict]":
    from retinue.testing.evaluation.sources import unchanged
    from retinue.testing.replay.unfinished import replay_unfinished

    async with unchanged(db) as service:
        found: dict[str, ReplayVerdict] = {}
        for each in root.roots() if isinstance(root, PoolOutline) else [root]:
            async for run in replay_unfinished(each, service, app):
                if run.verdict != "foreign" or run.session_id not in found:
                    found[run.session_id] = run
        return list(found.values())


def _replay_lines(
    replayed: int, unfit: "list[ReplayVerdict]", foreign: "list[ReplayVerdict]"
) -> list[str]:
    what = {"mismatch": "would mismatch", "broken": "could not be replayed"}
    lines = [
        f"Session {r.session_id}, run {r.run_id}, {what[r.verdict]}: {r.reason}" for r in unfit
    ]
    lines.append(f"Replayed {count(replayed, 'unfinished run')}: {replayed - len(unfit)} fit.")
    if foreign:
        names = ", ".join(sorted({repr(run.agent) for run in foreign}))
        lines.append(
            f"Not replayed: {count(len(foreign), 'run')} of {names}. If you renamed that agent, "
            "nothing will resume them."
        )
    return lines


def graph(
    agent: options.Agent,
    form: Annotated[
        str, Option("--format", metavar="FORMAT", help="tree (the default), mermaid or dot.")
    ] = "tree",
    as_json: options.Json = False,
) -> None:
    """Draw a system as a tree, Mermaid or DOT."""
    from retinue.analysis import Diagram

    if form not in FORMATS:
        raise UsageError(f"There is no format {form!r}. {choices(form, FORMATS)}")
    diagram = Diagram(agent_of(_load(agent)))
    facts = {"nodes": diagram.nodes, "edges": diagram.edges}
    output.write_either(as_json, facts, getattr(diagram, form)())


def _load(spec: str) -> BaseAgent | Runner:
    output.reserve()
    files.load_env()
    with offline(spec):
        return load_system(spec)


def _beside(root: BaseAgent) -> list[BaseAgent]:
    """The agents at the top level of each module that has `root` there."""
    found: list[BaseAgent] = []
    for module in list(sys.modules.values()):
        values = list(getattr(module, "__dict__", {}).values())
        if any(value is root for value in values):
            found += [value for value in values if issubclass(type(value), BaseAgent)]
    return found
