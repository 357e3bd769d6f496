"""A caller's arguments, checked and in the form in which they are stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import ValidationError, convert

from retinue.kernel import (
    Caller,
    Limits,
    StateError,
    UsageError,
    as_media,
    choices,
    fix_surrogates,
    freeze,
    to_jsonable,
)
from retinue.sessions.items import MessageItem, SignalItem
from retinue.sessions.names import check_name, new_id
from retinue.sessions.service import state_writes


def message_item(agent: str, message: str, options: Mapping[str, Any]) -> tuple[MessageItem, str]:
    """The arguments of `enqueue` as they are stored, and the id of their run."""
    steer, run_id = options.get("steer", False), options.get("run_id")
    if not isinstance(steer, bool):
        raise UsageError(f"steer is {steer!r:.80}. Give True or False.")
    state = {write.key: write.value for write in state_writes(options.get("state"))}
    content = MessageItem(
        agent, as_message(message), state, as_media(options.get("media", ())), steer
    )
    if (caller := options.get("caller")) is not None:
        content = content.replace(caller=as_caller(caller))
    return content, new_id() if run_id is None else check_name("run_id", run_id)


def signal_item(name: str, payload: Any, id: str | None) -> tuple[SignalItem, str]:
    try:
        content = SignalItem(check_name("signal's name", name), freeze(payload))
    except StateError as error:
        raise StateError(f"The payload of {name!r} cannot be stored: {error}.") from None
    return content, new_id() if id is None else check_name("signal's id", id)


def as_caller(given: object) -> Caller:
    """A copy that a journal can store."""
    if not isinstance(given, Caller):
        raise UsageError(f"caller is {given!r:.80}. Give a Caller, such as Caller(metadata=...).")
    try:
        return convert(to_jsonable(given), Caller)
    except (ValidationError, StateError) as error:
        raise UsageError(f"What came with the message cannot be stored: {error}.") from None


def refuse_options(given: Mapping[str, Any], options: type) -> None:
    for name in sorted(given.keys() - options.__annotations__.keys()):
        raise UsageError(
            f"There is no option {name!r} here. {choices(name, options.__annotations__)}"
        )


def as_limits(limits: object) -> Limits | None:
    if not isinstance(limits, Limits | None):
        raise UsageError(f"limits is {limits!r}. Give it as Limits(model_calls=50).")
    return limits


def as_message(message: object) -> str:
    if not isinstance(message, str):
        raise UsageError(f"A message is text, not {type(message).__name__}. Pass data as state.")
    return fix_surrogates(message)
