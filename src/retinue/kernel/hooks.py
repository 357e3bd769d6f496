"""Running work inside the hooks of filters."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from retinue.kernel.types.pending import Reconcile
from retinue.kernel.types.value import Value

Hook = Callable[[Any, Any, Any], Awaitable[Any]]

AFTER_THE_CALL = (
    "A model or tool hook may use no verb after call_next, since a pause there would make the call "
    "again. Use the verb before call_next, or in an agent hook."
)


class Hooks(NamedTuple):
    """The hooks that some filters override, outermost first. The others cost nothing."""

    agent: tuple[Hook, ...] = ()
    model: tuple[Hook, ...] = ()
    tool: tuple[Hook, ...] = ()

    def around(self, inner: Hooks) -> Hooks:
        return Hooks(self.agent + inner.agent, self.model + inner.model, self.tool + inner.tool)


class StepRequest(Value, frozen=True):
    """The arguments of a `ctx.step` that is about to run."""

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    idempotent: bool
    reconcile: Reconcile | None


# Takes the step's own context, and gives the step whose `fn` and `reconcile` are to be used.
StepSwap = Callable[[Any, StepRequest], StepRequest]
# Takes the context of a guard's check, the text and the function, and gives the function to use.
CheckSwap = Callable[[Any, str, Callable[..., Any]], Callable[..., Any]]


def may_replace(hooks: Sequence[Hook]) -> bool:
    """Whether any of `hooks` belongs to a filter that does more than watch."""
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return not all(getattr(owner, "observes_only", False) for owner in owners)


async def through(
    hooks: Sequence[Hook],
    ctx: object,
    request: Any,
    work: Callable[[Any], Awaitable[Any]],
    tidy: Callable[[Any], Any] = lambda result: result,
) -> Any:
    """Do `work(request)` inside `hooks`. Each hook's result passes through `tidy`."""
    if not hooks:
        return await work(request)
    return tidy(await hooks[0](ctx, request, lambda r: through(hooks[1:], ctx, r, work, tidy)))
