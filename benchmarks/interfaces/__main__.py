"""Each feature through each interface, on each store, at a usual size and ten times that.

A figure is milliseconds of CPU, of this process and its children but not of PostgreSQL's server.
The model answers at once. The last table says which targets hold.
"""

import argparse
import asyncio
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import tables
from benchmarks.stores import CHOICES, databases

from . import desk, reads, systems, turns
from .measuring import measure

FLAT = 2  # The most that a cost may grow with its size, and be called flat.


def chosen(options):
    for group in *turns.GROUPS, *reads.GROUPS, *systems.GROUPS:
        rows = {name: row for name, row in group.rows.items() if options.only.search(name)}
        if options.tiny:
            group = replace(group, sizes=(min(group.sizes[0] // 2, 10) + 1,), calls=1)
        if rows:
            yield replace(group, rows=rows)


def cells(figures):
    return "/".join(map(tables.number, figures)), f"{figures[-1] / figures[0]:.1f}"


async def tabulate(options, folder, stores):
    """Prints the table, and returns its figures by row and store."""
    table = {}
    tables.heading("Work", "Sizes", *(cell for name in stores for cell in (name, "Growth")))
    for group in chosen(options):
        sources = stores if group.stored else {"no store": lambda: None}
        found = {s: await measure(group, db, folder, options.rounds) for s, db in sources.items()}
        sizes = f"{'/'.join(f'{n:,}' for n in group.sizes)} {group.unit}"
        for name in next(iter(found.values())):
            table[name] = {store: figures[name] for store, figures in found.items()}
            row = [cell for figures in table[name].values() for cell in cells(figures)]
            tables.row(name, sizes, *row, *["no store", ""] * (len(stores) - len(found)))
    return table


def judge(table):
    def growth(names):
        for name in names:
            for store, figures in table.get(name, {}).items():
                yield figures[-1] / figures[0], f"{name} ({store})"

    def beside(names, other, sizes=slice(None)):
        for name in names if other in table else ():
            for store, figures in table.get(name, {}).items():
                ratios = [a / b for a, b in zip(figures, table[other][store], strict=True)]
                yield max(ratios[sizes]), f"{name} ({store})"

    whole = [*reads.FROM_STORE, *reads.FROM_FILE]
    targets = [
        ("Turn 1,000 against turn 10", FLAT, growth(turns.FLAT)),
        ("A turn against a plain POST", 3, beside(turns.BESIDE_PLAIN, turns.PLAIN)),
        ("A result, events or a page, at ten times", FLAT, growth(reads.PARTS | reads.PAGES)),
        ("A whole session's time, at ten times", 13, growth(whole)),
        ("A whole session's memory, at ten times", 13, growth(f"{name}, MiB" for name in whole)),
        ("10,000 runs at once against 1,000", 13, growth([systems.CROWD])),
        ("`fs_grep` against grep", 4, beside([systems.FS_GREP], systems.GREP, slice(-1, None))),
    ]
    verdicts = []
    for target, most, found in targets:
        if ratios := sorted(found, reverse=True):
            over = "; ".join(f"{name} {ratio:.1f}" for ratio, name in ratios if ratio > most)
            verdicts.append((target, most, f"{ratios[0][0]:.1f}", f"no: {over}" if over else "yes"))
    if verdicts:
        print()
        tables.heading("Target", "At most", "Worst", "Holds")
    for verdict in verdicts:
        tables.row(*verdict)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    add = parser.add_argument
    add("conversations", nargs="?", type=Path, help="JSON lines to take text from")
    add("--only", default="", type=lambda p: re.compile(p, re.I), metavar="PATTERN", help="rows")
    add(
        "--store",
        choices=CHOICES,
        help="by default both, if PostgreSQL is installed",
    )
    add("--rounds", type=int, default=3, help="a figure is their median")
    add("--tiny", action="store_true", help="only show that the rows work")
    options = parser.parse_args()
    if options.rounds < 1 or not any(chosen(options)):
        parser.error("Nothing would be measured. Check --rounds and --only.")
    if options.conversations:
        os.environ[desk.SOURCE] = str(options.conversations.resolve())
    with tempfile.TemporaryDirectory() as folder, databases(options.store) as stores:
        table = asyncio.run(tabulate(options, Path(folder), stores))
    if not options.tiny:
        judge(table)


if __name__ == "__main__":
    main()
