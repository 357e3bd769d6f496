"""Stored sessions, as a table and as a transcript."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from textwrap import indent

import msgspec

from retinue.cli.render import pauses
from retinue.cli.render.text import label, literal, preview, signature
from retinue.kernel import Message
from retinue.sessions import Header, Session


def summary(session: Header | Session) -> dict[str, object]:
    shown = ("id", "app_name", "user_id", "status", "last_update_time", "pending")
    return {key: value for key, value in msgspec.structs.asdict(session).items() if key in shown}


def _when(session: Header | Session) -> str:
    return f"{datetime.fromtimestamp(session.last_update_time):%Y-%m-%d %H:%M:%S}"


def listing(sessions: Sequence[Header | Session]) -> Iterator[str]:
    from rich.cells import cell_len, set_cell_size

    titles = ("SESSION", "USER", "STATUS", "UPDATED")
    rows = [(each.id, each.user_id, each.status, _when(each)) for each in sessions]
    widths = [max(map(cell_len, column)) for column in zip(titles, *rows, strict=True)]
    yield "  ".join(map(set_cell_size, titles, widths)).rstrip()
    for session, row in zip(sessions, rows, strict=True):
        yield "  ".join(map(set_cell_size, row, widths))
        for item in session.pending if isinstance(session, Session) else ():
            yield f"  {item.id}  {item.kind}: {preview(item.prompt, 80)}"


def transcript(session: Session) -> Iterator[str]:
    yield f"Session {session.id} of {session.user_id}: {session.status}, updated {_when(session)}"
    yield f"Runs: {', '.join(session.runs) or 'none'}\n"
    for message in session.messages:
        yield from _message_lines(message)
    if session.state:
        yield "\nState:"
        yield from (f"  {label(key)}: {literal(value)}" for key, value in session.state.items())
    for item in session.pending:
        yield f"\nPending {item.id}: {pauses.describe(item)}"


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
