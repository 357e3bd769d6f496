"""The verb `call`: run an agent, then whichever agents it transfers to."""

from __future__ import annotations

from asyncio import CancelledError
from functools import partial
from typing import Any

from retinue.kernel import context
from retinue.kernel.agent import BaseAgent, agents_in, system
from retinue.kernel.engine import outputs
from retinue.kernel.engine.frame import AgentNode, Frame
from retinue.kernel.filters import AgentRequest, through
from retinue.kernel.journal.records import Called, Transferred, Write
from retinue.kernel.journal.state import HIDDEN
from retinue.kernel.types.errors import Halt, UsageError, choices
from retinue.kernel.types.events import AgentEnd, AgentStart, Transfer
from retinue.kernel.types.jsonable import digest, fix_surrogates, to_jsonable
from retinue.kernel.types.messages import Message, Reply

Lineage = tuple[BaseAgent, ...]
ACTIVE = HIDDEN + "active:"
KEPT_DEPTH = 5  # Agents that call each other in circles have no end of deeper places.


async def call(caller: Frame, agent: BaseAgent | str, message: str | None) -> Reply:
    run = caller.run
    if message is None:
        place, private = caller.place.joined.get(id(agent)) or _join(caller, agent), None
    elif isinstance(message, str):
        place = caller.place.below((find(caller, agent),), delegated=True)
        private = [Message("user", fix_surrogates(message))]
    else:
        raise UsageError(f"A message is text, not {type(message).__name__}. Use reply.text?")
    while True:
        if private is None:
            frame = caller.verb(place.what, place)
        else:
            frame = caller.verb(f"{place.what} #{digest(private[0].text)}", place)
            frame.messages, frame.message, frame.private = private, private[0], True
        reply = outputs.load(await frame.perform(_activate, place), run.agents, run.typed)
        if reply.transfer is None:
            break
        place = caller.place.below(_follow(place.lineage, reply.transfer), frame.private)
    if place.above and (key := place.lineage[0].output_key) and reply.text:
        caller.keep(key, to_jsonable(reply.output))
    return reply.replace(said=False) if private and reply.said else reply


def find(caller: Frame, agent: BaseAgent | str) -> BaseAgent:
    """The agent that `agent` is or names, made known to the run."""
    run = caller.run
    if isinstance(agent, str):
        named = {sub.name: sub for sub in caller.place.agent.uses()}
        if agent not in named:
            run.unknown.append((caller.place.agent.name, agent))
            raise UsageError(f"There is no sub-agent {agent!r}. {choices(agent, named)}")
        return named[agent]
    if isinstance(agent, BaseAgent) and run.agents.get(getattr(agent, "name", "")) is agent:
        return agent
    # It was made during the run. Such agents may reuse a name, but not one of the system's.
    made = system(agents_in([agent], "things that are called"))
    system([agent, *(run.setup.agents[name] for name in made if name in run.setup.agents)])
    if run.agents is run.setup.agents:
        run.agents = dict(run.agents)
    run.agents.update(made)
    return agent


def _join(caller: Frame, agent: BaseAgent | str) -> AgentNode:
    """Where `agent` stands as it joins the conversation. Most places are worked out only once."""
    run, head = caller.run, find(caller, agent)
    lineage: Lineage = (head,)
    if head.next_turn == "last_agent":
        lineage = _below(lineage, run.journal.values.get(ACTIVE + head.name)) or lineage
    place = caller.place.below(lineage, delegated=False)
    if not place.sticky and place.depth <= KEPT_DEPTH and run.setup.agents.get(head.name) is head:
        caller.place.joined[id(head)] = place
    return place


async def _activate(frame: Frame, place: AgentNode) -> Reply:
    run, key, agent, branch = frame.run, frame.key, place.agent, frame.parent.branch
    delegated = frame.message.text if frame.private else None
    for member in place.lineage:
        if member.model is not None:
            frame.model = member.model
    if key not in (called := run.turn.called):
        if place.depth > run.caps.depth or len(called) >= run.caps.calls:
            raise _exceeded(frame)
        called[key] = Called(key, frame.what, frame.private, delegated, place.above, branch)
        run.turn.store(called[key])
    run.emit((AgentStart(delegated, branch), place.path, key))
    start, ctx = len(frame.messages), context.InvocationContext(frame)
    try:
        if (run.filtered or agent.filters) and (hooks := run.hooks.agent + agent.hooks.agent):
            request = AgentRequest(agent, frame.message.text)
            work, tidy = partial(_filtered, ctx), partial(_reply, frame)
            result = await through(hooks, ctx, request, work, tidy)
        else:
            result = await agent.run(ctx)
            if place.sticky:
                take_conversation(frame)
        if frame.halt or frame.unsettled or frame.waiting or frame.lent:
            frame.settle()
        reply = _conclude(frame, agent, result, start)
    except BaseException as error:
        frame.emit(AgentEnd(status=_status(frame, frame.halt or error)))
        raise
    run.emit((AgentEnd(reply.text), place.path, key))
    if place.depth == 1:  # The end of the run comes next.
        frame.hurried = reply.transfer is None and run.listener is None
    return reply


def _exceeded(frame: Frame) -> Halt:
    run, path = frame.run, frame.place.path
    if frame.place.depth > run.caps.depth:
        return run.halt(run.limits.exceeded("depth", path, path))
    trail = [called.name for called in run.turn.called.values()][-64:]
    return run.halt(run.limits.exceeded("calls", [*trail, path[-1]], path))


async def _filtered(ctx: context.InvocationContext, request: AgentRequest) -> Reply:
    """Run the agent on the message as its filters left it. Its caller keeps the original."""
    frame = ctx._frame
    place, messages = frame.place, frame.messages
    at = len(messages) - 1
    while messages[at] is not frame.message:
        at -= 1
    original = frame.message
    if request.agent is not place.agent:
        raise UsageError("A filter cannot swap the agent. Use `return await ctx.call(other)`.")
    if request.message != original.text:
        messages[at] = frame.message = original.replace(text=fix_surrogates(request.message))
    if frame.key in frame.run.repeats:
        frame.run.repeats[frame.key] = frame.count
    frame.run.repeats.setdefault(frame.key, 0)
    try:
        reply = _reply(frame, await place.agent.run(ctx))
    finally:
        messages[at] = frame.message = original
    take_conversation(frame)
    return reply


def _reply(frame: Frame, result: Any) -> Reply:
    return outputs.as_reply(result, frame.place.agent.name)


def take_conversation(frame: Frame) -> None:
    """Note where the next turn starts. An agent that a filter skipped never gets here."""
    head, name = frame.place.lineage[0], frame.place.agent.name
    if frame.place.sticky and frame.scope.values.get(ACTIVE + head.name, head.name) != name:
        frame.write(Write(ACTIVE + head.name, name))


def _conclude(frame: Frame, agent: BaseAgent, result: Any, start: int) -> Reply:
    """Do with what an agent returned what holds for every agent, and return its stored form."""
    if type(result) is str and frame.actions is None:
        reply = Reply(result if result.isascii() else fix_surrogates(result), None, agent.name)
    else:
        reply = outputs.store(frame, _acted(frame, outputs.as_reply(result, agent.name)))
    if text := reply.text:
        if not reply.said:
            messages, at = frame.messages, len(frame.messages) - 1
            while at >= start and (messages[at].text != text or messages[at].role != "assistant"):
                at -= 1
            if at < start:
                frame.say(Message("assistant", text, reply.agent))
        if agent.output_key:
            frame.keep(agent.output_key, text if reply.output is None else reply.output)
    if reply.transfer is not None:
        _follow(frame.place.lineage, reply.transfer)
        note_transfer(frame, reply.transfer)
    return reply


def _acted(frame: Frame, reply: Reply) -> Reply:
    """`reply` with the agent's actions in it. An escalation that nobody catches is dropped."""
    place, actions = frame.place, frame.actions
    if not (actions or reply.escalated):
        return reply
    escalated = reply.escalated and not place.agent.catches_escalation
    escalated = (escalated or bool(actions and actions.escalate)) and place.catching
    transfer = reply.transfer or (actions.transfer_to_agent if actions else None)
    frame.actions = None
    return reply.replace(escalated=escalated, transfer=transfer)


def note_transfer(frame: Frame, target: str) -> None:
    run, source = frame.run, frame.place.agent.name
    transfers = run.turn.transfers
    if frame.key not in transfers:
        if run.limits.transfers is not None and len(transfers) >= run.limits.transfers:
            trail = [*(earlier.source for earlier in transfers.values()), source, target]
            raise run.halt(run.limits.exceeded("transfers", trail, frame.place.path))
        run.turn.add(Transferred(frame.key, source, target))
    frame.say(Message("assistant", agent=source, transfer=target))
    frame.emit(Transfer(target))


def _follow(lineage: Lineage, name: str) -> Lineage:
    """The lineage of the nearest agent called `name` in this group."""
    for end in range(len(lineage), 0, -1):
        for sub in lineage[end - 1].sub_agents:
            if sub.name == name:
                return (*lineage[:end], sub)
    if found := _below(lineage[:1], name):
        return found
    valid = [other for other in system(lineage[:1]) if _below(lineage[:1], other)]
    valid.remove(lineage[-1].name)
    raise UsageError(f"There is no agent {name!r} to transfer to. {choices(name, valid)}")


def _below(lineage: Lineage, name: str | None) -> Lineage | None:
    level, seen = [lineage], set()
    while level and name is not None:
        for line in level:
            if line[-1].name == name:
                return line
            seen.add(line[-1].name)
        below = {sub.name: (*line, sub) for line in level for sub in line[-1].sub_agents}
        level = [line for sub, line in below.items() if sub not in seen]
    return None


def _status(frame: Frame, error: BaseException) -> str:
    if isinstance(error, Halt) and error.error is None:
        return "paused"
    if isinstance(error, CancelledError) and not frame.run.stop and frame.task:
        return "cancelled" if frame.task.cancelling() else "failed"  # A stray one is a failure.
    return "failed" if isinstance(error, Exception | Halt) else "cancelled"
