"""The verb `call`: run an agent, then whichever agents it transfers to."""

from __future__ import annotations

from typing import Any

from retinue.kernel import context, outputs
from retinue.kernel.agent import BaseAgent, agents_in, system
from retinue.kernel.data import clean, digest
from retinue.kernel.errors import Halt, UsageError, choices
from retinue.kernel.events import AgentEnd, AgentStart, Transfer
from retinue.kernel.filters import AgentRequest, through
from retinue.kernel.frame import Frame, Place
from retinue.kernel.messages import Message, Reply
from retinue.kernel.records import Called, Transferred, Write
from retinue.kernel.scope import HIDDEN
from retinue.kernel.state import checked

Lineage = tuple[BaseAgent, ...]
ACTIVE = HIDDEN + "active:"


async def call(caller: Frame, agent: BaseAgent | str, message: str | None) -> Reply:
    head = find(caller, agent)
    if message is not None:
        if not isinstance(message, str):
            raise UsageError(f"A message is text, not {type(message).__name__}. Use reply.text?")
        message = clean(message)
    caller.begin_verb()
    try:
        run = caller.run
        lineage: Lineage = (head,)
        messages = caller.messages if message is None else [Message("user", message)]
        if head.next_turn == "last_agent" and message is None:
            lineage = _below(lineage, run.writer.journal.values.get(ACTIVE + head.name)) or lineage
        while True:
            frame = _enter(caller, lineage, message, messages)
            done = await frame.perform(_activate)
            reply = outputs.load(done, run.agents, run.typed)
            if reply.transfer is None:
                break
            lineage = _follow(lineage, reply.transfer)
        if head.output_key and reply.text and frame.place.agent is not head:
            _keep(caller, head.output_key, reply)
        return reply.replace(said=False) if reply.said and message is not None else reply
    finally:
        caller.end_verb()


def find(caller: Frame, agent: BaseAgent | str) -> BaseAgent:
    """The agent that `agent` is or names, made known to the run."""
    if isinstance(agent, str):
        named = {sub.name: sub for sub in caller.place.agent.uses()}
        if agent not in named:
            caller.run.unknown.append((caller.place.agent.name, agent))
            raise UsageError(f"There is no sub-agent {agent!r}. {choices(agent, named)}")
        return named[agent]
    run = caller.run
    if run.agents.get(getattr(agent, "name", "")) is not agent:
        # It was made during the run. Such agents may reuse a name, but not one of the system's.
        made = system(agents_in([agent], "things that are called"))
        system([agent, *(run.setup.agents[name] for name in made if name in run.setup.agents)])
        if run.agents is run.setup.agents:
            run.agents = dict(run.agents)
        run.agents.update(made)
    return agent


def _enter(caller: Frame, lineage: Lineage, message: str | None, messages: list[Message]) -> Frame:
    above, agent = caller.place, lineage[-1]
    model, path = above.model, above.path
    for member in lineage:
        path += (member.name,)
        if member.model is not None:
            model = member.model
    frame = caller.child()
    frame.messages, frame.private = messages, message is not None
    if message is None:
        catching = above.catching or (above.depth > 0 and above.agent.catches_escalation)
        frame.place = Place(lineage, path, above.message, above.depth + 1, model, catching)
        frame.expect(f"call {agent.name}")
    else:
        frame.place = Place(lineage, path, message, above.depth + 1, model, False)
        frame.expect(f"call {agent.name} #{digest(message)}")
    return frame


async def _activate(frame: Frame) -> Reply:
    run, place = frame.run, frame.place
    delegated = place.message if frame.private else None
    if frame.key not in run.turn.called:
        _check_limits(frame)
        above = place.path[-len(place.lineage) : -1]
        branch = frame.parent.branch
        run.append(Called(frame.key, frame.what, frame.private, delegated, above, branch))
    frame.emit(AgentStart(delegated, frame.parent.branch))
    start = len(frame.messages)
    try:
        ctx = context.InvocationContext(frame)
        hooks = run.hooks.agent + place.agent.hooks.agent
        if hooks:
            request = AgentRequest(place.agent, place.message)
            reply = await through(
                hooks, ctx, request, lambda r: _filtered(ctx, r), lambda r: _reply(frame, r)
            )
        else:
            reply = _reply(frame, await place.agent.run(ctx))
            take_conversation(frame)
        frame.settle()
        reply = _conclude(frame, reply, start)
    except BaseException as error:
        frame.emit(AgentEnd(status=_status(frame.halt or error)))
        raise
    frame.emit(AgentEnd(reply.text))
    return reply


def _check_limits(frame: Frame) -> None:
    run, place = frame.run, frame.place
    limits, called = run.limits, run.turn.called
    if limits.depth is not None and place.depth > limits.depth:
        raise run.halt(limits.exceeded("depth", place.path, place.path))
    if limits.calls is not None and len(called) >= limits.calls:
        whats = [record.what for record in list(called.values())[-64:]] + [frame.what]
        trail = [what.removeprefix("call ").split(" #")[0] for what in whats]
        raise run.halt(limits.exceeded("calls", trail, place.path))


async def _filtered(ctx: context.InvocationContext, request: AgentRequest) -> Reply:
    """Run the agent on the message as its filters left it. Its caller keeps the original."""
    frame = ctx._frame
    place, messages = frame.place, frame.messages
    at = len(messages) - 1
    while messages[at].role != "user" or messages[at].agent:
        at -= 1
    original, message = messages[at], place.message
    if request.agent is not place.agent:
        raise UsageError("A filter cannot swap the agent. Use `return await ctx.call(other)`.")
    if request.message != message:
        place.message = clean(request.message)
        messages[at] = original.replace(text=place.message)
    if frame.key in frame.run.repeats:
        frame.run.repeats[frame.key] = frame.count
    frame.run.repeats.setdefault(frame.key, 0)
    try:
        reply = _reply(frame, await place.agent.run(ctx))
    finally:
        messages[at], place.message = original, message
    take_conversation(frame)
    return reply


def _reply(frame: Frame, result: Any) -> Reply:
    return outputs.as_reply(result, frame.place.agent.name)


def take_conversation(frame: Frame) -> None:
    """Note where the next turn starts. An agent that a filter skipped never gets here."""
    head, name = frame.place.lineage[0], frame.place.agent.name
    sticky = head.next_turn == "last_agent" and not frame.private
    if sticky and frame.scope.values.get(ACTIVE + head.name, head.name) != name:
        frame.write(Write(ACTIVE + head.name, name))


def _conclude(frame: Frame, reply: Reply, start: int) -> Reply:
    """Do with a reply what holds for every agent, and return its stored form."""
    place, agent, actions = frame.place, frame.place.agent, frame.actions
    if reply.escalated or actions:
        escalated = reply.escalated and not agent.catches_escalation
        escalated = (escalated or bool(actions and actions.escalate)) and place.catching
        transfer = reply.transfer or (actions.transfer_to_agent if actions else None)
        reply = reply.replace(escalated=escalated, transfer=transfer)
        frame.actions = None
    stored = outputs.store(frame, reply)
    if text := stored.text:
        new = reversed(frame.messages[start:])
        if not (stored.said or any(m.text == text and m.role == "assistant" for m in new)):
            frame.say(Message("assistant", text, stored.agent))
        if agent.output_key:
            _keep(frame, agent.output_key, reply)
    if reply.transfer is not None:
        _follow(place.lineage, reply.transfer)
        note_transfer(frame, reply.transfer)
    return stored


def _keep(frame: Frame, key: str, reply: Reply) -> None:
    write = checked(key, reply.output)
    frame.write(write._replace(how="update") if key in frame.scope.reducers else write)


def note_transfer(frame: Frame, target: str) -> None:
    run, source = frame.run, frame.place.agent.name
    transfers = run.turn.transfers
    if frame.key not in transfers:
        if run.limits.transfers is not None and len(transfers) >= run.limits.transfers:
            trail = [*(earlier.source for earlier in transfers.values()), source, target]
            raise run.halt(run.limits.exceeded("transfers", trail, frame.place.path))
        run.append(Transferred(frame.key, source, target))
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


def _status(error: BaseException) -> str:
    if isinstance(error, Halt) and error.error is None:
        return "paused"
    return "failed" if isinstance(error, Exception | Halt) else "cancelled"
