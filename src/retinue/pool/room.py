"""Pooled agents who talk to each other by name."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from retinue._util.checks import check_count
from retinue._util.portal import Portal
from retinue.agents.mentions import fold, mentions
from retinue.kernel import RetinueError, SessionError, UsageError, choices, clock, get_logger
from retinue.pool.pool import AgentPool
from retinue.pool.room_log import Delivery, Joined, Left, Member, RoomEntry, Said, TranscriptLine
from retinue.pool.stored import ROOM
from retinue.runner import RunResult
from retinue.runner.arguments import as_message
from retinue.sessions.items import MessageItem
from retinue.sessions.names import MAX_ID, check_name, new_id

MAX_NAME = 128

logger = get_logger("retinue")
_portal = Portal("retinue-rooms")  # For the methods that are not async, and need the store.


class Replies(dict[str, RunResult]):
    """Each recipient's latest result, by name. `unknown` holds mentions that matched nobody."""

    def __init__(self, results: Iterable[tuple[str, RunResult]] = ()) -> None:
        super().__init__(results)
        self.unknown: list[str] = []


class Room:
    """Members of one pool, and what they said. It is stored, and `id` finds it again.

    Its session is "room:ID", and a new one belongs to `user_id`. With no `id` it gets a new one.
    The methods that are not async block for a call to the store.
    """

    def __init__(self, pool: AgentPool, id: str | None = None, *, user_id: str = "user") -> None:
        self.pool = pool
        self.id = new_id() if id is None else check_name("room's id", id)
        if len(ROOM + self.id) > MAX_ID:
            raise UsageError(f"A room's id has at most {MAX_ID - len(ROOM)} characters.")
        self._user_id = check_name("user_id", user_id)
        self._relay = pool._relays.of(self.id)
        if id is not None:
            self._read()

    @property
    def transcript(self) -> list[TranscriptLine]:
        """All that was said, in any process. A round's replies come when the round has ended."""
        self._read()
        return self._relay.log.transcript.copy()

    def join(self, name: str, agent_id: str) -> None:
        """Seat an agent. To repeat this for the same name and agent does nothing."""
        _check_name(name)
        members = self.get_members()
        if Member(name, agent_id) in members:
            return
        if self.pool.get(agent_id) is None:
            raise UsageError(
                f"There is no agent {agent_id!r} in the pool. {choices(agent_id, self.pool.list())}"
            )
        for member in members:
            if fold(name) == fold(member.name) or agent_id == member.agent_id:
                raise UsageError(
                    f"The agent {member.agent_id!r} is in the room already, as {member.name!r}. "
                    "Each member needs a name and an agent of its own."
                )
        self._write(Joined(name, agent_id))

    def leave(self, name: str) -> None:
        self._read()
        self._write(Left(self._member(name).name))

    def get_members(self) -> list[Member]:
        self._read()
        return list(self._members.values())

    async def say(
        self, sender: str, text: str, *, to: Iterable[str] | None = None, relay: int = 0
    ) -> Replies:
        """Give `text` to the members that it @mentions, or else to all but the sender.

        The sender need not be a member. `to` names the recipients instead. They run at once, and
        one that pauses or fails is a result with that `status`. With `relay`, a reply that mentions
        members is passed on to them, for at most that many more runs. All share the pool's limits:
        the member that reaches one fails, and its `resume(limits=)` raises the limit for the rest.

        A member receives "[from:SENDER] TEXT", with all of a round's replies in one message, and
        may stay silent. A paused one answers after its decision. Text that is said in a member's
        name enters its conversation as its own. Members that are only stored are loaded.

        Mentions ignore case and Markdown, and the longest name wins, so names may hold spaces. An
        @ in an e-mail address, a URL or backticks is no mention. If the text has mentions and none
        matches, this raises `UsageError` and sends nothing.
        """
        id, said = new_id(), self.pool._scheduler.said
        said[id] = {}
        try:
            unknown = await self._post(id, sender, text, to, relay)
            replies = await self._replies(id)
        finally:
            del said[id]
        replies.unknown = unknown
        return replies

    @property
    def _members(self) -> dict[str, Member]:
        return self._relay.log.members

    def _read(self) -> None:
        if not self.pool._scheduler.is_closed:  # Or the store would be opened again.
            self._relay.take(*_portal.call(self._relay.fetch))
            with suppress(RuntimeError):  # No loop runs yet.
                asyncio.get_running_loop()
                self._relay.carry_on()

    def _write(self, entry: RoomEntry) -> None:
        self.pool._refuse_if_closed()
        _portal.call(lambda: self._relay.append(self._user_id, new_id(), entry))
        self._read()

    async def _post(
        self, id: str, sender: str, text: str, to: Iterable[str] | None, relay: int
    ) -> list[str]:
        """Store what is said, and send it. Returns the mentions that match nobody."""
        _check_name(sender)
        check_count("relay", relay, least=0)
        text = as_message(text)
        self.pool._refuse_if_closed()
        self.pool._scheduler.serve()
        async with self._relay.posting:
            await self._relay.read()
            speaker = self._members.get(fold(sender))
            sender = speaker.name if speaker else sender
            recipients, unknown = self._recipients(sender, text, to)
            await self._load_members()
            said = Said(sender, recipients, relay, clock.time())
            await self._relay.append(self._user_id, id, said, text)
        await self._relay.advance()
        return unknown

    async def _load_members(self) -> None:
        """In a new process, the members are stored and not loaded yet."""
        pool, stored = self.pool, self.pool._stored
        for member in [*self._members.values()]:
            if pool.get(member.agent_id) is None:
                header = await stored.find(member.agent_id)
                if header and not await stored.is_destroyed(header):
                    with suppress(SessionError):  # The member's reply gives the reason.
                        await pool.resume(member.agent_id)

    async def _replies(self, id: str) -> Replies:
        """Wait until each member who was reached has stopped, and nothing more is passed on."""
        relay, scheduler = self._relay, self.pool._scheduler
        deliveries, patience = relay.log.discussions[id].deliveries, scheduler.patience()
        give_up = None if patience is None else monotonic() + patience
        while True:
            change = scheduler.change
            scheduler.serve()
            await relay.advance()
            awaited = [each for each in deliveries if self._is_awaited(each)]
            if give_up is not None and monotonic() > give_up:
                awaited = [each for each in awaited if each.id in relay.begun]
            if not awaited:
                break
            await scheduler.pause(change)
        latest = {each.member.name: each for each in deliveries if not each.is_note}
        results = await asyncio.gather(*map(self._result, latest.values()))
        return Replies(zip(latest, results, strict=True))

    def _is_awaited(self, delivery: Delivery) -> bool:
        scheduler = self.pool._scheduler
        agent = scheduler.loaded.get(delivery.member.agent_id)
        return delivery.answer is None and not (agent and scheduler.is_caller(agent))

    async def _result(self, delivery: Delivery) -> RunResult:
        """The result of the member's run, or else one that says why there is none yet."""
        answer, pending = delivery.answer, []
        ran = self.pool._scheduler.said.get(delivery.exchange.exchange, {})
        task = ran.get(delivery.member.agent_id)
        is_own = task and task.item_id == MessageItem.prefix + delivery.id
        if task and is_own and task.stop and task.stop.status == "ok":
            with suppress(RetinueError):
                return task.task.result()  # It has the events, and needs no read of the store.
        if agent := self.pool.get(delivery.member.agent_id):
            with suppress(SessionError):
                return await agent.runner.result(agent.id, delivery.id, user_id=agent.user_id)
            with suppress(SessionError):
                pending = (await agent.session()).pending
        error = answer.error if answer else ""
        return RunResult(
            status="failed" if error else "paused" if pending else "waiting",
            text="",
            output=None,
            agent="",
            pending=pending,
            session_id=delivery.member.agent_id,
            run_id=delivery.id,
            error=error or None,
            error_code=SessionError.code if error else None,
        )

    def _recipients(
        self, sender: str, text: str, to: Iterable[str] | None
    ) -> tuple[tuple[str, ...], list[str]]:
        if to is not None:
            names = [to] if isinstance(to, str) else to
            return tuple(dict.fromkeys(self._member(name).name for name in names)), []
        everyone = [member.name for member in self._members.values()]
        known, unknown = mentions(text, everyone)
        named = tuple(name for name in known if name != sender)
        if unknown and not named:
            raise UsageError(
                f"Nobody in the room is called {unknown[0]!r}, so nothing was said. "
                f"{choices(unknown[0], everyone)} If that is no mention, put it in "
                "backticks, or name the recipients with to=.",
                unknown_agent=unknown[0],
            )
        if unknown:
            logger.warning("%r mentioned %s, who are not in the room.", sender, unknown[:9])
        return named or tuple(name for name in everyone if name != sender), unknown

    def _member(self, name: str) -> Member:
        if fold(str(name)) not in self._members:
            names = [member.name for member in self._members.values()]
            text = f"Nobody in the room is called {name!r}. {choices(name, names)}"
            raise UsageError(text, unknown_agent=name)
        return self._members[fold(name)]


def _check_name(name: object) -> None:
    valid = isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()
    if not valid or name != str(name).strip() or set("@[]`") & set(str(name)):
        raise UsageError(
            f"{name!r:.80} cannot be a name in a room. Use up to {MAX_NAME} characters on one "
            "line, with no @, brackets or backticks."
        )
