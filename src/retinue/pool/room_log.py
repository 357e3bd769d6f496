"""What a room's session holds, and what follows from it.

Each entry is a message to the room's inbox that wants no reply. Members, the transcript and what
is still to be delivered are worked out from the entries alone, so every process finds the same.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from retinue.agents.mentions import fold
from retinue.kernel import Value
from retinue.pool.budget import MAX_CHAIN, ExchangeData
from retinue.pool.messaging import said_by
from retinue.runner.budget import Spent

LOST = "lost"  # The status of a message that no run will ever answer.
FINAL = ("ok", "blocked", "cancelled", LOST)


class Member(NamedTuple):
    name: str
    agent_id: str


class TranscriptLine(NamedTuple):
    """Something said in a room. `to` is empty for a reply that was not passed on."""

    sender: str
    text: str
    to: tuple[str, ...] = ()


class Joined(Value, frozen=True, tag_field="room", tag="joined"):
    name: str
    agent_id: str


class Left(Value, frozen=True, tag_field="room", tag="left"):
    name: str


class Said(Value, frozen=True, tag_field="room", tag="said"):
    sender: str
    to: tuple[str, ...]
    relay: int
    time: float = 0.0


class Answered(Value, frozen=True, tag_field="room", tag="answered"):
    """The run for `delivery` stopped, or waits `behind` another. Its reply mentions `to`."""

    delivery: str
    status: str
    to: tuple[str, ...] = ()
    error: str = ""
    spent: Spent = Spent()
    limits: dict[str, Any] = {}
    behind: str = ""


RoomEntry = Joined | Left | Said | Answered


@dataclass(eq=False)
class Delivery:
    """A message for one member, whose run has the same `id`.

    One that `is_note` only tells a member what was said in its name.
    """

    id: str
    member: Member
    text: str
    speaker: str
    exchange: ExchangeData
    is_note: bool = False
    answer: Answered | None = None
    reply: str = ""

    @property
    def is_open(self) -> bool:
        """Whether it is expected to get further without a repair."""
        return self.answer is None or self.answer.status in ("paused", "waiting")


@dataclass
class Discussion:
    """One `say` and its relay, which may make `runs_left` more runs."""

    id: str
    runs_left: int
    began: float
    deliveries: list[Delivery] = field(default_factory=list)
    unheard: list[Delivery] = field(default_factory=list)  # Their replies are in no line yet.
    limits: dict[str, Any] = field(default_factory=dict)


class RoomLog:
    def __init__(self, room_id: str) -> None:
        self.members: dict[str, Member] = {}  # By folded name.
        self.transcript: list[TranscriptLine] = []
        self.discussions: dict[str, Discussion] = {}
        self.deliveries: dict[str, Delivery] = {}
        self.open: dict[str, Delivery] = {}  # Oldest first.
        self._room_id = room_id
        self._seen: set[str] = set()

    def add(self, id: str, entry: RoomEntry, text: str) -> None:
        if id in self._seen:
            return
        self._seen.add(id)
        match entry:
            case Joined():
                # Of two processes that take a name or an agent at once, the first has it.
                if all(entry.agent_id != member.agent_id for member in self.members.values()):
                    self.members.setdefault(fold(entry.name), Member(entry.name, entry.agent_id))
            case Left():
                self.members.pop(fold(entry.name), None)
            case Said():
                self._begin(
                    Discussion(id, entry.relay, entry.time),
                    TranscriptLine(entry.sender, text, entry.to),
                )
            case Answered():
                self._answer(entry, text)

    def _begin(self, discussion: Discussion, line: TranscriptLine) -> None:
        self.discussions[discussion.id] = discussion
        if speaker := self.members.get(fold(line.sender)):
            self._deliver(discussion, speaker, line.text, ()).is_note = True
        self._say(discussion, [(line, (line.sender,))])

    def _answer(self, answer: Answered, text: str) -> None:
        """Replies are passed on in rounds, and in the order of the members who were asked.

        A round ends when each of its members has stopped. One who paused is heard in a later round.
        """
        delivery = self.deliveries.get(answer.delivery)
        if delivery is None or (delivery.answer and delivery.answer.status in FINAL):
            return
        delivery.answer, delivery.reply = answer, text
        if not delivery.is_open:
            self.open.pop(delivery.id, None)
        discussion = self.discussions[delivery.exchange.exchange]
        discussion.limits = discussion.limits | answer.limits
        for each in discussion.unheard if not delivery.is_open else ():
            if each.answer and each.answer.behind == delivery.id:
                each.answer = None  # It runs next, and the round waits, so timing orders nothing.
        answers = [(each, each.answer) for each in discussion.unheard if each.answer]
        if len(answers) < len(discussion.unheard) or _is_overtaken(discussion.unheard):
            return
        discussion.unheard = [each for each, given in answers if given.status not in FINAL]
        replies = [
            (each, given.to) for each, given in answers if each.reply and given.status in FINAL
        ]
        named = (name for _, to in replies for name in to if fold(name) in self.members)
        chosen = list(dict.fromkeys(named))[: discussion.runs_left]
        discussion.runs_left -= len(chosen)
        lines = []
        for each, to in replies:
            line = TranscriptLine(each.member.name, each.reply, tuple(n for n in to if n in chosen))
            lines.append((line, each.exchange.chain))
        self._say(discussion, lines)

    def _say(
        self, discussion: Discussion, lines: list[tuple[TranscriptLine, tuple[str, ...]]]
    ) -> None:
        """One run for each recipient, on all that is addressed to it. Each line has its chain."""
        self.transcript += [line for line, _ in lines]
        for name in dict.fromkeys(name for line, _ in lines for name in line.to):
            if member := self.members.get(fold(name)):
                heard = [(line, chain) for line, chain in lines if name in line.to]
                text = "\n\n".join(said_by(line.sender) + line.text for line, _ in heard)
                discussion.unheard.append(self._deliver(discussion, member, text, heard[0][1]))

    def _deliver(
        self, discussion: Discussion, member: Member, text: str, chain: tuple[str, ...]
    ) -> Delivery:
        id = f"{discussion.id}-{len(discussion.deliveries)}"
        speakers = (*chain, member.name)[-MAX_CHAIN:]
        exchange = ExchangeData(
            discussion.id, self._room_id, speakers, limits=discussion.limits, began=discussion.began
        )
        delivery = Delivery(id, member, text, chain[-1] if chain else "", exchange)
        self.deliveries[id] = self.open[id] = delivery
        discussion.deliveries.append(delivery)
        return delivery


def _is_overtaken(deliveries: list[Delivery]) -> bool:
    """Whether a member's reply is stored and its earlier one is yet to be."""
    paused: set[Member] = set()
    for delivery in deliveries:
        if delivery.is_open:
            paused.add(delivery.member)
        elif delivery.reply and delivery.member in paused:
            return True
    return False
