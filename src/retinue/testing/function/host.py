"""A plain function as the root of a run: its calls, from any thread, become the run's verbs."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from retinue.kernel import (
    Abort,
    BaseAgent,
    InvocationContext,
    Reply,
    RetinueError,
    RunCancelled,
    StateError,
    Suspend,
    UsageError,
    to_jsonable,
)

Verb = Callable[[InvocationContext], Awaitable[Any]]

UNWIND_SECONDS = 2.0  # How long a function gets to end, once its calls are refused.


class PersonaAgent(BaseAgent):
    """The name under which a function reaches a persona."""

    def __init__(self, name: str) -> None:
        super().__init__("member")
        self.name = name  # A crew may have a "user", which no real agent may be called.

    async def run(self, ctx: InvocationContext) -> str:
        raise UsageError(f"{self.name!r} is only a name in a crew, and its persona did not answer.")


class FunctionHost(BaseAgent):
    """Runs `fn` in a thread, with a loop of its own if it is async, and serves its calls in turn.

    So `fn` may block, call sync helpers from async code or exit, and the run still ends in order.
    Unlike other agents it serves one test, and holds what `fn` `returned`.
    """

    def __init__(self, fn: Callable[..., Any], payload: Any, crew: Mapping[str, object]) -> None:
        self.members = {
            name: member if isinstance(member, BaseAgent) else PersonaAgent(name)
            for name, member in crew.items()
        }
        super().__init__("orchestrator", sub_agents=self.members.values())
        self.fn = fn
        self.arguments = _arguments(fn, payload)
        self.returned: Any = None

    async def run(self, ctx: InvocationContext) -> Reply:
        channel = self.channel = VerbChannel()
        context = contextvars.copy_context()
        context.run(_channel.set, channel)
        arguments = self.arguments
        with suppress(TypeError):  # A live object, such as a lock, cannot be copied.
            arguments = copy.deepcopy(arguments)
        work = partial(self.fn, *arguments)
        thread = threading.Thread(target=context.run, args=[channel.carry, work], daemon=True)
        thread.start()
        try:
            result = await channel.serve(ctx)
        except (Abort, Suspend):
            # A pool's threads carry no context, so a late call would land in the next activation.
            await asyncio.to_thread(thread.join, UNWIND_SECONDS)
            raise
        try:
            self.returned = to_jsonable(result, lenient=True)
        except StateError:
            self.returned = repr(result)
        return Reply(output=self.returned)

    def submit(self, verb: Verb) -> Future[Any]:
        # A thread from before a resume keeps its own channel, which is closed.
        return _channel.get(self.channel).submit(verb)


class VerbChannel:
    """From the function's threads to the run, for one activation."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.queue: asyncio.Queue[tuple[Verb | None, Future[Any]]] = asyncio.Queue()
        self.lock = threading.Lock()
        self.waiting: set[Future[Any]] = set()
        self.closed: RetinueError | None = None
        self.cancel: Callable[[], object] = lambda: None

    def submit(self, verb: Verb) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # A verb that was asked for is carried out.
        with self.lock:
            if self.closed:
                raise self.closed
            self.waiting.add(answer)
            self.loop.call_soon_threadsafe(self.queue.put_nowait, (verb, answer))
        return answer

    def carry(self, work: Callable[[], Any]) -> None:
        """Do `work` in this thread, and send its outcome as the last thing on the channel."""
        outcome: Future[Any] = Future()
        try:
            result = work()
            if inspect.isawaitable(result):
                result = asyncio.run(self._await(result))
            if inspect.isgenerator(result) or inspect.isasyncgen(result):
                raise UsageError("The orchestrator is a generator, so it did not run. Use return.")
            outcome.set_result(result)
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:
            # A SystemExit would stop the run's loop, so an ordinary error of its name stands in.
            failure = type(type(error).__name__, (Exception,), {})(str(error))
            outcome.set_exception(failure.with_traceback(error.__traceback__))
        with suppress(RuntimeError):  # The loop has closed, and nobody waits.
            self.loop.call_soon_threadsafe(self.queue.put_nowait, (None, outcome))

    async def _await(self, result: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(result)
        self.cancel = partial(task.get_loop().call_soon_threadsafe, task.cancel)
        return await task

    async def serve(self, ctx: InvocationContext) -> Any:
        """Carry out verbs until the function ends, and return or raise as it did."""
        reason: RetinueError = RunCancelled("The system test has ended.")
        try:
            while True:
                verb, answer = await self.queue.get()
                if verb is None:
                    return answer.result()
                try:
                    answer.set_result(await verb(ctx))
                except Exception as error:
                    answer.set_exception(error)
                with self.lock:
                    self.waiting.discard(answer)
        except Abort as abort:
            reason = abort.error
            raise
        finally:
            with self.lock:
                self.closed = reason
            for answer in self.waiting:
                answer.set_exception(reason)
            with suppress(RuntimeError):  # The function has ended, and so its loop has closed.
                self.cancel()


_channel: contextvars.ContextVar[VerbChannel] = contextvars.ContextVar("channel")


def _arguments(fn: Callable[..., Any], payload: Any) -> tuple[Any, ...]:
    """`payload` as the one argument. An empty one is left out if `fn` can do without."""
    options: list[tuple[Any, ...]] = [(), ({},)] if payload in (None, {}) else [(payload,)]
    try:
        signature = inspect.signature(fn)
    except ValueError:
        return options[0]
    for arguments in options:
        with suppress(TypeError):
            signature.bind(*arguments)
            return arguments
    raise UsageError(
        f"The orchestrator takes {signature}, so it cannot be called with the input as its one "
        "argument. Give it one parameter, or none and no input."
    )
