"""Who spoke to whom in a crew, read from its model calls in the order in which they began."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from retinue.analysis.messages import AgentMessage, delegation
from retinue.kernel import Message, ModelRequest, ToolCall, UsageError, as_text
from retinue.testing.replay.recording import MadeCall, ModelExchange
from retinue.testing.system.matching import folded

UNNAMED = "orchestrator"  # Speaks each request that no entry of the crew claims.
_HANDS_OVER = r"(transfer|transfer_back|handoff|hand_off)_to_"
_DELEGATES = r"(delegate_to|ask|consult)_"
_TO_COWORKER = ("delegate_work_to_coworker", "ask_question_to_coworker")


def speaker(prompts: Mapping[str, str], request: ModelRequest) -> str:
    """The agent whose fragment, in `prompts`, is in the request's system prompt."""
    instruction = " ".join(folded(request.instruction).split())
    found = [
        name for name, part in prompts.items() if " ".join(folded(part).split()) in instruction
    ]
    if len(found) > 1:
        raise UsageError(
            f"The prompt_has of {' and of '.join(map(repr, found))} match one system prompt: "
            f"{request.instruction!r:.200}. Give each a fragment that is in its own prompt only."
        )
    return found[0] if found else UNNAMED


def last_heard(request: ModelRequest) -> str:
    """What the user, or whoever speaks as the user, said last. It may be several messages."""
    turns = groupby(reversed(request.messages), lambda message: message.role)
    said = next((list(messages) for role, messages in turns if role == "user"), [])
    return "\n\n".join(message.text for message in reversed(said))


def addressee(call: ToolCall, names: Collection[str]) -> str | None:
    """Whom `call` hands work to: one of `names`, or whoever else it is plainly spelled for."""
    meant = delegation(call.name, call.arguments)
    spelled = meant[0] if meant else None
    if call.name in _TO_COWORKER:
        spelled = as_text(call.arguments.get("coworker", ""))
    by_slug = {_slug(name): name for name in names}
    if spelled is not None:
        return by_slug.get(_slug(spelled), spelled)
    bare = re.sub(f"^({_HANDS_OVER}|{_DELEGATES})", "", call.name)
    return by_slug.get(_slug(call.name)) or by_slug.get(_slug(bare))


def exists(call: ToolCall, to: str, request: ModelRequest) -> bool:
    """Whether `request` offered the tool of `call`, and that for the agent `to`."""
    for tool in request.tools:
        if tool.name == call.name:
            fields = tool.parameters.get("properties", {})
            named = [fields.get(key) for key, value in call.arguments.items() if value == to]
            return all(to in one.get("enum", [to]) for one in named if isinstance(one, dict))
    return False


def _slug(name: str) -> str:
    return re.sub(r"[\W_]+", "_", folded(name)).strip("_").removesuffix("_agent")


@dataclass(eq=False)
class Visit:
    """One agent's work on one message. It has not `begun` if no request came after the handoff."""

    name: str
    sender: Visit | None = None
    kind: str = "call"
    message: str = ""
    unknown: bool = False
    begun: bool = False
    reply: str | None = None
    awaits: Sequence[ToolCall] = ()  # The calls of its latest reply.
    handed: list[Visit] = field(default_factory=list)

    @property
    def path(self) -> tuple[str, ...]:
        return (*(self.sender.path if self.sender else ()), self.name)


class Routes:
    """`exchanges` as visits. A name among them is the call of that function.

    `calls` has each model call and function call, under the agents that led to it. `tools` has
    each other call that a model made, with the agent and the result that the crew gave.
    """

    def __init__(
        self,
        exchanges: Sequence[ModelExchange | str],
        names: Collection[str],
        prompts: Mapping[str, str],
        is_handed: Callable[[ToolCall], bool],
    ) -> None:
        self.names = names
        self.is_handed = is_handed
        self.visits: list[Visit] = []
        self.calls: list[MadeCall] = []
        self.tools: list[tuple[Visit, ToolCall]] = []
        self.results: dict[int, Message] = {}  # By the `id()` of the call.
        for exchange in exchanges:
            if isinstance(exchange, str):
                callers = [v for v, call in self.tools if call.name == exchange]
                callers = callers or [visit for visit, _ in self.tools if visit.awaits]
                self.calls.append(MadeCall("tool", exchange, callers[-1].path if callers else ()))
            else:
                self._add(speaker(prompts, exchange.request), exchange)

    def messages(self, root: str) -> Iterator[AgentMessage]:
        """Each visit, followed by those that it handed work to, so that timing changes nothing."""
        waiting = [visit for visit in reversed(self.visits) if visit.sender is None]
        while waiting:
            visit = waiting.pop()
            waiting += reversed(visit.handed)
            if visit.unknown or (visit.begun and visit.name != UNNAMED):
                frm = visit.sender.name if visit.sender else root
                yield AgentMessage(
                    frm, visit.name, visit.message, visit.reply, visit.unknown, visit.kind
                )

    def _add(self, name: str, exchange: ModelExchange) -> None:
        request, response = exchange
        visit = self._continued(name, request) or self._begin(name, request)
        self.calls.append(MadeCall("model", name, visit.path))
        if response is None:
            return
        visit.reply, visit.awaits = response.text, response.tool_calls
        for call in response.tool_calls:
            to = addressee(call, self.names)
            if to is None:
                self.tools.append((visit, call))
                continue
            unknown = to not in self.names and not (
                self.is_handed(call) and exists(call, to, request)
            )
            is_transfer = re.match(_HANDS_OVER, call.name) or call.name == "handoff"
            said = next((text for text in call.arguments.values() if text != to), "")
            kind = "transfer" if is_transfer else "delegation"
            visit.handed.append(Visit(to, visit, kind, as_text(said), unknown))
            self.visits.append(visit.handed[-1])

    def _continued(self, name: str, request: ModelRequest) -> Visit | None:
        """The visit to whose calls `request` brings the results."""
        said = [message for message in request.messages if message.role == "assistant"]
        calls = said[-1].tool_calls if said else ()
        results = {message.call_id: message for message in request.messages if message.call_id}
        for visit in reversed(self.visits):
            if calls and visit.name == name and _spelled(visit.awaits) == _spelled(calls):
                for own, call in zip(visit.awaits, calls, strict=True):
                    self.results[id(own)] = results[call.id]
                return visit
        return None

    def _begin(self, name: str, request: ModelRequest) -> Visit:
        heard = last_heard(request)
        due = [v for v in self.visits if v.name == name and not (v.begun or v.unknown)]
        if not due:
            self.visits.append(Visit(name))
            due = self.visits[-1:]
        # Of parallel delegations to one agent, each is known by what it was told.
        visit = max(due, key=lambda one: len(one.message) if one.message in heard else -1)
        if visit.kind != "delegation" or not visit.message:
            visit.message = heard
        visit.begun = True
        return visit


def _spelled(calls: Sequence[ToolCall]) -> list[tuple[str, object]]:
    return [(call.name, call.arguments) for call in calls]
