"""The ids that Retinue makes, and the names that it accepts."""

from __future__ import annotations

import os
import time

from retinue.kernel import (
    UsageError,
    clock,
)
from retinue.sessions import tasks
from retinue.sessions.store import (
    Header,
)

MAX_ID = 256


def new_id() -> str:
    """An id that cannot be guessed, and sorts by age."""
    return ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(8)).hex()[1:]


def new_header(
    app_name: str, user_id: str, session_id: str | None, *, may_be_task: bool = False
) -> Header:
    uid = new_id()
    check_name("app_name", app_name)
    check_name("user_id", user_id)
    session_id = uid if session_id is None else check_name("session_id", session_id)
    if tasks.parent_of(session_id) and not may_be_task:  # It would get its parent's files and deps.
        raise UsageError(
            f"{session_id!r} has the form of a background task's id, so no session was made. "
            f"Use an id without {tasks.MARK!r}."
        )
    return Header(
        app_name=app_name, user_id=user_id, id=session_id, uid=uid, last_update_time=clock.time()
    )


def check_names(app_name: str, user_id: str, session_id: str) -> None:
    check_name("app_name", app_name)
    check_name("user_id", user_id)
    check_name("session_id", session_id)


def check_name(kind: str, name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_ID and name.isprintable()):
        unseen = [f"U+{ord(c):04X}" for c in str(name)[:MAX_ID] if not c.isprintable()]
        fix = f"Give a line of 1 to {MAX_ID} characters."
        if unseen:
            fix = f"It holds {unseen[0]}, which does not print. Remove that, or encode the id."
        raise UsageError(f"{name!r:.80} cannot be a {kind}. {fix}")
    return name
