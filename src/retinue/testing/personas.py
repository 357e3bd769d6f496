"""Personas: canned answers that stand in for agents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgspec

from retinue.kernel import (
    AgentRequest,
    BaseFilter,
    InvocationContext,
    Reply,
    StateError,
    UsageError,
    Value,
    as_text,
    choices,
    to_jsonable,
)
from retinue.kernel.engine import calls
from retinue.pool.root import SAID, TASK

NOT_SURE = "I am not sure."


class Line(Value, frozen=True):
    """One answer of a persona."""

    text: str = ""
    state: dict[str, Any] = {}
    transfer: str | None = None
    escalate: bool = False


class Persona:
    """Answers with the first of `facts` whose keyword it hears, else `script`, else `default`.

    A keyword may stand anywhere in the message, in any case. Only a message that matches no fact
    uses up a line of the script. An answer is text, data (said as JSON), or a dict of any of
    `text`, `state`, `transfer` and `escalate`.
    """

    def __init__(
        self,
        *,
        facts: Mapping[str, Any] | None = None,
        script: Iterable[Any] | None = None,
        default: Any = None,
    ) -> None:
        if not isinstance(facts, Mapping | None):
            raise UsageError('facts must map keywords to replies, as in {"price": "5 euros"}.')
        if isinstance(script, str | Mapping) or not isinstance(script, Iterable | None):
            raise UsageError('script must be a list of replies, as in ["first", "second"].')
        self.facts = {str(key): _line(value) for key, value in (facts or {}).items()}
        self.script = [_line(value) for value in script or ()]
        self.default = _line(NOT_SURE if default is None else default)

    def _fact(self, heard: Iterable[str]) -> Line | None:
        """The first fact that matches the first text in `heard` that matches any."""
        for text in map(str.casefold, heard):
            for keyword, line in self.facts.items():
                if keyword.casefold() in text:
                    return line
        return None


def _line(value: Any) -> Line:
    try:
        value = to_jsonable(value)
    except StateError as error:
        raise UsageError(f"A reply must be text or plain data, but {error}.") from None
    if not isinstance(value, dict | list):
        return Line("" if value is None else str(value))
    fields = Line.__struct_fields__
    if isinstance(value, list) or value.keys().isdisjoint(fields):
        return Line(as_text(value))
    if wrong := [key for key in value if key not in fields]:
        raise UsageError(
            f"A reply has no field {wrong[0]!r}. {choices(wrong[0], fields)} "
            'If it is all data, give it as {"text": {...}}.'
        )
    try:
        return msgspec.convert({**value, "text": as_text(value.get("text", ""))}, Line)
    except msgspec.ValidationError as error:
        raise UsageError(f"The reply {as_text(value):.80} is not valid: {error}.") from None


class Personas(BaseFilter):
    """Answers for each agent that has a persona, under its name or its id in a pool."""

    def __init__(self, personas: Mapping[str, Persona]) -> None:
        self.personas = personas
        self._used: Counter[str] = Counter()
        self._given: dict[tuple[str, str], tuple[str, int]] = {}  # Who said which line of a script.

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply:
        names = [request.agent.name]
        if len(ctx.path) == 1:
            # With one of these keys, a pool runs its agent for an errand and not for an answer.
            names = [] if SAID in ctx.state or TASK in ctx.state else [ctx.session_id, *names]
        name = next((name for name in names if name in self.personas), None)
        if name is None:
            return await call_next(request)
        return await _act(ctx, self._choose(name, _heard(ctx), (ctx.run_id, ctx._frame.key)))

    def _choose(self, name: str, heard: list[str], place: tuple[str, str]) -> Line:
        """A call that a crash cut short is made again, and must not use up a second line."""
        if place in self._given and self._given[place][0] != name:  # Threads, in another order.
            self._used[self._given.pop(place)[0]] -= 1
        persona = self.personas[name]
        if line := persona._fact(heard):
            return line
        if place not in self._given:
            self._given[place] = name, self._used[name]
            self._used[name] += 1
        at = self._given[place][1]
        return persona.script[at] if at < len(persona.script) else persona.default


def _heard(ctx: InvocationContext) -> list[str]:
    """The replies since the user's message or the delegated one, latest first, then that."""
    replies = []
    for message in reversed(ctx.messages):
        if message.role == "user" and not message.agent:
            break
        if message.role == "assistant" and message.text:
            replies.append(message.text)
    return [*replies, ctx.message]


async def _act(ctx: InvocationContext, line: Line) -> Reply:
    agent, transfer, output = ctx.agent, line.transfer, None
    ctx.state.update(line.state)
    for tool in agent.tools:
        if transfer and tool.transfers and getattr(tool, "target", None) == transfer:
            await tool.run(ctx, {})  # The agent passes the conversation on with this tool.
            transfer = None
    if agent.output_schema is not None and line.text:
        try:
            output = agent.parse_output(msgspec.json.decode(line.text))
        except msgspec.DecodeError:
            raise UsageError(
                f"{agent.name!r} has an output_schema, but its persona said {line.text[:80]!r}. "
                "Give the persona data that fits the schema."
            ) from None
    calls.take_conversation(ctx._frame)
    return Reply(line.text, output, escalated=line.escalate, transfer=transfer)
