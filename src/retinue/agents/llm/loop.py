"""The loop of an LlmAgent: ask the model, answer its calls, and again, until it has replied."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

from retinue.agents.function import resolved
from retinue.agents.llm import template
from retinue.agents.llm.fitting import ReadResultTool, fitter_for
from retinue.agents.llm.history import HistoryFunction, apply_history
from retinue.agents.llm.malformed import MAX_RETRIES, gave_up
from retinue.agents.llm.offer import Offer
from retinue.agents.llm.toolbox import OutputTool
from retinue.kernel import (
    BadCall,
    ContextOverflow,
    InvocationContext,
    Message,
    ModelRequest,
    ModelResponse,
    Reply,
    UsageError,
    choices,
    fix_surrogates,
)

Instruction = str | Callable[[InvocationContext], str | Awaitable[str]]


class LoopOptions(Protocol):
    """The attributes of an `LlmAgent` that its loop reads."""

    name: str
    output_key: str | None
    instruction: Instruction
    tool_choice: str | None
    include_previous_history: bool
    history: HistoryFunction | None
    parallel_tool_calls: bool
    allow_cutoff: bool
    allow_silence: bool


class ToolLoop:
    """One activation of an agent. Where its tools may change, `renew` gives each later offer."""

    def __init__(
        self,
        agent: LoopOptions,
        ctx: InvocationContext,
        offer: Offer,
        renew: Callable[[], Awaitable[Offer]] | None = None,
    ) -> None:
        self.agent = agent
        self.ctx = ctx
        self.offer = offer
        self.renew = renew
        self.choice = agent.tool_choice
        self.allow_silence = agent.allow_silence
        self.retries = 0  # Malformed responses in a row.
        self.first_own = 0 if agent.include_previous_history else len(ctx.messages)
        self.history = None if agent.history is None else ShortenedHistory(agent.history)

    async def run(self) -> Reply | str:
        while True:
            allow_cutoff = self.agent.allow_cutoff and self.offer.schema is None
            try:
                response = await self.ctx.generate(
                    self._build, check=self._check, allow_cutoff=allow_cutoff
                )
            except ContextOverflow as error:
                if not (self.history and self.history.shorten_more()):
                    raise self._with_advice(error) from error.__cause__
                continue
            try:
                if not response.tool_calls:
                    return self.offer.text_reply(response)
                if (reply := await self._answer(response)) is not None:
                    return reply
            except BadCall as fault:
                self.ctx.say(Message("user", fault.message, self.agent.name))
                self.retries += 1
            if self.retries > MAX_RETRIES:
                raise gave_up("its arguments or a direct result did not fit.")
            if self.history:
                self.history.just_refused = False
            if self.renew:
                self.offer = await self.renew()

    async def _answer(self, response: ModelResponse) -> Reply | None:
        """Run the calls. Returns the reply, if one of them has ended the agent's turn."""
        toolbox, calls = self.offer.toolbox, response.tool_calls
        if self.choice and self.choice != "none" and not toolbox.fault(calls):
            self.choice = None
        answered = await toolbox.answer(self.ctx, calls, self.agent.parallel_tool_calls)
        reply = self.offer.tool_reply(response, answered)
        malformed = [result.malformed for _, result in answered]
        self.retries = self.retries + 1 if any(malformed) else 0
        self.allow_silence = self.allow_silence or not (all(malformed) or self._has_old_output())
        return reply

    def _has_old_output(self) -> bool:
        """Whether silence would let other agents take an earlier turn's output for this turn's."""
        key, log = self.agent.output_key, self.ctx.run_log
        if key is None or key not in log.earlier_writes.get(self.agent.name, ()):
            return False
        given = (write.key for write in log.start.writes)
        return key not in self.ctx.state.written(in_run=True).union(given)

    async def _build(self, ctx: InvocationContext) -> ModelRequest:
        agent, offer, messages = self.agent, self.offer, ctx.messages
        if isinstance(instruction := agent.instruction, str):
            instruction = template.fill(instruction, ctx)
        elif not isinstance(instruction := await resolved(instruction(ctx)), str):
            raise UsageError(f"An instruction function must return text, not {instruction!r}.")
        if offer.guidance:
            instruction = f"{instruction}\n\n{offer.guidance}" if instruction else offer.guidance
        if not agent.include_previous_history:
            since = messages[self.first_own :]
            messages = [Message("user", ctx.message, media=ctx.media)]
            if since:
                messages += _own(agent.name, since)
        tools = offer.toolbox.specs
        request = ModelRequest(
            instruction=fix_surrogates(instruction),
            messages=messages,
            tools=tools,
            output_schema=offer.schema.json if offer.schema and not tools else None,
        )
        if self.choice:
            request = self._with_choice(request)
        return await self.history.apply(ctx, request) if self.history else request

    def _check(self, response: ModelResponse) -> ModelResponse:
        """Runs inside the model step, so the journal holds the verdict and a replay repeats it."""
        if self.history and self.history.fitter:
            self.history.fitter.learn(response)
        if self.choice == "none":  # Some servers ignore the choice.
            response = _without_calls(response)
        elif self.choice and self.offer.toolbox.specs and not response.tool_calls:
            response = response.replace(finish="malformed")
        if not (response.tool_calls or self.offer.is_answer(response.text, self.allow_silence)):
            response = response.replace(finish="malformed")
        if self.retries == MAX_RETRIES:  # A step that fails is not stored, so a resume asks again.
            self.offer.check_last_try(response)
        return response

    def _with_choice(self, request: ModelRequest) -> ModelRequest:
        choice, tools = self.choice, self.offer.toolbox.tools
        check_choice(self.agent, tools)
        if choice == "none" and self.offer.schema and tools:
            choice = OutputTool.NAME  # Its answer is such a call.
        # Reading an old result again is not the call that was required.
        specs = [s for s in request.tools if not isinstance(tools[s.name], ReadResultTool)]
        return request.replace(tools=specs, tool_choice=choice if specs else None)

    def _with_advice(self, error: ContextOverflow) -> ContextOverflow:
        fix = "Shorten the message, the instruction or the tools' results (max_result=)"
        if self.history is None:
            fix = "Give the agent history=Summary(tokens=...) or Window(tokens=...)"
        return ContextOverflow(
            f"{error.message} {fix}, or use a model with a larger context window."
        )


class ShortenedHistory:
    """An agent's `history=` in one activation. Each request that is too long shortens the next."""

    def __init__(self, history: HistoryFunction) -> None:
        self.history = history
        self.fitter = fitter_for(history)
        self.halvings = 0
        self.can_shorten = True
        self.just_refused = False

    def shorten_more(self) -> bool:
        """The provider found the request too long. Returns whether another is worth sending."""
        self.halvings, self.just_refused = self.halvings + 1, True
        return self.can_shorten

    async def apply(self, ctx: InvocationContext, request: ModelRequest) -> ModelRequest:
        self.can_shorten = False  # If a summary's own request overflows, asking again is no use.
        if self.fitter:
            request, self.can_shorten = await self.fitter.fit(ctx, request, self.just_refused)
            return request
        messages, self.can_shorten = await apply_history(
            self.history, ctx, list(request.messages), self.halvings, self.just_refused
        )
        return request.replace(messages=messages)


def check_choice(agent: LoopOptions, names: Collection[str]) -> None:
    if agent.tool_choice not in (None, "required", "none", *names):
        raise UsageError(
            f"The tool_choice of {agent.name!r} is {agent.tool_choice!r}, which is no tool of "
            f"its own. {choices(str(agent.tool_choice), [*names, 'required', 'none'])}"
        )


def _own(agent: str, messages: list[Message]) -> list[Message]:
    return [message for message in messages if message.agent == agent or message.steers]


def _without_calls(response: ModelResponse) -> ModelResponse:
    """`response` with each call withheld, but for one that gives the output."""
    calls = [
        call.replace(withheld=call.withheld or call.name != OutputTool.NAME)
        for call in response.tool_calls
    ]
    return response.replace(tool_calls=tuple(calls))
