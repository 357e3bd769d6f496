"""`send_message`, by which one pooled agent puts a message in another's inbox."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from retinue.kernel import (
    BadCall,
    BaseTool,
    InboxFull,
    InvocationContext,
    RunLog,
    ToolError,
    ToolSpec,
    choices,
    fix_surrogates,
)
from retinue.pool.budget import MAX_CHAIN, SEND_MESSAGE, ExchangeData, SharedBudget
from retinue.pool.root import IN_ROOM
from retinue.pool.scheduler import PoolScheduler
from retinue.runner.budget import Spent
from retinue.sessions import Header, items, tasks
from retinue.sessions.items import MessageItem
from retinue.sessions.names import MAX_ID

FIELDS = {"to": "The other agent's id.", "message": "All that it needs to know."}
DESCRIPTION = (
    "Send a message to another agent of your team. This does not wait: an answer, if there is one, "
    "comes later as a new message. To answer a message that starts with [from:ID], send to that id."
)


def said_by(speaker: str) -> str:
    """What stands before a message from a room or from another agent."""
    return f"[from:{speaker}] "


class SendMessageTool(BaseTool):
    idempotent = True  # The item's id is the call's idempotency key.

    def __init__(self, scheduler: Callable[[], PoolScheduler], budget: SharedBudget) -> None:
        super().__init__(SEND_MESSAGE)
        self._scheduler = scheduler
        self._budget = budget

    @property
    def spec(self) -> ToolSpec:
        fields = {name: {"type": "string", "description": text} for name, text in FIELDS.items()}
        schema = {"type": "object", "properties": fields, "required": list(FIELDS)}
        return ToolSpec(self.name, DESCRIPTION, schema)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        is_text = all(isinstance(value, str) and value.strip() for value in arguments.values())
        if not (is_text and arguments.keys() == FIELDS.keys()):
            raise BadCall("Give `to` and `message`, each as text that is not empty.")
        return arguments

    async def run(self, ctx: InvocationContext, arguments: dict[str, Any]) -> str:
        scheduler, id = self._scheduler(), ctx.idempotency_key
        header, template_id = await self._recipient(ctx, arguments["to"])
        store, exchange = scheduler.service.store, await self._onward(ctx, header.id)
        if await store.item(header, MessageItem.prefix + id) is None:
            text = said_by(ctx.session_id) + fix_surrogates(arguments["message"])
            state, data = {IN_ROOM: ctx.session_id}, msgspec.to_builtins(exchange)
            try:
                await items.send(
                    store, header, MessageItem(template_id, text, state, data=data), id
                )
            except InboxFull:
                raise ToolError(f"The inbox of {header.id!r} is full. Nothing was sent.") from None
        if agent := scheduler.loaded.get(header.id):
            agent.is_held = False
        return f"Sent to {header.id}."

    async def _recipient(self, ctx: InvocationContext, id: str) -> tuple[Header, str]:
        """The session and template of an agent of the same user, whether or not it is loaded."""
        if id == ctx.session_id:
            raise BadCall(f"You are {id!r} yourself. Send to another agent.")
        scheduler = self._scheduler()
        is_id = len(id) <= MAX_ID and id.isprintable()
        header = await scheduler.stored.find(id) if is_id else None
        if header and header.user_id == ctx.user_id:
            if agent := scheduler.agent_of(header):
                return header, agent.runner.agent.name
            if template_id := await scheduler.stored.living_template(header):
                return header, template_id
        own = (a.header.id for a in scheduler.loaded.values() if a.header.user_id == ctx.user_id)
        others = [other for other in own if other not in (id, ctx.session_id)]
        raise BadCall(f"There is no agent {id!r:.80}. {choices(id, others)}", unknown_agent=id)

    async def _cause(self, run: RunLog, session_id: str) -> RunLog:
        """The run whose exchange `run` belongs to. A background task does not leave it."""
        if not tasks.comes_of_task(run.start):
            return run
        scheduler, id = self._scheduler(), tasks.parent_of(session_id) or session_id
        if header := await scheduler.stored.find(id):
            log = await scheduler.service.read(header)
            if (number := log.find(tasks.budget_of(run.start))) is not None:
                return log.run(number)
        return run

    async def _onward(self, ctx: InvocationContext, to: str) -> ExchangeData:
        """The exchange as the recipient gets it. Each message counts as a transfer."""
        run = ctx.run_log
        cause = await self._cause(run, ctx.session_id)
        exchange = ExchangeData.of(cause) or ExchangeData.begun_by(cause)
        limits = self._budget.limits_of(exchange, run)
        chain = (*(exchange.chain if exchange.hops else [ctx.session_id]), to)[-MAX_CHAIN:]
        if limits.transfers is not None and exchange.hops >= limits.transfers:
            ctx.abort(limits.exceeded("transfers", chain, ctx.path))
        spent = {**exchange.spent, cause.id: Spent.by(cause), run.id: Spent.by(run)}
        self._budget.note(exchange.exchange, spent)
        changed = exchange.limits | run.limits
        hops = exchange.hops + 1
        return exchange.replace(chain=chain, hops=hops, limits=changed, spent=spent, room="")
