"""The loopback model endpoint, and the environment that points a crew's clients at it."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

import msgspec

from retinue._util.files import MIB
from retinue._util.portal import Portal
from retinue.kernel import (
    ContextOverflow,
    InvocationContext,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    RetinueError,
    UsageError,
    ask_model,
    resolve_model,
)
from retinue.models import AnthropicModel, ChatCompletionsModel, OpenAIResponsesModel, vendors
from retinue.models.connections import shared_session
from retinue.models.serving import chat, messages, responses
from retinue.models.serving.common import ServedRequest, without
from retinue.testing.foreign.network import is_loopback, reaching_only, serves_no_models
from retinue.testing.system import watch

if TYPE_CHECKING:
    from aiohttp import web

MAX_REQUEST = 64 * MIB
NO_KEY = "no-key-in-a-retinue-test"  # Clients refuse to start without one.
NO_PROXY = ("no_proxy", "NO_PROXY")
PROTOCOLS: dict[str, tuple[ModuleType, Any]] = {
    "v1/chat/completions": (chat, ChatCompletionsModel),
    "v1/responses": (responses, OpenAIResponsesModel),
    "v1/messages": (messages, AnthropicModel),
}
# LangChain and LiteLLM prefer the later ones, where they are set.
URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"),
}
# By default these frameworks call home, which a test that is not live would refuse.
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}

portal: Portal = Portal("retinue-endpoint", closing=lambda: portal.local(Endpoint).close())
_current: list[Isolation] = []


class Isolation:
    """What stands between a program under test and the world. `errors` are what it refused.

    `upstreams` has the URL at which each vendor's clients pointed before.
    """

    def __init__(self) -> None:
        self.errors: list[RetinueError] = []
        self.upstreams = {
            vendor: next(filter(None, map(os.environ.get, names)), vendors.VENDORS[vendor].url)
            for vendor, names in URL_VARIABLES.items()
        }
        self.diversion = ExitStack()
        self.relays = False

    def step_aside(self) -> None:
        """For a root that is an agent. Clients that its import made get their usual server."""
        self.diversion.close()
        self.relays = True


@contextmanager
def isolated(*, live: bool, live_tools: bool, has_model: bool) -> Iterator[Isolation]:
    """Meanwhile, new clients of models reach the endpoint. Unless live, nothing reaches further."""
    if _current:
        raise UsageError("Another crew is under test in this process. Run them one at a time.")
    isolation, url = Isolation(), portal.call(lambda: portal.local(Endpoint).url())
    variables = dict.fromkeys(URL_VARIABLES["openai"], f"{url}/openai/v1")
    variables |= dict.fromkeys(URL_VARIABLES["anthropic"], f"{url}/anthropic")
    variables |= {name: value for name, value in NO_TELEMETRY.items() if name not in os.environ}
    for name in URL_VARIABLES:
        if (has_model or not live) and not (vendor := vendors.VENDORS[name]).key():
            variables[vendor.key_variables[0]] = NO_KEY
    direct = ",".join(filter(None, [*map(os.environ.get, NO_PROXY), "127.0.0.1"]))
    with ExitStack() as stack:
        if not (live or live_tools):
            stack.enter_context(reaching_only(is_loopback, isolation.errors))
            direct = "*"  # A proxy on loopback would carry a request further.
        elif not live:  # Live tools need the network, but a crew's models must still not be asked.
            isolation.diversion.enter_context(reaching_only(serves_no_models, isolation.errors))
        stack.enter_context(_environment(dict.fromkeys(NO_PROXY, direct)))
        stack.enter_context(isolation.diversion).enter_context(_environment(variables))
        _current.append(isolation)
        stack.callback(_current.clear)
        yield isolation


def take_errors() -> list[RetinueError]:
    """What has been refused since this was last called."""
    errors = _current[0].errors if _current else []
    return [errors.pop(0) for _ in range(len(errors))]


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for all but Retinue's own models, which a test reaches by other means."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    vendors.diverted.update({item: before[item[0]] or "" for item in variables.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            del vendors.diverted[name, variables[name]]
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Upstream(Model):
    """The model that a client asked for, at the server and with the settings that it would use."""

    def __init__(
        self, kind: Any, served: ServedRequest, url: str, headers: Mapping[str, str]
    ) -> None:
        self.name = served.model
        self._kind = kind
        key = headers.get("x-api-key") or headers.get("Authorization", "").removeprefix("Bearer ")
        passed_on = ("anthropic-beta", "openai-organization", "openai-project")
        self._options = {
            "base_url": url,
            "api_key": key if key not in ("", NO_KEY) else None,
            "headers": {name: headers[name] for name in passed_on if name in headers},
            "extra_body": without(served.settings, "previous_response_id")
            | {"stream": served.stream},
        }

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        # The settings hold these as the client wrote them, with fields that a request lacks.
        bare = request.replace(tools=(), tool_choice=None, output_schema=None)
        return await ask_model(
            resolve_model(ctx, self._kind(self.name, **self._options)), bare, ctx
        )


class Endpoint:
    """One for the process, since a module that is imported once keeps its clients' address."""

    def __init__(self) -> None:
        self._server: web.AppRunner | None = None
        self._secret = secrets.token_hex(8)  # Other users of this machine may reach the port.

    async def url(self) -> str:
        from aiohttp import web

        if self._server is None:
            app = web.Application(client_max_size=MAX_REQUEST)
            route = f"/{self._secret}/{{vendor:openai|anthropic}}/{{route:.*}}"
            app.router.add_route("*", route, self._handle)
            self._server = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
            await self._server.setup()
            await web.TCPSite(self._server, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._server.addresses[0][1]}/{self._secret}"

    async def close(self) -> None:
        if self._server is not None:
            await self._server.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        response = await self._respond(request)
        # An async client that outlives one try's loop could not use a kept connection in the next.
        response.force_close()
        return response

    async def _respond(self, request: web.Request) -> web.Response:
        from aiohttp import web

        vendor, route = request.match_info["vendor"], request.match_info["route"]
        protocol, kind = PROTOCOLS.get(route, (messages if vendor == "anthropic" else chat, None))
        isolation = _current[0] if _current else Isolation()
        upstream = isolation.upstreams[vendor]
        try:
            crew = (watcher := watch.current()) and watcher.foreign
            if isolation.relays or (crew and crew.is_live and kind is None):
                return await _relay(request, upstream, route)
            if not (crew and _current):
                raise UsageError(
                    "A model was asked outside the test, as when a crew runs on being imported. "
                    'Move that under `if __name__ == "__main__":`.'
                )
            if kind is None:
                raise UsageError(
                    f"The crew asked for /{route:.80}, and a test answers only "
                    f"{', '.join(PROTOCOLS)}. Name the function that asks for it with --tool."
                )
            served = protocol.read(await _json(request))
            model = Upstream(kind, served, upstream, request.headers)
            response, id = await crew.answer(served, model)
        except RetinueError as error:
            status = (error.status or 502) if isinstance(error, ModelError) else 400
            if not isinstance(error, ModelError):  # The crew may well catch it and go on.
                isolation.errors.append(error)
            code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
            # A live model has had its retries, and any other would fail again.
            headers = {"x-should-retry": "false"}
            failure = protocol.error(status, error.message, code)
            return web.json_response(failure, status=max(status, 400), headers=headers)
        if served.stream:
            events = b"".join(protocol.stream(served, response, id))
            return web.Response(body=events, content_type="text/event-stream")
        whole = msgspec.json.encode(protocol.write(served, response, id))
        return web.Response(body=whole, content_type="application/json")


async def _json(request: web.Request) -> Any:
    from aiohttp import web

    try:
        return msgspec.json.decode(await request.read())
    except web.HTTPRequestEntityTooLarge:
        raise UsageError(f"A request to a model is over {MAX_REQUEST // MIB} MiB.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"A request to a model is not valid JSON: {error}.") from None


async def _relay(request: web.Request, upstream: str, route: str) -> web.Response:
    """Pass on a request that is no part of the test."""
    from aiohttp import ClientError, web

    base = upstream.rstrip("/")
    if request.match_info["vendor"] == "openai" or base.endswith("/v1"):
        route = route.removeprefix("v1/")
    own = ("host", "content-length", "transfer-encoding", "accept-encoding", "connection")
    headers = {name: value for name, value in request.headers.items() if name.lower() not in own}
    session, body = await shared_session(), await request.read()
    try:
        async with session.request(
            request.method, f"{base}/{route}", params=request.query, headers=headers, data=body
        ) as reply:
            kind = reply.content_type
            return web.Response(body=await reply.read(), status=reply.status, content_type=kind)
    except ClientError as error:
        raise ModelError(f"The model's server was not reached: {type(error).__name__}.") from None
