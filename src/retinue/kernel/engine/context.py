"""The context of a frame. `InvocationContext` documents it, and each verb has a file of its own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from typing import Any, Literal, NoReturn

from retinue.kernel.context import Args
from retinue.kernel.engine import calls, decisions, effects, steps, waits
from retinue.kernel.engine.frame import Frame
from retinue.kernel.engine.model import ModelCall
from retinue.kernel.engine.parallel import parallel
from retinue.kernel.engine.tool import call_tool
from retinue.kernel.interfaces import (
    BaseAgent,
    BaseTool,
    Branch,
    InvocationContext,
    ModelChoice,
    check_model,
)
from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.journal.state import Reducers
from retinue.kernel.state import State
from retinue.kernel.types.clock import Delay
from retinue.kernel.types.errors import RetinueError, UsageError
from retinue.kernel.types.events import Event, TextDelta
from retinue.kernel.types.jsonable import copy_json, fix_surrogates
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import (
    Actions,
    Caller,
    Message,
    ModelRequest,
    ModelResponse,
    Reply,
    ToolCall,
    ToolResult,
)
from retinue.kernel.types.pending import Reconcile


class FrameContext(InvocationContext):
    __slots__ = ("_frame",)

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def call(
        self, agent: BaseAgent | str, message: str | None = None
    ) -> Coroutine[Any, Any, Reply]:
        return calls.call(self._frame, agent, message)

    async def parallel(
        self,
        calls: Iterable[Branch],
        *,
        max_concurrency: int | None = None,
        on_error: Literal["raise", "continue"] = "raise",
        reducers: Reducers | None = None,
    ) -> list[Reply]:
        return await parallel(self._frame, calls, max_concurrency, on_error, reducers)

    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        returns: Any = None,
        idempotent: bool = False,
        reconcile: Reconcile | None = None,
    ) -> Any:
        return await steps.step(self._frame, name, fn, args, returns, idempotent, reconcile)

    async def ask(self, question: str, *, for_reviewer: bool = False) -> Any:
        return await decisions.ask(self._frame, question, for_reviewer)

    async def sleep(self, duration: Delay) -> None:
        await waits.sleep(self._frame, duration)

    async def wait_for(self, name: str, *, timeout: Delay | None = None) -> Any:
        return await waits.wait_for(self._frame, name, timeout)

    def patched(self, name: str) -> bool:
        return self._frame.patched(name)

    def generate(
        self,
        request: ModelRequest | Callable[[InvocationContext], Awaitable[ModelRequest]],
        *,
        model: ModelChoice | None = None,
        private: bool = False,
        check: Callable[[ModelResponse], ModelResponse | None] | None = None,
        allow_cutoff: bool = False,
    ) -> Coroutine[Any, Any, ModelResponse]:
        if not (callable(request) or isinstance(request, ModelRequest)):
            raise UsageError(f"generate takes a ModelRequest, not {request!r:.80}.")
        return ModelCall(
            request=request, model=model, private=private, check=check, allow_cutoff=allow_cutoff
        ).generate(self._frame)

    def call_tool(
        self, tool: BaseTool | Iterable[BaseTool], call: ToolCall, *, targets: Collection[str] = ()
    ) -> Coroutine[Any, Any, ToolResult]:
        return call_tool(self._frame, tool, call, targets)

    def say(self, message: Message | str) -> None:
        if isinstance(message, str):
            message = Message("assistant", fix_surrogates(message), self.agent.name)
        self._frame.say(message)

    def emit(self, event: Event | str) -> None:
        self._frame.emit(TextDelta(event) if isinstance(event, str) else event)

    def note_transfer(self, target: str) -> None:
        calls.note_transfer(self._frame, target)

    def abort(self, error: RetinueError) -> NoReturn:
        self._frame.halt = self._frame.run.abort(error)
        raise self._frame.halt

    @property
    def message(self) -> str:
        return self._frame.message.text

    @property
    def media(self) -> tuple[Media, ...]:
        return self._frame.message.media

    @property
    def caller(self) -> Caller:
        caller = self._frame.run.log.start.caller
        return caller.replace(metadata=copy_json(caller.metadata)) if caller else Caller()

    @property
    def messages(self) -> list[Message]:
        return self._frame.messages.copy()

    @property
    def state(self) -> State:
        return State(self._frame)

    @property
    def actions(self) -> Actions:
        self._frame.actions = self._frame.actions or Actions()
        return self._frame.actions

    @property
    def deps(self) -> Any:
        return self._frame.run.deps

    @property
    def agent(self) -> BaseAgent:
        return self._frame.node.agent

    @property
    def parent(self) -> BaseAgent | None:
        lineage = self._frame.node.lineage
        return lineage[-2] if len(lineage) > 1 else None

    @property
    def model(self) -> ModelChoice | None:
        choice = self._frame.model_choice
        return self._frame.model if choice is None else choice

    @model.setter
    def model(self, choice: ModelChoice | None) -> None:
        if self._frame.operation.kind != "model":
            raise UsageError("Only a model hook may set ctx.model. Use ctx.generate(model=).")
        check_model(choice)
        self._frame.model_choice = choice

    @property
    def path(self) -> tuple[str, ...]:
        return self._frame.node.path

    @property
    def key(self) -> str:
        return self._frame.key

    @property
    def output_keys(self) -> frozenset[str]:
        return self._frame.run.settings.output_keys

    @property
    def session_id(self) -> str:
        return self._frame.run.writer.session_id

    @property
    def user_id(self) -> str:
        return self._frame.run.writer.user_id

    @property
    def run_id(self) -> str:
        return self._frame.run.log.id

    async def search_memory(self, query: str) -> list[dict[str, Any]]:
        return await self._frame.run.writer.recall(query)

    @property
    def run_log(self) -> RunLog:
        return self._frame.run.log

    @property
    def idempotency_key(self) -> str:
        return effects.idempotency_key(self._frame)
