"""`history=`: how much of a long conversation an agent reads."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from retinue.agents.llm import prompts
from retinue.kernel import (
    HIDDEN,
    InvocationContext,
    Message,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    UsageError,
    check_model,
    digest,
    render,
)

View = Callable[..., Any]
History: TypeAlias = "int | Callable[..., Iterable[Message] | Awaitable[Iterable[Message]]]"


class Window:
    """The last `size` messages, and always the user's latest. A call and its results are one."""

    def __init__(self, size: int) -> None:
        self.size = _count("A window's size", size)

    def __call__(self, messages: list[Message]) -> list[Message]:
        return _from(messages, _cut(messages, self.size))


class Summary:
    """Recent messages, after a summary of the rest.

    Once more than `after` messages are not summarised, all but the last `keep` are. The summary
    is stored, so it is paid for once. `model` writes it; by default the agent's own does.
    """

    def __init__(
        self,
        *,
        after: int = 40,
        keep: int = 10,
        model: ModelChoice | None = None,
        instruction: str = prompts.SUMMARISE,
    ) -> None:
        self.after, self.keep = _count("after", after), _count("keep", keep)
        if keep >= after:
            raise UsageError(f"Summary(after={after}, keep={keep}): keep must be less than after.")
        check_model(model)
        self.model = model
        self.instruction = instruction

    async def __call__(self, messages: list[Message], ctx: InvocationContext) -> list[Message]:
        # A delegation is another conversation, and merging branches may reorder this one.
        key = f"{HIDDEN}summary:{ctx.agent.name}:{digest(messages[0].text)}"
        covered, check, text = ctx.state.get(key, (0, "", ""))
        if check != _fingerprint(messages[:covered]):
            covered, text = 0, ""
        if _cut(messages, self.after) > covered:
            end = _cut(messages, self.keep)
            text = await self._write(ctx, _lead(text) + messages[covered:end])
            covered = end
            ctx.state[key] = covered, _fingerprint(messages[:covered]), text
        return _lead(text) + _from(messages, covered)

    async def _write(self, ctx: InvocationContext, messages: list[Message]) -> str:
        async def build(_: InvocationContext) -> ModelRequest:
            # Read by nobody in particular, every turn is labelled, so there is none to continue.
            return ModelRequest(instruction=self.instruction, messages=render("", messages))

        def check(response: ModelResponse) -> None:
            if response.finish == "length":
                raise ModelError("The summary was cut at the token limit. Raise max_tokens=.")
            if not response.text.strip():
                raise ModelError("The model wrote an empty summary. Resume, or try another model.")

        return (await ctx.generate(build, model=self.model, private=True, check=check)).text


def check_history(history: History | None) -> View | None:
    """`history` as a function of the messages, and perhaps of the context."""
    view = Window(history) if isinstance(history, int) else history
    if view is not None and not callable(view):
        raise UsageError(
            f"history is {history!r}. Give Window(20), Summary(), or a function of the messages."
        )
    return view


def takes_two(fn: Callable[..., Any]) -> bool:
    """Whether `fn` asks for the context after its first argument."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # A built-in, such as `list`.
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or p.name == "ctx" for p in positional[1:2])


async def look(
    view: View, ctx: InvocationContext, messages: list[Message], truncation_level: int
) -> tuple[list[Message], bool]:
    """What `view` keeps, halved that many times, and whether it could be halved again."""
    if isinstance(view, Summary):
        size = min(_units(messages), view.after) >> truncation_level
        if truncation_level:
            view = copy.copy(view)
            view.after, view.keep = max(1, size), max(1, min(view.keep, size // 2))
        return await _apply(view, ctx, messages), size > 1
    kept = await _apply(view, ctx, messages)
    size = _units(kept) >> truncation_level
    return await _apply(Window(max(1, size)), ctx, kept) if truncation_level else kept, size > 1


def _units(messages: list[Message]) -> int:
    return sum(message.role != "tool" for message in messages)


async def _apply(view: View, ctx: InvocationContext, messages: list[Message]) -> list[Message]:
    """What `view` keeps, and the result of each call that it keeps."""
    kept = view(messages.copy(), ctx) if takes_two(view) else view(messages.copy())
    kept = await kept if inspect.isawaitable(kept) else kept
    kept = list(kept) if isinstance(kept, Iterable) else [kept]
    if not all(isinstance(message, Message) for message in kept):
        raise UsageError(f"A history function must return a list of Messages, not {kept!r:.80}.")
    unanswered = {call.id for m in kept for call in m.tool_calls} - {m.call_id for m in kept}
    return kept + [m for m in messages if m.call_id in unanswered] if unanswered else kept


def _cut(messages: list[Message], size: int) -> int:
    """Where the last `size` messages begin, results aside."""
    for at in range(len(messages) - 1, 0, -1):
        size -= messages[at].role != "tool"
        if size == 0:
            return at
    return 0


def _from(messages: list[Message], cut: int) -> list[Message]:
    for at in range(len(messages) - 1, -1, -1):
        if messages[at].role == "user" and not messages[at].agent:
            return messages[cut:] if at >= cut else [messages[at], *messages[cut:]]
    return messages[cut:]


def _lead(summary: str) -> list[Message]:
    return [Message("user", prompts.SUMMARY.format(text=summary))] if summary else []


def _fingerprint(messages: list[Message]) -> str:
    return digest([message.text for message in messages])


def _count(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise UsageError(f"{name} is {value!r}. Give a number of messages, 1 or more.")
    return value
