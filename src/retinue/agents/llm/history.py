"""`history=`: how much of a long conversation an agent reads."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from retinue._util.checks import check_count
from retinue.agents.function import resolved, takes_context
from retinue.agents.llm import prompts
from retinue.kernel import (
    HIDDEN,
    AgentError,
    ContextOverflow,
    Failure,
    InvocationContext,
    Media,
    Message,
    ModelChoice,
    ModelError,
    ModelRequest,
    ModelResponse,
    ReplyCutOff,
    UsageError,
    check_model,
    digest,
    render,
)

HistoryFunction = Callable[..., Any]
History: TypeAlias = "int | Callable[..., Iterable[Message] | Awaitable[Iterable[Message]]]"

SMALLEST_PIECE = 200  # Characters. A summariser that refuses this little will take nothing.


class Window:
    """The last `size` messages, and always the user's latest. A call and its results are one.

    With `tokens`, a whole request stays under so many: old tool results are shortened first, and
    then the oldest messages are dropped.

    The count is the provider's for the last request, plus an estimate of what is new. A cut aims at
    three quarters of the limit, so that the provider's cache serves the next requests. Old results
    keep 400 characters and lose their files, and unread ones are cut last. If the provider still
    refuses a request, the session's limit drops to three quarters of that request.
    """

    def __init__(self, size: int | None = None, *, tokens: int | None = None) -> None:
        check_count("A window's size", size, optional=tokens is not None)
        check_count("tokens", tokens, optional=True)
        self.size = size
        self.tokens = tokens

    def __call__(self, messages: list[Message]) -> list[Message]:
        _refuse_tokens(self.tokens)
        return from_index(messages, start_of_last(self.size or len(messages), messages))


class Summary:
    """Recent messages, after a summary of the rest.

    Once more than `after` messages are not summarised, all but the last `keep` are. The summary
    is stored, so it is paid for once. `model` writes it, in pieces if it cannot read all at once;
    by default the agent's own does.

    With `tokens`, a whole request stays under so many: old tool results are shortened first, and
    then more is summarised.

    An empty or cut-off summary fails the agent, and a resume asks again. So does a piece that the
    summariser refuses for any reason but size, which a new message replaces with a note. The
    summary names each file that the summariser refused.
    """

    def __init__(
        self,
        *,
        after: int = 40,
        keep: int = 10,
        tokens: int | None = None,
        model: ModelChoice | None = None,
        instruction: str = prompts.SUMMARISE,
    ) -> None:
        check_count("after", after)
        check_count("keep", keep)
        check_count("tokens", tokens, optional=True)
        if keep >= after:
            raise UsageError(f"Summary(after={after}, keep={keep}): keep must be less than after.")
        check_model(model)
        self.after, self.keep = after, keep
        self.tokens = tokens
        self.model = model
        self.instruction = instruction

    async def __call__(self, messages: list[Message], ctx: InvocationContext) -> list[Message]:
        _refuse_tokens(self.tokens)
        return await StoredSummary(self, ctx, messages).shorten(self.after, self.keep)


def _refuse_tokens(tokens: int | None) -> None:
    if tokens is not None:
        raise UsageError(
            "tokens= counts a whole request, which a history function does not see. "
            "Give the Window or Summary to history= itself."
        )


class StoredSummary:
    """The summary of one conversation, which a hidden state key holds.

    `text` stands for the first `covered` messages, and for `offset` characters of the transcript
    of those that follow. So work that a failure cut short is not paid for again.
    """

    def __init__(self, settings: Summary, ctx: InvocationContext, messages: list[Message]) -> None:
        self.settings, self.ctx, self.messages = settings, ctx, messages
        # A delegation is another conversation, and merging branches may reorder this one.
        self.key = f"{HIDDEN}summary:{ctx.agent.name}:{digest(messages[0].text)}"
        self.size_key = f"{HIDDEN}summary_piece:{ctx.agent.name}"
        self.covered, self.text, self.offset = 0, "", 0
        covered, fingerprint, text, *offset = ctx.state.get(self.key, (0, "", ""))
        if fingerprint == _fingerprint(messages[:covered]):
            self.covered, self.text, self.offset = covered, text, sum(offset)

    async def shorten(self, after: int, keep: int) -> list[Message]:
        if start_of_last(after, self.messages) > self.covered:
            await self.extend_to(start_of_last(keep, self.messages), self.messages)
        return self.as_messages() + from_index(self.messages, self.covered)

    async def extend_to(self, end: int, shown: list[Message], most: int | None = None) -> None:
        """Summarise up to the message `end`, from the messages as they are `shown`.

        A piece has at `most` so many characters. After a refusal, all later pieces are smaller.
        """
        # With no reader, every turn is labelled, so the model sees none of its own to continue.
        turns = render("", shown[self.covered : end])
        transcript = "\n\n".join(turn.text for turn in turns)
        files = _placed_files(transcript, shown[self.covered : end])
        without_files = False
        while rest := transcript[self.offset :]:
            size = self.ctx.state.get(self.size_key, len(rest))
            piece = _first_piece(rest, min(size, most or size))
            media = tuple(item for at, item in files if 0 <= at - self.offset < len(piece))
            try:
                self.text = await self._ask(piece, () if without_files else media)
            except AgentError as error:
                if not Failure.of(error).is_refusal:
                    raise
                if without_files or not media:
                    self._ask_less(error, len(piece), end)
                without_files = bool(media) and not without_files
            else:
                if without_files:
                    labels = ", ".join(item.label for item in media)
                    self.text += f"\n{prompts.FILES_NOT_SUMMARISED.format(files=labels)}"
                self.offset, without_files = self.offset + len(piece), False
            self._save()
        self.covered, self.offset = end, 0
        self._save()

    def _ask_less(self, refusal: AgentError, refused_size: int, end: int) -> None:
        too_long = isinstance(refusal, ContextOverflow) or refusal.status == 413
        if too_long and refused_size > SMALLEST_PIECE:
            self.ctx.state[self.size_key] = refused_size // 2
            return
        # Size is not the cause. A resume asks again, and the next turn goes on past a note.
        self.ctx.state.pop(self.size_key, None)
        self.text = f"{self.text}\n{prompts.NOT_SUMMARISED}".lstrip()
        self.covered, self.offset = end, 0
        self._save()
        raise ModelError(
            f"The summariser refused {refused_size:,} characters of the conversation: "
            f"{refusal.message} Give Summary(model=) another model, and resume. "
            "A new message goes on without that part."
        ) from refusal.__cause__

    async def _ask(self, piece: str, media: tuple[Media, ...]) -> str:
        messages = render("", [*self.as_messages(), Message("user", piece, media=media)])
        request = ModelRequest(instruction=self.settings.instruction, messages=messages)
        try:
            response = await self.ctx.generate(
                request, model=self.settings.model, private=True, check=_check_summary
            )
        except ReplyCutOff as error:  # The kernel advises allow_cutoff, which a summary ignores.
            text = "The summary was cut short. Raise the max_tokens= of its model, and resume."
            raise ReplyCutOff(text) from error.__cause__
        return response.text

    def as_messages(self) -> list[Message]:
        return [Message("user", prompts.SUMMARY.format(text=self.text))] if self.text else []

    def _save(self) -> None:
        fingerprint = _fingerprint(self.messages[: self.covered])
        self.ctx.state[self.key] = self.covered, fingerprint, self.text, self.offset


def _placed_files(transcript: str, messages: list[Message]) -> list[tuple[int, Media]]:
    """Each file of `messages`, with the place in `transcript` where its message begins."""
    files: list[tuple[int, Media]] = []
    end = 0
    for message in messages:
        start = min(end, len(transcript) - 1)
        if message.text and (found := transcript.find(message.text, end)) >= 0:
            start, end = found, found + len(message.text)
        files += [(start, item) for item in message.media]
    return files


def _first_piece(text: str, size: int) -> str:
    """At most `size` characters, ending between paragraphs or words if that costs under half."""
    if len(text) > size:
        for separator in "\n\n", "\n", " ":
            if (end := text.rfind(separator, size // 2, size)) > 0:
                return text[: end + len(separator)]
    return text[:size]


def _check_summary(response: ModelResponse) -> None:
    if not response.text.strip():
        raise ModelError("The model wrote an empty summary. Resume, or try another model.")


def check_history(history: History | None) -> HistoryFunction | None:
    """`history` as a function of the messages, and perhaps of the context."""
    function = Window(history) if isinstance(history, int) else history
    if function is not None and not callable(function):
        raise UsageError(
            f"history is {history!r}. Give Window(20), Summary(), or a function of the messages."
        )
    return function


async def apply_history(
    history: HistoryFunction,
    ctx: InvocationContext,
    messages: list[Message],
    truncation_level: int,
    just_refused: bool,
) -> tuple[list[Message], bool]:
    """What `history` keeps, halved `truncation_level` times, and whether it can be shortened more.

    If the last request was `just_refused` as too long, this one has fewer messages.
    """
    if isinstance(history, Summary):
        summary = StoredSummary(history, ctx, messages)
        if truncation_level:
            size = min(_count(messages), history.after) >> truncation_level
            while just_refused and size >= max(1, _count(messages[summary.covered :])):
                size //= 2
            kept = await summary.shorten(max(1, size), max(1, min(history.keep, size // 2)))
        else:
            kept = await _call(history, ctx, messages)
        recent = from_index(messages, StoredSummary(history, ctx, messages).covered)
    else:
        kept = await _call(history, ctx, messages)
        if truncation_level:
            kept = await _call(Window(max(1, _count(kept) >> truncation_level)), ctx, kept)
        recent = kept
    return kept, len(Window(1)(recent)) < len(recent)


async def _call(
    history: HistoryFunction, ctx: InvocationContext, messages: list[Message]
) -> list[Message]:
    """What `history` keeps, and the result of each call that it keeps."""
    kept = await resolved(history(messages.copy(), *[ctx] * takes_context(history)))
    kept = list(kept) if isinstance(kept, Iterable) else [kept]
    if not all(isinstance(message, Message) for message in kept):
        raise UsageError(f"A history function must return a list of Messages, not {kept!r:.80}.")
    unanswered = {call.id for m in kept for call in m.tool_calls} - {m.call_id for m in kept}
    return kept + [m for m in messages if m.call_id in unanswered]


def _count(messages: list[Message]) -> int:
    """How many messages there are, if a call and its results are one."""
    return sum(message.role != "tool" for message in messages)


def start_of_last(size: int, messages: list[Message]) -> int:
    for at in range(len(messages) - 1, 0, -1):
        size -= messages[at].role != "tool"
        if size == 0:
            return at
    return 0


def from_index(messages: list[Message], start: int) -> list[Message]:
    """The messages from `start` on, and the user's latest even if it is earlier.

    A message that steers a run adds to the one before it, so that one is kept too.
    """
    earlier: list[Message] = []
    for at in range(len(messages) - 1, -1, -1):
        if messages[at].role == "user" and not messages[at].agent:
            if at < start:
                earlier.insert(0, messages[at])
            if not messages[at].steers:
                break
    return earlier + messages[start:]


def _fingerprint(messages: list[Message]) -> str:
    return digest([message.text for message in messages])
