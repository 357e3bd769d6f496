"""`Guard`, and which guards apply to an agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from retinue.kernel.engine.frame import Frame, frame_of
from retinue.kernel.engine.retracting import retract_from_checks, retract_message, retract_remark
from retinue.kernel.engine.run import RunSettings
from retinue.kernel.engine.threads import invoke
from retinue.kernel.hooks import Hook, may_replace
from retinue.kernel.interfaces import AgentRequest, BaseAgent, BaseFilter, InvocationContext
from retinue.kernel.journal.records import Amended, Checking, Operation, child_key
from retinue.kernel.journal.results import stored_reply
from retinue.kernel.journal.retraction import survives
from retinue.kernel.journal.run_log import WITHHELD
from retinue.kernel.types.errors import Abort, Blocked, UsageError
from retinue.kernel.types.jsonable import as_text, fix_surrogates
from retinue.kernel.types.messages import Message, Reply, ToolSpec

Check = Callable[[str, InvocationContext], str | Awaitable[str | None] | None]

CHECK_INPUT = Operation("step", "guard input")
CHECK_ANSWER = Operation("step", "guard answer")
CHECK_TOOLS = Operation("step", "guard tools")
CHECK_OUTPUT = Operation("step", "guard output")
CHECK_REMARKS = Operation("step", "guard remarks")


class Guard(BaseFilter):
    """Checks what an agent is told (its message, answers and steering), and all that it says.

    Each check is `fn(text, ctx)`, sync or async. It returns None to pass the text or a text to
    replace it, or raises `Blocked(reply)` to end the run. An agent that it calls is neither guarded
    nor streamed. On a runner, a guard checks the user's message and what the user is told. On an
    agent, it also covers the sub-agents that the agent transfers to.

    `input` also gets answers to questions, steering messages, and the results and definitions of a
    client's tools, with data as JSON. `output` gets the reply, and then each remark, such as a
    draft or text beside a tool call. Blocking a reply removes all that the guarded agents said in
    the run. Replacing one removes their earlier messages that have any of the removed words.

    `Blocked` ends the whole run, even from a delegate or a branch, and any other exception fails
    it. Text that no guard has passed stays out of the conversation, and is erased if its run is
    cancelled or closed.
    """

    _needs_an_agent = True

    def __init__(self, *, input: Check | None = None, output: Check | None = None) -> None:
        given = [check for check in (input, output) if check is not None]
        if not (given and all(map(callable, given))):
            raise UsageError("A Guard takes input=, output= or both, each as fn(text, ctx).")
        self.input = input
        self.output = output
        self.observes_only = output is None  # It leaves the reply alone, so deltas stay live.

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply:
        frame, message = frame_of(ctx), request.message
        # An agent that takes over by a transfer answers a message that has passed its elders.
        if self.input and (self in request.agent.filters or not _took_over(frame)):
            new = await _verdict(frame, CHECK_INPUT, self.input, message)
            if new is not None and new != message:
                retract_message(frame, message, new)
                request = request.replace(message=new)
            await _check_tools(frame, self.input)
        start = len(frame.messages)
        reply = await call_next(request)
        if self.output is None:
            return reply
        text, new = fix_surrogates(reply.text), None
        if text:
            new = await _verdict(frame, CHECK_OUTPUT, self.output, text)
        await _check_remarks(frame, self.output, start, text)
        return reply if new in (None, reply.text) else reply.replace(text=new)


def input_guards(frame: Frame) -> list[Guard]:
    """The guards, outermost first, that check what the user says to the work at `frame`."""
    if frame.run.log.is_checking(frame.key):
        return []
    agents = [agent for above in reversed([*frame.upwards()]) for agent in above.node.lineage]
    return [guard for guard in guards_of(frame.run.settings, agents) if guard.input]


def guards_of(settings: RunSettings, agents: Iterable[BaseAgent]) -> list[Guard]:
    """The runner's guards, and then the guards of `agents`."""
    hooks = [*settings.hooks.agent, *(hook for agent in agents for hook in agent.hooks.agent)]
    owners = dict.fromkeys(getattr(hook, "__self__", None) for hook in hooks if _is_guard(hook))
    return [owner for owner in owners if isinstance(owner, Guard)]


async def check_from_user(frame: Frame, text: str) -> str:
    """`text`, which came while the run was under way, as the input guards leave it."""
    for guard in input_guards(frame):
        if guard.input and text:
            text = await _checked(frame, CHECK_ANSWER, guard.input, text)
    return text


async def _checked(frame: Frame, operation: Operation, check: Check, text: str) -> str:
    """`text` as `check` leaves it. What it removes also leaves the records of the checks."""
    try:
        new = await _verdict(frame, operation, check, text)
    except Abort as abort:
        if isinstance(abort.error, Blocked):
            retract_from_checks(frame, text, WITHHELD)
        raise
    if new is not None and new != text:
        retract_from_checks(frame, text, new)
    return text if new is None else new


async def _check_tools(frame: Frame, check: Check) -> None:
    """A model reads what a client says of its own tools, so check all that as one JSON text."""
    run, caller = frame.run, frame.run.log.start.caller
    if not (caller and caller.tools) or any(above.private for above in frame.upwards()):
        return
    text, tools = as_text(caller.tools), caller.tools
    try:
        if not survives(text, new := await _checked(frame, CHECK_TOOLS, check, text)):
            tools = ()
            with suppress(msgspec.DecodeError):
                tools = msgspec.json.decode(new, type=tuple[ToolSpec, ...])
            if not tools:
                raise run.abort(Blocked())
    except Abort as abort:
        tools = () if isinstance(abort.error, Blocked) else tools
        raise
    finally:
        if tools != caller.tools:
            run.record(Amended(0, run.log.start.replace(caller=caller.replace(tools=tools))))


def when_judged(ctx: InvocationContext, use: Callable[[bool], None]) -> None:
    """Call `use` once no guard or hook can take back what was said so far, with whether none did.

    That is at once if the system has no such filter, and else when the run stops.
    """
    run = frame_of(ctx).run
    if not run.ended and (run.holds or guards_of(run.settings, run.agents.values())):
        run.awaiting_verdict += (use,)
    else:
        use(not (run.ended or run.log.has_erased))


async def _verdict(caller: Frame, operation: Operation, check: Check, text: str) -> str | None:
    """A check is a verb with a conversation of its own, so a resume does not make it again."""
    work = partial(_apply, check=check, text=text)
    verdict: str | None = (await caller.verb(operation, []).execute(work)).result
    return verdict


async def _check_remarks(caller: Frame, check: Check, start: int, reply: str) -> None:
    """Check what was said from message number `start` on, beside the `reply`.

    One verb checks them all, since a replay finds fewer once one has been replaced by nothing.
    """
    said = caller.messages[start:]
    remarks = {
        m.text: n for n, m in enumerate(said) if m.role == "assistant" and m.text not in reply
    }

    async def work(frame: Frame) -> list[list[Any]]:
        return [[n, await _apply(frame, check, text)] for text, n in remarks.items()]

    if remarks or caller.run.expected.get(child_key(caller.key, caller.children)) == CHECK_REMARKS:
        for number, new in (await caller.verb(CHECK_REMARKS, []).execute(work)).result:
            if new not in (None, said[number].text):
                retract_remark(caller, start, said[number].text, new)


async def _apply(frame: Frame, check: Check, text: str) -> str | None:
    run = frame.run
    frame.message, run.holds[frame.key] = Message("user", text), []
    frame.messages[:] = [frame.message]
    if frame.key not in run.log.checks:
        run.record(Checking(frame.key))
    ctx = frame.context()
    for swap in run.settings.check_swaps:
        check = swap(ctx, text, check)
    try:
        new = await invoke(ctx, check, text, ctx)
    except Blocked as blocked:
        if frame.operation is CHECK_INPUT and frame.parent:
            retract_message(frame.parent, text, None)
        raise run.abort(blocked) from None
    finally:
        del run.holds[frame.key]
    if not isinstance(new, str | None):
        raise UsageError(
            f"A guard returned a {type(new).__name__}. Return None to pass the text or a text "
            "to replace it, or raise Blocked(reply)."
        )
    return None if new == text else new and fix_surrogates(new)


def _took_over(frame: Frame) -> bool:
    caller, _, number = frame.key.rpartition(".")
    before = frame.run.log.done.get(child_key(caller, int(number) - 1))
    if before is None or before.failure or before.operation.kind != "call":
        return False
    return stored_reply(before).transfer is not None


def guards_output(hooks: Sequence[Hook]) -> bool:
    return may_replace([hook for hook in hooks if _is_guard(hook)])


def agent_hooks(frame: Frame) -> tuple[Hook, ...]:
    """The hooks around the agent at `frame`, outermost first.

    A runner's guards apply only to the agents that answer the user. An agent's guards also apply
    to those below it that it may transfer to, since they answer in its place.
    """
    node, log = frame.node, frame.run.log
    if node.agent.stands_in:
        return ()
    outer = [h for h in frame.run.settings.hooks.agent if node.depth == 1 or not _is_guard(h)]
    elders = [h for elder in node.lineage[:-1] for h in elder.hooks.agent if _is_guard(h)]
    hooks = (*outer, *elders, *node.agent.hooks.agent)
    return tuple(h for h in hooks if not _is_guard(h)) if log.is_checking(frame.key) else hooks


def _is_guard(hook: Hook) -> bool:
    return isinstance(getattr(hook, "__self__", None), Guard)
