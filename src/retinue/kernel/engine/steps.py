"""The verb `step`: a function of the user's, run at most once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec
from msgspec import structs

from retinue.kernel.engine.decisions import answer_in, asked_at, decide
from retinue.kernel.engine.effects import Work, run_once
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.threads import invoke
from retinue.kernel.engine.tool import judge
from retinue.kernel.hooks import StepRequest
from retinue.kernel.interfaces import BaseTool, InvocationContext
from retinue.kernel.journal.records import Operation, child_key
from retinue.kernel.state import State
from retinue.kernel.types.errors import StateError, UsageError
from retinue.kernel.types.events import Warned
from retinue.kernel.types.frozen import FROZEN, freeze, thaw
from retinue.kernel.types.jsonable import as_text, digest, fix_surrogates, to_jsonable
from retinue.kernel.types.messages import ToolSpec
from retinue.kernel.types.pending import Answer, Decision, Deny, Reconcile
from retinue.kernel.types.secrets import MASK, mask, mask_data, secret_forms


async def step(
    caller: Frame,
    name: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    returns: Any,
    idempotent: bool,
    reconcile: Reconcile | None,
) -> Any:
    if not (isinstance(name, str) and callable(fn)):
        raise UsageError("A step takes a name, a function and its arguments: step('pay', pay, 5).")
    if not (reconcile is None or callable(reconcile)):
        raise UsageError(f"reconcile is {reconcile!r}. Give a function of the idempotency key.")
    name = fix_surrogates(name)
    parse = returns and _parser(returns)  # A type that cannot be used fails before the effect.

    async def run(frame: Frame) -> Any:
        ctx, asked = frame.context(), StepRequest(name, fn, args, idempotent, reconcile)
        for swap in frame.run.settings.step_swaps:
            asked = swap(ctx, asked)
        do, check = partial(invoke, ctx, asked.fn, *args), asked.reconcile
        work = Work(name=name, run=do, owner=caller, idempotent=idempotent, reconcile=check)
        decision = (
            await _permit(caller, frame, work, fn, args)
            if frame.rules or frame.run.log.asked
            else None
        )
        if isinstance(decision, Answer | Deny):
            return freeze(answer_in(frame, decision))
        result = await _as_callers(caller, frame, work)
        try:
            return _without_keys(frame, freeze(result))
        except StateError as error:
            raise StateError(f"The result of step {name!r} cannot be stored: {error}.") from None

    operation = Operation("step", name, digest([_argument(arg) for arg in args]))
    replayed = caller.run.log.done.get(child_key(caller.key, caller.children))
    try:
        result = (await caller.verb(operation).execute(run)).result
    finally:
        if replayed and replayed.operation == operation:  # Even a failed step changed these.
            caller.actions = (
                structs.replace(replayed.actions) if replayed.actions else caller.actions
            )
            State(caller).refresh(replayed.edited)
    try:
        return parse(msgspec.json.encode(to_jsonable(result))) if parse else thaw(result)
    except ValueError as error:
        raise StateError(f"Step {name!r} ran, but its result does not fit: {error}") from None


class StepAsTool(BaseTool):
    """What a permission judges of a step: its name and its function."""

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self.name, self.fn = name, fn

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, "", {"type": "object"})

    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        return await invoke(ctx, self.fn, *arguments)


async def _permit(
    caller: Frame, frame: Frame, work: Work, fn: Callable[..., Any], args: tuple[Any, ...]
) -> Decision | None:
    """Judge an agent's step as a tool would be. Returns a person's decision, if it needs one."""
    owner: Frame | None = caller
    while owner and owner.operation.kind == "branch":
        owner = owner.parent
    # A tool's own steps were judged with the tool. A run of format 1 ends by that format's rules.
    is_agents = owner and owner.operation.kind == "call" and not frame.writes_blindly
    name = frame.node.agent.name if frame.node.agent.acts_elsewhere else work.name
    is_judged = is_agents and not work.idempotent
    needed = is_judged and judge(frame.context(), StepAsTool(name, fn))
    if not (needed or asked_at(frame, "approval")):
        return None
    shown = {"args": [_argument(arg) for arg in args]} if args else {}
    return await decide(frame, "approval", f"Allow {work.name}?", work.name, shown)


async def _as_callers(caller: Frame, frame: Frame, work: Work) -> Any:
    """A step's function works through its caller's context. What it does there is the step's."""
    changes, caller.changes = caller.changes, frame.changes
    read = set(caller.reads)
    actions = caller.actions and structs.replace(caller.actions)
    try:
        return await run_once(frame, work)
    finally:
        if caller.actions and caller.actions != actions:
            frame.actions = structs.replace(caller.actions)
        elif frame.actions:  # A function that was swapped in has only the step's own context.
            caller.actions = structs.replace(frame.actions)
        try:
            edited = State(caller).flush()
            frame.edited = tuple(key for key in caller.reads if key in edited or key not in read)
        finally:
            caller.changes = changes


def _without_keys(frame: Frame, result: Any) -> Any:
    """Code acts on a step's result, so only what is surely a key of this process is masked."""
    if (type(result) is str or type(result) in FROZEN) and secret_forms(only_keys=True):
        text = as_text(result)
        if mask(text, only_keys=True) != text:
            note = f"The result of step {frame.operation.name!r} held a key, which became {MASK}."
            frame.emit(Warned(f"{note} Pass keys as deps."))
            return freeze(mask_data(result, only_keys=True))
    return result


def _argument(value: Any) -> Any:
    try:
        return to_jsonable(value)
    except StateError:
        return type(value).__name__  # A live object, such as a client, counts by its type.


@cache
def _parser(kind: Any) -> Callable[[bytes], Any]:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(kind).validate_json
    except PydanticUserError:
        raise UsageError(
            f"returns={kind!r} cannot be read from JSON. Give a type such as a dataclass or a "
            "pydantic model."
        ) from None
