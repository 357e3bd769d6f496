"""The transport under every wire protocol: post JSON, read a stream, try again, or explain."""

from __future__ import annotations

import asyncio
import inspect
import io
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult

import msgspec

from retinue._util.backoff import backoff
from retinue._util.checks import check_count, check_seconds
from retinue._util.endpoint import HttpEndpoint, parse_url
from retinue._util.masking import host_of, redact, url_secrets
from retinue.kernel import (
    ContextOverflow,
    ModelError,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    ReplyCutOff,
    UsageError,
    keep_secrets,
)
from retinue.models.connections import shared_batcher, shared_session
from retinue.models.failure import (
    NO_USAGE,
    AttemptFailed,
    add_tokens,
    after_failures,
    cut_off,
    reported,
)
from retinue.models.reader import Emit, StreamReader
from retinue.models.sse import EventParser
from retinue.models.vendors import Access

if TYPE_CHECKING:
    from aiohttp import ClientResponse


MAX_STREAM_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 64 * 2**10
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 16.0
MAX_WAIT = 120.0
RETRIES = 3
RETRIES_WHILE_BUSY = 9  # Their pauses add up to about a minute.
DRAIN_SECONDS = 0.25
STALL_SLACK = 1.002  # A stall's timer is set a little late, so that not every delta must move it.

_HEADERS = {"content-type": "application/json", "user-agent": "retinue"}
_ADVICE = {
    401: "The key is missing, wrong or revoked: check {key}.",
    402: "The account is out of credit: check its billing.",
    403: "The key may not have access to this model: check {key}.",
    404: "Check the model's name and {url}.",
    405: "Check the model's name and {url}.",
    407: "The proxy wants a login: write it as http://user:password@host:port.",
    429: "That is a rate limit: run fewer calls at once, or try again later.",
}

_is_ping = re.compile(rb'{\s*"type":\s*"(ping|keepalive)"').match


@dataclass(kw_only=True, repr=False, eq=False)
class Transport:
    """A URL that streams a model's replies. The values of `headers` are treated as secrets."""

    model: str
    access: Access
    headers: Mapping[str, str]
    proxy: str | bool
    retries: int | None
    timeout: float
    connect_timeout: float
    first_byte_timeout: float
    stall_timeout: float

    def __post_init__(self) -> None:
        check_count("retries", self.retries, least=0, optional=True)
        for name in ("timeout", "connect_timeout", "first_byte_timeout", "stall_timeout"):
            check_seconds(name, getattr(self, name))
        key = self.access.key
        self._url, self._headers, self._secrets = self._endpoint("" if callable(key) else key)
        self._gives_reasons = self.access.at_vendor

    def __str__(self) -> str:
        path = redact(self._url.path, self._secrets)
        return f"{self._url.scheme}://{self._url.netloc}{path}"

    async def post(
        self,
        request: ModelRequest,
        body: Mapping[str, Any],
        new_reader: Callable[[], StreamReader],
        emit: Emit,
        until: float,
    ) -> ModelResponse:
        """Send `request` as `body` until an attempt succeeds, or raise the last `AttemptFailed`.

        Either way, the usage includes what the failed attempts used. `until` is the loop's
        time at which the call must be over.
        """
        data = msgspec.json.encode(body)
        attempts, spent, pauses = 0, NO_USAGE, backoff(FIRST_BACKOFF, MAX_BACKOFF)
        now = asyncio.get_running_loop().time
        while True:
            attempts, reader = attempts + 1, new_reader()
            headers, secrets = self._headers, list[str]()
            try:
                try:
                    async with asyncio.timeout_at(until):
                        if callable(self.access.key):
                            _, headers, secrets = self._endpoint(await _fetch(self.access.key))
                        response = await self._attempt(data, headers, reader)
                except TimeoutError:
                    fix = "If the reply needs that long, raise the model's timeout=."
                    raise AttemptFailed(f"did not finish in {self.timeout:g} s", fix=fix) from None
                if spent is NO_USAGE:
                    return response
                return after_failures(response.replace(usage=reader.charged(request)), spent)
            except AttemptFailed as failure:
                spent = add_tokens(spent, reader.charged(request))
                failure.attempts, failure.usage = attempts, spent
                failure.detail = redact(failure.detail, [*self._secrets, *secrets])
                if failure.malformed:
                    return ModelResponse(failure.detail, usage=spent, finish="malformed")
                delay = next(pauses) if failure.wait is None else failure.wait
                usual = RETRIES_WHILE_BUSY if failure.busy and failure.wait is None else RETRIES
                spent_all = attempts > (usual if self.retries is None else self.retries)
                if not failure.retry or spent_all or delay > min(MAX_WAIT, until - now()):
                    raise
                emit(ModelRetry(f"Model {self.model!r} {failure}", delay))
            await asyncio.sleep(delay)

    def error(self, failure: AttemptFailed) -> ModelError:
        """The error for the user. Raise it outside any `except`: aiohttp's errors hold the key."""
        sentences = [f"Model {self.model!r} at {self} {str(failure).rstrip('.')}."]
        if failure.attempts > 1:
            sentences.append(f"It was tried {failure.attempts} times.")
        if failure.retry and failure.wait and failure.wait > MAX_WAIT:
            sentences.append(f"It asks for a wait of {failure.wait:.0f} s.")
        text = " ".join([*sentences, failure.fix or self._advise(failure)])
        return failure.kind(text, status=failure.status, usage=failure.usage)

    def _endpoint(self, key: str) -> tuple[SplitResult, dict[str, str], list[str]]:
        """The URL, the headers and the secrets of a request that is signed with `key`."""
        if callable(self.access.key):
            keep_secrets(self.access, [("key", key)])
        headers = {**self.access.headers, **self.access.credentials(key), **self.headers}
        endpoint = HttpEndpoint.of(self.access.url, headers, f"model {self.model!r}")
        # A long name of a model, in the path, looks like a token.
        secrets = [secret for secret in endpoint.secrets if secret not in self.model]
        return endpoint.url, _HEADERS | dict(endpoint.headers), secrets

    @cached_property
    def _proxy(self) -> SplitResult | None:
        # aiohttp's own `trust_env` costs two trips to a thread per request, and lets a .netrc
        # entry clash with the key.
        from urllib.request import getproxies, proxy_bypass

        proxy, setting = self.proxy, "proxy="
        if proxy is True and not proxy_bypass(self._url.netloc):
            proxies = getproxies()
            scheme = self._url.scheme if self._url.scheme in proxies else "all"
            proxy, setting = proxies.get(scheme, ""), f"{scheme.upper()}_PROXY"
        if not proxy or proxy is True:
            return None
        url = parse_url(proxy if "://" in proxy else f"http://{proxy}", setting)
        self._secrets += url_secrets(url)
        return url

    async def _request(
        self, method: str, url: SplitResult, headers: dict[str, str], data: bytes = b""
    ) -> AbstractAsyncContextManager[ClientResponse]:
        import aiohttp

        proxy = self._proxy
        return (await shared_session()).request(
            method,
            url.geturl(),
            # aiohttp wants a large body as a file, which it writes in pieces.
            data=(data or None) if len(data) < 2**20 else io.BytesIO(data),
            headers=headers,
            proxy=proxy.geturl() if proxy else None,
            timeout=aiohttp.ClientTimeout(connect=self.connect_timeout),
            # A redirect could take the key, and the conversation, to another host.
            allow_redirects=False,
        )

    async def _attempt(
        self, data: bytes, headers: dict[str, str], reader: StreamReader
    ) -> ModelResponse:
        import aiohttp

        request = await self._request("POST", self._url, headers, data)
        deadline = asyncio.timeout(self.first_byte_timeout)
        first_deadline = deadline.when()
        try:
            async with deadline, request as response:
                if response.status >= 300:
                    raise reported(await short_body(response), response.status, response.headers)
                # In a task of its own, a read does not resume every coroutine of the run.
                await asyncio.create_task(self._read(response, reader, deadline))
                deadline.reschedule(None)
                await _drain(response)
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            if deadline.expired():
                raise self._silence(started=deadline.when() != first_deadline) from None
            raise self._diagnose(error) from None
        return self._whole(reader)

    def _whole(self, reader: StreamReader) -> ModelResponse:
        """The reply, unless it lacks a finish reason from a server that is known to give them.

        A gateway may add the end mark to a stream that broke off. Some servers never give a reason,
        and some give none for calls, whose arguments show that they are whole.
        """
        response = reader.response()
        calls = response.tool_calls
        if reader.reason:
            self._gives_reasons |= response.finish == "stop" and not calls
        elif self._gives_reasons and not (calls and calls[-1].arguments):
            raise cut_off("ended its stream with no finish reason", retry=True)
        return response

    def _parser(self, response: ClientResponse) -> EventParser:
        return EventParser()

    async def _read(
        self, response: ClientResponse, reader: StreamReader, deadline: asyncio.Timeout
    ) -> None:
        parser, batcher = self._parser(response), shared_batcher()
        now = asyncio.get_running_loop().time
        transport = response.connection and response.connection.transport
        sock = transport and transport.get_extra_info("socket")
        size, seen, last_read, stalls_at = 0, -1, 0.0, 0.0
        try:
            while chunk := await response.content.readany():
                size += len(chunk)
                if size > MAX_STREAM_BYTES:
                    fact = f"sent a reply of more than {MAX_STREAM_BYTES // 2**20} MiB"
                    raise AttemptFailed(fact, fix="The model may be looping: set max_tokens=.")
                events = parser.feed(chunk)
                # A keep-alive comment or a ping says nothing of the model, so it is no progress.
                if all(map(_is_ping, events)):
                    continue
                if reader.feed(events):
                    break
                read_before, last_read = last_read, now()
                if reader.progress > seen:  # After the first event, an empty one buys no time.
                    seen = reader.progress
                    if stalls_at < last_read + self.stall_timeout:
                        stalls_at = last_read + self.stall_timeout * STALL_SLACK
                        deadline.reschedule(stalls_at)
                if sock and reader.has_delta:  # The first delta never waits.
                    batcher.note_read(sock, last_read, (last_read - read_before) / len(events))
            else:
                reader.feed(parser.close())
        finally:
            if sock:
                batcher.release(sock)

    def _silence(self, *, started: bool) -> AttemptFailed:
        if started:
            fact, option = f"stalled for {self.stall_timeout:g} s", "stall_timeout="
        else:
            fact, option = f"sent nothing for {self.first_byte_timeout:g} s", "first_byte_timeout="
        fix = f"The server may be overloaded. If it is only slow, raise {option}."
        return AttemptFailed(fact, fix=fix, retry=True)

    def _diagnose(self, error: Exception) -> AttemptFailed:
        import aiohttp

        fact, url_setting = "could not be reached", self.access.url_setting
        fix = f"Check {url_setting}, the network, and that the server is running."
        if self._proxy:
            fact += f" through the proxy {host_of(self._proxy)}"
            fix += " To go around the proxy, list the host in NO_PROXY."
        match error:
            case aiohttp.ClientSSLError():
                fix = (
                    f"If the server speaks plain HTTP, start {url_setting} with http://."
                    " If a private authority signed its certificate, name that in SSL_CERT_FILE."
                )
                return AttemptFailed(fact, str(error), fix)
            case aiohttp.ConnectionTimeoutError():
                detail = f"no connection within connect_timeout={self.connect_timeout:g} s"
                return AttemptFailed(fact, detail, fix, retry=True)
            case aiohttp.ClientConnectorError(os_error=cause):
                refused = isinstance(cause, ConnectionRefusedError)
                detail = "connection refused" if refused else str(cause)
                return AttemptFailed(fact, detail, fix, retry=True)
            case aiohttp.ClientHttpProxyError(status=status):
                return AttemptFailed(fact, f"HTTP {status}", fix, retry=status >= 500)
            case aiohttp.ClientResponseError():
                return AttemptFailed("did not answer in HTTP", error.message, fix)
            case aiohttp.InvalidURL() | UnicodeError():
                return AttemptFailed(fact, "the host's name is not valid", fix)
        return AttemptFailed("broke off the connection", str(error), retry=True)

    def _advise(self, failure: AttemptFailed) -> str:
        url_setting = self.access.url_setting
        if failure.kind is ContextOverflow:
            return "The request does not fit the model's context window."
        if failure.status in _ADVICE:
            return _ADVICE[failure.status].format(key=self.access.key_setting, url=url_setting)
        if failure.kind is ReplyCutOff and not failure.retry:
            return "The reply may be incomplete, so it is not used."
        if failure.busy and failure.status is None:
            return "The provider is busy: run fewer calls at once, or try again later."
        if failure.retry:
            return "The fault is probably the server's or the network's: try again later."
        if failure.status is None:
            return f"Check that {url_setting} points to the provider's API."
        if failure.status < 400:
            return f"Redirects are not followed: put the final URL in {url_setting}."
        return "Check that this model supports the settings and tools that it was given."


async def _fetch(source: Callable[[], object]) -> str:
    """The key that `source` returns. A plain function may block, so it gets a thread."""
    try:
        key = await asyncio.to_thread(source)
        key = await key if inspect.isawaitable(key) else key
    except Exception as error:
        fix = "Check the function given as api_key=."
        raise AttemptFailed("got no key", f"{type(error).__name__}: {error}", fix) from None
    if not (isinstance(key, str) and key.strip()):
        raise UsageError(f"The api_key= function returned no text, but a {type(key).__name__}.")
    return key.strip()


async def short_body(response: ClientResponse) -> bytes:
    """As much of the body as comes: the status is worth reporting even if the rest is lost."""
    import aiohttp

    body = b""
    with suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(5):
            while len(body) < MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                body += chunk
    return body[:MAX_ERROR_BYTES]


async def _drain(response: ClientResponse) -> None:
    """Wait a moment for the end of the body, without which the connection cannot be used again."""
    import aiohttp

    if not response.content.is_eof():
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await response.content.wait_eof()
