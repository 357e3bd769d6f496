"""The verb `ask`, and pausing for any other decision."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

import msgspec

from retinue.kernel.engine.frame import Frame, frame_of
from retinue.kernel.engine.guardrails import check_from_user, input_guards
from retinue.kernel.interfaces import InvocationContext
from retinue.kernel.journal.records import Amended, Asked, Operation, now
from retinue.kernel.journal.run_log import WITHHELD
from retinue.kernel.types.errors import Abort, Blocked, Denied, ToolError, UsageError
from retinue.kernel.types.frozen import freeze, thaw
from retinue.kernel.types.jsonable import as_text, digest, fix_surrogates, to_jsonable
from retinue.kernel.types.pending import Answer, Decision, Deny, Pending

EXPIRED = "The request to approve this call expired before anyone decided, so it was not run."


async def ask_caller(ctx: InvocationContext, tool: str, arguments: dict[str, Any]) -> Any:
    """Pause until the caller has run its own `tool`, and give the result."""
    return await ask(frame_of(ctx), f"What did {tool} return?", False, tool, arguments)


async def ask(
    caller: Frame,
    question: str,
    for_reviewer: bool,
    tool: str | None = None,
    arguments: dict[str, Any] | None = None,
) -> Any:
    if not isinstance(question, str):
        raise UsageError(f"A question is text, not {type(question).__name__}.")
    question = fix_surrogates(question)

    async def work(frame: Frame) -> Any:
        decision = await decide(
            frame, "question", question, tool, arguments, for_reviewer=for_reviewer
        )
        assert isinstance(decision, Answer | Deny)
        return answer_in(frame, decision if for_reviewer else await _guarded(frame, decision))

    done = await caller.verb(Operation("ask", "", digest(question))).execute(work)
    return thaw(done.result)


async def _guarded(frame: Frame, decision: Answer | Deny) -> Answer | Deny:
    """The user's `decision` as the input guards leave it, in the journal too."""
    value = decision.note if isinstance(decision, Deny) else decision.value
    if isinstance(value, bool | None) or not input_guards(frame):
        return decision
    text = as_text(to_jsonable(value))
    try:
        new = await check_from_user(frame, text)
    except Abort as abort:
        if isinstance(abort.error, Blocked):
            _amend(frame, Deny(WITHHELD))
        raise
    if new == text:
        return decision
    kept = Deny(new) if isinstance(decision, Deny) else Answer(new)
    if isinstance(value, dict | list):
        with suppress(msgspec.DecodeError):
            kept = Answer(freeze(msgspec.json.decode(new)))
    _amend(frame, kept)
    return kept


def _amend(frame: Frame, decision: Answer | Deny) -> None:
    log = frame.run.log
    decided = log.decided[log.effects.pending_id(frame.key, "question")]
    index = next(n for n, record in enumerate(log.records) if record is decided)
    frame.run.record(Amended(index, decided.replace(decision=decision)))


def asked_at(frame: Frame, kind: str) -> Asked | None:
    log = frame.run.log
    return log.asked.get(log.effects.pending_id(frame.key, kind)) if log.asked else None


async def decide(
    frame: Frame,
    kind: Literal["question", "approval"],
    prompt: str,
    tool: str | None = None,
    arguments: dict[str, Any] | None = None,
    warning: str = "",
    timeout: float | None = None,
    for_reviewer: bool = False,
) -> Decision:
    """What a person decided on this frame's question. Until they have, the run pauses here."""
    run, path = frame.run, frame.node.path
    pending_id = run.log.effects.pending_id(frame.key, kind)
    if pending_id in run.log.decisions:
        if run.log.decided[pending_id].source == "expiry":
            raise ToolError(EXPIRED, expired=True)
        return run.log.decisions[pending_id]
    if pending_id not in run.log.asked:
        pending = Pending(
            id=pending_id,
            kind=kind,
            agent=path[-1],
            path=path,
            prompt=prompt,
            tool=tool,
            arguments=arguments,
            created_at=now(),
            warning=warning,
            for_reviewer=for_reviewer,
        )
        if timeout is not None:
            await run.read_inbox()  # For the store's clock.
            time = run.inbox.now()
            pending = pending.replace(created_at=time, expires_at=time + timeout)
        run.record(Asked(frame.key, frame.operation, pending))
        await run.commit()
    raise frame.suspend(pending_id)


def answer_in(frame: Frame, decision: Answer | Deny) -> Any:
    """The value that stands in for the result. A refusal raises `Denied`."""
    if isinstance(decision, Deny):
        raise Denied(decision.note, path=frame.node.path)
    return thaw(decision.value)
