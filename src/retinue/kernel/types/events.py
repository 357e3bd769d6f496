"""What a run reports as it goes. One stream carries the events of the whole tree."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from msgspec import Struct

from retinue.kernel.types.messages import ToolCall, Usage
from retinue.kernel.types.pending import Pending

# How a run stopped, or "running" if it has not. A reader calls it "crashed" if nobody runs it.
Status = Literal[
    "running", "ok", "paused", "waiting", "failed", "interrupted", "cancelled", "blocked"
]
RunStatus = Literal[Status, "crashed"]
StepStatus = Literal["ok", "failed", "paused", "cancelled"]


class BaseEvent(Struct, kw_only=True, tag_field="kind", gc=False):
    """The fields that every event has.

    `path` holds the agents' names from the root down. `key` is the place in the call tree, such
    as "0.2.1": it tells two activations of one agent apart, and starts with its ancestors' keys.
    `seq` counts the events of one `run`, `resume` or stream from 0.
    """

    kind: ClassVar[str]
    agent: str = ""
    path: tuple[str, ...] = ()
    key: str = ""
    seq: int = 0


class RunStarted(BaseEvent, tag="run_start"):
    """A run began, or was `resumed`. Only those who follow a session get this.

    With a `task_id`, the message is that background task's result.
    """

    kind: ClassVar[Literal["run_start"]] = "run_start"
    run_id: str
    message: str
    resumed: bool = False
    task_id: str = ""


class RunEnded(BaseEvent, tag="run_end"):
    """A run stopped, with the `status` of its result. Only those who follow a session get this."""

    kind: ClassVar[Literal["run_end"]] = "run_end"
    run_id: str
    status: Status
    text: str = ""
    error: str = ""
    error_code: str = ""


class AgentStart(BaseEvent, tag="agent_start"):
    """An agent began. `message` is set for a delegation, and `parallel` for a branch."""

    kind: ClassVar[Literal["agent_start"]] = "agent_start"
    message: str | None = None
    parallel: bool = False


class AgentEnd(BaseEvent, tag="agent_end"):
    """An agent stopped. Its text is `gathered` if it only repeats what its branches said."""

    kind: ClassVar[Literal["agent_end"]] = "agent_end"
    text: str = ""
    status: StepStatus = "ok"
    gathered: bool = False


class ModelStart(BaseEvent, tag="model_start"):
    """A model is asked. A `private` answer, such as a router's, stays out of the conversation."""

    kind: ClassVar[Literal["model_start"]] = "model_start"
    model: str = ""
    private: bool = False


class TextDelta(BaseEvent, tag="text_delta"):
    kind: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str


class ReasoningDelta(BaseEvent, tag="reasoning_delta"):
    kind: ClassVar[Literal["reasoning_delta"]] = "reasoning_delta"
    text: str


class ModelRetry(BaseEvent, tag="model_retry"):
    """The request is sent again after `delay` seconds. Drop the deltas that it gave so far."""

    kind: ClassVar[Literal["model_retry"]] = "model_retry"
    reason: str
    delay: float = 0.0


class ModelEnd(BaseEvent, tag="model_end"):
    kind: ClassVar[Literal["model_end"]] = "model_end"
    text: str
    tool_calls: tuple[ToolCall, ...]
    usage: Usage
    model: str = ""
    private: bool = False


class ToolCalled(BaseEvent, tag="tool_call"):
    kind: ClassVar[Literal["tool_call"]] = "tool_call"
    tool: str
    arguments: dict[str, Any]
    call_id: str


class ToolExecuted(BaseEvent, tag="tool_executed"):
    """A call was answered. `output` is the result's JSON form, and `text` what the model reads."""

    kind: ClassVar[Literal["tool_executed"]] = "tool_executed"
    tool: str
    text: str
    output: Any
    is_error: bool
    call_id: str


class Transfer(BaseEvent, tag="transfer"):
    kind: ClassVar[Literal["transfer"]] = "transfer"
    target: str


class CycleEnd(BaseEvent, tag="cycle_end"):
    """`reason` is "escalated", "until" or "max_iterations"."""

    kind: ClassVar[Literal["cycle_end"]] = "cycle_end"
    reason: str
    iterations: int


class HistoryShortened(BaseEvent, tag="history_shortened"):
    """A request was cut from about `tokens_before` to `tokens_after`. The session stays whole.

    `results` has the call ids of the tool results that were shortened. Of the oldest messages,
    so many were `dropped`, or `summarised`.
    """

    kind: ClassVar[Literal["history_shortened"]] = "history_shortened"
    results: tuple[str, ...]
    dropped: int
    summarised: int
    tokens_before: int
    tokens_after: int


class Waiting(BaseEvent, tag="pending"):
    kind: ClassVar[Literal["pending"]] = "pending"
    pending: Pending


class Progress(BaseEvent, tag="progress"):
    """Slow work, such as a download, has reached `done` of `total` (0 if that is unknown)."""

    kind: ClassVar[Literal["progress"]] = "progress"
    text: str
    done: int = 0
    total: int = 0


class Warned(BaseEvent, tag="warning"):
    """Something is probably a mistake. It is also logged, and listed in the run's `warnings`."""

    kind: ClassVar[Literal["warning"]] = "warning"
    text: str


Event = (
    RunStarted
    | RunEnded
    | AgentStart
    | AgentEnd
    | ModelStart
    | TextDelta
    | ReasoningDelta
    | ModelRetry
    | ModelEnd
    | ToolCalled
    | ToolExecuted
    | Transfer
    | CycleEnd
    | HistoryShortened
    | Waiting
    | Progress
    | Warned
)
