"""What a message may hold, on every protocol."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retinue.kernel import HIDDEN, Caller, Media
from retinue.server.errors import BadRequest, TooLarge
from retinue.server.users import UserView

MAX_MESSAGE = 4 << 20
MAX_ATTACHMENTS = 100
MAX_CALLER_TOOLS = 128
NO_CALLER = Caller()


def check_input(
    view: UserView,
    message: str,
    keys: Iterable[str] = (),
    media: Sequence[Media] = (),
    caller: Caller = NO_CALLER,
) -> None:
    """`keys` are those of the state that the request writes."""
    if not (message.strip() or media):
        raise BadRequest("The message is empty. Say something, or attach media.")
    if len(message) > MAX_MESSAGE:
        raise TooLarge(f"The message is over {MAX_MESSAGE:,} characters. Send a part of it.")
    if any(len(files) > MAX_ATTACHMENTS for files in (media, *(m.media for m in caller.history))):
        raise BadRequest(f"A message may have {MAX_ATTACHMENTS} attachments. Send fewer at once.")
    # A runner would open a path, and a file with only a name is probably meant as one.
    if not all(isinstance(item, Media) and item.data for item in media):
        raise BadRequest("Media must be sent as content. The server reads no path or URL.")
    for key in (*keys, *caller.cleared):
        if key.startswith(HIDDEN):
            raise BadRequest(f"The state key {key!r:.80} is Retinue's own. Use another.")
        view.check_sets(key)
    if len(caller.tools) > MAX_CALLER_TOOLS:
        raise BadRequest(f"A request may bring {MAX_CALLER_TOOLS} tools. Offer fewer.")
    if not all(tool.name for tool in caller.tools):
        raise BadRequest("A tool in the request has no name. Give each one.")
