"""`retinue check`: find mistakes before spending."""

from __future__ import annotations

import sys
from typing import Annotated

from typer import Exit, Option

from retinue.cli import files, options, output
from retinue.cli.errors import FAILED, reporting
from retinue.cli.loading import load_agent, offline
from retinue.cli.text import command, count, safe
from retinue.kernel import BaseAgent


def check(
    agent: options.Agent,
    state: Annotated[
        list[str] | None,
        Option("--state", metavar="KEY", help="A state key that the caller gives."),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on a warning too.")] = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Find mistakes in a system, with no model call."""
    from retinue.analysis import checks

    with reporting(as_json, debug), offline(agent):
        output.reserve()
        files.load_env()
        root, keys = load_agent(agent), state or []
        findings = checks.check(root, state=keys, defined=_beside(root))
        unlisted = checks.unlisted(root)
        errors = sum(finding.severity == "error" for finding in findings)
        warnings = len(findings) - errors
        if as_json:
            again = command("check", *(f"--state={key}" for key in keys), "--", agent)
            output.write_json(
                {
                    "agent": root.name,
                    "errors": errors,
                    "warnings": warnings,
                    "findings": findings,
                    "servers_not_checked": unlisted,
                    "command": again,
                }
            )
        elif findings:
            total = f"{count(errors, 'error')}, {count(warnings, 'warning')}."
            output.write(safe("\n".join([*map(str, findings), total])))
        else:
            output.write(f"No mistakes found in {root.name}.")
        for name in () if as_json else unlisted:
            output.write(
                f"Not checked: the tools of the MCP server {name!r}, and so the names in "
                "permissions. To have them checked, name its tools with only=."
            )
        if errors or (strict and warnings):
            raise Exit(FAILED)


def _beside(root: BaseAgent) -> list[BaseAgent]:
    """The agents at the top level of each module that has `root` there."""
    found: list[BaseAgent] = []
    for module in list(sys.modules.values()):
        values = list(getattr(module, "__dict__", {}).values())
        if any(value is root for value in values):
            found += [value for value in values if issubclass(type(value), BaseAgent)]
    return found
