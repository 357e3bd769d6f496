"""What a backtest and an evaluation found, as plain data that a store keeps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, cast

import msgspec

from retinue._util.checks import check_count
from retinue.analysis.messages import inert
from retinue.kernel import SessionError, ToolCall, Usage, UsageError, to_jsonable
from retinue.runner import RunResult
from retinue.sessions import SessionService
from retinue.testing.evaluation import rates
from retinue.testing.system.report import ToolUse, as_calls, spelled

REPORTS = "retinue.reports"  # The app whose sessions each hold one report.
USERS_ROWS = ("changes", "unstable", "unfollowed", "errors")
MAX_LISTED = 20  # Rows of each kind in a report's text.


class WorkProgress(msgspec.Struct, frozen=True):
    """How far the work is, and what it has used. With none `done`, `usage` is what it will use."""

    done: int
    total: int
    unit: str
    usage: Usage

    def __str__(self) -> str:
        if self.done:
            return f"{self.done:,} of {_count(self.total, self.unit)}: {_spent(self.usage)}"
        return (
            f"{_count(self.total, self.unit)} will use about {_spent(self.usage)}, "
            "and more for each step that differs."
        )


class Move(msgspec.Struct, frozen=True):
    """What a model did at one step. A transfer is a call of `transfer_to_agent`."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()

    def __str__(self) -> str:
        return spelled(self.calls) or f"says {self.text!r}"


class StepChange(msgspec.Struct, frozen=True, kw_only=True):
    """A step, as "RUN/KEY", at which today's agent does something else.

    `session_id` is the recorded session. `trial_session_id` is the one in `db` that has a run for
    each new answer, and the last 20 messages of its request. Of the `asked` answers, `kept` were
    as recorded. `old_kept` counts those of the old system, and is None if it was not asked.
    """

    session_id: str
    user_id: str
    step: str
    agent: str
    was: Move
    now: Move
    trial_session_id: str
    asked: int
    kept: int
    old_kept: int | None


class StepGap(msgspec.Struct, frozen=True):
    """A recorded step that was not compared, and why."""

    session_id: str
    user_id: str
    step: str
    reason: str


class EffectChange(msgspec.Struct, frozen=True):
    tool: str
    how: Literal["no longer called", "newly called", "called with other arguments"]
    sessions: list[str]


class BacktestReport(msgspec.Struct, kw_only=True, tag="backtest", tag_field="kind"):
    """`steps` were compared in the `conversations`. `usage` is what this call paid for.

    A conversation in `unfollowed` was compared only before that step. `errors` are the steps that
    could not be judged, with why. `stopped` names the limit that ended the work early.
    """

    id: str
    agent: str
    time: float
    conversations: int
    steps: int = 0
    effects: list[EffectChange] = []
    changes: list[StepChange] = []
    unstable: list[StepChange] = []
    unfollowed: list[StepGap] = []
    errors: list[StepGap] = []
    usage: Usage = Usage()
    stopped: str | None = None

    @property
    def changed(self) -> list[str]:
        """The ids of the conversations that have a change."""
        return list(dict.fromkeys(change.session_id for change in self.changes))

    def __str__(self) -> str:
        among = f"of {_count(self.conversations, 'conversations')}"
        lines = [f"`{e.tool}`: {e.how} in {len(e.sessions):,} {among}" for e in self.effects]
        lines.append(
            f"Changed: {len(self.changed):,} {among}, at {len(self.changes):,} of {self.steps:,} "
            f"steps compared. Unstable steps: {len(self.unstable):,}."
        )
        lines += _some(
            f"  {c.session_id} {c.step} {c.agent}: {c.was!s:.120} -> {c.now!s:.120}"
            for c in self.changes
        )
        for title, gaps in ("Not followed", self.unfollowed), ("Not compared", self.errors):
            lines += [f"{title}: {len(gaps):,}"] if gaps else []
            lines += _some(f"  {gap.session_id} {gap.step}: {gap.reason}" for gap in gaps)
        return _text(lines, self)


class Case(msgspec.Struct, forbid_unknown_fields=True):
    """A task: one `input`, a simulated `user` with these instructions, or both in that order.

    Each text in `expect` must be in a reply. `effects`, if given, are all that may be made, in
    order; a call may leave arguments out. `state` is the session's first state. `signals` are
    payloads by name, each sent once when a run waits for it. One left over fails the trial.
    """

    id: str
    input: str | None = None
    user: str | None = None
    expect: Sequence[str] = ()
    effects: Sequence[ToolCall] | None = None
    state: dict[str, Any] = {}
    signals: dict[str, Any] = {}

    def __post_init__(self) -> None:
        given = [text for text in (self.input, self.user) if text is not None]
        if not (isinstance(self.id, str) and given and all(isinstance(t, str) for t in given)):
            raise UsageError(f"Case {self.id!r} needs a text as its id, and as input or user.")
        self.expect = [self.expect] if isinstance(self.expect, str) else list(map(str, self.expect))
        self.state, self.signals = dict(self.state), dict(self.signals)
        self.effects = None if self.effects is None else as_calls(self.effects)


class Trial(msgspec.Struct, kw_only=True, dict=True):
    """One try of a case, in the session `session_id`. `reason` says why it has not `passed`.

    One with an `error` was not scored, and that names whose failure it was. `result` is that of
    its last run, and is no part of a stored report.
    """

    case: Case
    index: int
    session_id: str
    passed: bool = False
    error: Literal["provider", "user", "judge", "scorer", "limit", "unscored"] | None = None
    reason: str = ""
    replies: list[str] = []
    tool_calls: list[ToolUse] = []

    if TYPE_CHECKING:
        result: RunResult = cast("RunResult", None)
    else:
        result = None  # With no annotation it is no field, and so is never encoded.


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """The change in pass rate over the `cases` that both reports scored, and its 95% interval.

    A case has `flipped` if it went between mostly passing, half passing and mostly failing.
    """

    verdict: Literal["better", "worse", "inconclusive"]
    difference: float
    interval: tuple[float, float]
    cases: int
    flipped: list[str]

    def __str__(self) -> str:
        low, high = self.interval
        return inert(
            f"Against the baseline: {self.verdict}. {self.difference:+.1%} ({low:+.1%} to "
            f"{high:+.1%}) over {self.cases:,} cases. Flipped: {', '.join(self.flipped) or 'none'}."
        )


class EvalReport(msgspec.Struct, kw_only=True, tag="eval", tag_field="kind"):
    """`usage` is what this call paid for. `stopped` names the limit that ended the work early."""

    id: str
    agent: str
    time: float
    trials: list[Trial]
    usage: Usage = Usage()
    stopped: str | None = None

    @property
    def pass_rate(self) -> float:
        """The share of all trials that passed. One that was not scored counts against it."""
        return fmean(trial.passed for trial in self.trials)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `pass_rate`, with the trials of a case as one cluster."""
        return rates.interval(list(_tallies(self.trials).values()))

    @property
    def errors(self) -> dict[str, int]:
        """How many trials were not scored, by whose failure that was."""
        return dict(Counter(trial.error for trial in self.trials if trial.error))

    def pass_k(self, k: int) -> float:
        """The chance that `k` trials of a case all pass, as tau-bench estimates it."""
        check_count("k", k)
        cases = list(_tallies(self.trials).values())
        if k > (fewest := min(trials for _, trials in cases)):
            raise UsageError(
                f"pass_k({k}) needs {k} trials of each case, not {fewest}. Add trials."
            )
        return rates.pass_k(cases, k)

    def compare(self, baseline: EvalReport) -> Comparison:
        """Pair the cases by id. Trials that were not scored are left out, as no fault of either."""
        if not isinstance(baseline, EvalReport):
            raise UsageError(f"A baseline is a report of evaluate, not {baseline!r:.60}.")
        if {t.case.id for t in self.trials}.isdisjoint(t.case.id for t in baseline.trials):
            raise UsageError("The baseline has none of these cases. Evaluate it on the same ones.")
        new, old = (
            {id: p / n for id, (p, n) in _tallies(t for t in r.trials if not t.error).items()}
            for r in (self, baseline)
        )
        pairs = {id: (new[id], old[id]) for id in new if id in old}
        differences = [now - was for now, was in pairs.values()]
        low, high = rates.paired_interval(differences)
        return Comparison(
            verdict="better" if low > 0 else "worse" if high < 0 else "inconclusive",
            difference=fmean(differences or [0]),
            interval=(low, high),
            cases=len(pairs),
            flipped=[id for id, (a, b) in pairs.items() if a != b and (a - 0.5) * (b - 0.5) <= 0],
        )

    def __str__(self) -> str:
        (low, high), cases = self.interval, _tallies(self.trials)
        k = min(trials for _, trials in cases.values())
        lines = [
            f"Passed: {self.pass_rate:.1%} ({low:.1%} to {high:.1%}) of {len(self.trials):,} "
            f"trials of {len(cases):,} cases. pass^{k}: {self.pass_k(k):.1%}."
        ]
        if self.errors:
            lines.append(f"Not scored: {', '.join(f'{k} {n:,}' for k, n in self.errors.items())}.")
        failed = (trial for trial in self.trials if not trial.passed)
        lines += _some(f"  {t.case.id} #{t.index} {t.session_id}: {t.reason:.300}" for t in failed)
        return _text(lines, self)


async def save_report(
    service: SessionService, report: BacktestReport | EvalReport, app_name: str = "app"
) -> None:
    """Rows that quote a user go in a session of that user's, so that `delete_user` erases them."""
    data = to_jsonable(report, lenient=True)
    by_user: dict[str, list[Any]] = {}
    for name in USERS_ROWS if isinstance(report, BacktestReport) else ():
        for place, row in enumerate(data.pop(name)):
            by_user.setdefault(row["user_id"], []).append([place, name, row])
    for number, (user_id, rows) in enumerate(by_user.items()):
        id, part = f"report-{report.id}-{number}", {"rows": msgspec.json.encode(rows).decode()}
        await service.create_session(app_name=app_name, user_id=user_id, session_id=id, state=part)
    state = {"report": msgspec.json.encode(data).decode(), "app": app_name, "users": len(by_user)}
    await service.create_session(app_name=REPORTS, session_id=report.id, state=state)


async def load_report(service: SessionService, id: str) -> BacktestReport | EvalReport:
    """A stored report. `service.list_sessions(app_name="retinue.reports")` gives the ids."""
    if not (session := await service.get_session(app_name=REPORTS, session_id=id)):
        raise SessionError(f"There is no report {id!r}. Check the id and the store.")
    data, rows = msgspec.json.decode(session.state["report"]), []
    for number in range(session.state["users"]):
        if header := await service.store.header(session.state["app"], f"report-{id}-{number}"):
            rows += msgspec.json.decode((await service.read(header)).first_state()["rows"])
    for _, name, row in sorted(rows, key=lambda each: each[0]):
        data.setdefault(name, []).append(row)
    kinds: Any = BacktestReport | EvalReport
    report: BacktestReport | EvalReport = msgspec.json.decode(msgspec.json.encode(data), type=kinds)
    return report


def _tallies(trials: Iterable[Trial]) -> dict[str, rates.Tally]:
    found: dict[str, rates.Tally] = {}
    for trial in trials:
        passes, count = found.get(trial.case.id, (0, 0))
        found[trial.case.id] = passes + trial.passed, count + 1
    return found


def _some(rows: Iterable[str]) -> list[str]:
    listed = list(rows)
    more = len(listed) - MAX_LISTED
    return listed[:MAX_LISTED] + [f"  and {more:,} more"] * (more > 0)


def _text(lines: list[str], report: BacktestReport | EvalReport) -> str:
    if report.stopped:
        lines.append(f"Incomplete: it reached its limit of {report.stopped}.")
    return "\n".join(map(inert, [*lines, f"Used {_spent(report.usage)}."]))


def _spent(usage: Usage) -> str:
    cost = f", ${usage.cost:,.4f}" if usage.cost else ""
    tokens = usage.input_tokens + usage.output_tokens
    return f"{_count(usage.requests, 'calls')}, {tokens:,} tokens{cost}"


def _count(number: int, plural: str) -> str:
    return f"{number:,} {plural[:-1] if number == 1 else plural}"
