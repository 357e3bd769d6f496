"""OpenTelemetry spans and metrics, named as the GenAI conventions ask."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from retinue.kernel import (
    Abort,
    AgentError,
    AgentRequest,
    BaseFilter,
    InvocationContext,
    Message,
    Model,
    ModelRequest,
    ModelResponse,
    Reply,
    StateError,
    Suspend,
    ToolRequest,
    Usage,
    as_text,
    mask,
    model_asked,
    to_jsonable,
    when_judged,
)
from retinue.models.hosted import HostedModel

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import Span, TracerProvider

Content = dict[str, str]  # The attributes of a span that hold what was said.

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "foundry": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
# The attributes of a span that also label its metrics. The others have too many values.
LABELS = (
    *("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model"),
    *("gen_ai.response.model", "server.address", "server.port", "error.type"),
)


def is_configured() -> bool:
    """Whether the program has set a global tracer or meter provider. This imports nothing."""
    if "opentelemetry" not in sys.modules:
        return False
    for module, getter in ("trace", "get_tracer_provider"), ("metrics", "get_meter_provider"):
        api = f"opentelemetry.{module}"
        get = getattr(sys.modules.get(api), getter, None)
        if get and not type(get()).__module__.startswith(api):  # The API's own providers are idle.
            return True
    return False


class Tracing(BaseFilter):
    """A span for each agent, model call and tool call, and the tokens and time of model calls.

    A runner adds one by itself once the program has set a global provider. Give your own to
    choose the providers, or to record `content`: messages, arguments, results and errors' text.

    Under a guard, spans with content are ended when the run stops. If text was removed, or has yet
    to be judged, they have `retinue.content.withheld` in place of their content.
    """

    observes_only = True

    def __init__(
        self,
        *,
        content: bool | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        from opentelemetry import metrics, trace

        if content is None:
            wanted = os.environ.get(CONTENT_VARIABLE, "").lower()
            content = wanted in ("true", "span_only", "span_and_event")
        self.content = content
        self._trace = trace
        self._tracer = trace.get_tracer("retinue", tracer_provider=tracer_provider)
        meter = metrics.get_meter("retinue", meter_provider=meter_provider)
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=[4**n for n in range(14)],
        )
        self._seconds = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=[0.01 * 2**n for n in range(14)],
        )

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply:
        agent = request.agent
        with self._span(ctx, "invoke_agent", agent.name) as (span, content):
            if agent.description:
                span.set_attribute("gen_ai.agent.description", agent.description)
            self._record(
                content, "input.messages", lambda: [_turn(Message("user", request.message))]
            )
            reply = await call_next(request)
            self._record(content, "output.messages", lambda: [_answer(ModelResponse(reply.text))])
            return reply

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        with self._span(ctx, "chat", "") as (span, content):
            self._record(content, "system_instructions", lambda: [_text(request.instruction)])
            self._record(content, "input.messages", lambda: list(map(_turn, request.messages)))
            facts: dict[str, Any] = {
                "gen_ai.output.type": "json" if request.output_schema else None
            }
            began, usage = time.perf_counter(), None
            try:
                response = await call_next(request)
                facts, usage = facts | _outcome(response), response.usage
            except Exception as error:
                facts["error.type"], usage = _kind(error), getattr(error, "usage", None)
                raise
            finally:
                if model := model_asked(ctx):
                    span.update_name(f"chat {model.name}")
                    facts |= _identity(model)
                facts = {name: fact for name, fact in facts.items() if fact is not None}
                span.set_attributes(facts)
                if model:
                    self._measure(facts, time.perf_counter() - began, usage)
            self._record(content, "output.messages", lambda: [_answer(response)])
            return response

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        with self._span(ctx, "execute_tool", request.name) as (span, content):
            span.set_attribute("gen_ai.tool.name", request.name)
            span.set_attribute("gen_ai.tool.type", "function")
            span.set_attribute("gen_ai.tool.call.id", request.call_id)
            self._record(content, "tool.call.arguments", lambda: request.arguments)
            result = await call_next(request)
            self._record(content, "tool.call.result", lambda: result)
            return result

    @contextmanager
    def _span(
        self, ctx: InvocationContext, operation: str, name: str
    ) -> Iterator[tuple[Span, Content | None]]:
        """A span, and if content is recorded, where to put that until the guards have passed it."""
        trace = self._trace
        with self._tracer.start_as_current_span(
            f"{operation} {name}".strip(),
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes={
                "gen_ai.operation.name": operation,
                "gen_ai.agent.name": ctx.agent.name,
                "gen_ai.conversation.id": ctx.session_id,
                "retinue.run.id": ctx.run_id,
            },
            # An error's text may quote content, so it is recorded only with the rest.
            record_exception=False,
            set_status_on_exception=False,
            end_on_exit=False,
        ) as span:
            content: Content | None = {} if self.content and span.is_recording() else None
            reason = None
            try:
                yield span, content
            except BaseException as raised:
                error = raised.error if isinstance(raised, Abort) else raised
                if isinstance(error, Suspend):
                    span.set_attribute("retinue.paused", True)
                else:
                    span.set_attribute("error.type", _kind(error))
                    span.set_status(trace.StatusCode.ERROR)
                    reason = mask(str(error))
                raise
            finally:
                if content is None:
                    span.end()
                else:
                    when_judged(ctx, partial(self._end, span, time.time_ns(), content, reason))

    def _end(
        self, span: Span, ended: int, content: Content, reason: str | None, stands: bool
    ) -> None:
        span.set_attributes(content if stands else {"retinue.content.withheld": True})
        if stands and reason is not None:
            span.set_status(self._trace.StatusCode.ERROR, reason)
        span.end(ended)

    def _measure(self, facts: dict[str, Any], seconds: float, usage: object) -> None:
        labels = {name: facts[name] for name in LABELS if name in facts}
        self._seconds.record(seconds, labels)
        if isinstance(usage, Usage) and not usage.estimated:
            for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
                if count:
                    self._tokens.record(count, labels | {"gen_ai.token.type": kind})

    def _record(self, content: Content | None, name: str, make: Callable[[], Any]) -> None:
        if content is not None:
            with suppress(StateError):  # Tracing never fails the work.
                content[f"gen_ai.{name}"] = mask(as_text(to_jsonable(make(), lenient=True)))


def _identity(model: Model) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": model.name,
        "gen_ai.provider.name": PROVIDERS.get(model.vendor, model.vendor) or type(model).__name__,
        **(model.describe() if isinstance(model, HostedModel) else {}),
    }


def _outcome(response: ModelResponse) -> dict[str, Any]:
    usage = response.usage
    facts = {
        "gen_ai.response.id": str(response.details.get("id", "")),
        "gen_ai.response.model": response.details.get("model", response.model),
        "gen_ai.response.finish_reasons": [_finish(response)],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "retinue.cost": usage.cost,
    }
    return {name: fact for name, fact in facts.items() if fact}


def _kind(error: BaseException) -> str:
    return error.type_name if isinstance(error, AgentError) else type(error).__name__


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _turn(message: Message) -> dict[str, Any]:
    parts = [_text(message.text)] if message.text else []
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.text}]
    parts += [_text(f"[{media.label}]") for media in message.media]
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}


def _answer(response: ModelResponse) -> dict[str, Any]:
    message = Message("assistant", response.text, tool_calls=tuple(response.tool_calls))
    return _turn(message) | {"finish_reason": _finish(response)}


def _finish(response: ModelResponse) -> str:
    names = {"refusal": "content_filter", "malformed": "error"}
    usual = "tool_call" if response.tool_calls else "stop"
    return usual if response.finish == "stop" else names.get(response.finish, response.finish)
