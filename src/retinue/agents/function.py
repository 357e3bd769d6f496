"""A plain function as an agent, and how the patterns call users' functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from retinue.kernel import AgentOptions, BaseAgent, InvocationContext, UsageError, invoke


class FunctionAgent(BaseAgent):
    """Runs `fn(ctx)`, which returns text, data, a `Reply` or None. A sync one runs in a thread.

    It is agent code: a resume enters it again unless it finished, so effects go in `ctx.step`.
    """

    def __init__(
        self,
        fn: Callable[[InvocationContext], Any],
        *,
        name: str | None = None,
        sub_agents: Iterable[BaseAgent] = (),
        **options: Unpack[AgentOptions],
    ) -> None:
        if not callable(fn):
            raise UsageError(f"FunctionAgent takes a function of the context first, not {fn!r}.")
        name = getattr(fn, "__name__", type(fn).__name__) if name is None else name
        super().__init__(name, sub_agents=sub_agents, **options)
        self.fn = fn

    async def run(self, ctx: InvocationContext) -> Any:
        return await invoke(ctx, self.fn, ctx)


async def resolved(result: Any) -> Any:
    """What a function returned, whether it was sync or async."""
    return await result if inspect.isawaitable(result) else result


def takes_context(fn: Callable[..., Any]) -> bool:
    """Whether `fn` asks for the context after its first argument."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # A built-in, such as `list`.
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or p.name == "ctx" for p in positional[1:2])
