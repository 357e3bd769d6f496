"""A runner that has the settings of another, for commands and tests that bring their own store."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from retinue.kernel import BaseAgent, BaseFilter, Limits, ModelChoice
from retinue.runner.arguments import as_limits
from retinue.runner.runner import Runner

T = TypeVar("T")


def agent_of(root: Runner | T) -> BaseAgent | T:
    return root.agent if isinstance(root, Runner) else root


def runner_for(
    root: BaseAgent | Runner,
    *,
    model: ModelChoice | None = None,
    limits: Limits | None = None,
    filters: Iterable[BaseFilter] = (),
    deps: Any = None,
    **place: Any,
) -> Runner:
    """A new runner of an agent, or of a runner's agent. `place` is the store and the app.

    `filters` go outside a runner's own. `model`, `deps` and the named `limits` replace its own.
    """
    factory = None if deps is None else lambda *_: deps
    if isinstance(root, Runner):
        own, given = root.settings, as_limits(limits)
        model = own.model if model is None else model
        limits = Limits(**own.limits.changes() | given.changes()) if given else own.limits
        filters, factory = [*filters, *root.filters], factory or root.deps_factory
        root = root.agent
    return Runner(root, model=model, limits=limits, filters=filters, deps_factory=factory, **place)
