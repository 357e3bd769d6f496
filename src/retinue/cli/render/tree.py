"""A run's events as the rows of a tree.

An agent or tool call is a head row, then its children, then a foot row that says how it is
doing. Nothing above the foot changes later, so the top of the tree can scroll away for good.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from time import monotonic

from rich.text import Text

from retinue.cli.render.text import count, duration, preview, signature, tokens
from retinue.cli.render.views import retrying
from retinue.kernel import Usage, events

SPINNER = "⠋⠙⠸⢰⣠⣄⡆⠇"
BAR = 20
ENDINGS = {
    "ok": ("✓", "green"),
    "failed": ("✗ failed", "red"),
    "paused": ("‖ paused", "yellow"),
    "cancelled": ("■ stopped", "yellow"),
}
CYCLE_ENDINGS = {
    "escalated": "an agent ended it",
    "until": "its condition holds",
    "max_iterations": "that is its max_iterations",
}


@dataclass(eq=False)
class LiveRow:
    """One line, `title`, or else `prose` to be wrapped. Once `settled` it never changes."""

    gutter: str
    title: Text | None = None
    prose: str = ""
    style: str = ""
    settled: bool = True


@dataclass(eq=False)
class OpenCall:
    """An agent or a tool call that is under way."""

    indent: str
    head: LiveRow
    foot: LiveRow
    began: float
    activity: str = ""
    usage: Usage = field(default_factory=Usage)
    childless: bool = True


class Tree:
    """`rows` holds what has not been taken yet, in the order in which it is drawn."""

    def __init__(self) -> None:
        self.rows: list[LiveRow] = []
        self._nodes: dict[str, OpenCall] = {}
        self._speech: dict[str, LiveRow] = {}
        self._stages: dict[str, tuple[str, LiveRow]] = {}
        self._last_words: LiveRow | None = None  # Unsettled, since they may be the run's reply.

    def add(self, event: events.Event) -> None:
        key = event.key
        if key in self._stages and not isinstance(event, events.Progress):
            self._end_stage(key)
        match event:
            case events.AgentStart():
                self._start_agent(event)
            case events.AgentEnd():
                self._end_agent(event)
            case events.ModelStart():
                self._set_activity(key, f"asking {preview(event.model)}")
            case events.ReasoningDelta():
                self._set_activity(key, "thinking")
            case events.TextDelta():
                self._set_activity(key, "writing")
                self._speak(key).prose += event.text
            case events.ModelRetry():
                if key in self._speech:
                    self.rows.remove(self._speech.pop(key))
                self._set_activity(key, "trying again")
                self._remark(key, f"↻ {retrying(event)}", "yellow")
            case events.ModelEnd():
                self._end_model(event)
            case events.ToolCalled() if event.tool != "transfer_to_agent":
                title = Text.assemble((preview(event.tool), "magenta"), signature(event.arguments))
                self._open(key, "├─ ", title)
            case events.ToolExecuted():
                self._end_tool(event)
            case events.Transfer():
                self._remark(key, f"→ {event.target}", "cyan")
            case events.CycleEnd():
                reason = CYCLE_ENDINGS.get(event.reason, event.reason)
                self._remark(key, f"↺ {count(event.iterations, 'iteration')}: {reason}", "blue")
            case events.HistoryShortened():
                sizes = f"{event.tokens_before:,} to {event.tokens_after:,} tokens"
                self._remark(key, f"history shortened from {sizes}", "blue")
            case events.Progress():
                self._advance(event)
            case events.Warned():
                self._remark(key, f"! {event.text}", "yellow")

    def note(self, text: str) -> None:
        """Add a remark under whatever began last."""
        self._remark(next(reversed(self._nodes), ""), text, "yellow")

    def animate(self) -> None:
        """Bring the feet of what is under way up to the present."""
        now = monotonic()
        spinner = SPINNER[int(now * 4) % len(SPINNER)]
        for node in self._nodes.values():
            facts = _facts(node.activity, node.usage, duration(now - node.began, digits=0))
            node.foot.title = Text.assemble((spinner, "cyan"), (f" {facts}", "dim"))

    def take_settled(self) -> list[LiveRow]:
        """Remove and return the rows at the top that will not change."""
        end = next((n for n, row in enumerate(self.rows) if not row.settled), len(self.rows))
        taken, self.rows = self.rows[:end], self.rows[end:]
        return taken

    def under_way(self) -> list[LiveRow]:
        """The rows that matter most when there is no room for all."""
        heads = {node.head for node in self._nodes.values()}
        return [row for row in self.rows if not row.settled or row in heads]

    def stop(self) -> None:
        """End whatever is still under way."""
        self._close_below("", "cancelled")

    def drop_reply(self, reply: str) -> None:
        """Leave out the last words if they are `reply`, which is shown below the tree."""
        if self._last_words and self._last_words.prose == reply:
            self.rows.remove(self._last_words)
        self._last_words = None

    def _above(self, key: str) -> list[OpenCall]:
        """The nodes at and above `key`, nearest first."""
        found = []
        while key:
            if key in self._nodes:
                found.append(self._nodes[key])
            key = key.rpartition(".")[0]
        return found

    def _insert(self, key: str, joint: str, row: LiveRow) -> LiveRow:
        if above := self._above(key):
            above[0].childless = False
            row.gutter = above[0].indent + joint
            self.rows.insert(self.rows.index(above[0].foot), row)
        else:
            self.rows.append(row)
        return row

    def _remark(self, key: str, text: str, style: str) -> None:
        self._insert(key, "├─ ", LiveRow("", prose=text, style=style))

    def _set_activity(self, key: str, activity: str) -> None:
        for node in self._above(key)[:1]:
            node.activity = activity

    def _open(self, key: str, joint: str, title: Text) -> None:
        self._hold(None)
        head = self._insert(key, joint, LiveRow("", title))
        indent = head.gutter and head.gutter.removesuffix(joint) + "│  "
        foot = LiveRow(indent + "└─ ", Text(), settled=False)
        self.rows.insert(self.rows.index(head) + 1, foot)
        self._nodes[key] = OpenCall(indent, head, foot, monotonic())

    def _close(self, key: str, status: str, title: Text | None = None) -> None:
        node = self._nodes.pop(key)
        facts = _facts("", node.usage, duration(monotonic() - node.began))
        gap = " " if status == "ok" else " · "
        node.foot.title = title or Text.assemble(ENDINGS[status], (gap + facts, "dim"))
        node.foot.settled = True

    def _close_below(self, prefix: str, status: str) -> None:
        for key in [key for key in self._stages if f"{key}.".startswith(prefix)]:
            self._end_stage(key)
        for key in [key for key in self._speech if f"{key}.".startswith(prefix)]:
            self._hold(self._speech.pop(key))
        for key in [key for key in self._nodes if key.startswith(prefix)]:
            self._close(key, status)

    def _start_agent(self, event: events.AgentStart) -> None:
        title = Text.assemble((preview(event.agent), "bold cyan"))
        if event.parallel:
            title.append(" in parallel", "dim")
        if event.message is not None:
            title.append(f" ← {preview(event.message)}", "dim")
        self._open(event.key, "╞═ " if event.parallel else "├─ ", title)

    def _end_agent(self, event: events.AgentEnd) -> None:
        if node := self._nodes.get(event.key):
            if node.childless and event.text:
                self._speak(event.key).prose = event.text
            self._close_below(f"{event.key}.", event.status)
            self._close(event.key, event.status)

    def _end_model(self, event: events.ModelEnd) -> None:
        if event.text.strip():
            self._speak(event.key).prose = event.text
            self._hold(self._speech.pop(event.key))
        elif event.key in self._speech:
            self.rows.remove(self._speech.pop(event.key))
        self._set_activity(event.key, "")
        for node in self._above(event.key):
            node.usage += event.usage

    def _end_tool(self, event: events.ToolExecuted) -> None:
        mark = ("✗", "red") if event.is_error else ENDINGS["ok"]
        title = Text.assemble(mark, (f" {preview(event.text)}", "red" if event.is_error else "dim"))
        if event.key in self._nodes:
            self._close_below(f"{event.key}.", "cancelled")
            self._close(event.key, "ok", title)
        elif event.is_error:
            self._insert(event.key, "├─ ", LiveRow("", title))

    def _speak(self, key: str) -> LiveRow:
        if key not in self._speech:
            self._hold(None)
            self._speech[key] = self._insert(key, "│  ", LiveRow("", settled=False))
        return self._speech[key]

    def _hold(self, words: LiveRow | None) -> None:
        if self._last_words:
            self._last_words.settled = True
        self._last_words = words

    def _advance(self, event: events.Progress) -> None:
        key = event.key
        if key in self._stages and self._stages[key][0] != event.text:
            self._end_stage(key)
        if key not in self._stages:
            self._stages[key] = event.text, self._insert(key, "├─ ", LiveRow("", settled=False))
        title = Text()
        if event.total > 0:
            share = min(max(event.done / event.total, 0), 1)
            full = int(share * BAR)
            title = Text.assemble(
                ("━" * full, "green"), ("─" * (BAR - full), "dim"), f" {int(share * 100):3}% "
            )
        self._stages[key][1].title = title.append(preview(event.text))

    def _end_stage(self, key: str) -> None:
        self._stages.pop(key)[1].settled = True


def _facts(activity: str, usage: Usage, time: str) -> str:
    return " · ".join(filter(None, [activity, tokens(usage), time]))
