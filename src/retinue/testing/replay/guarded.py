"""Replaying a run from which a guard removed text, so that its recording lacks that text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from retinue.kernel import (
    WITHHELD,
    Amended,
    Blocked,
    ModelRequest,
    ModelResponse,
    Requested,
    RunInContext,
    RunLog,
    StepLog,
    ancestors,
    as_text,
    child_key,
)


def guard_removed_text(run: RunLog) -> bool:
    was_blocked = run.status == "blocked" and not run.checks <= run.done.keys()
    return run.has_erased and (was_blocked or bool(_replacements(run)))


def _replacements(run: RunLog) -> set[str]:
    """What checks put in place of texts. A check of remarks gives a number and a text for each."""
    found: set[str | None] = set()
    for key in run.checks & run.done.keys():
        result = run.done[key].result
        found.update([result] if isinstance(result, str | None) else (new for _, new in result))
    return {text for text in found if text is not None}


class GuardedRun:
    """A replay has stand-ins for the removed texts: their replacements, or else `WITHHELD`.

    The calls that had read those texts cannot be known by what they ask, so they go by their keys.
    """

    def __init__(self, context: RunInContext, steps: dict[str, StepLog]) -> None:
        run = self._run = context.run
        self._steps, self._requests = steps, context.requests
        self._replacements = _replacements(run)
        self._erased: set[str] = set()  # The keys whose records lost text.
        self._read_it: set[str] = set()  # The model calls whose requests may have lost text.
        for end, record in enumerate(run.records):
            if isinstance(record, Amended) and record.erases:
                self._erased.add(getattr(record.record, "key", ""))
                if isinstance(record.record, Requested):  # Later requests may build on this one.
                    since = run.records[record.index : end]
                    self._read_it.update(r.key for r in since if isinstance(r, Requested))
        self._judged = run.checks & {above for key in self._erased for above in ancestors(key)}
        self.block = run.reply.text if run.status == "blocked" else None

    def response(self, step: StepLog) -> ModelResponse | None:
        """The model's answer. An agent would refuse one that was erased whole as empty."""
        found: ModelResponse | None = step.result
        if found and step.key in self._erased and not (found.text or found.tool_calls):
            return found.replace(text=WITHHELD)
        return found

    def answer(self, key: str, request: ModelRequest) -> ModelResponse | None:
        """The answer at `key`, if `request` may differ from the recorded one only by such text."""
        if key not in self._read_it:
            return None
        asked = self._requests[key][-1]
        instruction = request.instruction.replace(WITHHELD, "")
        is_same = (instruction, [*request.tools]) == (asked.instruction, [*asked.tools])
        return self.response(self._steps[key]) if is_same else None

    def step(self, key: str, name: str, arguments: Any) -> StepLog | None:
        """The step at `key`, if a stand-in is among its `arguments`."""
        step, given = self._steps.get(key), as_text(arguments)
        stand_ins = (as_text([text])[2:-2] for text in {WITHHELD, *self._replacements} if text)
        is_same = step and step.name == name and any(text in given for text in stand_ins)
        return step if is_same else None

    def needs_verdict(self, key: str, text: str, *, live: bool) -> bool:
        """Whether the check at `key` has only a stand-in, or a judge whose answers were erased."""
        is_stand_in = WITHHELD in text or text in self._replacements
        return key in self._run.checks and (is_stand_in or (key in self._judged and not live))

    def verdict(self, key: str) -> Callable[[str, object], str | None]:
        """A check that decides as the one at `key` did."""
        run, (caller, _, number) = self._run, key.rpartition(".")
        # A blocked remark was erased with the reply, so the reply's check blocks in its place.
        unfinished = {key, child_key(caller, int(number) + 1)} & run.checks - run.done.keys()

        def check(text: str, _: object) -> str | None:
            if unfinished and self.block is not None:
                raise Blocked(self.block)
            result = run.done[key].result if key in run.done else None
            if isinstance(result, str | None):
                return result
            return "" if WITHHELD in text else None  # Other remarks are as the guard left them.

        return check
