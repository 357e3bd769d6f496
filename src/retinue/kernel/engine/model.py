"""The verb `generate`: filters, the budget, the request to a model, and its record."""

from __future__ import annotations

import inspect
from binascii import b2a_base64
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from retinue.kernel.engine.budget import check_budget, check_price, estimate_usage, unpriced
from retinue.kernel.engine.frame import Frame, frame_of
from retinue.kernel.engine.waits import steer
from retinue.kernel.hooks import AFTER_THE_CALL, Hook, may_replace, through
from retinue.kernel.interfaces import ForeignModel, InvocationContext, Model, ModelChoice
from retinue.kernel.journal.history import copies, detached
from retinue.kernel.journal.results import last_message
from retinue.kernel.journal.retraction import survives
from retinue.kernel.journal.steps import MODEL
from retinue.kernel.types.errors import ModelError, ReplyCutOff, StateError, UsageError
from retinue.kernel.types.events import Event, ModelStart, TextDelta, Warned
from retinue.kernel.types.jsonable import fix_surrogates, to_jsonable
from retinue.kernel.types.messages import (
    UNUSED,
    Message,
    ModelRequest,
    ModelResponse,
    ToolCall,
    Usage,
)

_ALNUM = bytes.maketrans(b"+/", b"Aa")


class ModelCall(Struct, kw_only=True):
    """The arguments of `ctx.generate`."""

    request: ModelRequest | Callable[[InvocationContext], Awaitable[ModelRequest]]
    model: ModelChoice | None
    private: bool
    check: Callable[[ModelResponse], ModelResponse | None] | None
    allow_cutoff: bool

    async def generate(self, caller: Frame) -> ModelResponse:
        frame = caller.verb(MODEL, [*caller.messages] if self.private else None)
        answer = last_message(done := await frame.execute(self._answer))
        calls = answer.tool_calls and copies(answer.tool_calls)
        return ModelResponse(answer.text, calls, UNUSED, done.result or "stop")

    async def _answer(self, frame: Frame) -> str | None:
        """Add the model's answer to the conversation. Returns how it finished, if unusually."""
        run, agent, ctx = frame.run, frame.node.agent, frame.context()
        frame.model_choice = self.model
        if callable(self.request):
            if run.inbox.may_have_items:
                await steer(frame)
            stored = await self.request(ctx)
        else:
            stored = self.request
            # A request that does not end as the conversation does is about something else.
            if run.inbox.may_have_items and [*stored.messages[-1:]] == frame.messages[-1:]:
                stored = replace(stored, messages=[*stored.messages, *await steer(frame)])
        request = replace(stored, messages=run.journal.views.render(agent.name, stored.messages))
        if hooks := run.settings.hooks.model + agent.hooks.model + run.settings.innermost.model:
            response = await _filtered(frame, hooks, request, stored)
        else:
            response = await _request(frame, ctx, request, stored, rendered=False)
        if response.finish not in ("stop", "malformed"):
            self._check_finish(frame, response)
        if self.check is not None:
            response = self.check(response) or response
        calls = tuple(response.tool_calls)
        frame.say(Message("assistant", response.text, agent.name, calls, opaque=response.opaque))
        return None if response.finish == "stop" else response.finish

    def _check_finish(self, frame: Frame, response: ModelResponse) -> None:
        if response.finish == "refusal":
            reason = response.text or "The provider gave no reason."
            raise ModelError(f"The model's provider refused to answer: {reason}", refused=True)
        if response.finish != "length":
            raise ReplyCutOff(f"The reply did not end normally: {response.finish!s:.80}.")
        if not (self.allow_cutoff and response.text.strip() and not response.tool_calls):
            raise ReplyCutOff(
                "The reply was cut short at the model's token limit. Raise the model's "
                "max_tokens=, or to keep cut text give the agent allow_cutoff=True."
            )
        frame.emit(Warned("The reply was cut short at the model's token limit."))


async def _filtered(
    frame: Frame, hooks: tuple[Hook, ...], original: ModelRequest, stored: ModelRequest
) -> ModelResponse:
    held: list[Event] = []
    said: str | None = None

    async def innermost(request: ModelRequest) -> ModelResponse:
        nonlocal said
        held.clear()
        same = request.messages == original.messages
        kept = request.replace(messages=stored.messages if same else list(request.messages))
        response = await _request(frame, frame.context(), request, kept, rendered=not same)
        frame.busy, said = frame.busy or AFTER_THE_CALL, response.text
        removed = {tool.name for tool in original.tools} - {tool.name for tool in request.tools}
        calls = [c.replace(withheld=True) if c.name in removed else c for c in response.tool_calls]
        return response.replace(tool_calls=tuple(calls))

    copy = detached if (holds := may_replace(hooks)) else list  # A watcher changes no message.
    own = original.replace(messages=copy(original.messages), tools=list(original.tools))

    def tidy(result: object) -> ModelResponse:
        return _storable(frame, _as_response(result))

    if holds:
        frame.run.holds[frame.key] = held
    try:
        response: ModelResponse = await through(hooks, frame.context(), own, innermost, tidy)
    finally:
        frame.run.holds.pop(frame.key, None)
    frame.end_verb()
    if holds and response.text == said:
        for event in held:
            frame.run.publish(event)
    elif held and response.text:
        frame.emit(TextDelta(response.text))
    if said is not None and not (response.tool_calls or survives(said, response.text)):
        return response.replace(opaque=None)  # Reasoning may repeat what the hook took out.
    return response


async def _request(
    frame: Frame,
    ctx: InvocationContext,
    request: ModelRequest,
    stored: ModelRequest,
    *,
    rendered: bool,
) -> ModelResponse:
    """Send `request`, and record it as `stored`, whether or not an answer comes."""
    model = ctx.model
    if not isinstance(model, Model):
        model = resolve_model(ctx, await chosen_model(ctx))
    run, agent = frame.run, frame.node.agent.name
    if run.writer.owes_commit:
        await run.commit()
    check_budget(frame)
    run.model_calls += 1
    name, usage = _name_of(model), UNUSED
    shares: tuple[tuple[str, Usage], ...] = ()
    frame.emit(ModelStart(name, frame.private))
    try:
        response = await ask_model(model, request, ctx)
        name, usage, shares = response.model, response.usage, response.details.get("shares", ())
    except ModelError as error:
        if isinstance(error.usage, Usage):
            usage, shares = error.usage, error.shares
        raise
    finally:
        record = run.journal.requests.shorten(frame.key, agent, name, stored, usage, rendered)
        run.record(replace(record, shares=shares) if shares else record)
    if usage.cost is None and run.limits.cost is not None:
        unpriced(frame, f"The price of {name!r} is unknown")
    return _storable(frame, response)


async def ask_model(
    model: Model, request: ModelRequest, ctx: InvocationContext, *, priced: bool = False
) -> ModelResponse:
    """The model's response, named, counted and priced, unless it is `priced` by the caller."""
    frame = frame_of(ctx)
    if not priced and frame.run.limits.cost is not None:
        check_price(frame, model, _name_of(model))
    frame.model_asked = model
    try:
        response = _as_response(await model.generate(request, ctx))
    except ModelError as error:
        if error.usage not in (None, UNUSED):
            error.usage = _billed(frame, model, error.usage, {})
        raise
    usage = response.usage
    if not (usage.input_tokens or usage.output_tokens):
        usage = estimate_usage(request, response)
    name = response.model or _name_of(model)
    return replace(response, model=name, usage=_billed(frame, model, usage, response.details))


def _billed(frame: Frame, model: Model, usage: Usage, details: dict[str, Any]) -> Usage:
    if model.vendor and not usage.cost:
        usage = replace(usage, cost=frame.run.settings.price(model, usage, details))
    return usage if usage.requests else replace(usage, requests=1)


def model_asked(ctx: InvocationContext) -> Model | None:
    """For a model hook: the innermost model that its `call_next` reached, if it reached one."""
    return frame_of(ctx).model_asked


async def chosen_model(ctx: InvocationContext) -> Model | str | None:
    """`ctx.model`, or what that function gives. A string is not resolved: no key is read."""
    choice: Any = ctx.model
    if callable(choice) and not isinstance(choice, Model):
        made = choice(ctx)
        choice = await made if inspect.isawaitable(made) else made
        if not isinstance(choice, Model | str | ForeignModel):
            raise UsageError(f"A model function must return a Model or a string, not {choice!r}.")
    return choice if isinstance(choice, str | None) else resolve_model(ctx, choice)


def resolve_model(ctx: InvocationContext, choice: Model | ForeignModel | str | None) -> Model:
    """The model that `choice` stands for. None is the default one."""
    return choice if isinstance(choice, Model) else frame_of(ctx).run.settings.resolve(choice)


def _name_of(model: Model) -> str:
    return model.name or type(model).__name__


def _as_response(result: object) -> ModelResponse:
    if isinstance(result, ModelResponse):
        return result
    if isinstance(result, str):
        return ModelResponse(result)
    raise UsageError(f"A model or its filter must return a ModelResponse, not {result!r}.")


def _storable(frame: Frame, response: ModelResponse) -> ModelResponse:
    """`response` in a form that can be stored, with ids of our own on its calls."""
    if not (response.tool_calls or response.opaque) and response.text.isascii():
        return response
    return replace(
        response,
        text=fix_surrogates(response.text),
        tool_calls=tuple([_own(frame, n, call) for n, call in enumerate(response.tool_calls)]),
        opaque=response.opaque and to_jsonable(response.opaque),
    )


def _own(frame: Frame, number: int, call: ToolCall) -> ToolCall:
    seed = f"{len(frame.run.journal.run_ids)}/{frame.key}/{number}".encode()
    call_id = b2a_base64(blake2b(seed, digest_size=9).digest())[:9].translate(_ALNUM).decode()
    try:
        arguments, raw = to_jsonable(call.arguments), call.raw and fix_surrogates(call.raw)
    except StateError as error:
        arguments, raw = {}, f"(not kept: {error})"
    if not isinstance(arguments, dict):
        arguments, raw = {}, str(arguments)
    return ToolCall(fix_surrogates(call.name), arguments, call_id, raw, call.withheld)
