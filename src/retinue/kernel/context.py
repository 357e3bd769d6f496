"""The context that an agent, tool, filter or model works through."""

from __future__ import annotations

from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVarTuple

from msgspec import Struct

from retinue.kernel.engine import calls, steps
from retinue.kernel.engine import parallel as branches
from retinue.kernel.engine.state import State
from retinue.kernel.types.errors import RetinueError
from retinue.kernel.types.events import Event, TextDelta
from retinue.kernel.types.jsonable import digest, fix_surrogates
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Actions, Message, ModelResponse, Reply, ToolCall

if TYPE_CHECKING:
    from retinue.kernel.agent import BaseAgent
    from retinue.kernel.engine.frame import Frame
    from retinue.kernel.journal.state import Reducers

Args = TypeVarTuple("Args")


class InvocationContext(Struct, eq=False):
    """One activation's view of the run, and the four verbs: `call`, `parallel`, `step`, `ask`.

    A verb that fails raises `AgentError`.
    """

    _frame: Frame

    def call(
        self, agent: BaseAgent | str, message: str | None = None
    ) -> Coroutine[Any, Any, Reply]:
        """Run `agent`, or the sub-agent of that name, and follow its transfers.

        With no `message` it joins this conversation. With one it is a delegation: a private
        conversation of that message alone. State is shared either way.
        """
        return calls.call(self._frame, agent, message)

    async def parallel(
        self,
        calls: Iterable[branches.Branch],
        *,
        max_concurrency: int | None = None,
        on_error: Literal["raise", "continue"] = "raise",
        reducers: Reducers | None = None,
    ) -> list[Reply]:
        """Run agents, `(agent, message)` pairs or `async fn(ctx)` as isolated branches.

        Every branch runs to its end. They merge, and reply, in the order given. A write to a key
        in `reducers` is an update, which `reducer(current, update)` folds in.
        """
        return await branches.parallel(self._frame, calls, max_concurrency, on_error, reducers)

    async def step(
        self, name: str, fn: Callable[[*Args], Any], *args: *Args, idempotent: bool = False
    ) -> Any:
        """Run `fn(*args)` at most once, and return the JSON form of its result.

        If it started and left no result, the run pauses for a decision, unless it is `idempotent`.
        A sync `fn` runs in a thread.
        """
        return await steps.step(self._frame, name, fn, args, idempotent)

    async def ask(self, question: str) -> Any:
        """Pause the run until a person gives an `Answer`. If they `Deny`, raise `Denied`."""
        return await steps.ask(self._frame, question)

    async def generate(
        self,
        request: Any,
        *,
        model: Any = None,
        private: bool = False,
        check: Any = None,
        allow_cutoff: bool = False,
    ) -> ModelResponse:
        """Ask a model. `request` is a `ModelRequest`, or an async function that makes one."""
        from retinue.kernel.engine.model import model_step

        async def build(ctx: InvocationContext) -> Any:
            return await request(ctx) if callable(request) else request

        return await model_step(self, build, model=model, private=private, check=check)

    async def call_tool(self, tool: Any, call: ToolCall, *, targets: Collection[str] = ()) -> Any:
        """Answer a model's `call` with `tool`."""
        from retinue.kernel.engine.tool import tool_step

        return await tool_step(self, tool, call, targets=targets)

    def abort(self, error: RetinueError) -> NoReturn:
        """End the whole run with `error`, past every `except` clause."""
        raise self._frame.run.halt(error)

    @property
    def key(self) -> str:
        """This context's position in the call tree, such as "0.2.1"."""
        return self._frame.key

    @property
    def media(self) -> tuple[Media, ...]:
        """What is attached to `message`."""
        return self._frame.message.media

    def say(self, message: Message | str) -> None:
        """Add to the conversation. Text is said under this agent's name."""
        if isinstance(message, str):
            message = Message("assistant", fix_surrogates(message), self.agent.name)
        self._frame.say(message)

    def emit(self, event: Event | str) -> None:
        """Send an event to the run's stream, from any thread. Text is sent as a text delta."""
        frame = self._frame
        frame.run.publish(frame, TextDelta(event) if isinstance(event, str) else event)

    def note_transfer(self, target: str) -> None:
        """Count and narrate a transfer that your own routing carries out, as a handoff is."""
        calls.note_transfer(self._frame, target)

    @property
    def message(self) -> str:
        """The user's message, or inside a delegation the delegated one."""
        return self._frame.message.text

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far."""
        return self._frame.messages.copy()

    @property
    def state(self) -> State:
        return State(self._frame)

    @property
    def actions(self) -> Actions:
        frame = self._frame
        if frame.actions is None:
            frame.actions = Actions()
        return frame.actions

    @property
    def deps(self) -> Any:
        """The caller's live objects. They are never stored."""
        return self._frame.run.deps

    @property
    def agent(self) -> BaseAgent:
        return self._frame.place.agent

    @property
    def parent(self) -> BaseAgent | None:
        """The agent above this one in its transfer group. The head of a group has none."""
        lineage = self._frame.place.lineage
        return lineage[-2] if len(lineage) > 1 else None

    @property
    def path(self) -> tuple[str, ...]:
        return self._frame.place.path

    @property
    def output_keys(self) -> frozenset[str]:
        """Every `output_key` that an agent in this system declares."""
        return self._frame.run.setup.output_keys

    @property
    def session_id(self) -> str:
        return self._frame.run.writer.session_id

    @property
    def user_id(self) -> str:
        return self._frame.run.writer.user_id

    @property
    def run_id(self) -> str:
        return self._frame.run.turn.start.run_id

    @property
    def idempotency_key(self) -> str:
        """A key for the tool call or step under way: the same on every attempt, and no other's."""
        frame = self._frame
        start = frame.run.turn.start
        return digest([start.salt + start.run_id, frame.key, frame.count], size=16)
