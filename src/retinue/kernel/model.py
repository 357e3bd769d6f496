"""The interface that every model implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from retinue.kernel.messages import ModelRequest, ModelResponse

if TYPE_CHECKING:
    from retinue.kernel.context import InvocationContext


class Model(ABC):
    """A language model. One instance may serve many runs, loops and threads at once."""

    name: str = ""

    @abstractmethod
    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        """Answer `request`, passing each piece of text to `ctx.emit` as it arrives."""


ModelChoice: TypeAlias = "Model | str | Callable[[InvocationContext], Model | str]"
