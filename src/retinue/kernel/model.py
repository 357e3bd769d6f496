"""The interface that every model implements, and a model call as a step."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import TYPE_CHECKING, TypeAlias

from retinue.kernel.context import InvocationContext
from retinue.kernel.data import clean, plain
from retinue.kernel.errors import ModelError, StateError, UsageError
from retinue.kernel.events import ModelEnd, ModelStart, Warned
from retinue.kernel.filters import AFTER_THE_CALL, through
from retinue.kernel.history import copies, detached, render
from retinue.kernel.messages import Message, ModelRequest, ModelResponse, ToolCall, Usage

if TYPE_CHECKING:
    from retinue.kernel.frame import Frame


class Model(ABC):
    """A language model. One instance may serve many runs, loops and threads at once."""

    name: str = ""
    vendor: str = ""  # The prefix of its string, by which it is priced.

    @abstractmethod
    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        """Answer `request`, passing each piece of text to `ctx.emit` as it arrives."""

    def with_name(self, name: str) -> Model:
        """The model `name` at the same provider, with the same key and settings."""
        other = copy.copy(self)
        other.name = name
        return other


ModelChoice: TypeAlias = "Model | str | Callable[[InvocationContext], Model | str]"


def check_model(model: object) -> None:
    if isinstance(model, type) or not (isinstance(model, Model | str | None) or callable(model)):
        raise UsageError(
            f"A {type(model).__name__} is not a model. Give a string such as 'openai:NAME', "
            "an instance of Model, or a function of the context that returns one."
        )


async def model_step(
    ctx: InvocationContext,
    build: Callable[[InvocationContext], Awaitable[ModelRequest]],
    *,
    model: ModelChoice | None = None,
    private: bool = False,
    check: Callable[[ModelResponse], None] | None = None,
) -> ModelResponse:
    """Ask the agent's model, or `model`, and add its answer to the conversation unless `private`.

    `build` makes the request, from messages as they are stored; replay does not call it.
    If `check` raises, the step fails, so a resume asks again. The usage is counted for the run,
    and left out of the response.
    """
    caller = ctx._frame
    caller.begin_verb()
    try:
        frame = caller.child()
        frame.expect("model")
        if private:
            frame.private, frame.messages = True, frame.messages.copy()
        done = await frame.perform(lambda frame: _ask(frame, build, model, check))
    finally:
        caller.end_verb()
    said = done.effects[-1]
    assert isinstance(said, Message)
    return ModelResponse(said.text, said.tool_calls, finish=done.result or "stop")


async def _ask(
    frame: Frame,
    build: Callable[[InvocationContext], Awaitable[ModelRequest]],
    choice: ModelChoice | None,
    check: Callable[[ModelResponse], None] | None,
) -> str | None:
    run, agent, ctx = frame.run, frame.place.agent, InvocationContext(frame)
    stored = await build(ctx)
    messages = render(agent.name, stored.messages)
    request = stored.replace(messages=messages.copy())

    async def generate(request: ModelRequest) -> ModelResponse:
        model = resolve_model(ctx, choice)
        name = model.name or type(model).__name__
        _spend(frame)
        frame.emit(ModelStart(name))
        filtered = request.messages != messages
        as_stored = request if filtered else request.replace(messages=stored.messages)
        response = _tidy(frame, await ask_model(model, request, ctx))
        requests, name, usage = run.writer.journal.requests, response.model, response.usage
        run.append(requests.record(frame.key, agent.name, name, as_stored, usage, filtered))
        frame.emit(ModelEnd(response.text, copies(response.tool_calls), usage, name))
        if usage.cost is None and run.limits.cost is not None:
            run.halt(_unpriced(frame, f"The price of {name!r} is unknown"))
        frame.busy = frame.busy or AFTER_THE_CALL
        return response

    hooks = run.hooks.model + agent.hooks.model
    if hooks:
        request = request.replace(messages=detached(messages))
    response = await through(hooks, ctx, request, generate, lambda result: _tidy(frame, result))
    frame.end_verb()
    frame.settle()
    if response.finish == "refusal":
        said = response.text or "The provider gave no reason."
        raise ModelError(f"The model's provider refused to answer: {said}")
    if response.finish == "length":
        frame.emit(Warned("The reply was cut short at the model's token limit."))
    if check is not None:
        check(response)
    calls = tuple(response.tool_calls)
    frame.say(Message("assistant", response.text, agent.name, calls, opaque=response.opaque))
    return None if response.finish == "stop" else str(response.finish)


async def ask_model(
    model: Model, request: ModelRequest, ctx: InvocationContext, *, priced: bool = False
) -> ModelResponse:
    """The model's response, named, counted and priced, unless it is `priced` by the caller."""
    frame, name = ctx._frame, model.name or type(model).__name__
    price = frame.run.setup.price
    # OpenRouter's prices come with its answers. Any other vendor's can be checked before spending.
    checks = frame.run.limits.cost is not None and model.vendor not in ("", "openrouter")
    if checks and not priced and price(model, Usage(1, 1)) is None:
        raise frame.run.halt(_unpriced(frame, f"The price of {name!r} is unknown"))
    frame.run.asked[frame.key] = model  # In the end the innermost, which a span names.
    response = _response(await model.generate(request, ctx))
    name, usage = response.model or name, response.usage  # One that it wraps may have answered.
    cost = usage.cost if usage.cost or not model.vendor else price(model, usage)
    return response.replace(
        model=name, usage=usage.replace(requests=usage.requests or 1, cost=cost)
    )


def model_asked(ctx: InvocationContext) -> Model | None:
    """For a model filter: the model that its `call_next` reached, if it reached one."""
    return ctx._frame.run.asked.get(ctx._frame.key)


def resolve_model(ctx: InvocationContext, choice: ModelChoice | None = None) -> Model:
    """The model that `choice` stands for here, by default the agent's own."""
    choice = ctx._frame.place.model if choice is None else choice
    if callable(choice) and not isinstance(choice, Model):
        choice = choice(ctx)
        if not isinstance(choice, Model | str):
            raise UsageError(f"A model function must return a Model or a string, not {choice!r}.")
    return choice if isinstance(choice, Model) else ctx._frame.run.setup.resolve(choice)


def _spend(frame: Frame) -> None:
    run = frame.run
    limits, usage = run.limits, run.turn.usage
    if limits.cost is not None and usage.requests and usage.cost is None:
        run.halt(_unpriced(frame, "The cost of this run so far is unknown"))
    for name, limit, used in (
        ("model_calls", limits.model_calls, run.model_calls),
        ("tokens", limits.tokens, usage.input_tokens + usage.output_tokens),
        ("cost", limits.cost, usage.cost or 0),
    ):
        if limit is not None and used >= limit:
            trail = [*run.turn.trail, frame.place.agent.name]
            run.halt(limits.exceeded(name, trail, frame.place.path))
    if run.stop:
        raise run.stop
    run.model_calls += 1


def _unpriced(frame: Frame, fact: str) -> UsageError:
    return UsageError(
        f"{fact}, so Limits(cost=) cannot be kept. Install the price list with "
        "pip install '.[cost]' in Retinue's checkout, give the model as "
        "Priced(model, input=..., output=...), or limit tokens instead.",
        path=frame.place.path,
    )


def _response(result: object) -> ModelResponse:
    if isinstance(result, str):
        return ModelResponse(result)
    if not isinstance(result, ModelResponse):
        raise UsageError(f"A model or its filter must return a ModelResponse, not {result!r}.")
    return result


def _tidy(frame: Frame, result: object) -> ModelResponse:
    """`result` in a form that can be stored, with ids of our own on its calls."""
    response = _response(result)
    if not response.tool_calls and not response.opaque and response.text.isascii():
        return response
    calls = tuple(_own(frame, n, call) for n, call in enumerate(response.tool_calls))
    return response.replace(
        text=clean(response.text), tool_calls=calls, opaque=plain(response.opaque)
    )


def _own(frame: Frame, number: int, call: ToolCall) -> ToolCall:
    seed = f"{frame.run.writer.journal.turns}/{frame.key}/{number}".encode()
    call_id = b64encode(blake2b(seed, digest_size=9).digest(), b"Aa").decode()[:9]
    try:
        arguments = plain(call.arguments)
    except StateError as error:
        return ToolCall(clean(call.name), {}, call_id, f"(not kept: {error})")
    if not isinstance(arguments, dict):
        return ToolCall(clean(call.name), {}, call_id, str(arguments))
    return ToolCall(clean(call.name), arguments, call_id, plain(call.raw))
