"""`retinue sessions diff`: the first step at which two runs part."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from retinue.cli import options, output, sessions
from retinue.cli.errors import reporting
from retinue.cli.text import count, glimpse, label, literal
from retinue.sessions import SessionService

if TYPE_CHECKING:
    from retinue.analysis import Difference, Step

WIDTH = 200  # Characters of a value that are shown. --json has all of it.
ABSENT: Any = object()


def diff(
    a: Annotated[str, Argument(metavar="A", help="A session's id.")],
    b: Annotated[str, Argument(metavar="B", help="Another's, or the same.")],
    db: options.Db,
    run_a: Annotated[str | None, Option(metavar="RUN", help="Only this run of A.")] = None,
    run_b: Annotated[str | None, Option(metavar="RUN", help="Only this run of B.")] = None,
    user: options.User = "user",
    app: options.App = "app",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show the first step at which two sessions part."""
    from retinue import analysis

    async def export(service: SessionService) -> list[str]:
        return [
            await service.export_session(app_name=app, user_id=user, session_id=id) for id in (a, b)
        ]

    with reporting(as_json, debug):
        first, second = sessions.with_service(options.existing(db), export)
        found = analysis.diff(first, second, run_a=run_a, run_b=run_b)
        if as_json:
            output.write_json({"same": found is None, "difference": found})
        elif found is None:
            output.write("They took the same steps, with the same results.")
        else:
            output.write("\n".join(parting(found)))


def parting(found: Difference) -> Iterator[str]:
    """The lines that show where A and B part."""
    a, b = found.a, found.b
    yield f"They part after {count(found.shared, 'equal step')}."
    if a and b and (a.key, a.what) == (b.key, b.what):
        yield _heading(a)
        yield from contrast(a.facts, b.facts)
        return
    for side, step in ("A", a), ("B", b):
        yield f"{side}: {_heading(step) if step else 'There is no more.'}"
        for name, value in step.facts.items() if step else ():
            yield f"  {name}: {_cut(literal(value))}"


def contrast(a: dict[str, Any], b: dict[str, Any], sides: Sequence[str] = "AB") -> Iterator[str]:
    """For each entry in which `a` and `b` differ, the first place inside it where they do."""
    for name in {**a, **b}:
        one, other = a.get(name, ABSENT), b.get(name, ABSENT)
        if _same(one, other):
            continue
        while inner := _first_unequal(one, other):
            place, one, other = inner
            name += place
        texts = ["(none)" if value is ABSENT else literal(value) for value in (one, other)]
        alike = next((n for n, (x, y) in enumerate(zip_longest(*texts)) if x != y), 0)
        start = max(alike - WIDTH // 2, 0)
        yield f"  {name}:"
        for side, text in zip(sides, texts, strict=True):
            yield f"    {side} {'…' * bool(start)}{_cut(text[start:])}"


def _first_unequal(a: Any, b: Any) -> tuple[str, Any, Any] | None:
    if isinstance(a, list) and isinstance(b, list):
        a, b = ({f"[{n}]": item for n, item in enumerate(items)} for items in (a, b))
    elif isinstance(a, dict) and isinstance(b, dict):
        a, b = ({f".{label(key)}": item for key, item in items.items()} for items in (a, b))
    else:
        return None
    pairs = ((place, a.get(place, ABSENT), b.get(place, ABSENT)) for place in {**a, **b})
    return next(pair for pair in pairs if not _same(*pair[1:]))


def _same(a: Any, b: Any) -> bool:
    if a is ABSENT or b is ABSENT:
        return a is b
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def _heading(step: Step) -> str:
    place = f", at {step.key} in {' > '.join(step.path)}" if step.key else ""
    return glimpse(f"Turn {step.turn}{place}: {step.what}.")


def _cut(text: str) -> str:
    return text if len(text) <= WIDTH else f"{text[:WIDTH]}…"
