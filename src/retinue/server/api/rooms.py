"""The JSON API of a pool's rooms. A user has the rooms that were made for their id."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from retinue.agents.mentions import fold
from retinue.pool.serving import ServedRoom
from retinue.server.api import types
from retinue.server.api.openapi import ApiCall, ApiRoute
from retinue.server.errors import Forbidden, Json
from retinue.server.guard import path_param
from retinue.server.inputs import check_input
from retinue.server.sse import EventStream, frame
from retinue.sessions.names import new_id

ROOM = "/api/rooms/{room_id}"
MAX_RELAY = 1000


class RoomMember(Struct):
    name: str
    agent_id: str


class RoomLine(Struct, tag_field="kind", tag="line"):
    """`to` is empty for a reply that was not passed on."""

    sender: str
    text: str
    to: tuple[str, ...]


class RoomInfo(Struct):
    id: str
    members: list[RoomMember]
    lines: int
    last_update_time: float


class Rooms(Struct):
    """It pages as the list of sessions does."""

    rooms: list[RoomInfo]
    next: str | None


class RoomDetail(Struct):
    """A room is `busy` while a member is answering, or is about to."""

    id: str
    members: list[RoomMember]
    transcript: list[RoomLine]
    busy: bool


class SayRequest(types.Body, kw_only=True):
    """As `Room.say`. `sender` is by default the user's id, and only who inspects may change it."""

    text: str
    sender: str | None = None
    to: Annotated[list[types.Id], Meta(max_length=1000)] | None = None
    relay: Annotated[int, Meta(ge=0, le=MAX_RELAY)] = 0
    wait: Annotated[bool, Meta(description="With false, answer 202 once it is stored.")] = True


class RoomReplies(Struct):
    """Each recipient's latest result, by name, and the mentions that matched nobody."""

    replies: dict[str, types.Result]
    unknown: list[str]


async def list_rooms(call: ApiCall, query: types.Page) -> Rooms:
    """List your rooms, by id."""
    pool = call.service.roots.pool
    found = await pool.rooms(call.view.id, query.after, query.limit + 1) if pool else []
    rows = [RoomInfo(room.id, _members(room), len(room.transcript), time) for room, time in found]
    return Rooms(*types.paged(rows, query))


async def get_room(call: ApiCall) -> RoomDetail:
    """Read a room: its members, and all that was said."""
    room = await _room(call)
    is_busy = await room.is_busy()
    return RoomDetail(
        room.id, _members(room), [RoomLine(*line) for line in room.transcript], is_busy
    )


async def follow_room(call: ApiCall, query: types.Cursor) -> Response:
    """Replay a room's lines, then follow it for as long as it is busy. Ids count the lines."""
    seen, room = call.last_event_id(), await _room(call)

    async def frames() -> AsyncGenerator[bytes]:
        yield b""
        async for number, line in room.lines(query.after if seen is None else seen):
            yield frame(RoomLine(*line), event="line", id=number)

    return EventStream(frames())


async def say_in_room(call: ApiCall, body: SayRequest) -> Response:
    """Speak in a room. The members answer even if the client goes away."""
    view, room, id = call.view, await _room(call), new_id()
    sender = view.id if body.sender is None else body.sender
    is_member = any(fold(sender) == fold(member.name) for member in room.get_members())
    if not view.inspects and (sender != view.id or is_member):
        raise Forbidden("Only a user who inspects may speak in another's name, or in a member's.")
    check_input(view, body.text)
    call.service.jobs.check_capacity()
    unknown = await room.post(id, sender, body.text, body.to, body.relay)
    if not body.wait:
        return Json(RoomReplies({}, unknown), 202)
    replies = {}
    for name, result in (await call.service.jobs.wait(room.replies(id))).items():
        agent = room.pool.get(result.session_id)
        replies[name] = types.as_result(view.in_room(result, agent.user_id if agent else ""))
    return Json(RoomReplies(replies, unknown))


async def _room(call: ApiCall) -> ServedRoom:
    return await call.service.roots.room(call.view, path_param(call.request, "room_id"))


def _members(room: ServedRoom) -> list[RoomMember]:
    return [RoomMember(*member) for member in room.get_members()]


ROOM_ROUTES = [
    ApiRoute("GET", "/api/rooms", list_rooms, {200: Rooms}, None, ()),
    ApiRoute("GET", ROOM, get_room, {200: RoomDetail}, None, ()),
    ApiRoute("GET", f"{ROOM}/events", follow_room, {200: None}, RoomLine, ["Last-Event-ID"]),
    ApiRoute(
        "POST", f"{ROOM}/messages", say_in_room, {200: RoomReplies, 202: RoomReplies}, None, ()
    ),
]
