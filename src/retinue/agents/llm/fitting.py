"""`tokens=`: requests that fit a model's context, and the tool that reads what was left out."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

import msgspec

from retinue.agents.llm import prompts
from retinue.agents.llm.history import StoredSummary, Summary, Window, from_index, start_of_last
from retinue.kernel import (
    HIDDEN,
    BadCall,
    BaseTool,
    HistoryShortened,
    InvocationContext,
    Message,
    ModelRequest,
    ModelResponse,
    ToolError,
    ToolSpec,
    as_text,
    digest,
    estimate_usage,
)

PREVIEW = 400  # Characters of a shortened result that stay.
MAX_PIECE = 20_000  # Characters of a result that are read again at once.
MIN_PIECE = 2000  # Characters that a summariser is given at once, however low the limit.
FRAMING = 4  # Tokens that a provider adds to each message.
# Models get such a file as text, so that its size counts, up to this many tokens.
TEXT_FILE, TEXT_FILE_TOKENS = re.compile(r"^text/|(json|xml|yaml)$"), 25_000
# A cut goes down to this share of the limit, so that the next few requests keep their prefix.
SHARE = 0.75
# Tokens. A short request is mostly the provider's own framing, and says little of its tokenizer.
PRIOR = 1000


class Meter(msgspec.Struct, array_like=True):
    """What an agent's provider has shown, under the setting `tokens`.

    It `counted` so many in the last request, which we had `estimated`. `limit` is lower than the
    setting once the provider has refused a request. `fallback` is the limit to try if it refuses
    the latest.
    """

    tokens: int
    limit: int
    counted: int = 0
    estimated: int = 0
    fallback: int = 0

    @property
    def rate(self) -> float:
        return (self.counted + PRIOR) / (self.estimated + PRIOR)

    def count(self, estimate: int) -> int:
        return max(0, round(self.counted + (estimate - self.estimated) * self.rate))

    def estimate(self, count: float) -> int:
        return int(self.estimated + (count - self.counted) / self.rate)


class Fitter:
    """Fits the requests of one agent at work. What outlasts it is in hidden keys of the state."""

    def __init__(self, history: Window | Summary, tokens: int) -> None:
        self.history = history
        self.tokens = tokens
        self._sent: tuple[InvocationContext, Meter, int] | None = None

    async def fit(
        self, ctx: InvocationContext, request: ModelRequest, just_refused: bool
    ) -> tuple[ModelRequest, bool]:
        """`request` within the limit as far as may be, and whether it could be shorter still."""
        meter = Meter(*ctx.state.get(_meter_key(ctx), (0, 0)))
        if meter.tokens != self.tokens:
            meter = Meter(self.tokens, self.tokens)
        view = HistoryView(ctx, request, self.history)
        before = meter.count(view.size())
        limit = meter.fallback if just_refused and meter.fallback else meter.limit
        await view.shorten(meter.estimate(limit), meter.estimate(limit * SHARE))
        size = view.size()
        if report := view.report(before, meter.count(size)):
            ctx.emit(report)
        # Stored, since a resume must cut as this run did, or it would need other summaries.
        meter.fallback = max(1, int(min(limit, meter.count(size)) * SHARE))
        ctx.state[_meter_key(ctx)] = msgspec.structs.astuple(meter)
        # A lower limit is kept only with an answer, since size may not have been the cause.
        self._sent = ctx, msgspec.structs.replace(meter, limit=limit), size
        return request.replace(messages=view.messages()), view.can_shorten()

    def learn(self, response: ModelResponse) -> None:
        """Note the provider's count of the request that was fitted last, inside its model step."""
        assert self._sent is not None
        ctx, meter, size = self._sent
        # The usage also has the tokens of attempts that failed.
        counted = response.details.get("prompt_tokens", response.usage.input_tokens)
        if counted and response.usage.requests == 1:
            # A server that silently drops text counts only the rest.
            meter.counted, meter.estimated = max(counted, size // 2), size
        ctx.state[_meter_key(ctx)] = msgspec.structs.astuple(meter)


def fitter_for(history: object) -> Fitter | None:
    if isinstance(history, Window | Summary) and history.tokens:
        return Fitter(history, history.tokens)
    return None


def _meter_key(ctx: InvocationContext) -> str:
    return f"{HIDDEN}tokens:{ctx.agent.name}"


class HistoryView:
    """A conversation as one request holds it. Sizes are our own estimates, in tokens.

    It begins at the message `start`, and results before `shortened` are cut to a preview. Both
    only move forward, and are stored. Results from `fresh` on are yet to be read by the model, so
    they are cut last, to `fresh_size` characters, and lose their files only if that is too little.
    """

    def __init__(
        self, ctx: InvocationContext, request: ModelRequest, history: Window | Summary
    ) -> None:
        self.ctx, self.history, self.whole = ctx, history, list(request.messages)
        self.can_read = any(tool.name == ReadResultTool.NAME for tool in request.tools)
        self.overhead = _estimate(request.replace(messages=()))
        self.summary = (
            StoredSummary(history, ctx, self.whole) if isinstance(history, Summary) else None
        )
        self.key = f"{HIDDEN}fitted:{ctx.agent.name}:{digest(self.whole[0].text)}"
        self.start, self.shortened, mark = ctx.state.get(self.key, (0, 0, ""))
        if mark != self._mark():  # Another conversation began with the same message.
            self.start = self.shortened = 0
        if self.summary:
            self.start = self.summary.covered
        self.fresh = start_of_last(1, self.whole)
        self.fresh_size: int | None = None
        self.fresh_files = True
        self._first = self.start, self.shortened

    def messages(self) -> list[Message]:
        first = len(self.whole) - len(kept := from_index(self.whole, self.start))
        shown = [self._shown(at) for at in range(self.start, len(self.whole))]
        summary = self.summary.as_messages() if self.summary else []
        return summary + kept[: self.start - first] + shown

    def size(self) -> int:
        return self.overhead + _size(self.messages())

    async def shorten(self, limit: int, target: int) -> None:
        history = self.history
        if isinstance(history, Window):
            await self._drop_to(
                start_of_last(history.size, self.whole) if history.size else 0, limit
            )
        elif start_of_last(history.after, self.whole) > self.start:
            await self._drop_to(start_of_last(history.keep, self.whole), limit)
        if self.size() > limit:
            self._shorten_results(target)
        if self.size() > limit:
            # The conversation keeps a part of the room, however large the latest results are.
            reserve = limit // 8 if self._fresh_results() else 0
            if self._old_size() > 2 * reserve:
                await self._drop_old(min(self.size() - target, self._old_size() - reserve), limit)
            self._cut_fresh(limit)
        if self.size() > limit:
            await self._drop_to(self.fresh, limit)
        if (self.start, self.shortened) != self._first:
            self.ctx.state[self.key] = self.start, self.shortened, self._mark()

    def can_shorten(self) -> bool:
        results = self._fresh_results()
        has_files = self.fresh_files and any(result.media for result in results)
        fresh_is_long = has_files or (self.fresh_size != PREVIEW and bool(results))
        return self.start < self.fresh or fresh_is_long

    def report(self, before: int, after: int) -> HistoryShortened | None:
        start, shortened = self._first
        places = range(max(self.start, shortened), len(self.whole))
        ids = tuple(self.whole[at].call_id for at in places if self._length(at) is not None)
        gone = self.start - start
        if not (ids or gone):
            return None
        dropped, summarised = (0, gone) if self.summary else (gone, 0)
        return HistoryShortened(ids, dropped, summarised, before, after)

    def _shorten_results(self, target: int) -> None:
        excess = self.size() - target
        self.shortened = max(self.shortened, self.start)
        while excess > 0 and self.shortened < self.fresh:
            excess -= _size([self._shown(self.shortened)])
            self.shortened += 1
            excess += _size([self._shown(self.shortened - 1)])

    async def _drop_old(self, excess: int, limit: int) -> None:
        end = self.start
        while end < self.fresh and (excess > 0 or self.whole[end].role == "tool"):
            excess -= _size([self._shown(end)])
            end += 1
        await self._drop_to(end, limit)

    async def _drop_to(self, end: int, limit: int) -> None:
        if end <= self.start:
            return
        if self.summary:
            self.summary.offset = 0  # It counted in a transcript that may since have been cut.
            shown = self.whole[: self.start] + [self._shown(at) for at in range(self.start, end)]
            # Pieces of half the limit leave room for the summary so far, and for the answer.
            await self.summary.extend_to(end, shown, max(2 * limit, MIN_PIECE))
        self.start = end

    def _cut_fresh(self, limit: int) -> None:
        """Cut the latest results to the greatest common length at which the request fits."""
        if self.size() <= limit or not (results := self._fresh_results()):
            return
        self.fresh_size = PREVIEW
        self.fresh_files = self.size() <= limit
        low, high = PREVIEW, max(len(message.text) for message in results)
        while low < high:
            self.fresh_size = (low + high + 1) // 2
            if self.size() <= limit:
                low = self.fresh_size
            else:
                high = self.fresh_size - 1
        self.fresh_size = low

    def _fresh_results(self) -> list[Message]:
        return [m for m in self.whole[self.fresh :] if m.call_id and _is_long(m)]

    def _old_size(self) -> int:
        return _size([self._shown(at) for at in range(self.start, self.fresh)])

    def _length(self, at: int) -> int | None:
        """How many characters are left of the message `at`, if it is a result that is shortened."""
        message = self.whole[at]
        if message.role != "tool":
            return None
        if at < min(self.shortened, self.fresh):
            return PREVIEW if _is_long(message) else None
        if at >= self.fresh and self.fresh_size:
            is_cut = len(message.text) > self.fresh_size + PREVIEW
            return self.fresh_size if is_cut or (message.media and not self.fresh_files) else None
        return None

    def _shown(self, at: int) -> Message:
        message, length = self.whole[at], self._length(at)
        if length is None:
            if self.can_read and message.call_id in self.ctx.run_log.cut_results:
                offset = message.text.rfind("\n")  # The last line is the note on the cut.
                return message.replace(text=f"{message.text}{_how_to_read(message, offset)}")
            return message
        text = message.text[:length]
        media = message.media if at >= self.fresh and self.fresh_files else ()
        from_start = at < self.fresh or media != message.media
        how = _how_to_read(message, 0 if from_start else len(text)) if self.can_read else ""
        note = prompts.SHORTENED.format(size=len(_whole_text(self.ctx, message)), how=how)
        if media != message.media:
            note += prompts.FILES_LEFT_OUT
        return message.replace(text=f"{text}\n{note}", media=media)

    def _mark(self) -> str:
        """Tells this conversation from others, by the last message that a cut has reached."""
        end = max(self.start, self.shortened)
        return digest([(m.text[:PREVIEW], m.call_id) for m in self.whole[:end][-2:]])


def _is_long(result: Message) -> bool:
    return bool(result.media) or len(result.text) > 2 * PREVIEW


def _estimate(request: ModelRequest) -> int:
    return estimate_usage(request, ModelResponse()).input_tokens


def _size(messages: list[Message]) -> int:
    texts = [m for each in messages for m in each.media if TEXT_FILE.search(m.mime_type)]
    inlined = sum(min(len(file.data) * 3 // 16, TEXT_FILE_TOKENS) for file in texts)
    return _estimate(ModelRequest(messages=messages)) + FRAMING * len(messages) + inlined


def _how_to_read(result: Message, offset: int) -> str:
    return prompts.HOW_TO_READ.format(tool=ReadResultTool.NAME, id=result.call_id, offset=offset)


def _whole_text(ctx: InvocationContext, result: Message) -> str:
    return as_text(ctx.run_log.cut_results.get(result.call_id, result.text))


class ReadArguments(msgspec.Struct):
    id: str
    offset: int = 0


class ReadResultTool(BaseTool):
    """Reads the results that are in the agent's own conversation, and so no delegate's."""

    NAME = "read_tool_result"
    read_only = quiet = is_control_flow = True

    def __init__(self, tokens: int) -> None:
        super().__init__(self.NAME)
        self.piece = max(min(tokens, MAX_PIECE), PREVIEW)  # About a quarter of the limit.

    @cached_property
    def spec(self) -> ToolSpec:
        properties = {
            "id": {"type": "string", "description": "As the note on the result gives it."},
            "offset": {"type": "integer", "description": "The character to start at, from 0."},
        }
        parameters = {"type": "object", "properties": properties, "required": ["id"]}
        return ToolSpec(self.name, prompts.READ_TOOL, parameters)

    def validate(self, arguments: dict[str, Any]) -> ReadArguments:
        try:
            return msgspec.convert(arguments, ReadArguments, strict=False)
        except msgspec.ValidationError as error:
            raise BadCall(f"It does not fit the schema. {error}") from None

    async def run(self, ctx: InvocationContext, arguments: ReadArguments) -> Any:
        readable = (
            m for m in ctx.messages if m.call_id and (m.agent == ctx.agent.name or not m.quiet)
        )
        result = next((m for m in readable if m.call_id == arguments.id), None)
        if result is None:
            raise ToolError(f"No result has the id {arguments.id!r:.40}. Copy it from the note.")
        text, start = _whole_text(ctx, result), arguments.offset
        if not 0 <= start < max(len(text), 1):
            raise ToolError(f"The result has {len(text):,} characters. Give an offset below that.")
        end = min(start + self.piece, len(text))
        more = _how_to_read(result, end) if end < len(text) else " That is the end."
        piece = f"{text[start:end]}\n[Characters {start:,} to {end:,} of {len(text):,}.{more}]"
        return [piece, *result.media] if result.media and not start else piece
