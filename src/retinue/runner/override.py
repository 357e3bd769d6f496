"""A way to reach runs whose runner is not one's own, as a system test must."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct, structs

from retinue.kernel import (
    BaseAgent,
    BaseFilter,
    CheckSwap,
    Hooks,
    Journal,
    ModelChoice,
    Record,
    RunSettings,
    StepSwap,
    hooks_of,
)
from retinue.sessions.writer import SessionWriter


class Override(Struct, frozen=True, kw_only=True):
    """What to add to one call of `run` or `resume`, before it begins.

    `filters` go outside the runner's own, and the model and tool hooks in `innermost` go inside
    every filter. Each of `step_swaps` in turn may replace a step's function, and each of
    `check_swaps` a guard's. `model` serves if the runner has none. `watch` gets each record as it
    is added, with the journal that has taken it.
    """

    filters: Sequence[BaseFilter] = ()
    innermost: Hooks = Hooks()
    step_swaps: tuple[StepSwap, ...] = ()
    check_swaps: tuple[CheckSwap, ...] = ()
    model: ModelChoice | None = None
    watch: Callable[[Journal, Record], None] | None = None


Interceptor = Callable[[BaseAgent, SessionWriter], Override | None]

# No context variable would reach the threads that a program under test starts.
_interceptors: list[Interceptor] = []


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Meanwhile, ask `interceptor(root, writer)` about every run in the process, in its task."""
    _interceptors.append(interceptor)
    try:
        yield
    finally:
        _interceptors.remove(interceptor)


def overridden(settings: RunSettings, writer: SessionWriter) -> RunSettings:
    for interceptor in _interceptors.copy():
        if override := interceptor(settings.root.agent, writer):
            settings = structs.replace(
                settings,
                hooks=hooks_of(override.filters).around(settings.hooks),
                innermost=settings.innermost.around(override.innermost),
                step_swaps=settings.step_swaps + override.step_swaps,
                check_swaps=settings.check_swaps + override.check_swaps,
                model=override.model if settings.model is None else settings.model,
            )
            if override.watch:
                writer.watchers.append(override.watch)
    return settings
