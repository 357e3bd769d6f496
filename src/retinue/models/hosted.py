"""What every wire protocol shares: its options, and what to do when a request is refused."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import msgspec

from retinue._util.masking import host_of
from retinue.kernel import (
    InvocationContext,
    Model,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    UsageError,
)
from retinue.models.failure import AttemptFailed
from retinue.models.http import Transport
from retinue.models.ollama import check_read_whole
from retinue.models.reader import Emit, StreamReader
from retinue.models.vendors import VENDORS, Access, find_access

Json = dict[str, Any]

_BAD_REASONING = re.compile(
    r"signature|thinking\W+block|encrypted.content|required ('reasoning'|following) item", re.I
)
_BAD_SCHEMA = re.compile(r"schema|grammar|(output|response|text).(config|format)|json mode", re.I)


class HostedModel(Model):
    """A model behind an HTTP API. A subclass is a protocol: it writes requests and reads replies.

    `ChatCompletionsModel` describes the options. One that the protocol lacks is refused.
    """

    _PROTOCOL: ClassVar[str]
    _VENDOR: ClassVar[str]
    _ROUTE: ClassVar[str]
    _STALL_TIMEOUT: ClassVar[float] = 120.0
    _options: Json

    def __new__(cls, name: str = "", **options: Any) -> Self:
        model = super().__new__(cls)
        model._options = options  # For `with_name`: much is derived from the name.
        return model

    def __init__(
        self,
        name: str,
        *,
        vendor: str | None = None,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        reasoning_effort: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        native_schema: bool | None = None,
        proxy: str | bool = True,
        retries: int = 3,
        connect_timeout: float = 10.0,
        first_byte_timeout: float = 300.0,
        stall_timeout: float | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"A model needs its name, as in {type(self).__name__}('NAME').")
        self.name = name
        self.vendor = vendor or self._VENDOR
        access = find_access(self.vendor, self._ROUTE, name, api_key=api_key, base_url=base_url)
        self._access = access
        self.reports_cost = VENDORS[self.vendor].reports_cost
        self._missing_key = "" if headers else access.missing_key
        self._transport = Transport(
            model=name,
            access=access,
            headers={**self._headers(access), **(headers or {})},
            proxy=proxy,
            retries=retries,
            connect_timeout=connect_timeout,
            first_byte_timeout=first_byte_timeout,
            stall_timeout=self._STALL_TIMEOUT if stall_timeout is None else stall_timeout,
        )
        # A gateway serves many vendors' models, and a signature is good for one of them only.
        self._origin = f"{self._PROTOCOL}:{host_of(access.url)}/{name}"
        self._native_schema = self._takes_schema() if native_schema is None else native_schema
        self._settings = self._on_the_wire(
            extra_body or {},
            temperature=temperature,
            top_p=top_p,
            max_tokens=max_tokens,
            seed=seed,
            stop=[stop] if isinstance(stop, str) else stop,
            reasoning_effort=reasoning_effort,
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} at {self._transport}>"

    def with_name(self, name: str) -> Model:
        return type(self)(name, **self._options)

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        if self._missing_key:
            raise UsageError(f"Model {self.name!r} has no API key. {self._missing_key}")
        if request.output_schema and (request.tools or not self._native_schema):
            # A schema never goes beside tools: some servers refuse the pair, others stop calling.
            request = request.replace(output_schema=None)
        # A reply that has this key in `opaque` was made without the reasoning before it.
        afresh, mark = f"afresh:{self._origin}", dict[str, bool]()
        marks = [at for at, each in enumerate(request.messages) if afresh in (each.opaque or ())]
        if marks:
            request = _without_reasoning(request, before=marks[-1])
        while True:
            try:
                response = await self._ask(request, ctx.emit)
                if self._access.at_ollama:
                    check_read_whole(request, response.usage)
            except AttemptFailed as caught:
                failure = caught
            else:
                return response.replace(opaque={**(response.opaque or {}), **mark} or None)
            reason = failure.detail if failure.refused else ""
            signed = any(self._origin in (each.opaque or ()) for each in request.messages)
            if signed and _BAD_REASONING.search(reason):
                # A signature may be bound to a key, or to an instruction or a history that has
                # since changed. Sending it for ever would end the conversation.
                request = _without_reasoning(request, before=len(request.messages))
                mark, dropped = {afresh: True}, "its earlier reasoning"
            elif request.output_schema and _BAD_SCHEMA.search(reason):
                # The instruction holds the schema too, and the agent validates the reply.
                request, dropped = request.replace(output_schema=None), "the output schema"
            else:
                note = _media_note(request) if failure.refused else ""
                raise self._transport.error(failure, note)
            ctx.emit(ModelRetry(f"Model {self.name!r} refused {dropped}, which is left out"))

    async def _ask(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        return await self._transport.post(self._payload(request), lambda: self._read(emit), emit)

    def _payload(self, request: ModelRequest) -> Json:
        """The body with the settings in it."""
        own = self._body(request)
        body = _overlay(own, self._settings)
        if "tools" in own and self._settings.get("tools"):
            # Tools that the provider runs itself go beside the agent's.
            body["tools"] = [*own["tools"], *self._settings["tools"]]
        if "tools" not in body:
            # One model serves agents with tools and without, and these are refused on their own.
            for key in ("tool_choice", "parallel_tool_calls", "toolConfig"):
                body.pop(key, None)
        return body

    def _on_the_wire(self, extra_body: Mapping[str, Any], **settings: Any) -> Json:
        fields, wire = self._fields(), dict[str, Any]()
        for setting, value in settings.items():
            if value is None:
                continue
            if setting not in fields:
                raise UsageError(
                    f"{type(self).__name__} has no {setting}=, because its protocol has none."
                    " If your server takes one, give it in extra_body=."
                )
            for key in reversed(fields[setting].split(".")):
                value = {key: value}
            wire = _overlay(wire, value)
        try:
            wire, extra = msgspec.to_builtins([wire, {**extra_body}])
        except TypeError as error:
            message = f"The settings of model {self.name!r} must be JSON: {error}."
            raise UsageError(message) from None
        # A None stays, to remove its field from each request.
        return {**extra, **_overlay(wire, extra)}

    def _headers(self, access: Access) -> dict[str, str]:
        if not access.key:
            return {}
        # Azure tells a resource's key from an Entra token, which is a JWT, by the header.
        if access.at_azure and not access.key.startswith("eyJ"):
            return {"api-key": access.key}
        return {"Authorization": f"Bearer {access.key}"}

    def _takes_schema(self) -> bool:
        return True

    @abstractmethod
    def _fields(self) -> dict[str, str]:
        """Where in the body each setting goes, as a dotted path."""

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json:
        """The request on the wire. The same start of a conversation must give the same start."""

    @abstractmethod
    def _read(self, emit: Emit) -> StreamReader:
        """A reader for one attempt."""


def _overlay(under: Json, over: Json) -> Json:
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        if value is None:
            merged.pop(key, None)
        # An object that names its type is whole: fields of another type would spoil it.
        elif isinstance(value, dict) and isinstance(below, dict) and "type" not in value:
            merged[key] = _overlay(below, value)
        else:
            merged[key] = value
    return merged


def _without_reasoning(request: ModelRequest, *, before: int) -> ModelRequest:
    bare = [message.replace(opaque=None) for message in request.messages[:before]]
    return request.replace(messages=[*bare, *request.messages[before:]])


def _media_note(request: ModelRequest) -> str:
    """Servers refuse media in words such as "unknown variant", which point nowhere."""
    kinds = sorted({media.mime_type for message in request.messages for media in message.media})
    return f"The request holds {', '.join(kinds)}, which this model may not take." if kinds else ""
