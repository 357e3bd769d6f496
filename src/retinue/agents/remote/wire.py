"""The HTTP client under the SDK, which keeps to one origin and limits what it reads."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator
from functools import cache

import httpx

from retinue.agents.remote.address import RemoteAddress

MAX_RESPONSE_BYTES = 64 * 2**20
TURNED_AWAY = (401, 403, 404, 405, 413, 429)


class UnreadableResponse(Exception):
    """A response that is refused here, and would be again."""


class ForeignRedirect(Exception):
    """A redirect that is not followed."""


@cache
def certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def new_client(address: RemoteAddress, connect_timeout: float) -> httpx.AsyncClient:
    """A client for one exchange. None is kept, so none is tied to a loop or left to close."""

    async def stay(request: httpx.Request) -> None:
        if origin(request.url) != origin(address.url):
            raise ForeignRedirect(f"it redirects to {origin(request.url)}, which is another origin")

    return httpx.AsyncClient(
        # The size of a compressed response would say nothing about the memory that it takes.
        headers={"user-agent": "retinue", **address.headers, "accept-encoding": "identity"},
        timeout=httpx.Timeout(None, connect=connect_timeout),
        verify=certificates(),
        follow_redirects=True,
        event_hooks={"request": [stay], "response": [_limit]},
    )


def origin(url: httpx.URL | str) -> str:
    url = httpx.URL(url)
    return f"{url.scheme}://{url.netloc.decode()}"


def never_arrived(error: BaseException) -> bool:
    """Whether the request that raised `error` surely did not reach the agent."""
    cause = _root(error)
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.status_code in TURNED_AWAY
    return isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout | ForeignRedirect)


def reason(error: BaseException) -> str:
    """What went wrong, without the SDK's wrapping."""
    cause = _root(error)
    if isinstance(cause, httpx.HTTPStatusError):
        status = cause.response.status_code
        hint = ". Check its headers=." if status in (401, 403) else ""
        return f"HTTP {status} {cause.response.reason_phrase}{hint}"
    if isinstance(cause, httpx.ConnectError):
        return f"no connection ({cause}). Check that it is running."
    if isinstance(cause, TimeoutError | httpx.TimeoutException):
        return "no response within connect_timeout"
    return str(cause) or type(cause).__name__


def _root(error: BaseException) -> BaseException:
    # An error of the protocol says more than the HTTP status that carried it.
    wrapper = type(error).__module__.startswith("a2a.client")
    return error.__cause__ if wrapper and isinstance(error.__cause__, httpx.HTTPError) else error


async def _limit(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise UnreadableResponse("its response is compressed, which was not asked for")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _LimitedStream(response.stream)


class _LimitedStream(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > MAX_RESPONSE_BYTES:
                raise UnreadableResponse(
                    f"its response is over the limit of {MAX_RESPONSE_BYTES:,} bytes"
                )
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
