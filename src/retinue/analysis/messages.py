"""The message graph: who asked whom for what, read from a run's journal."""

from __future__ import annotations

import ast
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from retinue.analysis.runs import name_in
from retinue.kernel import Done, Message, Reply, RunLog, ToolCall, Value, as_text, key_order

_TARGET = ("to", "agent", "target", "name")
_TEXT = ("message", "task", "query", "input", "prompt", "request")
_DELEGATING = {
    "delegate": _TARGET,
    "call_agent": _TARGET,
    "handoff": _TARGET,
    "transfer_to_agent": ("agent_name",),
    "delegate_to_member": ("member_name",),
    "task_run": ("agent_template_id", "agentTemplateId"),
}
# A name that matches nobody starts no call, so the journal holds only the refusal.
_REFUSAL = re.compile(
    r"(?:There is no (?:agent|sub-agent|member|template)|You cannot transfer to"
    r"""|Nobody in the room is called) ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r".*(?:Choose from: |There are none to choose from)"
)

Placed = tuple[list[float], "AgentMessage"]


class AgentMessage(Value, frozen=True):
    """`frm` asked `to`, which is `unknown` if it could reach no agent of that name.

    `kind` is "delegation", or "call" or "transfer" where `to` joined a conversation; `message` is
    then the one that the conversation answers. `reply` is None if there was none.
    """

    frm: str
    to: str
    message: str
    reply: str | None
    unknown: bool
    kind: str = "delegation"


def delegation(tool: str, arguments: Mapping[str, Any]) -> tuple[str, str] | None:
    """The target and the message of a tool call that is spelled as a delegation."""

    def first(keys: Sequence[str]) -> str:
        return next((as_text(arguments[key]) for key in keys if key in arguments), "")

    if tool in _DELEGATING:
        return first(_DELEGATING[tool]), first(_TEXT)
    if tool.startswith("agent."):
        return tool.removeprefix("agent."), first(_TEXT)
    if tool.startswith("transfer_to_") and set(arguments) <= set(_TEXT):
        return tool.removeprefix("transfer_to_"), first(_TEXT)
    return None


def messages_in(turn: RunLog, known: Collection[str] | None = None) -> list[AgentMessage]:
    """The messages of one run in declared order, which timing does not change.

    The first is the user's. With the `known` names, a handoff that led nowhere counts as unknown.
    """
    placed = [*_calls(turn, known), *_refusals(turn)]
    return [message for _, message in sorted(placed, key=lambda pair: pair[0])]


def _calls(turn: RunLog, known: Collection[str] | None) -> Iterator[Placed]:
    # A transfer is made as its agent ends, so it sorts after all that the agent did.
    order: list[tuple[list[float], str]] = [([*key_order(key)], key) for key in turn.called]
    order += [([*key_order(key), math.inf], key) for key in turn.transfers]
    passed: dict[str, str] = {}  # target: source
    for place, key in sorted(order):
        if place[-1] == math.inf:
            passed[turn.transfers[key].target] = turn.transfers[key].source
            continue
        called, done = turn.called[key], turn.done.get(key)
        name, sender = called.name, _owner(turn, key)
        kind = "delegation" if called.private else "call"
        if name in passed:
            sender, kind = passed.pop(name), "transfer"
        yield place, AgentMessage(sender, name, topic_of(turn, key), _reply(done), False, kind)
    if order and known is not None and turn.status == "ok":
        place, key = max(order)
        if place[-1] == math.inf and (last := turn.transfers[key]).target not in known:
            topic = topic_of(turn, key)
            yield place, AgentMessage(last.source, last.target, topic, None, True, "transfer")


def _refusals(turn: RunLog) -> Iterator[Placed]:
    calls, failures = tool_calls(turn), set()
    for key, done in turn.done.items():
        place, sender = [*key_order(key), math.inf], _owner(turn, key)
        if failure := done.failure:
            # Each agent that a failure passed on its way up holds a copy of it.
            if failure not in failures and (name := _refused(failure.message)) is not None:
                yield place, AgentMessage(failure.path[-1], name, "", None, True)
            failures.add(failure)
        elif said := last_said(done):
            if said.is_error and (found := _attempt(calls.get(said.call_id), said.text)):
                yield place, AgentMessage(sender, *found, None, True)
            elif done.private and done.what == "model" and said.tool_calls:
                # A choice made in private is never answered, so it shows by not being followed.
                found = delegation(said.tool_calls[0].name, said.tool_calls[0].arguments)
                made = turn.transfers.get(key.rpartition(".")[0])
                if found and not (made and made.target == found[0]):
                    yield place, AgentMessage(sender, *found, None, True, "transfer")
    path, _, reason = (turn.stop.error if turn.stop else "").partition(" failed with UsageError: ")
    if (name := _refused(reason)) is not None:
        yield [math.inf], AgentMessage(path.rpartition(" > ")[2], name, "", None, True)


def _attempt(call: ToolCall | None, error: str) -> tuple[str, str] | None:
    """Whom `call` was meant for and its message, if `error` says that there is no such agent."""
    meant = delegation(call.name, call.arguments) if call else None
    if (name := _refused(error)) is not None:
        return name, meant[1] if meant else ""
    if call and error.startswith(f"There is no tool {call.name!r}."):
        if list(call.arguments) == ["request"]:  # As an agent that is a tool is called.
            return call.name, as_text(call.arguments["request"])
        return meant
    return None


def _refused(text: str) -> str | None:
    match = _REFUSAL.match(text)
    return ast.literal_eval(match[1]) if match else None


def tool_calls(turn: RunLog) -> dict[str, ToolCall]:
    """The tool calls that were asked for in a run, by id."""
    said = (e for done in turn.done.values() for e in done.effects if isinstance(e, Message))
    return {call.id: call for message in said for call in message.tool_calls}


def last_said(done: Done) -> Message | None:
    """A model's or a tool's answer, if `done` is the record of one."""
    if done.failure or not (done.what == "model" or done.what.startswith("tool ")):
        return None
    return next((e for e in reversed(done.effects) if isinstance(e, Message)), None)


def _owner(turn: RunLog, key: str) -> str:
    while key := key.rpartition(".")[0]:
        if key in turn.called:
            return turn.called[key].name
    return "user"


def topic_of(turn: RunLog, key: str) -> str:
    """The message that the conversation at `key` answers."""
    while key:
        if key in turn.called and (message := turn.called[key].message) is not None:
            return message
        key = key.rpartition(".")[0]
    return turn.start.message


def _reply(done: Done | None) -> str | None:
    if done is None or done.failure:
        return None
    return done.result.text if isinstance(done.result, Reply) else str(done.result.get("text", ""))


def repeats(turn: RunLog) -> list[str]:
    """A sentence on each tool that an agent called again, with the same arguments and result."""
    callers = {key.rpartition(".")[0] for key in turn.called}  # These show as messages.
    counts = Counter(
        (said.agent, done.what, said.text)
        for key, done in sorted(turn.done.items(), key=lambda item: key_order(item[0]))
        if (said := last_said(done)) and said.role == "tool" and not said.quiet
        if key not in callers
    )
    return [
        f"no progress: {shown(agent)} repeated {shown(name_in(what))} "
        f"{count} times, with the same arguments and result"
        for (agent, what, _), count in counts.items()
        if count > 1
    ]


def stalls(messages: Sequence[AgentMessage]) -> list[str]:
    """A sentence on each exchange that was repeated, and each pair that passed work to and fro."""
    counts = Counter((m.frm, m.to, m.message, m.reply) for m in messages if m.reply)
    found = [
        f"no progress: {shown(frm)} repeated a message to {shown(to)} {count} times, "
        "and got the same reply"
        for (frm, to, _, _), count in counts.items()
        if count > 1
    ]
    ways = Counter((m.frm, m.to) for m in messages if not m.unknown)
    for (one, other), there in list(ways.items()):
        back = ways.pop((other, one), 0)
        ways.pop((one, other), None)
        if back and there + back > 2 and one != other:  # Once there and back is a plain return.
            found.append(
                f"back and forth: {shown(one)} and {shown(other)} passed the work between them "
                f"{there + back} times"
            )
    return found


def shown(name: str) -> str:
    """A name as it is, or quoted if it holds anything that a terminal would act on."""
    return name if name.isprintable() and name else repr(name)


def inert(text: str) -> str:
    """`text` on one line, with whatever cannot be seen spelled as an escape."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_lines(messages: Sequence[AgentMessage], root: str = "") -> list[str]:
    """A line for each message. It names its sender, unless that is `root`."""
    lines = []
    for m in messages:
        reply = "(no reply)" if m.reply is None else repr(m.reply[:60])
        mark, reply = ("!!", "(unknown agent)") if m.unknown else ("->", reply)
        sender = "" if m.frm == root else f"  (from {shown(m.frm)})"
        lines.append(f"{mark} {shown(m.to):<14} {m.message[:40]!r} => {reply}{sender}")
    return lines


def as_mermaid(messages: Sequence[AgentMessage]) -> str:
    """A Mermaid sequence diagram."""
    names = dict.fromkeys(name for m in messages for name in (m.frm, m.to))
    ids = {name: f"a{number}" for number, name in enumerate(names)}
    lines = ["sequenceDiagram", *(f"    participant {ids[n]} as {_label(n)}" for n in names)]
    for m in messages:
        frm, to = ids[m.frm], ids[m.to]
        if m.unknown:
            lines.append(f"    {frm}-x{to}: unknown agent")
            continue
        lines.append(
            f"    {frm}->>{to}: {_label('transfer' if m.kind == 'transfer' else m.message)}"
        )
        if m.reply:
            lines.append(f"    {to}-->>{frm}: {_label(m.reply)}")
    return "\n".join(lines)


def _label(text: str) -> str:
    """The start of `text`, with all but letters, digits and mild punctuation as entity codes."""
    text = " ".join(text.split())
    text = text[:60] + "…" * (len(text) > 60) or "(empty)"
    text = "".join(char if char.isprintable() else "\ufffd" for char in text)
    return "".join(c if c.isalnum() or c in " .,?!_…" else f"#{ord(c)};" for c in text)
