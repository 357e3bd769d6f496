"""Pooled agents who talk to each other by name."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from retinue._util.checks import check_count
from retinue.agents.mentions import fold, mentions
from retinue.kernel import RetinueError, SessionPaused, UsageError, choices, get_logger
from retinue.pool.agent import PooledAgent
from retinue.pool.pool import AgentPool
from retinue.runner import RunResult

MAX_NAME = 128
CUE = "You have the floor."  # In a member's own conversation, what it says answers this message.
logger = get_logger("retinue")


class Member(NamedTuple):
    name: str
    agent_id: str


class TranscriptLine(NamedTuple):
    """Something said in a room. `to` is empty for a reply that was not passed on."""

    sender: str
    text: str
    to: tuple[str, ...] = ()


class Replies(dict[str, RunResult]):
    """Each recipient's latest result, by name. `unknown` holds mentions that matched nobody."""

    def __init__(self) -> None:
        self.unknown: list[str] = []


class Room:
    """Members of one pool. `transcript` holds what was said, and lasts as long as this object."""

    def __init__(self, pool: AgentPool) -> None:
        self.pool = pool
        self.transcript: list[TranscriptLine] = []
        self._members: dict[str, Member] = {}  # By folded name.
        self._missed: dict[str, list[str]] = {}  # What could not reach a member yet, by name.

    def join(self, name: str, agent_id: str) -> None:
        _check_name(name)
        if self.pool.get(agent_id) is None:
            raise UsageError(
                f"There is no agent {agent_id!r} in the pool. {choices(agent_id, self.pool.list())}"
            )
        for member in self._members.values():
            if fold(name) == fold(member.name) or agent_id == member.agent_id:
                raise UsageError(
                    f"The agent {member.agent_id!r} is in the room already, as {member.name!r}. "
                    "Each member needs a name and an agent of its own."
                )
        self._members[fold(name)] = Member(name, agent_id)

    def leave(self, name: str) -> None:
        self._missed.pop(self._members.pop(fold(self._member(name).name)).name, None)

    def get_members(self) -> list[Member]:
        return list(self._members.values())

    async def say(
        self, sender: str, text: str, *, to: Iterable[str] | None = None, relay: int = 0
    ) -> Replies:
        """Give `text` to the members that it @mentions, or else to all but the sender.

        The sender need not be a member. `to` names the recipients instead. They run at once, and
        one that pauses or fails is a result with that `status`. With `relay`, a reply that mentions
        members is passed on to them, for at most that many more runs.
        """
        _check_name(sender)
        check_count("relay", relay, least=0)
        speaker, replies = self._members.get(fold(sender)), Replies()
        sender = speaker.name if speaker else sender
        lines = [TranscriptLine(sender, text, self._recipients(sender, text, to, replies))]
        self.transcript += lines
        async with asyncio.TaskGroup() as group:
            noted = group.create_task(self._note(speaker, text))
            while lines:
                results = await self._deliver(lines)
                replies.update(results)
                said = [self._reply(name, result) for name, result in results.items()]
                lines, relay = _within([line for line in said if line.text], relay)
                self.transcript += lines
                lines = [line for line in lines if line.to]
                await noted  # A reply must not reach the sender before its own words do.
        return replies

    def _recipients(
        self, sender: str, text: str, to: Iterable[str] | None, replies: Replies
    ) -> tuple[str, ...]:
        if to is not None:
            names = [to] if isinstance(to, str) else to
            return tuple(dict.fromkeys(self._member(name).name for name in names))
        everyone = [member.name for member in self._members.values()]
        known, replies.unknown = mentions(text, everyone)
        named = tuple(name for name in known if name != sender)
        if replies.unknown and not named:
            raise UsageError(
                f"Nobody in the room is called {replies.unknown[0]!r}, so nothing was said. "
                f"{choices(replies.unknown[0], everyone)} If that is no mention, put it in "
                "backticks, or name the recipients with to=.",
                unknown_agent=replies.unknown[0],
            )
        if replies.unknown:
            logger.warning("%r mentioned %s, who are not in the room.", sender, replies.unknown[:9])
        return named or tuple(name for name in everyone if name != sender)

    def _reply(self, name: str, result: RunResult) -> TranscriptLine:
        known, _ = mentions(result.text, (member.name for member in self._members.values()))
        return TranscriptLine(name, result.text, tuple(other for other in known if other != name))

    async def _deliver(self, lines: list[TranscriptLine]) -> dict[str, RunResult]:
        """One run for each recipient, on all that is addressed to it."""
        heard: dict[str, list[TranscriptLine]] = {}
        for line in lines:
            for name in line.to:
                heard.setdefault(name, []).append(line)
        async with asyncio.TaskGroup() as group:
            runs = {name: group.create_task(self._send(name, heard[name])) for name in heard}
        return {name: run.result() for name, run in runs.items()}

    async def _send(self, name: str, lines: list[TranscriptLine]) -> RunResult:
        texts = self._missed.pop(name, []) + [said_by(line.sender) + line.text for line in lines]
        try:
            return await self._agent(self._member(name))._hear("\n\n".join(texts), lines[0].sender)
        except RetinueError as error:
            if isinstance(error.result, RunResult):
                return error.result
            self._missed[name] = texts + self._missed.get(name, [])
            return _refused(error)

    async def _note(self, speaker: Member | None, text: str) -> None:
        """Tell a member what was said in its name: now if it is free, else when it next hears."""
        if speaker is None:
            return
        with suppress(RetinueError):
            agent, store = self._agent(speaker), self.pool.session_service.store
            header = await store.header(self.pool.app_name, agent.id)
            free = header and header.status in ("new", "ok", "blocked", "cancelled")
            if free and not self._missed.get(speaker.name):
                return await agent._remember(CUE, text)
        self._missed.setdefault(speaker.name, []).append(f"[you said] {text}")

    def _member(self, name: str) -> Member:
        if fold(str(name)) not in self._members:
            names = [member.name for member in self._members.values()]
            text = f"Nobody in the room is called {name!r}. {choices(name, names)}"
            raise UsageError(text, unknown_agent=name)
        return self._members[fold(name)]

    def _agent(self, member: Member) -> PooledAgent:
        if (agent := self.pool.get(member.agent_id)) is None:
            raise UsageError(
                f"The agent {member.agent_id!r} has left the pool. Load it with pool.resume, "
                f"or call room.leave({member.name!r})."
            )
        return agent


def _within(lines: list[TranscriptLine], turns: int) -> tuple[list[TranscriptLine], int]:
    """`lines`, addressed to no more than `turns` members in all, and the turns then left."""
    chosen = list(dict.fromkeys(name for line in lines for name in line.to))[:turns]
    kept = [line._replace(to=tuple(name for name in line.to if name in chosen)) for line in lines]
    return kept, turns - len(chosen)


def _refused(error: RetinueError) -> RunResult:
    """The result for a member that did not take the message."""
    pending = error.pending if isinstance(error, SessionPaused) else []
    return RunResult(
        status="paused" if pending else "failed",
        text="",
        output=None,
        agent="",
        pending=pending,
        session_id="",
        run_id="",
        error=str(error),
        error_code=error.code,
    )


def _check_name(name: object) -> None:
    valid = isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()
    if not valid or name != str(name).strip() or set("@[]`") & set(str(name)):
        raise UsageError(
            f"{name!r:.80} cannot be a name in a room. Use up to {MAX_NAME} characters on one "
            "line, with no @, brackets or backticks."
        )


def said_by(speaker: str) -> str:
    """What stands before each line that a member hears."""
    return f"[from:{speaker}] "
