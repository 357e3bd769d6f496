"""Fits a request to a model: first to what it is known to take, then to whatever it refuses."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Awaitable, Callable

from retinue.kernel import Media, Message, ModelRequest, ModelResponse, ModelRetry, Warned
from retinue.models.failure import AttemptFailed
from retinue.models.reader import Emit
from retinue.models.schemas import portable_tools

IMAGES_AND_PDF = r"image/(png|jpeg|gif|webp)|application/pdf"
MAX_TEXT_BYTES = 100_000

_TEXT = re.compile(r"text/.*|.*[/+](json|xml|(x-)?(yaml|ndjson|sh)|jsonl|toml|sql|javascript)")
_BAD_REASONING = re.compile(
    r"signature|thinking\W+block|encrypted.content|required ('reasoning'|following) item", re.I
)
_BAD_SCHEMA = re.compile(r"schema|grammar|(output|response|text).(config|format)|json mode", re.I)
_BAD_CHOICE = re.compile(r"tool.?choice|function.?calling.?(config|mode)", re.I)
_BAD_MEDIA = re.compile(
    r"image|pdf|audio|video|multimodal|(?<![a-z])(file|document|media|mime|vision)s?(?![a-z])", re.I
)


def fitted(request: ModelRequest, takes: str) -> ModelRequest:
    """`request` for a model that reads the media whose types match the pattern `takes`."""
    choice, names = request.tool_choice, [tool.name for tool in request.tools]
    return _as_text(request, lambda media: not re.fullmatch(takes, media.mime_type)).replace(
        tools=portable_tools(request.tools),
        # A filter may have taken the chosen tool out.
        tool_choice=choice if names and choice in ("required", "none", *names) else None,
    )


def choice_in_words(request: ModelRequest) -> ModelRequest:
    """For a model that cannot be held to a `tool_choice`: fewer tools, and an order to call one."""
    choice = request.tool_choice
    tools = [tool for tool in request.tools if choice in ("required", tool.name)]
    order = "Call a tool in your next reply. Do not answer in text." if tools else ""
    instruction = f"{request.instruction}\n\n{order}".strip()
    return request.replace(instruction=instruction, tools=tools, tool_choice=None)


async def ask_until_accepted(
    ask: Callable[[ModelRequest], Awaitable[ModelResponse]],
    request: ModelRequest,
    *,
    name: str,
    origin: str,
    emit: Emit,
) -> ModelResponse:
    """Ask, and again without each part that the provider refuses and the model can do without.

    Reasoning and media would be refused in every later request as well. So the reply's `opaque`
    says what was left out, and that stays out of the messages before the reply.
    """
    afresh, unread, restart = f"afresh:{origin}", f"unread:{origin}", 0
    for at, message in enumerate(request.messages):
        if message.opaque and unread in message.opaque:
            request = _without_media(request, message.opaque[unread], before=at)
        if message.opaque and afresh in message.opaque:
            restart = at
    if restart:
        request = _without_reasoning(request, before=restart)
    fresh, refused_types, warning = False, list[str](), ""
    while True:
        try:
            response = await ask(request)
            break
        except AttemptFailed as failure:
            reason, end = failure.detail if failure.refused else "", len(request.messages)
            types = sorted({media.mime_type for each in request.messages for media in each.media})
            signed = any(origin in (each.opaque or ()) for each in request.messages)
            if request.tool_choice and _BAD_CHOICE.search(reason):
                request, dropped = choice_in_words(request), "tool_choice"
            elif signed and _BAD_REASONING.search(reason):
                # A signature may be bound to a key, or to an instruction or a history that has
                # since changed.
                request, fresh = _without_reasoning(request, before=end), True
                dropped = "its earlier reasoning"
            elif request.output_schema and _BAD_SCHEMA.search(reason):
                # The instruction holds the schema too, and the agent validates the reply.
                request, dropped = request.replace(output_schema=None), "the output schema"
            elif types and _BAD_MEDIA.search(reason):
                of_images = "image" in reason.lower()
                types = [kind for kind in types if kind.startswith("image/") == of_images] or types
                request, dropped = _without_media(request, types, before=end), ", ".join(types)
                refused_types += types
                warning = f"Model {name!r} got only labels for {dropped}, since it {failure}"
            else:
                if types and failure.refused and not failure.fix:
                    held = ", ".join(types)
                    failure.fix = f"The request holds {held}, which this model may not take."
                raise
            emit(ModelRetry(f"Model {name!r} refused {dropped}, which is left out"))
    if warning:
        emit(Warned(warning))
    marks = {key: mark for key, mark in ((afresh, fresh), (unread, refused_types)) if mark}
    return response.replace(opaque={**(response.opaque or {}), **marks}) if marks else response


def _without_reasoning(request: ModelRequest, *, before: int) -> ModelRequest:
    bare = [message.replace(opaque=None) for message in request.messages[:before]]
    return request.replace(messages=[*bare, *request.messages[before:]])


def _without_media(request: ModelRequest, types: list[str], *, before: int) -> ModelRequest:
    earlier = request.replace(messages=request.messages[:before])
    earlier = _as_text(earlier, lambda media: media.mime_type in types)
    return request.replace(messages=[*earlier.messages, *request.messages[before:]])


def _as_text(request: ModelRequest, unreadable: Callable[[Media], bool]) -> ModelRequest:
    def change(message: Message) -> Message:
        texts = [message.text, *(_stand_in(each) for each in message.media if unreadable(each))]
        kept = tuple(each for each in message.media if not unreadable(each))
        return message.replace(text="\n\n".join(filter(None, texts)), media=kept)

    return request.replace(messages=[change(m) if m.media else m for m in request.messages])


def _stand_in(media: Media) -> str:
    if not _TEXT.fullmatch(media.mime_type.partition(";")[0]):
        return f"[Attached, in a form that you cannot read: {media.label}]"
    import webencodings

    content = b64decode(media.data[: (MAX_TEXT_BYTES // 3 + 1) * 4])
    text, _ = webencodings.decode(content[:MAX_TEXT_BYTES], "utf-8")
    end = "End of the file" if len(content) <= MAX_TEXT_BYTES else "The rest is left out"
    return f"[Attached: {media.label}]\n{text}\n[{end}]"
