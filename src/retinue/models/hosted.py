"""What every wire protocol shares: its options, and how they reach a request."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self
from urllib.parse import parse_qsl

import msgspec

from retinue._util.masking import host_of
from retinue.kernel import (
    InvocationContext,
    Model,
    ModelRequest,
    ModelResponse,
    UsageError,
    keep_secrets,
)
from retinue.models.adapt import IMAGES_AND_PDF, ask_until_accepted, choice_in_words, fitted
from retinue.models.failure import AttemptFailed
from retinue.models.http import Transport
from retinue.models.ollama import OllamaTransport
from retinue.models.reader import Emit, StreamReader
from retinue.models.schemas import Json
from retinue.models.vendors import Access, ApiKey


class HostedModel(Model):
    """A model behind an HTTP API. A subclass is a protocol: it writes requests and reads replies.

    `ChatCompletionsModel` describes the options. One that the protocol lacks is refused.
    """

    _PROTOCOL: ClassVar[str]
    _VENDOR: ClassVar[str]
    _ROUTE: ClassVar[str]
    _KEY_HEADER: ClassVar[str] = ""
    _HEADERS: ClassVar[Mapping[str, str]] = {}
    # A stream opens at once, and may be silent while the model reasons or writes long arguments.
    _STALL_TIMEOUT: ClassVar[float] = 600.0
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
        api_key: ApiKey | None = None,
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
        cache: bool = True,
        proxy: str | bool = True,
        retries: int | None = None,
        timeout: float = 1800.0,
        connect_timeout: float = 10.0,
        first_byte_timeout: float = 300.0,
        stall_timeout: float | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"A model needs its name, as in {type(self).__name__}('NAME').")
        self.name = name
        self.vendor = vendor or self._VENDOR
        access = Access(self.vendor, self._ROUTE, self._KEY_HEADER, name, api_key, base_url)
        self._access, self._cache = access, cache
        self.reports_cost = self.vendor == "openrouter"
        self._lacks_key = access.at_vendor and not (access.key or headers)
        self._transport = (OllamaTransport if access.at_ollama else Transport)(
            model=name,
            access=access,
            headers={**self._HEADERS, **(headers or {})},
            proxy=proxy,
            retries=retries,
            timeout=timeout,
            connect_timeout=connect_timeout,
            first_byte_timeout=first_byte_timeout,
            stall_timeout=self._STALL_TIMEOUT if stall_timeout is None else stall_timeout,
        )
        key = access.key if isinstance(access.key, str) else ""
        named = [("key", key), *(headers or {}).items(), *parse_qsl(access.url.query)]
        keep_secrets(self._transport, named)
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

    def describe(self) -> dict[str, Any]:
        """The server and the sampling settings, under OpenTelemetry's names."""
        url, stop = self._access.url, self._options.get("stop")
        sampling = ("temperature", "top_p", "max_tokens", "seed")
        return {
            "server.address": url.hostname,
            "server.port": url.port or (443 if url.scheme == "https" else 80),
            "gen_ai.request.stop_sequences": [stop] if isinstance(stop, str) else stop,
            **{f"gen_ai.request.{name}": self._options.get(name) for name in sampling},
        }

    def with_name(self, name: str) -> Model:
        return type(self)(name, **self._options)

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        if self._lacks_key:
            raise UsageError(
                f"Model {self.name!r} has no API key. Set {self._access.key_setting}, or point"
                f" {self._access.url_setting} to a server of your own."
                " The model 'local' needs no key."
            )
        if request.output_schema and (request.tools or not self._native_schema):
            # A schema never goes beside tools: some servers refuse the pair, others stop calling.
            request = request.replace(output_schema=None)
        until = asyncio.get_running_loop().time() + self._transport.timeout
        ask = partial(self._ask, emit=ctx.emit, until=until)
        request = fitted(request, self._media_types())
        if request.tool_choice and not self._keeps_to(request.tool_choice):
            request = choice_in_words(request)
        try:
            return await ask_until_accepted(
                ask, request, name=self.name, origin=self._origin, emit=ctx.emit
            )
        except AttemptFailed as caught:
            failure = caught
        raise self._transport.error(failure)

    async def _ask(self, request: ModelRequest, emit: Emit, until: float) -> ModelResponse:
        body = self._payload(request)
        return await self._transport.post(request, body, lambda: self._read(emit), emit, until)

    def _payload(self, request: ModelRequest) -> Json:
        """The body with the settings in it."""
        own = self._body(request)
        body = _overlay(own, self._settings)
        if "tools" in own and self._settings.get("tools"):
            # Tools that the provider runs itself go beside the agent's.
            body["tools"] = [*own["tools"], *self._settings["tools"]]
        if request.tool_choice:
            body |= self._choice(request.tool_choice)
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

    def _media_types(self) -> str:
        """A pattern for the types of media that can be sent as they are."""
        return IMAGES_AND_PDF

    def _keeps_to(self, choice: str) -> bool:
        """False where the server is known to refuse this `tool_choice`, or to ignore it."""
        return not self._access.at_ollama

    def _takes_schema(self) -> bool:
        return True

    @abstractmethod
    def _fields(self) -> dict[str, str]:
        """Where in the body each setting goes, as a dotted path."""

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json:
        """The request on the wire. The same start of a conversation must give the same start."""

    @abstractmethod
    def _choice(self, choice: str) -> Json:
        """The field of the body that holds a request's `tool_choice`."""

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
