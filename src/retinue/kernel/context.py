"""The part of a context whose signatures name no agent, model or tool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVarTuple, overload

from retinue.kernel.journal.run_log import RunLog
from retinue.kernel.state import State
from retinue.kernel.types.clock import Delay
from retinue.kernel.types.errors import RetinueError
from retinue.kernel.types.events import Event
from retinue.kernel.types.media import Media
from retinue.kernel.types.messages import Actions, Caller, Message
from retinue.kernel.types.pending import Reconcile
from retinue.kernel.types.value import Deps, T

Args = TypeVarTuple("Args")


class BaseContext(ABC, Generic[Deps]):
    """`InvocationContext` adds the rest, and is what users are given."""

    __slots__ = ()

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        returns: type[T],
        idempotent: bool = False,
        reconcile: Reconcile | None = None,
    ) -> T: ...

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        returns: Any = None,
        idempotent: bool = False,
        reconcile: Reconcile | None = None,
    ) -> Any: ...

    @abstractmethod
    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Any],
        *args: *Args,
        returns: Any = None,
        idempotent: bool = False,
        reconcile: Reconcile | None = None,
    ) -> Any:
        """Run `fn(*args)` at most once. Its result is stored data, or an instance of `returns`.

        If it started and left no result it is in doubt, unless it is `idempotent`. Then
        `reconcile(idempotency_key)` may settle that, or else the run pauses for a decision.
        A sync `fn` runs in a thread. Code that catches a step's error may try it again unasked.
        A known API key in the result is masked, with a warning.
        """

    @abstractmethod
    async def ask(self, question: str, *, for_reviewer: bool = False) -> Any:
        """Pause the run until a person gives an `Answer`. If they `Deny`, raise `Denied`.

        On a server, the session's user answers, or with `for_reviewer` one who may approve.
        """

    @abstractmethod
    async def sleep(self, duration: Delay) -> None:
        """Go on after some seconds or a timedelta, or at an aware datetime.

        For over 10 s, the run stops as "waiting" and holds nothing, and a scheduler resumes it.
        That uses none of its `seconds`. The deadline is fixed once, by the store's clock.
        """

    @abstractmethod
    async def wait_for(self, name: str, *, timeout: Delay | None = None) -> Any:
        """The payload of the session's next signal `name`. Until it comes the run is "waiting".

        Raises `TimeoutError` if none has come within `timeout`, which is given as a sleep is.
        If several branches wait for one name, the one that has waited longest gets the signal.
        """

    @abstractmethod
    def patched(self, name: str) -> bool:
        """True, unless this run passed this place under code that did not have the patch `name`.

        Once it is false for a name, it stays false for the rest of that run.
        """

    @abstractmethod
    def say(self, message: Message | str) -> None:
        """Add to the conversation. Text is said under this agent's name."""

    @abstractmethod
    def emit(self, event: Event | str) -> None:
        """Send an event to the run's stream, from any thread. Text is sent as a text delta."""

    @abstractmethod
    def note_transfer(self, target: str) -> None:
        """Count and narrate a transfer that your own routing carries out, as a handoff is."""

    @abstractmethod
    def abort(self, error: RetinueError) -> NoReturn:
        """Fail the whole run with `error`, which no `except Exception` can catch on the way."""

    @property
    @abstractmethod
    def message(self) -> str:
        """The user's message, or inside a delegation the delegated one."""

    @property
    @abstractmethod
    def media(self) -> tuple[Media, ...]:
        """What is attached to `message`."""

    @property
    @abstractmethod
    def messages(self) -> list[Message]:
        """A copy of the conversation so far."""

    @property
    @abstractmethod
    def state(self) -> State: ...

    @property
    @abstractmethod
    def actions(self) -> Actions: ...

    @property
    @abstractmethod
    def deps(self) -> Deps:
        """The caller's live objects. They are never stored."""

    @property
    @abstractmethod
    def path(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def key(self) -> str:
        """This context's position in the call tree, such as "0.2.1". Replay gives the same one."""

    @property
    @abstractmethod
    def output_keys(self) -> frozenset[str]:
        """Every `output_key` that an agent in this system declares."""

    @property
    @abstractmethod
    def session_id(self) -> str: ...

    @property
    @abstractmethod
    def user_id(self) -> str: ...

    @property
    @abstractmethod
    def run_id(self) -> str: ...

    @abstractmethod
    async def search_memory(self, query: str) -> list[dict[str, Any]]:
        """Excerpts of this user's other sessions in the app, best match first.

        The result is not recorded, so call this in a tool or a `step`.
        """

    @property
    @abstractmethod
    def caller(self) -> Caller:
        """What a front end sent with the run's message, such as its id and metadata."""

    @property
    @abstractmethod
    def run_log(self) -> RunLog:
        """What the journal holds of this run. On a resume it is ahead of the code."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """A key for the tool call or step under way: the same on every attempt, and no other's."""
