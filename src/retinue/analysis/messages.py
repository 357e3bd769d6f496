"""The message graph: who asked whom for what, read from a run's journal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from retinue.kernel import RunLog, StepLog, Value, as_text, key_order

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

Steps = Mapping[str, StepLog]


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


def messages_in(run: RunLog, known: Collection[str] | None = None) -> list[AgentMessage]:
    """The messages of one run in declared order, which timing does not change.

    The first is the user's. With the `known` names, a handoff that led nowhere counts as unknown.
    """
    steps, messages = run.steps(), []
    transfers: dict[str, str] = {}  # From each target that has yet to start, to its source.
    nowhere, failures = None, []
    for step, has_ended in starts_and_ends(steps):
        if not has_ended and step.kind == "call":
            sender, kind = "user", "delegation" if step.private else "call"
            if callers := calls_to(steps, step.parent):
                sender = callers[-1].name
            if step.name in transfers:
                sender, kind = transfers.pop(step.name), "transfer"
            topic, reply = topic_of(run, steps, step.key), step.result and step.result.text
            messages.append(AgentMessage(sender, step.name, topic, reply, False, kind))
            nowhere = None
        elif has_ended:
            messages += _refused(steps, step)
            # Each step that a failure passed on its way up holds a copy of it.
            if (
                step.failure
                and "unknown_agent" in step.failure.details
                and step.failure not in failures
            ):
                failures.append(step.failure)
                name = step.failure.details["unknown_agent"]
                messages.append(AgentMessage(step.path[-1], name, "", None, True))
            if step.transfer is not None:
                transfers[step.transfer], nowhere = step.path[-1], step
    if nowhere and known is not None and nowhere.transfer not in known and run.status == "ok":
        to, topic = str(nowhere.transfer), topic_of(run, steps, nowhere.key)
        messages.append(AgentMessage(nowhere.path[-1], to, topic, None, True, "transfer"))
    return messages


def _refused(steps: Steps, step: StepLog) -> Iterator[AgentMessage]:
    """What `step` meant for agents that do not exist. Such a message starts no call."""
    found, kind = [(name, "") for name in dict.fromkeys(step.unknown_agents)], "delegation"
    if step.call and step.result:
        name, arguments, details = step.call.name, step.call.arguments, step.result.details
        meant = delegation(name, arguments)
        if "unknown_agent" in details:
            found.append((details["unknown_agent"], meant[1] if meant else ""))
        elif "unknown_tool" in details and list(arguments) == ["request"]:  # As an AgentTool takes.
            found.append((name, as_text(arguments["request"])))
        elif "unknown_tool" in details and meant:
            found.append(meant)
    elif step.kind == "model" and step.private and step.result:
        # A transfer that is chosen in private is never answered, so it shows by not being made.
        for call in step.result.tool_calls[:1]:
            meant = call.name.startswith("transfer_to_") and delegation(call.name, call.arguments)
            if meant and meant[0] != steps[step.parent].transfer:
                found, kind = [meant], "transfer"
    return (AgentMessage(step.path[-1], to, text, None, True, kind) for to, text in found)


def starts_and_ends(steps: Steps) -> list[tuple[StepLog, bool]]:
    """Each step as it starts, and with True as it ends, after all the steps below it."""
    edges = [(step, has_ended) for step in steps.values() for has_ended in (False, True)]
    return sorted(edges, key=lambda edge: [*key_order(edge[0].key), *[math.inf] * edge[1]])


def calls_to(steps: Steps, key: str) -> list[StepLog]:
    """The calls of agents that lead from the root to `key`."""
    calls = []
    while step := steps.get(key):
        calls += [step] * (step.kind == "call")
        key = step.parent
    return calls[::-1]


def topic_of(run: RunLog, steps: Steps, key: str) -> str:
    """The message that the conversation at `key` answers."""
    delegated = [call.message for call in calls_to(steps, key) if call.message is not None]
    return delegated[-1] if delegated else run.start.message


def repeats(run: RunLog) -> list[str]:
    """A sentence on each tool that an agent called again, with the same arguments and result."""
    steps = run.steps().values()
    delegating = {step.parent for step in steps if step.kind == "call"}  # Shown as messages.
    counts = Counter(
        (step.path[-1], step.operation, step.result.text)
        for step in steps
        if step.kind == "tool" and step.result and step.key not in delegating
        if not step.messages[-1].quiet
    )
    return [
        f"no progress: {shown(agent)} repeated {shown(operation.name)} "
        f"{count} times, with the same arguments and result"
        for (agent, operation, _), count in counts.items()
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
