"""The verb `call`: run an agent, then whichever agents it transfers to."""

from __future__ import annotations

from typing import Any

from msgspec import Struct, structs

from retinue.kernel.engine import outputs
from retinue.kernel.engine.frame import Frame, frame_of
from retinue.kernel.engine.guardrails import agent_hooks, guards_output
from retinue.kernel.engine.node import AgentNode, Lineage
from retinue.kernel.engine.retracting import retract_message, retract_replies
from retinue.kernel.hooks import Hook, may_replace, through
from retinue.kernel.interfaces import (
    AgentRequest,
    BaseAgent,
    InvocationContext,
    Rule,
    agents_in,
    system,
)
from retinue.kernel.journal.records import (
    Admitted,
    Called,
    Operation,
    Transferred,
    Unrouted,
    Write,
)
from retinue.kernel.journal.retraction import survives
from retinue.kernel.journal.state import HIDDEN
from retinue.kernel.types.errors import Abort, Blocked, UsageError, choices
from retinue.kernel.types.events import Event, TextDelta
from retinue.kernel.types.jsonable import digest, fix_surrogates
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Message, Reply

ACTIVE = HIDDEN + "active:"  # With a group's head, the key of the agent that starts its next turn.
CACHED_DEPTH = 5  # Agents that call each other in circles have no end of deeper nodes.


async def call(caller: Frame, agent: BaseAgent | str, message: str | None) -> Reply:
    run, conversation, arguments = caller.run, None, ""
    media: tuple[Media, ...] = ()
    if message is None:
        node = caller.node.children.get(id(agent)) or _join(caller, agent)
    elif isinstance(message, str):
        node = caller.node.below((find(caller, agent),), delegated=True)
        conversation = [Message("user", fix_surrogates(message))]
        arguments = digest(conversation[0].text)
    else:
        raise UsageError(f"A message is text, not {type(message).__name__}. Use reply.text?")
    while True:
        frame = caller.verb(Operation("call", node.agent.name, arguments), conversation)
        frame.node = node
        if conversation:
            frame.message = conversation[0]
        reply = outputs.load(await frame.execute(_activate), run.agents, run.typed)
        if conversation:
            media += run.log.media(frame.key)
        if reply.transfer is None:
            break
        node = caller.node.below(_follow(frame, reply.transfer), delegated=frame.private)
    if len(node.lineage) > 1 and (key := node.lineage[0].output_key) and reply.text:
        caller.write_output(key, reply.output)
    if media:
        reply = reply.replace(media=tuple(dict.fromkeys(media)))
    return reply.replace(said=False) if conversation and reply.said else reply


def find(caller: Frame, agent: BaseAgent | str) -> BaseAgent:
    """The agent that `agent` is or names, made known to the run."""
    run, declared = caller.run, caller.run.settings.agents
    if isinstance(agent, str):
        named = {sub.name: sub for sub in caller.node.agent.uses()}
        if agent not in named:
            run.note(Unrouted(caller.key, fix_surrogates(agent)))
            raise UsageError(f"There is no sub-agent {agent!r}. {choices(agent, named)}")
        return named[agent]
    if isinstance(agent, BaseAgent) and run.agents.get(getattr(agent, "name", "")) is agent:
        return agent
    # An agent that was made during the run may reuse a name, but not one of the system's.
    made = system(agents_in([agent], "things that are called"))
    system([agent, *(declared[name] for name in made if name in declared)])
    if run.agents is declared:
        run.agents = dict(declared)
    run.agents.update(made)
    return agent


def _join(caller: Frame, agent: BaseAgent | str) -> AgentNode:
    """The node of `agent` as it joins the conversation, cached if it is the same in every run."""
    run, head = caller.run, find(caller, agent)
    lineage: Lineage = (head,)
    if head.next_turn == "last_agent":
        lineage = _descend(lineage, run.journal.values.get(ACTIVE + head.name)) or lineage
    node = caller.node.below(lineage, delegated=False)
    is_declared = run.settings.agents.get(head.name) is head
    if is_declared and not node.resumes_last_agent and node.depth <= CACHED_DEPTH:
        caller.node.children[id(head)] = node
    return node


async def _activate(frame: Frame) -> Reply:
    run, node, agent = frame.run, frame.node, frame.node.agent
    is_filtered = bool(run.settings.hooks.agent)
    for member in node.lineage:
        if member.model is not None:
            frame.model = member.model
        if member.filters:
            is_filtered = True
            frame.rules = frame.rules + [f for f in member.filters if isinstance(f, Rule)]
    hooks = agent_hooks(frame) if is_filtered else ()
    if frame.key not in run.log.called:
        _check_limits(frame)
        assert frame.parent is not None
        called = Called(
            key=frame.key,
            operation=frame.operation,
            private=frame.private,
            message=frame.message.text if frame.private else None,
            above=node.path[-len(node.lineage) : -1],
            parallel=frame.parent.operation.kind == "branch",
        )
        if hooks:
            called = called.replace(held=may_replace(hooks), guarded=guards_output(hooks))
        run.record(called)
    start = len(frame.messages)
    result: Reply | str
    if hooks:
        result = await FilteredCall(frame, start).run(hooks)
    else:
        result = await agent.run(ctx := frame.context())
        if node.resumes_last_agent:
            take_conversation(ctx)
    frame.go_on()
    return _conclude(frame, outputs.as_reply(result, agent.name), start)


def _check_limits(frame: Frame) -> None:
    run, limits, path = frame.run, frame.run.limits, frame.node.path
    if limits.depth is not None and frame.node.depth > limits.depth:
        raise run.exceeded("depth", path, path)
    if limits.calls is not None and len(run.log.called) >= limits.calls:
        recent = [called.operation.name for called in run.log.called.values()][-64:]
        raise run.exceeded("calls", [*recent, path[-1]], path)


class FilteredCall(Struct):
    """The agent at `frame` inside its hooks. What it says begins at message number `start`."""

    frame: Frame
    start: int
    replies: list[Reply] = []  # The agent's, and what each hook made of them, in order.
    heard: str | None = None  # The message as the agent last got it.

    async def run(self, hooks: tuple[Hook, ...]) -> Reply:
        frame, run = self.frame, self.frame.run
        request, held = AgentRequest(frame.node.agent, frame.message.text), list[Event]()
        if holds := may_replace(hooks):
            run.holds[frame.key] = held
        try:
            reply: Reply = await through(hooks, frame.context(), request, self._enter, self._tidy)
        except (Blocked, Abort) as error:
            if isinstance(error, Blocked) and self.heard is None:
                retract_message(frame, request.message, None)
            if holds and isinstance(getattr(error, "error", error), Blocked):
                retract_replies(frame, self.start, self.replies, None)
            raise
        finally:
            run.holds.pop(frame.key, None)
        if holds:
            frame.go_on()
            self._settle(reply, held)
        return reply

    async def _enter(self, request: AgentRequest) -> Reply:
        """Run the agent on the message as its hooks left it."""
        frame, run, ctx = self.frame, self.frame.run, self.frame.context()
        agent, messages, original = frame.node.agent, frame.messages, frame.message
        if request.agent is not agent:
            raise UsageError("A filter cannot swap the agent. Use `return await ctx.call(other)`.")
        if self.heard is not None:
            frame.run_again()
        elif frame.node.depth == 1 and not run.log.admitted:
            run.record(Admitted())
        index = next(n for n in reversed(range(len(messages))) if messages[n] is original)
        self.heard, changed = fix_surrogates(request.message), None
        if self.heard != original.text:
            messages[index] = frame.message = changed = original.replace(text=self.heard)
        try:
            reply = outputs.as_reply(await agent.run(ctx), agent.name)
        finally:
            if frame.message is changed:  # The agent's caller keeps the original.
                messages[index] = frame.message = original
            else:
                self.heard = frame.message.text  # A guard further down may have replaced it.
        self.replies.append(reply)
        take_conversation(ctx)
        if run.writer.owes_commit:
            await run.commit()
        return reply

    def _tidy(self, result: Any) -> Reply:
        latest = self.replies[-1] if self.replies else None
        self.replies.append(outputs.from_hook(result, latest, self.frame.node.agent))
        return self.replies[-1]

    def _settle(self, reply: Reply, held: list[Event]) -> None:
        """The hooks have returned. Release the deltas, or take out what they replaced."""
        frame, heard = self.frame, self.heard
        if any(earlier.text != reply.text for earlier in self.replies):
            retract_replies(frame, self.start, self.replies, reply.text)
            held = self._as_one_delta(fix_surrogates(reply.text), held)
        if frame.node.depth == 1 and heard is not None and not survives(frame.message.text, heard):
            retract_message(frame, frame.message.text, heard)
        for event in held:
            frame.run.publish(event)

    def _as_one_delta(self, text: str, held: list[Event]) -> list[Event]:
        """The replacement, under the model call whose answer it has become if there is one."""
        frame = self.frame
        last = next((event for event in reversed(held) if isinstance(event, TextDelta)), None)
        if last is None or not text:
            return []
        done = frame.run.log.done.get(last.key)
        if done and any(isinstance(c, Message) and c.text == text for c in done.changes):
            return [structs.replace(last, text=text)]
        return [TextDelta(text, agent=frame.node.agent.name, path=frame.node.path, key=frame.key)]


def take_conversation(ctx: InvocationContext) -> None:
    """Note where the next turn starts. A hook that answers as the agent would must call this."""
    frame = frame_of(ctx)
    if frame.node.resumes_last_agent:
        head, name = frame.node.lineage[0].name, frame.node.agent.name
        if frame.state.values.get(ACTIVE + head, head) != name:
            frame.write(Write(ACTIVE + head, name))


def _conclude(frame: Frame, reply: Reply, start: int) -> Reply:
    """Do with a reply what holds for every agent, and return its stored form."""
    if frame.actions or reply.escalated:
        reply = _with_actions(frame, reply)
    output, reply = reply.output, outputs.store(frame, reply)
    if text := reply.text:
        if not (reply.said or _was_said(text, frame.messages[start:])):
            frame.say(Message("assistant", text, reply.agent))
        if key := frame.node.agent.output_key:
            stored = text if reply.output is None else reply.output
            frame.write_output(key, stored if type(output) is str else output)
    if reply.transfer is not None:
        _follow(frame, reply.transfer)
        note_transfer(frame, reply.transfer)
    return reply


def _was_said(text: str, messages: list[Message]) -> bool:
    for message in reversed(messages):
        if message.text == text and message.role == "assistant":
            return True
    return False


def _with_actions(frame: Frame, reply: Reply) -> Reply:
    """`reply` with the agent's actions in it. An escalation that nobody catches is dropped."""
    node, actions = frame.node, frame.actions
    escalated = reply.escalated and not node.agent.catches_escalation
    escalated = (escalated or bool(actions and actions.escalate)) and node.inside_loop
    transfer = reply.transfer or (actions.transfer_to_agent if actions else None)
    frame.actions = None
    return reply.replace(escalated=escalated, transfer=transfer)


def note_transfer(frame: Frame, target: str) -> None:
    run, source = frame.run, frame.node.agent.name
    transfers = run.log.transfers
    if frame.key not in transfers:
        if run.limits.transfers is not None and len(transfers) >= run.limits.transfers:
            agents = [*(earlier.source for earlier in transfers.values()), source, target]
            raise run.exceeded("transfers", agents, frame.node.path)
        run.record(Transferred(frame.key, source, target))
    frame.say(Message("assistant", agent=source, transfer=target))


def _follow(frame: Frame, name: str) -> Lineage:
    """The lineage of the nearest agent called `name` in the transfer group of `frame`."""
    lineage = frame.node.lineage
    for end in range(len(lineage), 0, -1):
        for sub in lineage[end - 1].sub_agents:
            if sub.name == name:
                return (*lineage[:end], sub)
    if found := _descend(lineage[:1], name):
        return found
    valid = [other for other in system(lineage[:1]) if _descend(lineage[:1], other)]
    valid.remove(lineage[-1].name)
    frame.run.note(Unrouted(frame.key, fix_surrogates(str(name))))
    raise UsageError(f"There is no agent {name!r} to transfer to. {choices(name, valid)}")


def _descend(lineage: Lineage, name: str | None) -> Lineage | None:
    """`lineage`, extended through sub-agents by the shortest way to the agent called `name`."""
    level, seen = [lineage], set()
    while level and name is not None:
        for line in level:
            if line[-1].name == name:
                return line
            seen.add(line[-1].name)
        below = {sub.name: (*line, sub) for line in level for sub in line[-1].sub_agents}
        level = [line for sub, line in below.items() if sub not in seen]
    return None
