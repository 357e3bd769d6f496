"""What can be sent to a session's inbox, by anyone and without its lease."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import blake2b
from typing import Any, ClassVar

import msgspec

from retinue.kernel import (
    TYPED,
    Answer,
    Caller,
    Decision,
    Deny,
    Failure,
    InboxFull,
    Media,
    SessionError,
    SessionLog,
    StoreError,
    Value,
    as_text,
    join_types,
    split_types,
    to_jsonable,
)
from retinue.sessions.store import Header, Item, Store

MAX_OPEN = 1000
RESERVED = 100  # Beyond those, for tasks' results, and the resumes and stops that empty an inbox.
MAX_ITEM = 64 << 20
APP = ""  # No session has this id, so its news is for whoever serves the whole app.
WAKE = b"{}"


class ItemContent(Value, frozen=True, tag_field="is"):
    prefix: ClassVar[str]  # Of an item's id, so that each kind has ids of its own.


class MessageItem(ItemContent, frozen=True, tag="message"):
    """A message for the root `agent`. Its id becomes that of its run.

    One that wants no `reply` only joins the conversation, as a run that calls no agent. `data` is
    plain JSON, which the run's `RunStart` keeps, as it does the `task_id` of a task's result.
    """

    prefix = "message:"
    agent: str
    text: str
    state: dict[str, Any] = {}
    media: tuple[Media, ...] = ()
    steer: bool = False
    reply: bool = True
    data: Any = None
    task_id: str = ""
    caller: Caller | None = None


class SignalItem(ItemContent, frozen=True, tag="signal"):
    prefix = "signal:"
    name: str
    payload: Any = None


class ResumeItem(ItemContent, frozen=True, tag="resume"):
    """A resume of the run `run_id`, with the `limits` that change. Its id is its `request_id`."""

    prefix = "resume:"
    run_id: str
    decisions: dict[str, Decision] = {}
    limits: dict[str, int | float | None] = {}
    by: str | None = None


class StopItem(ItemContent, frozen=True, tag="stop"):
    """Cancels a run, or interrupts it if `resumable`. One that has not begun is withdrawn."""

    prefix = "stop:"
    run_id: str
    resumable: bool = False


Content = MessageItem | SignalItem | ResumeItem | StopItem


class ItemOutcome(Value, frozen=True):
    """The run that had an item, or else the `failure` for which the item was refused."""

    run_id: str = ""
    failure: Failure | None = None


class Signal(Value, frozen=True):
    """A signal that no wait has taken. `time` is when it was sent, in seconds since the epoch."""

    id: str
    name: str
    payload: Any
    time: float


class Sendings:
    """Counts what this process has sent, for the runs of a store that they need not commit to."""

    count = 0


async def send(
    store: Store, header: Header, content: Content, id: str, not_before: float = 0.0
) -> Item:
    """Store `content`, whose values are frozen, and wake whoever may act on it.

    If the session has had that `id` with the same content, this gives the earlier item.
    """
    if len(data := msgspec.json.encode(_parts(content))) > MAX_ITEM:
        raise InboxFull(
            f"This is {len(data):,} bytes, and an item of an inbox has at most {MAX_ITEM >> 20} "
            "MiB. Nothing was sent. Keep large data in files, and send their names."
        )
    digest = _digest(_without_words(content))
    agent = content.agent if isinstance(content, MessageItem) else ""
    item = Item(content.prefix + id, data.decode(), digest, agent, not_before)
    is_result = isinstance(content, MessageItem) and bool(content.task_id)
    limit = MAX_OPEN + RESERVED * (is_result or isinstance(content, ResumeItem | StopItem))
    if (stored := await store.send(header, item, limit)) is None:
        await current(store, header)
        raise InboxFull(
            f"Session {header.id!r} has {MAX_OPEN:,} messages and signals that no run has taken, "
            "so nothing was sent. Check that a worker runs, and that no run is paused or waiting. "
            "Erase signals that nothing will wait for with SessionService.delete_signals."
        )
    if stored.data != item.data and await _differs(store, header, stored, content):
        raise SessionError(
            f"Session {header.id!r} has had a {content.prefix[:-1]} with the id {id!r} and other "
            "content, so nothing was sent. Use a new id for each one, and the same only to retry."
        )
    Sendings.count += 1
    await wake(store, header.app_name, header.id, APP)
    return stored


def _parts(content: Content) -> Any:
    return split_types(msgspec.to_builtins(content, builtin_types=TYPED))


def _digest(content: Content) -> str:
    return blake2b(msgspec.json.encode(_parts(content), order="sorted"), digest_size=16).hexdigest()


def _without_words(content: Content) -> Content:
    """`content` with a length in place of each text that a guard may erase.

    An item's digest outlasts such a text, and would let anyone test guesses at it.
    """
    if isinstance(content, MessageItem):
        caller = content.caller and content.caller.replace(context="", history=())
        return content.replace(text=str(len(content.text)), caller=caller)
    if isinstance(content, ResumeItem):
        return content.replace(decisions={id: _sized(d) for id, d in content.decisions.items()})
    return content


def _sized(decision: Decision) -> Decision:
    if isinstance(decision, Answer):
        return Answer(len(as_text(to_jsonable(decision.value))))
    return Deny(str(len(decision.note))) if isinstance(decision, Deny) else decision


async def _differs(store: Store, header: Header, stored: Item, content: Content) -> bool:
    if stored.outcome is None:
        return _digest(content_of(stored)) != _digest(content)
    if stored.digest != _digest(_without_words(content)):
        return stored.digest != _digest(content)  # Format 2 also allows a digest of the whole.
    if not isinstance(content, MessageItem):
        return False
    log = SessionLog(await store.rows(header) or (), header.id)
    return has_other_text(log, stored, stored.id.removeprefix(content.prefix), content.text)


def has_other_text(log: SessionLog, item: Item | None, run_id: str, text: str) -> bool:
    """Whether the message `run_id`, which is `item` if it was queued, is known not to be `text`.

    Nothing is known of a message that was withdrawn, or that a guard may have changed.
    """
    outcome = item and outcome_of(item)
    if item and outcome is None:
        content = content_of(item)
        return isinstance(content, MessageItem) and content.text != text
    if (number := log.find(outcome.run_id if outcome else run_id)) is None:
        return False
    if (run := log.run(number)).id == run_id:
        # Under a guard, a caller's history and context precede the text.
        return not (0 in run.amended or f"\n\n{run.start.message}".endswith(f"\n\n{text}"))
    said = (m.text for step in run.steps().values() for m in step.messages if m.steers)
    return not (run.checks or text in said)


def content_of(item: Item) -> Content:
    try:
        content: Content = msgspec.convert(join_types(*msgspec.json.decode(item.data)), Content)
    except (ValueError, TypeError, LookupError) as error:
        raise StoreError(
            f"Item {item.id!r} of an inbox is damaged ({error}), or a newer version of Retinue "
            "sent it. Upgrade Retinue, or restore the store from a backup."
        ) from error
    return content


def signal_of(item: Item) -> Signal:
    content = content_of(item)
    assert isinstance(content, SignalItem)
    return Signal(item.id.removeprefix(content.prefix), content.name, content.payload, item.time)


def outcome_of(item: Item) -> ItemOutcome | None:
    return None if item.outcome is None else msgspec.json.decode(item.outcome, type=ItemOutcome)


async def current(store: Store, header: Header) -> Header:
    """The session's header as it is now."""
    found = await store.header(header.app_name, header.id)
    if found is None or found.uid != header.uid:
        raise SessionError(f"Session {header.id!r} was deleted meanwhile.")
    return found


async def wake(store: Store, app_name: str, *session_ids: str) -> None:
    """Have those who are `woken` look now. They look by themselves too, so this may be lost."""
    with suppress(StoreError):
        await asyncio.gather(*[store.announce(app_name, each, WAKE) for each in session_ids])


@asynccontextmanager
async def woken(
    store: Store, app_name: str, session_id: str, event: asyncio.Event
) -> AsyncIterator[None]:
    """Meanwhile, `wake` sets `event`."""
    loop = asyncio.get_running_loop()

    def receive(news: bytes) -> None:
        if news == WAKE:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)

    async with store.listen(app_name, session_id, receive):
        yield
