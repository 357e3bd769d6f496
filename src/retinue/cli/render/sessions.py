"""Stored sessions, as tables and as a transcript."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from textwrap import indent
from typing import Any

import msgspec

from retinue.cli.render import pauses
from retinue.cli.render.text import count, label, literal, preview, signature, tokens
from retinue.kernel import Decided, Message, RunLog, SessionLog, to_jsonable
from retinue.sessions import Header, Session
from retinue.sessions.usage import UsageTotal, summed


def summary(session: Header | Session) -> dict[str, object]:
    shown = ("id", "app_name", "user_id", "status", "last_update_time", "pending", "waits")
    return {key: value for key, value in msgspec.structs.asdict(session).items() if key in shown}


def run_summaries(session: Session, log: SessionLog) -> list[dict[str, Any]]:
    """The runs that `session` lists. `log` may have been read later, and hold more."""
    summaries = [
        {
            "id": run.id,
            "status": "interrupted" if run.status == "running" else run.status,
            "started_at": run.start.time,
            "ended_at": run.stop and run.stop.time,
            "usage": run.usage,
            "warnings": run.warnings,
            "decisions": [_decision(run, decided) for decided in run.decided.values()],
        }
        for run in log.runs(0, len(session.runs))
    ]
    if summaries:  # Only the store knows whether the latest is still under way.
        summaries[-1]["status"] = session.status
    return summaries


def _decision(run: RunLog, decided: Decided) -> dict[str, Any]:
    asked = run.asked.get(decided.id)
    return {
        "id": decided.id,
        "about": (asked.pending.tool or asked.pending.prompt) if asked else "an effect in doubt",
        "decision": to_jsonable(decided.decision),
        "by": decided.by,
        "source": decided.source,
        "time": decided.time,
    }


def table(*rows: Sequence[str]) -> list[str]:
    from rich.cells import cell_len, set_cell_size

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]


def listing(sessions: Sequence[Header | Session]) -> Iterator[str]:
    rows = [(s.id, s.user_id, s.status, _time(s.last_update_time)) for s in sessions]
    titles, *lines = table(("SESSION", "USER", "STATUS", "UPDATED"), *rows)
    yield titles
    for session, line in zip(sessions, lines, strict=True):
        yield line
        for item in session.pending if isinstance(session, Session) else ():
            yield f"  {item.id}  {_time(item.created_at)}  {item.kind}: {preview(item.prompt, 80)}"


def usage_table(totals: list[UsageTotal], groups: Sequence[str]) -> Iterator[str]:
    def row(total: UsageTotal, names: Iterable[str]) -> list[str]:
        about = "~" * bool(total.estimated)
        used = f"{about}{total.input_tokens:,}", f"{about}{total.output_tokens:,}"
        cost = f"{about}${total.known_cost:,.4f}" + "+" * bool(total.unpriced)
        known = total.unpriced < total.requests
        return [*names, f"{total.requests:,}", *used, cost if known else "unknown"]

    (whole,) = summed(totals, ())
    yield from table(
        [*map(str.upper, groups), "REQUESTS", "TOKENS IN", "TOKENS OUT", "COST"],
        *(
            row(total, (preview(getattr(total, name)) or "-" for name in groups))
            for total in totals
        ),
        row(whole, ["TOTAL", "", ""][: len(groups)]),
    )
    if whole.estimated:
        yield f"~ has an estimate for {count(whole.estimated, 'request')} with no reported usage."
    if 0 < whole.unpriced < whole.requests:
        yield f"+ leaves out {count(whole.unpriced, 'request')} with no known price."


def transcript(session: Session, runs: list[dict[str, Any]]) -> Iterator[str]:
    updated = _time(session.last_update_time)
    yield f"Session {session.id} of {session.user_id}: {session.status}, updated {updated}\n"
    if runs:
        rows = [
            (r["id"], r["status"], _time(r["started_at"]), _time(r["ended_at"]), tokens(r["usage"]))
            for r in runs
        ]
        yield from table(("RUN", "STATUS", "STARTED", "STOPPED", "USED"), *rows)
        yield ""
    for message in session.messages:
        yield from _message_lines(message)
    if decisions := [decision for run in runs for decision in run["decisions"]]:
        yield "\nDecisions:"
        yield from map(_decision_line, decisions)
    if session.state:
        yield "\nState:"
        yield from (f"  {label(key)}: {literal(value)}" for key, value in session.state.items())
    for item in session.pending:
        until = f", until {_time(item.expires_at)}" if item.expires_at else ""
        yield f"\nPending {item.id}, since {_time(item.created_at)}{until}: {pauses.describe(item)}"
    for wait in session.waits:
        yield f"\nSince {_time(wait.created_at)}, {wait.agent} waits for {wait}."


def _decision_line(facts: dict[str, Any]) -> str:
    given = dict(facts["decision"])
    what = given.pop("type") + (signature(given) if given else "")
    others = {"person": "", "reconcile": " by a reconcile check", "expiry": " on expiry"}
    who = f" by {facts['by']}" if facts["by"] else others[facts["source"]]
    return f"  {_time(facts['time'])}  {preview(facts['about'], 80)}: {what}{who}"


def _time(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else "-"


def _message_lines(message: Message) -> Iterator[str]:
    # Later lines are indented, so that no text can pose as another speaker's.
    text = indent(message.text.strip(), "    ").lstrip()
    if message.role == "user":
        yield f"to {message.agent}: {text}" if message.agent else f"user: {text}"
    elif message.role == "tool":
        if not message.quiet:
            yield f"  {'error' if message.is_error else 'result'}: {text}"
    elif text:
        yield f"{message.agent}: {text}"
    for call in message.tool_calls:
        if call.name != "transfer_to_agent":
            yield f"{message.agent} calls {label(call.name)}{signature(call.arguments)}"
    if message.transfer:
        yield f"{message.agent} transfers to {message.transfer}"
