"""Asking about what is pending, and reading the answer, for clients that have only text."""

from __future__ import annotations

import re

from retinue.kernel import Allow, Answer, Decision, Deny, Pending, Retry, as_text

HOW = {
    "approval": 'Answer "allow" or "deny".',
    "in_doubt": 'Answer "retry" to run it again, or "deny" to go on without it.',
}
# Only the whole answer counts, so "yes, but only half" is no yes. A step in doubt asks whether it
# took effect, so neither "yes" nor "no" may decide it.
GO: dict[str, tuple[str, Decision]] = {
    "approval": ("allow|approve|yes", Allow()),
    "in_doubt": ("retry", Retry()),
}
STOP = {"approval": "deny|reject|no", "in_doubt": "deny"}


def question(item: Pending, *, decides: bool) -> str:
    """The text that asks about `item`. It says how to answer only to one who `decides` it."""
    if item.kind == "question":
        return item.prompt
    arguments = [f"Arguments: {as_text(item.arguments)}"] if item.arguments else []
    return "\n".join([item.prompt, *arguments, *([HOW[item.kind]] if decides else [])])


def decision_in(text: str, item: Pending) -> Decision | None:
    """What `text` decides about `item`, if that is plain."""
    if item.kind == "question":
        return Answer(text)
    words, go = GO[item.kind]
    if re.fullmatch(rf"({words})[.!]?", text.strip().lower()):
        return go
    if no := re.fullmatch(rf"(?is)(?:{STOP[item.kind]})(?:[.,:;!](.*))?", text.strip()):
        return Deny((no[1] or "").strip())
    return None
