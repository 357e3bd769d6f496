"""Any pydantic-ai model as a `Model`. pydantic-ai is imported when the first one is made."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from retinue._util.extras import needs_extra
from retinue._util.masking import redact
from retinue.kernel import (
    ContextOverflow,
    ForeignModel,
    InvocationContext,
    Message,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    ReasoningDelta,
    ReplyCutOff,
    TextDelta,
    ToolCall,
    Usage,
    UsageError,
)
from retinue.models.adapt import IMAGES_AND_PDF, ask_until_accepted, fitted
from retinue.models.chat_reader import ChatReader
from retinue.models.failure import AttemptFailed, reported
from retinue.models.prices import COUNTS, TIERS
from retinue.models.reader import Emit
from retinue.models.turns import (
    CallIds,
    Finish,
    Piece,
    assemble,
    media_after_results,
    parse_call,
    take_apart,
)

if TYPE_CHECKING:
    import pydantic
    import pydantic_ai as ai

_FINISHES: dict[str | None, Finish] = {"length": "length", "content_filter": "refusal"}


class PydanticAIModel(Model):
    """A pydantic-ai model, or the one that a string of pydantic-ai's names.

        PydanticAIModel("bedrock:global.anthropic.claude-sonnet-5-6")

    Its sign-in, settings, timeouts and retries are its own.
    """

    def __init__(self, model: ForeignModel | str) -> None:
        with needs_extra("pydantic-ai", "A pydantic-ai model"):
            from pydantic_ai import UserError
            from pydantic_ai.models import infer_model
        try:
            self._model = infer_model(model)  # type: ignore[arg-type]
        except (UserError, ValueError, ImportError) as error:
            raise UsageError(f"pydantic-ai cannot make that model: {error}") from None
        self.name, self.vendor = self._model.model_name, self._model.system
        self._origin = f"pydantic-ai:{self.vendor}/{self.name}"

    def with_name(self, name: str) -> Model:
        model = self._model
        if model.provider is None:
            raise UsageError(f"Model {self.name!r} has no provider at which to find {name!r}.")
        kind: Any = type(model)
        return PydanticAIModel(kind(name, provider=model.provider, settings=model.settings))

    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        try:
            return await ask_until_accepted(
                lambda asked: self._ask(asked, ctx.emit),
                fitted(request, f"{IMAGES_AND_PDF}|(audio|video)/.*").replace(output_schema=None),
                name=self.name,
                origin=self._origin,
                emit=ctx.emit,
            )
        except AttemptFailed as caught:
            failure = caught
        # Raised outside the `except`, since the SDK's error holds the request and its key.
        text = f"Model {self.name!r} {str(failure).rstrip('.')}. {failure.fix}".rstrip()
        raise failure.kind(text, status=failure.status, usage=failure.usage)

    async def _ask(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        from pydantic_ai import exceptions

        try:
            return self._response(await self._send(request, emit))
        except exceptions.ContentFilterError as error:
            return ModelResponse(error.message, finish="refusal")
        except exceptions.ModelHTTPError as error:
            failure = reported(msgspec.json.encode(error.body, enc_hook=str), error.status_code)
            if isinstance(error, exceptions.ModelContextWindowExceededError):
                failure.kind = ContextOverflow
        except (exceptions.UserError, NotImplementedError) as error:
            failure = AttemptFailed("cannot take the request", str(error), status=400)
        except (exceptions.AgentRunError, exceptions.FallbackExceptionGroup) as error:
            too_long = isinstance(error, exceptions.ModelContextWindowExceededError)
            kind = ContextOverflow if too_long else ModelError
            failure = AttemptFailed("failed", str(error), kind=kind)
        key = getattr(getattr(self._model, "client", None), "api_key", None)
        failure.detail = redact(failure.detail, [key] if isinstance(key, str) else [])
        raise failure

    async def _send(self, request: ModelRequest, emit: Emit) -> ai.ModelResponse:
        import pydantic_ai as ai
        from pydantic_ai import direct, models

        tools = [
            ai.ToolDefinition(
                name=tool.name, description=tool.description, parameters_json_schema=tool.parameters
            )
            for tool in request.tools
        ]
        options: dict[str, Any] = {
            "messages": list(self._messages(request.messages, request.instruction or None)),
            "model_request_parameters": models.ModelRequestParameters(function_tools=tools),
        }
        if choice := request.tool_choice:
            named = choice not in ("required", "none")
            options["model_settings"] = {"tool_choice": [choice] if named else choice}
        model = self._model
        # A FunctionModel has the method, and streams only if it was given a function for that.
        streams = type(model).request_stream is not models.Model.request_stream
        if not (streams and getattr(model, "stream_function", True)):
            response = await direct.model_request(model, **options)
            for part in response.parts:
                _emit(part, emit)
            return response
        async with direct.model_request_stream(model, **options) as stream:
            async for event in stream:
                if isinstance(event, ai.PartStartEvent | ai.PartDeltaEvent):
                    _emit(event.part if isinstance(event, ai.PartStartEvent) else event.delta, emit)
        return stream.get()

    def _messages(
        self, messages: Sequence[Message], instruction: str | None
    ) -> Iterator[ai.ModelMessage]:
        import pydantic_ai as ai

        ids, names = CallIds(), dict[str, str]()
        asked: list[ai.ModelRequestPart] = []
        for message in media_after_results(messages):
            if message.role == "assistant":
                yield ai.ModelRequest(asked)
                asked = []
                names |= {call.id: call.name for call in message.tool_calls}
                parts = [_part(piece, ids) for piece in take_apart(self._origin, message)]
                said = [part for part in parts if part != ai.TextPart("")]
                yield ai.ModelResponse(said, model_name=self.name, provider_name=self.vendor)
            elif message.role == "tool":
                result = names.get(message.call_id, ""), message.text, ids[message.call_id]
                outcome: Any = "failed" if message.is_error else "success"
                asked.append(ai.ToolReturnPart(*result, outcome=outcome))
            else:
                files = [
                    ai.BinaryContent(b64decode(media.data), media_type=media.mime_type)
                    for media in message.media
                ]
                asked.append(ai.UserPromptPart([message.text, *files] if files else message.text))
        yield ai.ModelRequest(asked, instructions=instruction)

    def _response(self, response: ai.ModelResponse) -> ModelResponse:
        used = response.usage
        usage = Usage(
            requests=1,
            input_tokens=used.input_tokens,
            output_tokens=used.output_tokens,
            cached_tokens=used.cache_read_tokens,
            cache_write_tokens=used.cache_write_tokens,
            reasoning_tokens=used.output_reasoning_tokens,
            cost=None if used.cost is None else float(used.cost),
        )
        details = {"id": response.provider_response_id, "model": response.model_name}
        details |= {key: getattr(used, key, None) for key in COUNTS}
        details |= {key: (response.provider_details or {}).get(key) for key in TIERS}
        pieces = [_piece(part) for part in response.parts]
        whole = assemble(self._origin, pieces, usage, _finish(response, usage))
        return whole.replace(details={key: value for key, value in details.items() if value})


def _finish(response: ai.ModelResponse, usage: Usage) -> Finish:
    reason: str | None = response.finish_reason
    # pydantic-ai gives None for a reason that it does not know, and for a model that has none.
    own = str((response.provider_details or {}).get("finish_reason") or "")
    unknown = reason is None and own and ChatReader.ENDINGS.get(own.lower()) != "stop"
    if unknown or reason == "error" or response.state != "complete":
        raise AttemptFailed("did not end its reply normally", own, kind=ReplyCutOff, usage=usage)
    if reason == "tool_call" and not response.tool_calls:
        return "malformed"
    return _FINISHES.get(reason, "stop")


def _emit(part: object, emit: Emit) -> None:
    import pydantic_ai as ai

    match part:
        case ai.TextPart(content=text) | ai.TextPartDelta(content_delta=text) if text:
            emit(TextDelta(text))
        case ai.ThinkingPart(content=text) | ai.ThinkingPartDelta(content_delta=str(text)) if text:
            emit(ReasoningDelta(text))


@cache
def _parts() -> pydantic.TypeAdapter[ai.ModelResponsePart]:
    import pydantic
    import pydantic_ai as ai

    return pydantic.TypeAdapter(ai.ModelResponsePart)


def _piece(part: ai.ModelResponsePart) -> Piece:
    import pydantic_ai as ai

    fields = _parts().dump_python(part, mode="json", exclude_none=True)
    if isinstance(part, ai.TextPart):
        del fields["part_kind"]
        return fields.pop("content"), fields
    if isinstance(part, ai.ToolCallPart):
        kept = {key: fields[key] for key in fields if key not in ("tool_name", "args", "part_kind")}
        return parse_call(part.tool_name, part.args_as_json_str()), kept
    return None, fields


def _part(piece: Piece, ids: CallIds) -> ai.ModelResponsePart:
    content, fields = piece
    if isinstance(content, ToolCall):
        call_id = ids.choose(content, fields.get("tool_call_id"))
        call = {"tool_name": content.name, "args": content.arguments, "tool_call_id": call_id}
        fields = {**fields, **call, "part_kind": "tool-call"}
    elif content is not None:
        fields = {**fields, "content": content, "part_kind": "text"}
    return _parts().validate_python(fields)
