"""The interface that every model implements, and a model call as a step."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from binascii import b2a_base64
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from retinue.kernel.context import InvocationContext
from retinue.kernel.filters import AFTER_THE_CALL, through
from retinue.kernel.journal.history import copies, detached
from retinue.kernel.types.errors import ModelError, StateError, UsageError
from retinue.kernel.types.events import ModelEnd, ModelStart, Warned
from retinue.kernel.types.jsonable import fix_surrogates, to_jsonable
from retinue.kernel.types.messages import (
    UNUSED,
    Message,
    ModelRequest,
    ModelResponse,
    ToolCall,
    Usage,
)

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.engine.frame import Frame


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
Build = Callable[[InvocationContext], Awaitable[ModelRequest]]
Check = Callable[[ModelResponse], None]

_ONE_REQUEST = Usage(requests=1)
_ALNUM = bytes.maketrans(b"+/", b"Aa")


def check_model(model: object) -> None:
    if isinstance(model, type) or not (isinstance(model, Model | str | None) or callable(model)):
        raise UsageError(
            f"A {type(model).__name__} is not a model. Give a string such as 'openai:NAME', "
            "an instance of Model, or a function of the context that returns one."
        )


async def model_step(
    ctx: InvocationContext,
    build: Build,
    *,
    model: ModelChoice | None = None,
    private: bool = False,
    check: Check | None = None,
    final: BaseAgent | None = None,
) -> ModelResponse:
    """Ask the agent's model, or `model`, and add its answer to the conversation unless `private`.

    `build` makes the request, from messages as they are stored; replay does not call it.
    If `check` raises, the step fails, so a resume asks again. The usage is counted for the run,
    and left out of the response. An answer in text that ends the agent `final` shares its commit.
    """
    frame = ctx._frame.verb("model", ctx._frame.place)
    if private:
        frame.private, frame.messages = True, frame.messages.copy()
    done = await frame.perform(_ask, (build, model, check, final))
    said: Message = done.effects[-1]  # type: ignore[assignment]
    return ModelResponse(said.text, said.tool_calls, finish=done.result or "stop")


async def _ask(
    frame: Frame, how: tuple[Build, ModelChoice | None, Check | None, BaseAgent | None]
) -> str | None:
    build, choice, check, final = how
    run, agent, ctx = frame.run, frame.place.agent, InvocationContext(frame)
    stored = await build(ctx)
    messages = run.journal.views.render(agent.name, stored.messages)
    if (run.filtered or agent.filters) and (run.hooks.model or agent.hooks.model):
        response = await _filtered(ctx, choice, stored, messages)
    else:
        response = await _generate(ctx, choice, replace(stored, messages=messages), stored, False)
    if frame.halt or frame.unsettled or frame.waiting or frame.lent:
        frame.settle()
    if response.finish != "stop":
        _unusual(ctx, response)
    elif run.durable and final is agent and not response.tool_calls:
        frame.hurried = not (run.listener or run.hooks.agent or agent.hooks.agent)
    if check is not None:
        check(response)
    calls = tuple(response.tool_calls)
    said = Message("assistant", response.text, agent.name, calls, opaque=response.opaque)
    frame.messages.append(said)
    frame.effects.append(said)
    return None if response.finish == "stop" else str(response.finish)


async def _filtered(
    ctx: InvocationContext, choice: ModelChoice | None, stored: ModelRequest, sent: list[Message]
) -> ModelResponse:
    frame = ctx._frame

    async def generate(request: ModelRequest) -> ModelResponse:
        same = request.messages == sent
        kept = request.replace(messages=stored.messages if same else list(request.messages))
        response = await _generate(ctx, choice, request, kept, not same)
        frame.busy = frame.busy or AFTER_THE_CALL
        return response

    hooks = frame.run.hooks.model + frame.place.agent.hooks.model
    request = stored.replace(messages=detached(sent))
    response: ModelResponse = await through(hooks, ctx, request, generate, partial(_tidy, frame))
    frame.end_verb()
    return response


async def _generate(
    ctx: InvocationContext,
    choice: ModelChoice | None,
    request: ModelRequest,
    stored: ModelRequest,
    rendered: bool,
) -> ModelResponse:
    """Send `request`, and record it as `stored`."""
    frame = ctx._frame
    run, key, path = frame.run, frame.key, frame.place.path
    model: Model = frame.model if choice is None else choice  # type: ignore[assignment]
    if Model not in type(model).__mro__:  # As isinstance, at a fifth of an abstract class's cost.
        model = resolve_model(ctx, choice)
    if run.caps.metered or run.stop or run.model_calls >= run.caps.model_calls:
        _check_budget(frame)
    run.model_calls += 1
    run.emit((ModelStart(model.name or type(model).__name__), path, key))
    response = await ask_model(model, request, ctx)
    if response.tool_calls or response.opaque or not response.text.isascii():
        response = _tidy(frame, response)
    name, usage, calls = response.model, response.usage, response.tool_calls
    run.turn.store(run.journal.requests.record(key, path[-1], name, stored, usage, rendered))
    run.turn.spent += path[-1], name, usage
    run.emit((ModelEnd(response.text, copies(calls) if calls else (), usage, name), path, key))
    if usage.cost is None and run.limits.cost is not None:
        run.halt(_unpriced(frame, f"The price of {name!r} is unknown"))
    return response


def _unusual(ctx: InvocationContext, response: ModelResponse) -> None:
    if response.finish == "refusal":
        said = response.text or "The provider gave no reason."
        raise ModelError(f"The model's provider refused to answer: {said}")
    if response.finish == "length":
        ctx.emit(Warned("The reply was cut short at the model's token limit."))


async def ask_model(
    model: Model, request: ModelRequest, ctx: InvocationContext, *, priced: bool = False
) -> ModelResponse:
    """The model's response, named, counted and priced, unless it is `priced` by the caller."""
    run = ctx._frame.run
    if run.caps.metered and not priced:
        _check_price(ctx._frame, model)
    run.asked[ctx._frame.key] = model  # In the end the innermost, which a span names.
    response = await model.generate(request, ctx)
    if type(response) is not ModelResponse:
        response = _response(response)
    usage = response.usage
    if model.vendor and not usage.cost:
        usage = replace(usage, cost=run.setup.price(model, usage))
    name = response.model or model.name or type(model).__name__  # One that it wraps may answer.
    if not usage.requests:
        usage = _ONE_REQUEST if usage is UNUSED else replace(usage, requests=1)
    return replace(response, model=name, usage=usage)


def _check_price(frame: Frame, model: Model) -> None:
    # OpenRouter's prices come with its answers. Any other vendor's can be checked before spending.
    run, listed = frame.run, model.vendor not in ("", "openrouter")
    if run.limits.cost is not None and listed and run.setup.price(model, Usage(1, 1)) is None:
        name = model.name or type(model).__name__
        raise run.halt(_unpriced(frame, f"The price of {name!r} is unknown"))


def model_asked(ctx: InvocationContext) -> Model | None:
    """For a model filter: the model that its `call_next` reached, if it reached one."""
    return ctx._frame.run.asked.get(ctx._frame.key)


def resolve_model(ctx: InvocationContext, choice: ModelChoice | None = None) -> Model:
    """The model that `choice` stands for here, by default the agent's own."""
    choice = ctx._frame.model if choice is None else choice
    if callable(choice) and not isinstance(choice, Model):
        choice = choice(ctx)
        if not isinstance(choice, Model | str):
            raise UsageError(f"A model function must return a Model or a string, not {choice!r}.")
    return choice if isinstance(choice, Model) else ctx._frame.run.setup.resolve(choice)


def _check_budget(frame: Frame) -> None:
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
    calls = tuple([_own(frame, n, call) for n, call in enumerate(response.tool_calls)])
    opaque = response.opaque and to_jsonable(response.opaque)
    return replace(response, text=fix_surrogates(response.text), tool_calls=calls, opaque=opaque)


def _own(frame: Frame, number: int, call: ToolCall) -> ToolCall:
    seed = f"{frame.run.journal.turns}/{frame.key}/{number}".encode()
    call_id = b2a_base64(blake2b(seed, digest_size=9).digest())[:9].translate(_ALNUM).decode()
    try:
        arguments = to_jsonable(call.arguments)
    except StateError as error:
        return ToolCall(fix_surrogates(call.name), {}, call_id, f"(not kept: {error})")
    if not isinstance(arguments, dict):
        return ToolCall(fix_surrogates(call.name), {}, call_id, str(arguments))
    return ToolCall(
        fix_surrogates(call.name), arguments, call_id, call.raw and to_jsonable(call.raw)
    )
