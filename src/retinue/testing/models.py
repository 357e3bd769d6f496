"""Models that answer as a test tells them to."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from retinue.kernel import (
    InvocationContext,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    ToolCall,
    UsageError,
)


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A model's call of the tool `name`."""
    return ToolCall(name, arguments)


class FunctionModel(Model):
    """Answers with `fn(request)`, sync or async. `requests` holds what it was asked.

    `fn` returns text, a `call(...)`, a list of those for one reply, or a `ModelResponse`. An
    exception that it returns is raised.
    """

    def __init__(self, fn: Callable[[ModelRequest], Any], *, name: str = "function") -> None:
        self.fn = fn
        self.name = name
        self.requests: list[ModelRequest] = []

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        self.requests.append(request)
        answer = self.fn(request)
        response = _response(await answer if inspect.isawaitable(answer) else answer)
        if response.text:
            ctx.emit(response.text)
        return response


class ScriptedModel(FunctionModel):
    """Gives the answers in `script` one by one. Each is what a `FunctionModel` may return."""

    def __init__(self, script: Iterable[Any], *, name: str = "scripted") -> None:
        super().__init__(self._next, name=name)
        self._answers = (script,) if isinstance(script, str) else tuple(script)
        self._script = deque(self._answers)

    def _next(self, request: ModelRequest) -> Any:
        if not self._script:
            raise ModelError(
                f"The script's {len(self._answers)} answers are used up, and the model was asked "
                f"again after: {request.messages[-1].text[-200:]!r}. Add an answer for that."
            )
        return self._script.popleft()


def _response(answer: Any) -> ModelResponse:
    if isinstance(answer, str):
        return ModelResponse(answer)
    if isinstance(answer, ModelResponse):
        return answer
    if isinstance(answer, BaseException):
        raise answer
    parts = answer if isinstance(answer, list | tuple) else [answer]
    if not all(isinstance(part, str | ToolCall) for part in parts):
        raise UsageError(
            f"A model cannot answer {answer!r:.80}. Give text, call(...), a list of those, "
            "or a ModelResponse."
        )
    text = "".join(part for part in parts if isinstance(part, str))
    return ModelResponse(text, [part for part in parts if isinstance(part, ToolCall)])
