"""`retinue graph`: draw a system."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from retinue.cli import files, options, output
from retinue.cli.errors import reporting
from retinue.cli.loading import load_agent, offline
from retinue.kernel import UsageError, choices

FORMATS = ("tree", "mermaid", "dot")


def graph(
    agent: options.Agent,
    form: Annotated[
        str, Option("--format", metavar="FORMAT", help="tree (the default), mermaid or dot.")
    ] = "tree",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Draw a system as a tree, Mermaid or DOT."""
    from retinue.analysis import Diagram

    with reporting(as_json, debug), offline(agent):
        if form not in FORMATS:
            raise UsageError(f"There is no format {form!r}. {choices(form, FORMATS)}")
        output.reserve()
        files.load_env()
        diagram = Diagram(load_agent(agent))
        if as_json:
            output.write_json({"nodes": diagram.nodes, "edges": diagram.edges})
        else:
            output.write(getattr(diagram, form)())
