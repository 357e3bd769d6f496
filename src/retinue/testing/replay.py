"""Replay: the filter that answers for models, tools and remote agents from a recording."""

from __future__ import annotations

import copy
import json
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import structs

from retinue.agents import RemoteA2aAgent
from retinue.kernel import (
    AgentRequest,
    BaseFilter,
    ContextOverflow,
    Decision,
    InvocationContext,
    Model,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    Pending,
    Reply,
    ToolError,
    ToolRequest,
    to_jsonable,
)
from retinue.kernel.engine import model
from retinue.models.wrappers import Wrapper
from retinue.testing.misses import ReplayMiss, missed
from retinue.testing.models import FunctionModel
from retinue.testing.recording import (
    CALL_MODEL,
    Question,
    Recording,
    ToolAnswer,
    model_question,
    person_question,
)
from retinue.tools.toolset import given_listings


class Replay(BaseFilter):
    """Equal calls take their recorded answers in order, once each.

    A miss ends the run and is kept in `misses`. With `live`, that call and all after it are made
    for real instead. With `live_tools`, tools always are.

    The hooks swap the model or tool and go on, so that the system's own filters, permissions and
    checks of arguments all still run. A journal holds an answer as those filters left it, so the
    recorded one then goes to the agent as it is.
    """

    def __init__(self, recording: Recording, *, live: bool, live_tools: bool) -> None:
        self.recording = recording
        self.live = live
        self.live_tools = live_tools
        self.misses: list[ReplayMiss] = []
        self.went_live: ReplayMiss | None = None
        self._used: Counter[str] = Counter()
        self._given: dict[tuple[str, ...], Any] = {}

    def answer(self, ctx: InvocationContext, question: Question) -> Any:
        """The recorded answer, or None if the call is to be made for real."""
        if self.went_live:
            return None
        found = self._take(question, ctx.run_id, ctx._frame.key)
        if found is not None:
            return found
        place = ctx._frame.run.turn.start.message, ctx._frame.key, question.name
        if question.kind == "model" and (failure := self.recording.failures.get(place)):
            if failure.type_name == "ContextOverflow":
                raise ContextOverflow(failure.message)
            if not self.live:
                raise ModelError(failure.message)
        miss = missed(question, self.recording)
        if self.live:
            self.went_live = miss
            return None
        self.misses.append(miss)
        raise ctx._frame.run.halt(miss)

    def decision(self, pending: Pending) -> Decision | None:
        """What a person decided when this was recorded. It never permits a live call."""
        if pending.kind == "approval" and (self.live or self.live_tools):
            return None
        return self._take(person_question(pending), pending.id)  # type: ignore[no-any-return]

    def _take(self, question: Question, *place: str) -> Any:
        # A call that a crash cut short is made again, and must get the same answer.
        key = question.key
        answers = self.recording.answers.get(key, ())
        if (key, *place) not in self._given and self._used[key] < len(answers):
            self._given[key, *place] = answers[self._used[key]]
            self._used[key] += 1
        return self._given.get((key, *place))

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply | str:
        if not (self.live or self.live_tools):
            given_listings.set(self.recording.listings)
        if isinstance(request.agent, RemoteA2aAgent):
            text = self.answer(ctx, Question("agent", request.agent.name, request.message))
            if text is not None:
                return str(text)
        return await call_next(request)

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        frame = ctx._frame
        # A summary's own model is not the place's, so it cannot be swapped there.
        own = getattr(getattr(ctx.agent, "history", None), "model", None) if frame.private else None
        choice = chosen(ctx, frame.model if own is None else own)
        if own is not None:
            question = model_question(ctx.agent.name, request)
            recorded = self.answer(ctx, question) if is_live(choice) else None
            return recorded or await call_next(request)
        if not is_live(choice):
            swap_model(ctx, choice)
            return await call_next(request)
        swap_model(ctx, stand_in := _StandIn(self, choice))
        response = await call_next(request)
        return stand_in.recorded or response

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        tool = request.tool
        is_own_code = tool.is_control_flow or tool.delegates or tool.reentrant
        if is_own_code or (self.live_tools and tool.name != CALL_MODEL):
            return await call_next(request)
        question, replayed = Question("tool", tool.name, to_jsonable(request.arguments)), []

        async def run(ctx: InvocationContext, arguments: Any) -> Any:
            if (answer := self.answer(ctx, question)) is None:
                return await tool.run(ctx, arguments)
            replayed.append(_enact(ctx, answer))
            return replayed[-1]

        output = await call_next(swap_tool(request, run))
        return replayed[-1] if replayed else output


class _StandIn(Model):
    """Takes the place of `choice` for one call, which is resolved only if it must go live."""

    def __init__(self, replay: Replay, choice: Model | str | None) -> None:
        self.replay = replay
        self.choice = choice
        self.recorded: ModelResponse | None = None
        name = choice.name if isinstance(choice, Model) else choice
        self.name = name or os.environ.get("RETINUE_MODEL") or "recording"

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        self.recorded = self.replay.answer(ctx, model_question(ctx.agent.name, request))
        if isinstance(self.recorded, ModelResponse):
            return self.recorded
        choice, resolve = self.choice, ctx._frame.run.setup.resolve
        live = choice if isinstance(choice, Model) else resolve(choice)
        return await model.ask_model(live, request, ctx)


def swap_model(ctx: InvocationContext, choice: ModelChoice | None) -> None:
    """Have `choice` answer this one call, inside every filter."""
    frame = ctx._frame
    frame.model = choice


def swap_tool(request: ToolRequest, run: Callable[..., Any]) -> ToolRequest:
    """`request`, with `run` to do its tool's work, inside every filter and check."""
    stand_in = copy.copy(request.tool)
    stand_in.run = run  # type: ignore[method-assign]
    return request.replace(tool=stand_in)


def is_live(choice: object) -> bool:
    """Whether to ask `choice` may reach a real model, directly or through those that it wraps."""
    if isinstance(choice, Wrapper):
        return any(map(is_live, [choice.model, *getattr(choice, "others", ())]))
    return not isinstance(choice, FunctionModel | _StandIn)


def chosen(ctx: InvocationContext, choice: ModelChoice | None) -> Model | str | None:
    if isinstance(choice, _StandIn):  # A model filter called an agent, which inherited it.
        return choice.choice
    return choice if isinstance(choice, Model | str | None) else choice(ctx)


def _enact(ctx: InvocationContext, answer: ToolAnswer) -> Any:
    """Do to the run what the tool did, and return its output."""
    for write in answer.writes:
        ctx._frame.write(write)
    if answer.is_error:
        raise ToolError(answer.output)
    if answer.actions:
        ctx._frame.actions = structs.replace(answer.actions)
    if len(answer.media) == 1 and answer.output == f"Attached: {answer.media[0].label}":
        return answer.media[0]
    if answer.media:
        labels = {f"Attached: {media.label}": media for media in answer.media}
        listed = json.loads(answer.output) if isinstance(answer.output, str) else answer.output
        return [labels.get(item, item) if isinstance(item, str) else item for item in listed]
    return answer.output
