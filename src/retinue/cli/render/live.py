"""A run drawn in a terminal. Settled rows are printed once, and only the rest is redrawn."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from retinue.cli.render import output
from retinue.cli.render.text import count, duration, safe
from retinue.cli.render.tree import LiveRow, Tree
from retinue.cli.render.views import View
from retinue.kernel import AgentEnd, Event
from retinue.runner import RunResult

# Seconds between frames. A local model shares the cores, so an idle tree is seldom drawn.
BUSY_FRAME = 0.125
IDLE_FRAME = 0.5
MAX_PROSE = 20_000  # Characters of one text in the tree. The reply below is never cut.
CONTINUED = str.maketrans("├╞─═", "││  ")


class LiveView(View):
    def __init__(self) -> None:
        self._console = Console(file=output.stdout, markup=False, emoji=False, highlight=False)
        self._tree = Tree()
        self._seconds = 0.0
        self._due = 0.0
        self._reply = ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._tree, self._reply, began = Tree(), "", monotonic()
        # While the display is on, what a tool prints goes above the moving part.
        live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
        )
        with live:
            self._console.show_cursor()  # A killed process could not bring the cursor back.
            self._tick(live)
            try:
                yield
            finally:
                self._timer.cancel()
                self._seconds += monotonic() - began
                self._tree.stop()
                self._tree.drop_reply(self._reply)
                live.update(Group(), refresh=True)
                self._print(self._tree.rows)

    def show(self, event: Event) -> None:
        self._tree.add(event)
        self._due = 0.0
        if isinstance(event, AgentEnd) and "." not in event.key:
            self._reply = event.text

    def note(self, text: str) -> None:
        self._tree.note(text)

    def finish(self, result: RunResult, resume: str | None) -> None:
        if result.status not in ("ok", "blocked"):
            return
        if result.text:
            output.write(f"\n{result.text.rstrip()}\n")
        usage = result.usage
        facts = [
            result.agent,
            count(usage.requests, "model call"),
            f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
            + " (estimated)" * usage.estimated,
            _cost(result),
            duration(self._seconds),
        ]
        self._console.print(Text(safe(" · ".join(filter(None, facts))), "dim"))

    def _tick(self, live: Live) -> None:
        if monotonic() >= self._due:
            self._due = monotonic() + IDLE_FRAME
            self._tree.animate()
            settled = self._tree.take_settled()
            with self._console:  # One write, so that the screen does not flicker.
                live.update(Group(*self._frame()), refresh=True)
                self._print(settled)
        self._timer = asyncio.get_running_loop().call_later(BUSY_FRAME, self._tick, live)

    def _print(self, rows: list[LiveRow]) -> None:
        width = self._console.width
        if lines := [line for row in rows for line in self._lines(row, width)]:
            self._console.print(Group(*lines))

    def _frame(self) -> list[Text]:
        """The moving part, cut to fit the screen, since what scrolls off cannot be redrawn."""
        width, height = self._console.size
        height, rows = max(height - 2, 2), self._tree.rows
        if len(rows) > height:
            rows = self._tree.under_way()
        if len(rows) > height:
            more = LiveRow("", Text(f"⋮ {count(len(rows) - height + 1, 'more row')}"), style="dim")
            rows = [*rows[: height - 1], more]
        texts = sum(row.title is None for row in rows)
        share = 1 + (height - len(rows)) // max(texts, 1)
        return [line for row in rows for line in self._lines(row, width, share)]

    def _lines(self, row: LiveRow, width: int, last: int | None = None) -> list[Text]:
        """The lines of `row`, or only the `last` few."""
        gutter = row.gutter[-(width // 6 * 3) :]  # At any depth, half the width is for text.
        room = max(width - len(gutter) - 1, 1)
        if row.title is not None:
            texts = [row.title.copy()]
            texts[0].truncate(room, overflow="ellipsis")
        else:
            prose = _start(row.prose) if last is None else _end(row.prose, last, room)
            texts = list(Text(safe(prose)).wrap(self._console, room, tab_size=4))[-(last or 0) :]
        lines = []
        for text in texts:
            text.stylize_before(row.style)
            lines.append(Text.assemble((gutter, "dim"), text, no_wrap=True))
            gutter = gutter.translate(CONTINUED)
        return lines


def _start(prose: str) -> str:
    prose = prose.strip()
    extra = len(prose) - MAX_PROSE
    return f"{prose[:MAX_PROSE]}… ({count(extra, 'more character')})" if extra > 0 else prose


def _end(prose: str, lines: int, room: int) -> str:
    """Enough of the end of `prose` to fill `lines`, so that a frame's cost has a bound."""
    # The cut moves in strides, or else the text would wrap anew with every word.
    stride = lines * room
    tail = prose[max(len(prose) // stride - 1, 0) * stride :].strip()
    return "\n".join(tail.split("\n")[-lines:])


def _cost(result: RunResult) -> str:
    """The run's cost, or the part of it that is known. With no prices, or all at 0, nothing."""
    costs = {name: usage.cost for name, usage in result.usage_by_model.items()}
    if not (known := sum(filter(None, costs.values()))):
        return ""
    unknown = [name for name, cost in costs.items() if cost is None]
    return f"${known:.4f}" + (f" and an unknown cost on {', '.join(unknown)}" if unknown else "")
