"""An agent that is served elsewhere, over the A2A protocol."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from msgspec import convert

from retinue.agents.remote.address import Address, NotSent, RemoteError
from retinue.agents.remote.conversation import Briefing
from retinue.agents.remote.outcome import TAG, Outcome
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    Denied,
    InvocationContext,
    UsageError,
    Warned,
    as_text,
    digest,
)

if TYPE_CHECKING:
    from retinue.agents.remote.peer import Peer


class RemoteA2aAgent(BaseAgent):
    """Sends the conversation to the A2A agent at `agent_base_url`, and streams its answer.

    A question from the remote pauses the run. `headers` go to that URL's origin alone. `timeout`
    bounds the wait for each answer, or with None nothing does. `connect_timeout` bounds connecting,
    fetching the card and each poll. Running it needs the `a2a` extra.
    """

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
        for seconds in (connect_timeout, 1 if timeout is None else timeout):
            if not (isinstance(seconds, int | float) and seconds > 0):
                raise UsageError(f"A timeout of {name!r} is {seconds!r}. Give seconds above 0.")
        self._address = Address(name, agent_base_url, headers or {})
        self._timeouts = timeout, connect_timeout
        self._peer: Peer | None = None

    @property
    def agent_base_url(self) -> str:
        """The URL, without its credentials."""
        return str(self._address)

    async def initialize(self) -> None:
        """Fetch the card now, or raise `RemoteError`. An empty `description` takes the card's."""
        description = await (await self._load()).describe()
        self.description = self.description or description

    async def run(self, ctx: InvocationContext) -> str:
        owner = digest([self.agent_base_url, ctx.user_id, ctx.session_id])
        briefing = Briefing(self.name, owner, ctx.messages)
        outcome = await self._send(ctx, briefing.text, Outcome(context=briefing.context))
        while outcome.question:
            try:
                answer = await ctx.ask(outcome.question)
            except Denied:
                await ctx.step(f"cancel {self.name}", self._cancel, outcome.task, idempotent=True)
                raise
            outcome = await self._send(ctx, as_text(answer), outcome)
        if not outcome.text:
            ctx.emit(Warned(self._address.explain("finished its task and said nothing")))
        ctx.say(briefing.reply(outcome.text, outcome.context))
        return outcome.text

    async def _send(self, ctx: InvocationContext, text: str, last: Outcome) -> Outcome:
        """Send `text` at most once, in the context of `last`, and to its task if that waits."""
        refusal: str | None = None

        async def reach() -> None:
            if refusal:
                raise RemoteError(refusal)
            await (await self._load()).find_card()

        async def send() -> Outcome:
            nonlocal refusal
            message_id = f"{digest(ctx.run_id)}-{ctx.idempotency_key}"
            try:
                return await (await self._load()).send(text, message_id, last, ctx.emit)
            except NotSent as error:
                refusal = error.message
                return Outcome(sent=False)

        # A step with an effect is in doubt once it fails. So one that sent nothing succeeds, and
        # the harmless step after it fails in its place. A resume passes that one and sends anew.
        while True:
            await ctx.step(f"reach {self.name}", reach, idempotent=True)
            outcome = _read(await ctx.step(f"send to {self.name}", send), last)
            if outcome.sent:
                return outcome

    async def _cancel(self, task: str) -> None:
        await (await self._load()).cancel(task)

    async def _load(self) -> Peer:
        if self._peer is None:
            # Importing the SDK and reading the certificates would stall every run on this loop.
            self._peer = await asyncio.to_thread(self._new_peer)
        return self._peer

    def _new_peer(self) -> Peer:
        # The SDK says this of its own default on import, which would fail a run under `-W error`.
        warnings.filterwarnings("ignore", "Legacy A2A tracing", DeprecationWarning)
        try:
            from retinue.agents.remote.peer import Peer
        except ImportError as error:
            raise UsageError(
                f"The remote agent {self.name!r} needs a2a-sdk. "
                "In Retinue's checkout, run: pip install '.[a2a]'"
            ) from error
        return Peer(self._address, *self._timeouts)


def _read(result: Any, last: Outcome) -> Outcome:
    if isinstance(result, dict) and result.get("type") == TAG:
        return convert(result, Outcome)
    # The step was in doubt, and a person gave the reply.
    return Outcome(text=as_text(result), context=last.context)
