"""What the journal keeps of one message to a remote."""

from __future__ import annotations

from retinue.kernel import Value

TAG = "a2a_outcome"


class Outcome(Value, frozen=True, tag=TAG):
    """The remote's answer in `text`, or else its `question`, or else nothing was `sent`.

    The last three fields are set only beside a question: the `task` that waits, the `artifacts`
    that it has made so far, and the time and message id of the status that `asked`.
    """

    text: str = ""
    context: str = ""
    sent: bool = True
    question: str = ""
    task: str = ""
    artifacts: dict[str, str] = {}
    asked: tuple[str, str] | None = None
