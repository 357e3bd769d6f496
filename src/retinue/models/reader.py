"""What reading a stream takes in every protocol: its deltas, and the verdict on how it ended."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, cast

import msgspec

from retinue.kernel import (
    Event,
    ModelRequest,
    ModelResponse,
    ReasoningDelta,
    TextDelta,
    Usage,
    estimate_usage,
)
from retinue.models.failure import AttemptFailed, cut_off
from retinue.models.turns import Finish

Emit = Callable[[Event], object]
# Beside the finishes: "calls" is a normal end that promises calls, and "transient" an abort that
# is worth another attempt.
Ending = Finish | Literal["calls", "transient"]


def endings(**reasons: str) -> dict[str, Ending]:
    """A table of finish reasons, from the reasons that mean each `Ending`, apart by spaces."""
    return {word: cast(Ending, ending) for ending in reasons for word in reasons[ending].split()}


class StreamReader(ABC):
    """Builds the response of one attempt, and emits its text as it comes.

    `ENDINGS` lists the protocol's finish reasons. Any other reason fails the reply. `progress`
    counts the pieces of the reply, so an event that leaves it unchanged was empty. `has_delta` is
    set by the first piece of text, of reasoning or of a call's arguments.
    """

    ENDINGS: ClassVar[Mapping[str, Ending]]

    def __init__(self, origin: str, emit: Emit) -> None:
        self.origin = origin
        self.emit = emit
        self.text: list[str] = []
        self.reason = ""
        self.details: dict[str, Any] = {}
        self.progress = 0
        self.has_delta = False
        self.began = False
        self.ended = False
        self._last = b""

    @abstractmethod
    def take(self, payload: bytes) -> bool | None:
        """Read the data of one event. True means that no more can follow."""

    @abstractmethod
    def build(self) -> ModelResponse:
        """The reply of a stream that has `ended`."""

    @abstractmethod
    def usage(self) -> Usage:
        """The tokens reported so far, or zeros."""

    def done(self) -> None:  # noqa: B027
        """Take "[DONE]", which gateways add to every protocol."""

    def feed(self, events: list[bytes]) -> bool:
        """Read `events`, and return whether the stream is over."""
        for payload in events:
            if payload == b"[DONE]":
                self.done()
                return True
            self._last = payload
            try:
                if self.take(payload):
                    return True
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                text = payload.decode(errors="replace")
                if text.startswith("{") and not isinstance(error, msgspec.ValidationError):
                    raise AttemptFailed("sent a broken event", text, retry=True) from None
                raise AttemptFailed("sent something other than a reply", text) from None
        return False

    def response(self) -> ModelResponse:
        if self.ended:
            return self.build().replace(details=self.details)
        if self.began:
            raise cut_off("ended its stream in the middle of the reply", retry=True)
        raise AttemptFailed("sent no reply", self._last.decode(errors="replace"), retry=True)

    def charged(self, request: ModelRequest) -> Usage:
        """The tokens reported, or else an estimate, if the model had begun to answer."""
        usage = self.usage()
        if usage.input_tokens or usage.output_tokens or not self.began:
            return usage
        usage = estimate_usage(request, ModelResponse("".join(self.text), usage=usage))
        # Reasoning and arguments are not in the text, and each of their pieces is a token or more.
        return usage.replace(output_tokens=max(usage.output_tokens, self.progress))

    def note(self, **details: object) -> None:
        """Keep those of `details` that the provider gave. `prices` names the ones that cost."""
        for key, value in details.items():
            if value:
                self.details[key] = value

    def say(self, text: str | None) -> None:
        if text:
            self.progress += 1
            self.has_delta = True
            self.text.append(text)
            self.emit(TextDelta(text))

    def think(self, text: str | None) -> None:
        if text:
            self.progress += 1
            self.has_delta = True
            self.emit(ReasoningDelta(text))

    def stop(self, reason: str) -> None:
        """Note a finish reason. A plain stop, which a gateway may append, replaces no other."""
        before = self.ENDINGS.get(self.reason)
        if not self.reason or (before in ("stop", "calls") and self.ENDINGS.get(reason) != "stop"):
            self.reason = reason

    def finish(self, *, has_calls: bool = False) -> Finish:
        """What the reason means. The transport judges a reply that has none."""
        ending = self.ENDINGS.get(self.reason) if self.reason else "stop"
        if ending is None:
            raise cut_off("stopped for an unknown reason", self.reason, retry=False)
        if ending == "transient":
            raise cut_off("gave up in the middle of the reply", self.reason, retry=True)
        if ending == "calls":
            return "stop" if has_calls else "malformed"
        return ending
