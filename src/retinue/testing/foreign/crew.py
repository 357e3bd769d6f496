"""A crew under test: each of its model calls and named functions becomes a run of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from retinue.agents import FunctionAgent
from retinue.kernel import (
    BaseAgent,
    InvocationContext,
    Limits,
    Message,
    Model,
    ModelChoice,
    ModelResponse,
    ToolCall,
    ToolError,
    UsageError,
    digest,
    total,
)
from retinue.models.serving.common import ServedRequest
from retinue.models.serving.responses import response_id
from retinue.runner import Runner, RunResult
from retinue.sessions.names import new_id
from retinue.testing.foreign.agent import RequestAgent, comparable
from retinue.testing.foreign.routes import UNNAMED, Routes, addressee, speaker
from retinue.testing.function.calls import CalledTool
from retinue.testing.replay.filter import Replay
from retinue.testing.replay.playback import ReplayMiss
from retinue.testing.replay.recording import FOREIGN, MadeCall, ModelExchange, model_question
from retinue.testing.system.report import ToolUse
from retinue.testing.system.watch import RunWatcher


class ForeignCrew:
    """Answers one try of a test. The runs that it starts get that try's personas and replay.

    `names` are those of the crew, and `prompts` their fragments. A model's call is handed to the
    crew if it is for one of `names`, of the `functions` that are recorded, or `allowed`.
    """

    def __init__(
        self,
        watcher: RunWatcher,
        replay: Replay,
        *,
        names: Collection[str],
        prompts: Mapping[str, str],
        functions: Collection[str],
        allowed: Collection[str],
        model: ModelChoice | None,
        limits: Limits | None,
    ) -> None:
        self.watcher, self.replay = watcher, replay
        self.names, self.prompts = names, prompts
        self.functions, self.allowed = functions, allowed
        self.model, self.limits = model, limits or Limits()
        self.is_live = replay.playback.live
        self.parameters: dict[str, dict[str, Any]] = {}  # Of each tool that a model was offered.
        self._exchanges: list[ModelExchange | str] = []
        self._asked: Counter[str] = Counter()
        self._callers: dict[str, str] = {}  # The agent whose model last called each tool.
        self._opaque: dict[str, object] = {}  # By call id.
        self._conversations: dict[str, list[Message]] = {}  # By response id.

    async def answer(self, served: ServedRequest, upstream: Model) -> tuple[ModelResponse, str]:
        """The reply to a request, and an id for it. Ids are the same in every try."""
        given = served.request
        if previous := served.settings.get("previous_response_id"):
            if previous not in self._conversations:
                raise UsageError(f"The response {previous!r:.80} was not given in this test.")
            given = given.replace(messages=[*self._conversations[previous], *given.messages])
        request, name = comparable(given, self._opaque), speaker(self.prompts, given)
        self.parameters |= {t.name: t.parameters.get("properties", {}) for t in request.tools}
        key = model_question("", request).key
        self._asked[key] += 1
        id, place = digest([key, self._asked[key]], size=12), len(self._exchanges)
        self._exchanges.append(ModelExchange(request, None))
        agent = RequestAgent(name, request, self.model or upstream, self.allowed)
        result = await self._run(agent, f"request {key}")
        log = next(run.log for run in self.watcher.runs if run.log.id == result.run_id)
        asked = [step.result for step in log.steps().values() if step.kind == "model"]
        response: ModelResponse = asked[-1] if asked else ModelResponse(result.text)
        calls = [c.replace(id=f"call_{id}{n}") for n, c in enumerate(response.tool_calls)]
        self._exchanges[place] = ModelExchange(request, response)
        for call in calls:
            self._check(name, call)
            self._callers[call.name], self._opaque[call.id] = name, response.opaque
        said = Message("assistant", response.text, tool_calls=tuple(calls))
        self._conversations[response_id(id)] = [*given.messages, said]
        return response.replace(tool_calls=calls), id

    async def call(self, name: str, arguments: dict[str, Any], live: Callable[..., Any]) -> Any:
        """The result of a function that is recorded. `live` takes the arguments, and runs it."""

        async def use(ctx: InvocationContext) -> str:
            results.append(await ctx.call_tool(CalledTool(name, live), ToolCall(name, arguments)))
            return ""

        results: list[Any] = []
        agent = FunctionAgent(use, name="member")
        agent.name = self._callers.get(name, UNNAMED)
        self._exchanges.append(name)
        await self._run(agent, f"call {digest([name, arguments])}")
        if results[0].is_error:
            raise ToolError(results[0].text)
        return results[0].output

    def is_handed(self, call: ToolCall) -> bool:
        return (
            self.replay.effects.live_tools
            or call.name in (*self.functions, *self.allowed)
            or addressee(call, self.names) in self.names
        )

    @cached_property
    def recorded_calls(self) -> list[MadeCall]:
        """The recording's calls, under the names that today's crew gives their agents."""
        try:
            return self.routes(self.replay.playback.recording.exchanges).calls
        except (
            UsageError
        ):  # Two entries match a recorded request. If it is made, that is the error.
            return [MadeCall("model", UNNAMED, ())] * len(self.replay.playback.recording.exchanges)

    def routes(self, exchanges: list[ModelExchange | str] | None = None) -> Routes:
        """Who spoke to whom in `exchanges`, by default those of this try."""
        exchanges = self._exchanges.copy() if exchanges is None else exchanges
        return Routes(exchanges, self.names, self.prompts, self.is_handed)

    def own_tool_calls(self, routes: Routes) -> Iterator[ToolUse]:
        """The calls that the crew carried out unseen, as they were allowed or tools were live."""
        for visit, call in routes.tools:
            if call.name not in self.functions and self.is_handed(call):
                result = routes.results.get(id(call), Message("tool"))
                yield ToolUse(
                    agent=visit.name,
                    name=call.name,
                    arguments=call.arguments,
                    result=None if result.is_error else result.text,
                    error=result.text if result.is_error else None,
                    effect=call.name not in self.allowed,
                )

    def bypassed(self, routes: Routes) -> set[str]:
        """The recorded functions that never ran, though a call of their name got a result."""
        answered = {call.name for _, call in routes.tools if id(call) in routes.results}
        called = {call.name for call in routes.calls if call.kind == "tool"}
        return answered.intersection(self.functions) - called

    def _check(self, agent: str, call: ToolCall) -> None:
        if self.is_handed(call):
            return
        fix = (
            f"Record and replay its function with --tool module:{call.name} (tools=), let it run "
            f"with --allow-tool {call.name} (allow_tools=), or let all run with --live-tools."
        )
        if (to := addressee(call, self.names)) is not None:
            fix = (
                f"The crew has no agent {to!r}. If there is one, name it there with its prompt_has."
            )
        miss = ReplayMiss(f"The call of {call.name!r} by {agent!r} was kept from the crew. {fix}")
        self.replay.playback.misses.append(miss)
        raise miss

    async def _run(self, agent: BaseAgent, message: str) -> RunResult:
        """Run `agent`, within what the test's other runs have left of its limits."""
        usage = total(run.log.usage for run in self.watcher.runs)
        tools = sum(isinstance(exchange, str) for exchange in self._exchanges)
        used = {"model_calls": len(self._exchanges) - tools, "tool_calls": tools}
        used |= {"tokens": usage.input_tokens + usage.output_tokens}
        for name, amount in (*used.items(), ("cost", usage.cost or 0)):
            if (most := getattr(self.limits, name)) is not None and amount > most:
                raise self.limits.exceeded(name, [], ())
        runner = Runner(agent, limits=Limits(cost=self.limits.cost))
        with self.watcher.joined():
            return await runner.run(message, run_id=FOREIGN + new_id())
