"""A recording: what models, tools and people answered, by what they were asked."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from retinue.analysis.changes import common_start
from retinue.analysis.messages import topic_of
from retinue.kernel import (
    IMPORTED,
    SHARED,
    Actions,
    Answer,
    Caller,
    Denied,
    Deny,
    Failure,
    Media,
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Operation,
    Pending,
    Reply,
    Retry,
    RunInContext,
    RunLog,
    SessionLog,
    StepLog,
    ToolError,
    ToolResult,
    Value,
    Write,
    digest,
    render,
    to_jsonable,
    visible,
)
from retinue.sessions.tasks import without_parents
from retinue.testing.replay.guarded import GuardedRun, guard_removed_text
from retinue.tools.toolset import LISTING_STEP, LISTING_STEPS, REVISION_STEP, revision_key

T = TypeVar("T")

CALL_MODEL = "call_model"  # The tool that stands for a plain function's model call.
INNER = "inner:"  # Starts the id of a run that the orchestrator began itself.
FOREIGN = "foreign-"  # Starts the id of a run that is one call of a crew in another framework.
PERSONA = "persona"  # The name of the model through which a persona answers such a crew.
_MEANT = (ToolError.code, Denied.code)  # The failures that are no crash.


class MessageChain(NamedTuple):
    """A request's last message, linked to those before it. `key` stands for them all."""

    key: str
    last: Any = None
    before: MessageChain | None = None

    def then(self, message: Message, *, named: bool) -> MessageChain:
        # A call's id comes from its position in its session, and says nothing of the request.
        calls = tuple(call.replace(id="") for call in message.tool_calls)
        message = message.replace(
            agent=message.agent if named else "",
            text=without_parents(message.text),
            task_id="",
            call_id="",
            opaque=None,
            tool_calls=calls,
        )
        plain = to_jsonable(message)
        return MessageChain(digest([self.key, _whole_numbers(plain)], size=16), plain, self)

    def messages(self) -> list[Any]:
        found, link = [], self
        while link.before is not None:
            found.append(link.last)
            link = link.before
        return found[::-1]


class MessageChains:
    """Each agent's last request, so that the next one costs only what it adds."""

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[list[Message], list[MessageChain]]] = {}

    def of(self, agent: str, messages: Sequence[Message], *, named: bool) -> MessageChain:
        before, links = self._last.pop((agent, named), ([], [MessageChain("")]))
        messages = list(messages)
        del links[common_start(before, messages) + 1 :]
        for message in messages[len(links) - 1 :]:
            links.append(links[-1].then(message, named=named))
        self._last[agent, named] = messages, links
        return links[-1]


class Question(NamedTuple):
    """What was asked of the model of the agent `name`, or of that tool, step or remote agent."""

    kind: Literal["model", "tool", "step", "agent", "person"]
    name: str
    content: Any
    place: str = ""  # A key in the call tree, to ask for only what was recorded there.
    by_content: bool = False  # Its `name` is only a label, which another crew file may change.
    chain: MessageChain | None = None  # A model's messages, which `content` leaves out.

    @property
    def whole(self) -> Any:
        return self.content | {"messages": self.chain.messages()} if self.chain else self.content

    @property
    def key(self) -> str:
        name = "" if self.by_content else self.name
        content = [_whole_numbers(self.content), self.chain and self.chain.key]
        return digest([self.kind, name, content, self.place], size=16)


class ToolAnswer(Value, frozen=True):
    """What a tool gave and did. If its outcome was `unseen`, the same call is next in doubt."""

    result: ToolResult
    writes: Sequence[Write] = ()
    media: tuple[Media, ...] = ()
    unseen: bool = False


class StepAnswer(Value, frozen=True):
    step: StepLog
    actions: Actions | None


class Crash(NamedTuple):
    """A tool or an agent raised something other than a `ToolError`."""

    kind: Literal["tool", "agent"]
    name: str
    reason: str


class MadeCall(NamedTuple):
    """A call or a decision, as far as it is the same whatever answers it."""

    kind: str
    name: str
    path: tuple[str, ...]


class ModelExchange(NamedTuple):
    """A model call of a crew in another framework. A call that failed has no `response`."""

    request: ModelRequest
    response: ModelResponse | None


class TurnInput(NamedTuple):
    message: str
    state: dict[str, Any]
    media: tuple[Media, ...] = ()
    caller: Caller | None = None


class Recording:
    """A recording never changes once it is read, so any number of tests may share one."""

    def __init__(self) -> None:
        self.questions: dict[str, Question] = {}
        self.answers: dict[str, list[Any]] = defaultdict(list)  # By the question's key, in order.
        self.listings: dict[str, str] = {}  # By toolset.
        self.models: dict[str, str] = {}  # The name of the model that was asked, by question.
        self.turns: list[TurnInput] = []
        self.signals: dict[str, list[Any]] = {}  # By name, the result of each wait for it.
        self.is_imported = False
        self.chains = MessageChains()  # Used only while it is read.
        self.calls: list[MadeCall] = []  # What a replay is expected to do again.
        self.exchanges: list[ModelExchange | str] = []  # A name stands for a call of that function.
        self.crashes: set[Crash] = set()
        self.guarded: list[GuardedRun | None] = []  # For each run that called an agent.
        # Format 1 has no request for a failed model call, so its run's message, its key and its
        # agent identify the call.
        self.failures: dict[tuple[str, str, str], Failure] = {}

    def add(self, question: Question, answer: Any) -> None:
        key = question.key
        self.questions[key] = question
        self.answers[key].append(answer)


class AnswerCache:
    """Hands out answers in order, once each. A call that is made again gets the same one again.

    A call is made again after a crash, and `explore` makes each again in another order.
    """

    def __init__(self, earlier: AnswerCache | None = None) -> None:
        self._given: dict[Hashable, dict[str, int]] = defaultdict(dict)  # By position and question.
        self._used: Counter[str] = Counter()
        if earlier is not None:
            self._given.update({key: given.copy() for key, given in earlier._given.items()})
            self._used.update(earlier._used)

    def take(self, position: Hashable, question: str, answers: Sequence[T]) -> T | None:
        """The answer for the call at `position`, or None if `answers` are used up."""
        given = self._given[position]
        if question not in given:
            given[question] = self._used[question]
            self._used[question] += 1
        return answers[given[question]] if given[question] < len(answers) else None

    def release(self, position: Hashable, *, but: str) -> None:
        """Put back what other questions took at `position`."""
        given = self._given[position]
        for question in given.keys() - {but}:
            del given[question]
            self._used[question] -= 1


def ask_alike(a: ModelRequest, b: ModelRequest) -> bool:
    """Whether the two ask the same, but for agents' names, which an import does not have."""
    shared = common_start(a.messages, b.messages)
    a, b = (request.replace(messages=request.messages[shared:]) for request in (a, b))
    return model_question(IMPORTED, a).key == model_question(IMPORTED, b).key


def imported_question(request: ModelRequest, chains: MessageChains | None = None) -> Question:
    """As much of `request` as an imported conversation can hold."""
    bare = ModelRequest(instruction=request.instruction, messages=request.messages)
    return model_question(IMPORTED, bare, chains=chains)


def is_foreign(run_id: str) -> bool:
    return run_id.removeprefix(INNER).startswith(FOREIGN)


def model_question(
    agent: str, request: ModelRequest, run_id: str = "", chains: MessageChains | None = None
) -> Question:
    named = agent != IMPORTED and not is_foreign(run_id)
    chain = (chains or MessageChains()).of(agent, request.messages, named=named)
    rest = to_jsonable(request.replace(messages=[], tools=list(request.tools)))
    return Question("model", agent, rest, by_content=is_foreign(run_id), chain=chain)


def person_question(step: StepLog, pending: Pending) -> Question:
    # An approval's prompt may hold a warning that is true of one machine only, and its arguments
    # a default that differs each time. The model's own call has neither.
    subject = pending.prompt if step.kind == "ask" else _subject(step)
    return Question("person", step.path[-1], [pending.kind, subject])


def _subject(step: StepLog) -> list[Any]:
    return [step.name, step.proposed.arguments if step.proposed else step.operation.digest]


def step_question(operation: Operation) -> Question:
    return Question("step", operation.name, operation.digest)  # A journal has no more of it.


def calls_in(run: RunLog, *, finished: bool) -> Iterator[MadeCall]:
    """What `run` asked of models, tools, steps, agents and people, or only what has an answer."""
    steps = [*run.steps().values()]
    parents = {step.parent for step in steps}
    if run.status == "blocked":
        yield MadeCall("block", run.reply.text, ())
    if finished and guard_removed_text(run):
        # A replay asks no judge and may find no remark. It may also be blocked sooner.
        steps = [s for s in steps if not run.is_checking(s.key) or _replaced(run, s)]
        # A guard that empties a reply erases what inner ones made of it, so a replay stops at them.
        emptied = [s.key for s in steps if s.key in run.checks and s.result == ""]
        steps = [s for s in steps if s.key not in emptied[1:]]
        steps = [] if run.status == "blocked" else steps
    for step in steps:
        for pending, decision in step.asked:
            if pending.kind != "in_doubt" and (decision is not None or not finished):
                yield MadeCall(pending.kind, pending.tool or step.path[-1], step.path)
        if finished and (step.status not in ("ok", "failed") or _is_plumbing(run, step)):
            continue
        if step.kind in ("model", "tool", "step", "wait"):
            yield MadeCall(
                step.kind, step.path[-1] if step.kind == "model" else step.name, step.path
            )
        # An agent that made calls counts through them, so that a chain may be renamed or split.
        elif step.kind == "call" and not (finished and (step.key in parents or step.key == "0")):
            yield MadeCall("agent", step.name, step.path[:-1])


def _replaced(run: RunLog, check: StepLog) -> bool:
    return check.key in run.checks and isinstance(check.result, str)


def _is_plumbing(run: RunLog, step: StepLog) -> bool:
    # In format 1, which has `shared`, a plain function announced each tool call in a step.
    announces = run.start.shared is not None and step.name == "announce"
    return step.kind == "step" and (announces or step.name in LISTING_STEPS)


def crashes_in(run: RunLog) -> Iterator[Crash]:
    """The agents of `run` that crashed, each where its error arose."""
    for step in run.steps().values():
        failure = step.failure if (step.kind, step.status) == ("call", "failed") else None
        if failure and failure.path == step.path and failure.code not in _MEANT:
            yield Crash("agent", step.name, f"{failure.type_name}: {failure.message}")


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def recording_of(log: SessionLog) -> Recording:
    recording, known = Recording(), set[str]()
    unanswered: list[TurnInput] = []
    for context in log.in_context():
        start, state = context.run.start, visible(context.state)
        steps = context.run.steps()
        _add_run(recording, context, steps)
        if start.run_id.startswith(INNER) or start.task_id:
            continue
        given = {write.key: state[write.key] for write in start.writes if write.key in state}
        turn = TurnInput(start.message, given, start.media, start.caller)
        if start.agent == IMPORTED:
            recording.is_imported = True
            unanswered.append(turn)
            if not context.requests:  # A model reads such a message together with the next.
                continue
            text, media = (t.message for t in unanswered), (t.media for t in unanswered)
            turn, unanswered = TurnInput("\n\n".join(text), {}, sum(media, ())), []
            _add_silence(recording, context, steps)
        recording.turns.append(turn)
        # A replay starts with the first state, and with the shared keys that others had set.
        for key in state:
            if not recording.turns[1:] or (key.startswith(SHARED) and key not in {*known, *given}):
                recording.turns[0].state[key] = state[key]
        known.update(state, (write.key for step in steps.values() for write in step.writes))
    return recording


def _add_silence(recording: Recording, context: RunInContext, steps: dict[str, StepLog]) -> None:
    """An imported turn may end on a tool's result, after which a replay asks the model again."""
    messages = [*context.messages, *(m for step in steps.values() for m in step.messages)]
    if messages[-1].role == "tool":
        *_, (last,) = context.requests.values()
        request = last.replace(messages=render(IMPORTED, messages))
        recording.add(imported_question(request, recording.chains), ModelResponse())


def _add_run(recording: Recording, context: RunInContext, steps: dict[str, StepLog]) -> None:
    run = context.run
    guarded = GuardedRun(context, steps) if guard_removed_text(run) else None
    if run.called and not is_foreign(run.id):
        recording.guarded.append(guarded)
    if not is_foreign(run.id):
        recording.calls += (c for c in calls_in(run, finished=True) if c.name != IMPORTED)
    elif (only := steps.get("0.0")) and only.status in ("ok", "failed"):
        asked = context.requests.get(only.key)
        recording.exchanges.append(ModelExchange(asked[-1], only.result) if asked else only.name)
        if only.model == PERSONA:
            return
    recording.crashes.update(crashes_in(run))
    # Equal calls are answered in the order in which they were made, as a replay will make them.
    for key in dict.fromkeys([*context.requests, *run.invoked, *run.called, *steps]):
        step = steps[key]
        for pending, decision in step.asked:
            if decision is not None:
                recording.add(person_question(step, pending), decision)
        if any(attempt.inherited for attempt in step.attempts):
            # However the doubt was settled, a replay that tries again gets what came of that.
            recording.add(Question("person", step.path[-1], ["in_doubt", _subject(step)]), Retry())
        if any(isinstance(decision, Answer | Deny) for _, decision in step.asked):
            continue
        if step.kind == "model":
            response = guarded.response(step) if guarded else step.result
            _add_model_call(recording, context, step, response)
        elif step.kind == "step" and step.name not in LISTING_STEPS:
            _add_step(recording, run, step)
        elif step.status != "ok" or step.task_id:
            continue
        elif step.kind == "tool":
            _add_tool_call(recording, step, unseen=run.done[key].unseen)
        elif step.kind == "wait" and not run.id.startswith(INNER):
            recording.signals.setdefault(step.name, []).append(step.result)
        elif step.kind == "call":
            reply = Reply(step.result.text, media=run.media(key))
            recording.add(Question("agent", step.name, topic_of(run, steps, key)), reply)
        elif step.kind == "step" and step.name == LISTING_STEP:
            recording.listings |= step.result
        elif step.kind == "step" and step.name == REVISION_STEP:
            recording.listings |= {revision_key(n, run, key): t for n, t in step.result.items()}


def _add_model_call(
    recording: Recording, context: RunInContext, step: StepLog, response: ModelResponse | None
) -> None:
    agent, failure, requests = step.path[-1], step.failure, context.requests.get(step.key, ())
    if response is None and not (failure and isinstance(failure.error(), ModelError)):
        return
    # A filter or a resume may have asked several times, and only the last answer is stored.
    own = partial(model_question, agent, run_id=context.run.id)
    ask = imported_question if agent == IMPORTED else own
    questions = [ask(request, chains=recording.chains) for request in requests]
    for question in {question.key: question for question in questions}.values():
        recording.add(question, failure or response)
        recording.models[question.key] = step.model
    if failure and not questions:
        recording.failures[context.run.start.message, step.key, agent] = failure


def _add_step(recording: Recording, run: RunLog, step: StepLog) -> None:
    if step.status == "ok" or step.failure:
        done, question = run.done.get(step.key), step_question(step.operation)
        for place in "", step.key:
            recording.add(
                question._replace(place=place), StepAnswer(step, done.actions if done else None)
            )


def _add_tool_call(recording: Recording, step: StepLog, *, unseen: bool) -> None:
    if step.call is None or step.result.malformed:
        return
    answer = ToolAnswer(step.result, step.writes, step.messages[-1].media, unseen)
    recording.add(Question("tool", step.call.name, step.call.arguments), answer)
    if step.result.is_error:
        recording.crashes.add(Crash("tool", step.call.name, step.result.text))
