"""The values that pass between agents and models, in a form that belongs to no provider."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal

from msgspec import Struct

from retinue.kernel.types.jsonable import digest
from retinue.kernel.types.media import Media
from retinue.kernel.types.value import Output, Value


class ToolCall(Value, frozen=True, gc=False):
    """A model's request to run a tool.

    The kernel sets `id`: nine letters and digits, which every provider accepts. If the model's
    arguments were not a JSON object, `raw` holds them as they came, and the call is never run.
    Nor is one that is `withheld`: a filter had taken its tool out of the request.
    """

    name: str
    arguments: dict[str, Any] = {}
    id: str = ""
    raw: str | None = None
    withheld: bool = False


class Message(Value, frozen=True, gc=False):
    """One turn of a conversation.

    `agent` names the author of an assistant or tool message, or the only reader of a user message.
    A tool message answers the call `call_id`; if it is `quiet`, other agents see neither.
    An assistant message that `is_error` stands in for a branch that failed, and gives the reason.
    `transfer` names the agent to whom the conversation passed. `opaque` maps a provider to data,
    such as signed reasoning, that may be sent back to that provider alone. Any message may carry
    `media`. A user message that `steers` came while a run was under way. One with a `task_id` is
    the result of that background task, and no person's.
    """

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    agent: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    is_error: bool = False
    quiet: bool = False
    transfer: str | None = None
    opaque: dict[str, Any] | None = None
    media: tuple[Media, ...] = ()
    steers: bool = False
    task_id: str = ""


class ToolSpec(Value, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema for an object."""

    name: str
    description: str
    parameters: dict[str, Any]


def identifier(name: str) -> str:
    """`name` if every provider takes it as a tool's name, else a stable one derived from it."""
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        return name
    words = "_".join(re.findall(r"[A-Za-z0-9_-]+", name))
    if len(words) == len(name) <= 64 and words[:1].isalpha():
        return words
    return f"{words if words[:1].isalpha() else 'tool_' + words}"[:55] + "_" + digest(name, 4)


class Caller(Value, frozen=True, kw_only=True):
    """What a front end sent with a message. All of it has the user's authority, and no more.

    An `LlmAgent` in the conversation reads `context` and is offered `tools`, a call of which pauses
    the run with a question. Before the message, the conversation is cut to its first `keep`
    messages and gains `history`, and the state loses the keys in `cleared`. `shown` is a digest of
    the earlier messages, from a client that sends them with each new one.
    """

    message_id: str = ""
    metadata: dict[str, Any] = {}
    context: str = ""
    tools: tuple[ToolSpec, ...] = ()
    keep: int | None = None
    history: tuple[Message, ...] = ()
    cleared: tuple[str, ...] = ()
    shown: str = ""


class Usage(Value, frozen=True, gc=False):
    """What model calls used. Cached tokens are part of the input, reasoning of the output.

    `cost` is in US dollars. It is None if the price of any of the calls is unknown. The tokens
    are `estimated`, at four bytes each, if any provider reported none.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    cache_write_tokens: int = 0
    estimated: bool = False

    def __add__(self, other: Usage) -> Usage:
        costs = [usage.cost for usage in (self, other) if usage.requests or usage.cost]
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            cost=None if None in costs else sum(filter(None, costs), 0.0),
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            estimated=self.estimated or other.estimated,
        )


UNUSED = Usage()


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, UNUSED)


class ModelRequest(Value, frozen=True, kw_only=True):
    """What a model is asked.

    `messages` start with the user, alternate, hold each call's result right after the call, and
    end on user or tool content. `output_schema` is the JSON Schema that a text reply must fit.
    The instruction says so too, so a model that cannot enforce it may ignore it.
    `tool_choice` is "required", "none" or the name of the tool to call. None leaves it open.
    """

    instruction: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None
    tool_choice: str | None = None


class ModelResponse(Value, frozen=True):
    """What a model answered.

    `finish` is "length" if the reply was cut short, "refusal" if the provider withheld it, and
    "malformed" if the provider could not parse its own model's tool call. The kernel fills in
    `model`, the name of the model that answered. `details` holds what else the provider said of
    the call, such as its id and its tier, for prices and traces. They are not stored.
    """

    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    usage: Usage = UNUSED
    finish: Literal["stop", "length", "refusal", "malformed"] = "stop"
    opaque: dict[str, Any] | None = None
    model: str = ""
    details: dict[str, Any] = {}


class Reply(Value, Generic[Output], frozen=True):
    """What an agent returns.

    `output` is the parsed value, else the text. `transfer` names the agent that goes on.
    `error` is set on the stand-in for a branch that failed under `on_error="continue"`.
    `said` marks a text that only gathers what is in the conversation, so it is not added again.
    `media` has the files that a delegation made, or those that an agent hands over.
    """

    text: str = ""
    output: Output = None  # type: ignore[assignment]
    agent: str = ""
    escalated: bool = False
    transfer: str | None = None
    error: str | None = None
    said: bool = False
    media: tuple[Media, ...] = ()

    def __str__(self) -> str:
        return self.text


class Actions(Struct, omit_defaults=True):
    """What a tool or step asks of its agent.

    `escalate` ends the agent and the nearest cycle. `transfer_to_agent` passes the conversation
    on. `skip_summarization` makes the tool's result the agent's reply.
    """

    escalate: bool = False
    transfer_to_agent: str | None = None
    skip_summarization: bool = False


class ToolResult(Value, frozen=True, gc=False):
    """How a tool call ended. `text` is what the model reads, and `output` the whole result.

    A `malformed` call was not run. `actions` is what the tool asked of its agent, and `details`
    are those of the error that it raised, or the `task_id` of the task that it started.
    """

    text: str = ""
    output: Any = None
    is_error: bool = False
    malformed: bool = False
    actions: Actions | None = None
    details: dict[str, Any] = {}
