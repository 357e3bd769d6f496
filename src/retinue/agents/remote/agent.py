"""An agent that is served elsewhere, over the A2A protocol."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from msgspec import convert

from retinue._util.checks import check_seconds
from retinue._util.extras import needs_extra
from retinue.agents.remote.address import MessageNotSent, RemoteAddress, RemoteError
from retinue.agents.remote.conversation import TAG, RemoteContext, SendResult
from retinue.kernel import (
    AgentError,
    AgentOptions,
    BaseAgent,
    Denied,
    InvocationContext,
    RunLog,
    UsageError,
    Warned,
    as_text,
    digest,
)

if TYPE_CHECKING:
    from retinue.agents.remote.peer import A2aPeer


class RemoteA2aAgent(BaseAgent):
    """Sends the conversation to the A2A agent at `agent_base_url`, and streams its answer.

    A question from the remote pauses the run. `headers` go to that URL's origin alone. `timeout`
    bounds the wait for each answer, or with None nothing does. `connect_timeout` bounds connecting,
    fetching the card and each poll. Running it needs the `a2a` extra.

    It speaks A2A 1.0 and 0.3, over JSON-RPC or HTTP+JSON. A session keeps one remote context, in
    which each call is a new task. A delegation or a fork starts a new context. The reply is the
    text of the task's artifacts, else its closing message, else its progress messages. Data parts
    become JSON, and files become `Media`. If streaming is missing or breaks, the task is polled.

    `Deny()` or a cancelled run cancels the task. An approval behind `retinue serve` is a question
    for a reviewer: give `Answer("allow")` or `Answer("deny")`.

    A failure is an `AgentError` whose `type_name` is "RemoteError". A resume sends the message
    again if the remote surely did not take it: no card, no connection, or HTTP 401, 403, 404, 405,
    413 or 429. Otherwise it is in doubt: `Retry()` sends it under the same id, and `Answer(text)`
    stands in for the reply. A login in the URL is sent as basic authentication, and a query is
    refused.
    """

    acts_elsewhere = True

    def __init__(
        self,
        name: str,
        *,
        agent_base_url: str,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 600.0,
        connect_timeout: float = 10.0,
        **options: Unpack[AgentOptions],
    ) -> None:
        if "sub_agents" in options:
            raise UsageError(
                f"The remote agent {name!r} cannot transfer, so it takes no sub_agents. "
                "Give them to TransferAgent(remote, sub_agents=[...])."
            )
        super().__init__(name, **options)
        check_seconds("timeout", timeout, optional=True)
        check_seconds("connect_timeout", connect_timeout)
        self._address = RemoteAddress(name, agent_base_url, headers or {})
        self._timeouts = timeout, connect_timeout
        self._peer: A2aPeer | None = None

    @property
    def agent_base_url(self) -> str:
        """The URL, without its credentials."""
        return str(self._address.endpoint)

    async def initialize(self) -> None:
        """Fetch the card now, or raise `RemoteError`. An empty `description` takes the card's."""
        description = await (await self._load()).describe()
        self.description = self.description or description

    async def run(self, ctx: InvocationContext) -> str:
        owner = digest([self.agent_base_url, ctx.user_id, ctx.session_id])
        remote = RemoteContext(self.name, owner, ctx.messages, ctx.state)
        result = await self._send(ctx, remote, remote.text, SendResult(context=remote.context))
        while result.question:
            try:
                answer = await ctx.ask(result.question, for_reviewer=result.for_reviewer)
            except Denied:
                await ctx.step(f"cancel {self.name}", self._cancel, result.task, idempotent=True)
                raise
            result = await self._send(ctx, remote, as_text(answer), result)
        if not result.text:
            ctx.emit(Warned(self._address.explain("finished its task and said nothing")))
        media = tuple(file for files in result.files.values() for file in files)
        ctx.say(remote.reply(result.text, result.context).replace(media=media))
        return result.text

    async def _send(
        self, ctx: InvocationContext, remote: RemoteContext, text: str, last: SendResult
    ) -> SendResult:
        """Send `text` at most once, in the context of `last`, and to its task if that waits."""

        async def reach() -> str:
            """Returns what makes two sends the same effect. Format 1 stored None."""
            await (await self._load()).find_card()
            ctx.state[remote.unanswered_key] = True
            return digest([last.task, text if last.task else ctx.message])

        async def send(identity: str | None = None) -> SendResult:
            key = ctx.idempotency_key
            message_id = key if identity else f"{digest(ctx.run_id)}-{key}"
            peer = await self._load()
            return await peer.send(text, message_id, last, ctx.emit, partial(_sent_by_run, ctx))

        while True:
            identity = await ctx.step(f"reach {self.name}", reach, idempotent=True)
            try:
                stored = await ctx.step(f"send to {self.name}", send, *filter(None, [identity]))
            except AgentError as error:
                if error.code != MessageNotSent.code:
                    raise
                ctx.state.pop(remote.unanswered_key, None)
                raise RemoteError(error.message) from None
            ctx.state.pop(remote.unanswered_key, None)
            if (result := _read(stored, last)).sent:
                return result

    async def _cancel(self, task: str) -> None:
        await (await self._load()).cancel(task)

    async def _load(self) -> A2aPeer:
        if self._peer is None:
            # Importing the SDK and reading the certificates would stall every run on this loop.
            self._peer = await asyncio.to_thread(self._new_peer)
        return self._peer

    def _new_peer(self) -> A2aPeer:
        # The SDK says this of its own default on import, which would fail a run under `-W error`.
        warnings.filterwarnings("ignore", "Legacy A2A tracing", DeprecationWarning)
        with needs_extra("a2a", f"The remote agent {self.name!r}"):
            from retinue.agents.remote.peer import A2aPeer
        return A2aPeer(self._address, *self._timeouts)


async def cancel_remote_tasks(run: RunLog, agents: Mapping[str, BaseAgent]) -> None:
    """Cancel the tasks that await an answer from `run`, which will never give one."""
    remotes = {f"send to {a.name}": a for a in agents.values() if isinstance(a, RemoteA2aAgent)}
    steps = run.steps().values() if remotes else ()
    latest = {step.parent: step for step in steps if step.name in remotes}
    waiting = [(remotes[s.name], _read(s.result, SendResult()).task) for s in latest.values()]
    cancels = [remote._cancel(task) for remote, task in waiting if task]
    await asyncio.gather(*cancels, return_exceptions=True)  # The run has ended, come what may.


def _sent_by_run(ctx: InvocationContext, message_id: str) -> bool:
    attempts = (attempt for step in ctx.run_log.steps().values() for attempt in step.attempts)
    return message_id.rpartition("-")[2] in {attempt.idempotency_key for attempt in attempts}


def _read(result: Any, last: SendResult) -> SendResult:
    if isinstance(result, dict) and result.get("type") == TAG:
        return convert(result, SendResult)
    # The step was in doubt, and a person gave the reply.
    return SendResult(text=as_text(result), context=last.context)
