"""The effects of one run: which are in doubt, and which had an outcome that nobody saw.

An outcome is unseen if the effect raised anything but a `ToolError`, was cut short, or finished
inside a delegation that then failed. The same call, in this run or the next, takes that effect
over: it gets its idempotency key, and is in doubt.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from retinue.kernel.journal.records import Attempt, Discarded, Done, Exited, ancestors, key_order
from retinue.kernel.journal.results import tool_result
from retinue.kernel.types.errors import ToolError
from retinue.kernel.types.jsonable import as_text, digest
from retinue.kernel.types.pending import Answer, Decision, Pending, Retry

EARLIER = "earlier:"  # Starts the name of an effect of the run before. This run's go by their keys.
ORIGINAL = "original:"  # Starts the name of an effect of the session that this one is a fork of.
MAX_LISTED = 20
MAX_LINE = 300

REPEATED = (
    "{tool} was called with these arguments before, and nobody saw the outcome. Did it take effect?"
)
UNFINISHED = "{tool} was started and has no recorded result. Did it take effect?"
FORKED = "The session that this is a fork of called {tool} with these arguments. Do it again?"
EXEMPTIONS = " (One that is marked read_only or idempotent is never in doubt.)"


class Effects(Struct, eq=False):
    """The run's log shares `done` and `decisions`, and fills them."""

    run_identity: str
    done: dict[str, Done] = {}
    decisions: dict[str, Decision] = {}
    attempts: dict[str, list[Attempt]] = {}
    unseen: dict[str, Attempt] = {}  # By the effect's name.
    by_call: dict[str, list[str]] = {}  # The names in `unseen`, by what makes two calls the same.
    taken_over: set[str] = set()
    caught: set[str] = set()  # Steps whose error their own caller handled.
    refused: set[str] = set()  # Steps whose last attempt raised a `ToolError`.

    def add(self, record: Attempt | Done | Exited | Discarded) -> None:
        key = record.key
        if isinstance(record, Attempt):
            self.attempts.setdefault(key, []).append(record)
            self.refused.discard(key)
            if record.repeats:
                self.taken_over.add(record.repeats)
                self.unseen.pop(record.repeats, None)
        elif isinstance(record, Exited):
            is_step = record.operation.kind == "step"
            if is_step and record.failure and record.failure.code == ToolError.code:
                self.refused.add(key)
        elif isinstance(record, Discarded):
            depth = key.count(".") + 1
            dropped = [k for k in self._below(key) if key_order(k)[depth] < record.children]
            self.caught.difference_update(dropped)
            self._mark_unseen(dropped)
        elif key in self.attempts:
            self._mark_unseen([key])
            if record.operation.kind == "step":
                self.caught.add(key)
        elif record.private or record.operation.kind == "tool":
            self._mark_unseen(self._below(key))

    def add_original(self, attempt: Attempt) -> None:
        self._remember(f"{ORIGINAL}{attempt.idempotency_key}", attempt)

    def made(self) -> list[Attempt]:
        """The last attempt at each effect that happened, or may have."""
        ran = [tries[-1] for tries in self.attempts.values() if not tries[-1].inherited]
        return [a for a in ran if a.key in self.done or self._may_have_acted(a.key)]

    def pending_id(self, key: str, slot: str) -> str:
        return digest([self.run_identity, key, slot])

    def doubt(self, key: str) -> Pending | None:
        """The question about the last attempt at `key`, if it may have had an effect."""
        attempts = self.attempts.get(key)
        if not attempts or attempts[-1].idempotent or key in self.refused:
            return None
        last, number = attempts[-1], sum(not (a.inherited or a.idempotent) for a in attempts)
        prompt = (REPEATED if last.inherited else UNFINISHED) + EXEMPTIONS
        return Pending(
            id=self.pending_id(key, "in_doubt" if last.inherited else f"attempt {number}"),
            kind="in_doubt",
            agent=last.path[-1],
            path=last.path,
            prompt=(FORKED if last.repeats.startswith(ORIGINAL) else prompt).format(tool=last.tool),
            tool=last.tool,
            arguments=last.arguments,
            idempotency_key=last.idempotency_key,
            created_at=last.time,
        )

    def repeated_by(self, attempt: Attempt) -> str | None:
        """The name of the unseen effect that `attempt` would make again, if there is one."""
        for call in _same_call(attempt) if self.unseen else ():
            names = self.by_call.get(call, [])
            while names and names[0] not in self.unseen:
                del names[0]
            if names:
                return names[0]
        return None

    def completed(self, key: str) -> list[str]:
        """A line for each effect that finished below `key`."""
        lines = []
        for below in sorted(self._below(key), key=key_order):
            done, attempt = self.done.get(below), self.attempts[below][-1]
            if done is None or done.failure:
                continue
            if done.operation.kind == "tool" and not (result := tool_result(done)).is_error:
                lines.append(f"{attempt.tool}({as_text(attempt.arguments)}) -> {result.text}")
            elif done.operation.kind == "step" and not attempt.idempotent:
                lines.append(f"{attempt.tool} -> {as_text(done.result)}")
        more = [f"and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
        return [" ".join(line[:MAX_LINE].split()) for line in lines[:MAX_LISTED]] + more

    def hand_over(self, later: Effects, delegations: set[str]) -> None:
        """Give the next run what this one leaves unseen. `delegations` are its unfinished ones."""
        for name, attempt in self.unseen.items():
            if name.startswith(ORIGINAL):
                later.add_original(attempt)
        for first, *more in self.attempts.values():
            if first.repeats.startswith(ORIGINAL) and not more:  # Nobody allowed the repeat.
                later.add_original(first)
        for key, attempts in self.attempts.items():
            cut_short = key not in self.done and not isinstance(self._decision(key), Answer)
            lost = cut_short or key in self.unseen or delegations.intersection(ancestors(key))
            if lost and self._may_have_acted(key):
                later._remember(EARLIER + key, attempts[-1])

    def _below(self, key: str) -> list[str]:
        return [other for other in self.attempts if other.startswith(f"{key}.")]

    def _decision(self, key: str) -> Decision | None:
        doubt = self.doubt(key) if self.decisions else None
        return self.decisions.get(doubt.id) if doubt else None

    def _may_have_acted(self, key: str) -> bool:
        done = self.done.get(key)
        if done and done.operation.kind == "tool" and not (done.unseen or done.failure):
            acted = not tool_result(done).is_error
        else:
            acted = key not in self.refused and not isinstance(self._decision(key), Retry)
        return acted and key not in self.taken_over

    def _mark_unseen(self, keys: list[str]) -> None:
        for key in keys:
            if key not in self.unseen and self._may_have_acted(key):
                self._remember(key, self.attempts[key][-1])

    def _remember(self, name: str, attempt: Attempt) -> None:
        self.unseen[name] = attempt
        for call in _same_call(attempt):
            self.by_call.setdefault(call, []).append(name)


def _same_call(attempt: Attempt) -> list[str]:
    """Two calls are the same if their arguments are, either as given or as validated."""
    as_given = str(attempt.operation)
    if attempt.arguments is None:
        return [as_given]
    return [as_given, digest([attempt.tool, _whole_numbers(attempt.arguments)])]


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
