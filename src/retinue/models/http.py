"""The transport under every wire protocol: post JSON, read a stream, try again, or explain."""

from __future__ import annotations

import asyncio
import io
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import SplitResult

import msgspec

from retinue._util.backoff import backoff
from retinue._util.checks import check_count, check_seconds
from retinue._util.endpoint import HttpEndpoint, parse_url
from retinue._util.masking import host_of, redact, url_secrets
from retinue.kernel import ContextOverflow, ModelError, ModelResponse, ModelRetry, Usage
from retinue.models.connections import shared_session
from retinue.models.failure import Failure, reported
from retinue.models.sse import EventParser

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from retinue.kernel import InvocationContext

MAX_STREAM_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 64 * 2**10
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 8.0
MAX_WAIT = 60.0
DRAIN_SECONDS = 0.25

_is_ping = re.compile(rb'{\s*"type":\s*"(ping|keepalive)"').match


class Reader(Protocol):
    """A protocol's reading of one stream. Either method may raise `Failure`."""

    def feed(self, payload: bytes) -> bool:
        """Take the data of one event, and return whether it was the end mark."""

    def response(self) -> ModelResponse:
        """Return the reply, once the end mark has come or the stream has ended without it."""


class Transport:
    """A URL that streams a model's replies.

    `key_setting` and `url_setting` name what the user should change if the key or the URL turns
    out wrong. Every value in `headers` is treated as a secret, but for an API's version.
    """

    def __init__(
        self,
        url: SplitResult,
        *,
        model: str,
        headers: Mapping[str, str],
        key_setting: str,
        url_setting: str,
        proxy: str | bool,
        retries: int,
        connect_timeout: float,
        first_byte_timeout: float,
        stall_timeout: float,
    ) -> None:
        check_count("retries", retries, least=0)
        check_seconds("connect_timeout", connect_timeout)
        check_seconds("first_byte_timeout", first_byte_timeout)
        check_seconds("stall_timeout", stall_timeout)
        self._model = model
        self._key_setting = key_setting
        self._url_setting = url_setting
        self._proxy_option = proxy
        self._retries = retries
        self._connect_timeout = connect_timeout
        self._first_byte_timeout = first_byte_timeout
        self._stall_timeout = stall_timeout
        endpoint = HttpEndpoint.of(url, headers, f"model {model!r}")
        self._url = endpoint.url
        self._headers = {"content-type": "application/json", "user-agent": "retinue"}
        self._headers.update(endpoint.headers)
        # A long name of a model, in the path, looks like a token.
        self._secrets = [secret for secret in endpoint.secrets if secret not in model]

    def __str__(self) -> str:
        path = redact(self._url.path, self._secrets)
        return f"{self._url.scheme}://{self._url.netloc}{path}"

    async def post(
        self, body: Mapping[str, Any], new_reader: Callable[[], Reader], ctx: InvocationContext
    ) -> ModelResponse:
        """Send `body` until an attempt succeeds. Each attempt gets a reader of its own."""
        data = msgspec.json.encode(body)
        attempts, pauses = 0, backoff(FIRST_BACKOFF, MAX_BACKOFF)
        while True:
            attempts += 1
            try:
                return await self._attempt(data, new_reader())
            except Failure as caught:
                # What follows stays outside this block, so that no error is chained to one of
                # aiohttp's: those carry the request's headers.
                failure = caught
            detail = redact(failure.detail, self._secrets)
            if failure.malformed:
                return ModelResponse(detail, usage=Usage(requests=1), finish="malformed")
            reason = f"{failure.fact}: {detail}" if detail else failure.fact
            delay = next(pauses) if failure.wait is None else failure.wait
            if not failure.retry or attempts > self._retries or delay > MAX_WAIT:
                kind = ContextOverflow if failure.overflow else ModelError
                raise kind(self._explain(failure, reason, attempts), status=failure.status)
            ctx.emit(ModelRetry(f"Model {self._model!r} {reason}", delay))
            await asyncio.sleep(delay)

    @cached_property
    def _proxy(self) -> SplitResult | None:
        # aiohttp's own `trust_env` costs two trips to a thread per request, and lets a .netrc
        # entry clash with the key.
        from urllib.request import getproxies, proxy_bypass

        proxy, setting = self._proxy_option, "proxy="
        if proxy is True and not proxy_bypass(self._url.netloc):
            proxies = getproxies()
            scheme = self._url.scheme if self._url.scheme in proxies else "all"
            proxy, setting = proxies.get(scheme, ""), f"{scheme.upper()}_PROXY"
        if not proxy or proxy is True:
            return None
        url = parse_url(proxy if "://" in proxy else f"http://{proxy}", setting)
        self._secrets += url_secrets(url)
        return url

    async def _attempt(self, data: bytes, reader: Reader) -> ModelResponse:
        import aiohttp

        proxy = self._proxy
        session = await shared_session()
        deadline = asyncio.timeout(self._first_byte_timeout)
        first_deadline = deadline.when()
        request = session.post(
            self._url.geturl(),
            # aiohttp wants a large body as a file, which it writes in pieces.
            data=data if len(data) < 2**20 else io.BytesIO(data),
            headers=self._headers,
            proxy=proxy.geturl() if proxy else None,
            timeout=aiohttp.ClientTimeout(connect=self._connect_timeout),
            # A redirect could take the key, and the conversation, to another host.
            allow_redirects=False,
        )
        try:
            async with deadline, request as response:
                if response.status >= 300:
                    raise reported(await _error_body(response), response.status, response.headers)
                await self._read(response, reader, deadline)
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            if deadline.expired():
                raise self._silence(started=deadline.when() != first_deadline) from None
            raise self._diagnose(error) from None
        return reader.response()

    async def _read(
        self, response: ClientResponse, reader: Reader, deadline: asyncio.Timeout
    ) -> None:
        parser = EventParser()
        now = asyncio.get_running_loop().time
        size = 0
        while chunk := await response.content.readany():
            size += len(chunk)
            if size > MAX_STREAM_BYTES:
                fact = f"sent a reply of more than {MAX_STREAM_BYTES // 2**20} MiB"
                raise Failure(fact, fix="It may be looping: set max_tokens=.")
            # A keep-alive comment or a ping says nothing of the model, so it is no progress.
            if not all(map(_is_ping, events := parser.feed(chunk))):
                if self._deliver(events, reader):
                    deadline.reschedule(None)
                    return await _drain(response)
                deadline.reschedule(now() + self._stall_timeout)
        self._deliver(parser.close(), reader)

    def _deliver(self, events: list[bytes], reader: Reader) -> bool:
        for payload in events:
            try:
                if reader.feed(payload):
                    return True
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                text = payload.decode(errors="replace")
                if text.startswith("{") and not isinstance(error, msgspec.ValidationError):
                    raise Failure("sent a broken event", text, retry=True) from None
                fix = f"Check that {self._url_setting} points to the provider's API."
                raise Failure("sent something other than a reply", text, fix=fix) from None
        return False

    def _silence(self, *, started: bool) -> Failure:
        if started:
            fact, option = f"stalled for {self._stall_timeout:g} s", "stall_timeout="
        else:
            fact, option = f"sent nothing for {self._first_byte_timeout:g} s", "first_byte_timeout="
        fix = f"The server may be overloaded. If it is only slow, raise {option}."
        return Failure(fact, fix=fix, retry=True)

    def _diagnose(self, error: Exception) -> Failure:
        import aiohttp

        fact = "could not be reached"
        fix = f"Check {self._url_setting}, the network, and that the server is running."
        if self._proxy:
            fact += f" through the proxy {host_of(self._proxy)}"
            fix += " To go around the proxy, list the host in NO_PROXY."
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            fix = "If a private authority signed its certificate, name that one in SSL_CERT_FILE."
            return Failure(fact, str(error.certificate_error), fix=fix)
        if isinstance(error, aiohttp.ClientSSLError):
            fix = f"If the server speaks plain HTTP, start {self._url_setting} with http://."
            return Failure(fact, str(error.os_error), fix=fix)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return Failure(fact, f"HTTP {error.status}", fix=fix, retry=error.status >= 500)
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            detail = f"no connection within connect_timeout={self._connect_timeout:g} s"
            return Failure(fact, detail, fix=fix, retry=True)
        if isinstance(error, aiohttp.ClientConnectorError):
            refused = isinstance(error.os_error, ConnectionRefusedError)
            detail = "connection refused" if refused else str(error.os_error)
            return Failure(fact, detail, fix=fix, retry=True)
        if isinstance(error, aiohttp.InvalidURL | UnicodeError):
            return Failure(fact, "the host's name is not valid", fix=fix)
        if isinstance(error, aiohttp.ClientResponseError):
            return Failure("did not answer in HTTP", error.message, fix=fix)
        return Failure("broke off the connection", str(error), retry=True)

    def _explain(self, failure: Failure, reason: str, attempts: int) -> str:
        sentences = [f"Model {self._model!r} at {self} {reason.rstrip('.')}."]
        if attempts > 1:
            sentences.append(f"It was tried {attempts} times.")
        if failure.retry and failure.wait and failure.wait > MAX_WAIT:
            sentences.append(f"It asks for a wait of {failure.wait:.0f} s.")
        return " ".join([*sentences, failure.fix or self._advise(failure)])

    def _advise(self, failure: Failure) -> str:
        if failure.overflow:
            return "The request does not fit the model's context window."
        # Gemini answers a wrong key with a 400.
        match 401 if "API key not valid" in failure.detail else failure.status:
            case 401:
                return f"The key is missing, wrong or revoked: check {self._key_setting}."
            case 402:
                return "The account is out of credit: check its billing."
            case 403:
                return f"The key may not have access to this model: check {self._key_setting}."
            case 404 | 405:
                return f"Check the model's name and {self._url_setting}."
            case 407:
                return "The proxy wants a login: write it as http://user:password@host:port."
            case 429:
                return "That is a rate limit: run fewer calls at once, or try again later."
            case int(status) if status < 400:
                return f"Redirects are not followed: put the final URL in {self._url_setting}."
            case int() if not failure.retry:
                return "Check that this model supports the settings and tools that it was given."
        return "The fault is probably the server's or the network's: try again later."


async def _error_body(response: ClientResponse) -> bytes:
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
