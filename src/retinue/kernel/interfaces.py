"""What users implement (agents, models, tools and filters), and the context that each is given.

They share a file because each one's signatures name the others. The rest of the context is in
`context`.
"""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    TypeAlias,
    TypedDict,
    runtime_checkable,
)

from retinue.kernel.context import BaseContext
from retinue.kernel.hooks import Hooks
from retinue.kernel.journal.state import Reducers
from retinue.kernel.types.errors import UsageError, choices
from retinue.kernel.types.jsonable import fix_surrogates
from retinue.kernel.types.messages import (
    ModelRequest,
    ModelResponse,
    Reply,
    ToolCall,
    ToolResult,
    ToolSpec,
    identifier,
)
from retinue.kernel.types.pending import Reconcile
from retinue.kernel.types.value import Deps, Output, Value

MAX_NAME = 128

ModelChoice: TypeAlias = """(
    Model
    | ForeignModel
    | str
    | Callable[[InvocationContext], Model | ForeignModel | str | Awaitable[Model | str]]
)"""
Branch: TypeAlias = (
    "BaseAgent | str | tuple[BaseAgent | str, str] | Callable[[InvocationContext], Awaitable[Any]]"
)


class InvocationContext(BaseContext[Deps]):
    """A view of the run from one position in its call tree, and the verbs.

    The verbs are `call`, `parallel`, `step`, `ask`, `sleep`, `wait_for`, `generate` and
    `call_tool`. Each is recorded, and a resume takes its result from the journal. One that fails
    raises `AgentError`.
    """

    __slots__ = ()

    @abstractmethod
    def call(
        self, agent: BaseAgent[Output] | str, message: str | None = None
    ) -> Coroutine[Any, Any, Reply[Output]]:
        """Run `agent`, or the sub-agent of that name, and follow its transfers.

        With no `message` it joins this conversation. With one it is a delegation: a private
        conversation of that message alone. State is shared either way.
        """

    @abstractmethod
    async def parallel(
        self,
        calls: Iterable[Branch],
        *,
        max_concurrency: int | None = None,
        on_error: Literal["raise", "continue"] = "raise",
        reducers: Reducers | None = None,
    ) -> list[Reply]:
        """Run agents, `(agent, message)` pairs or `async fn(ctx)` as isolated branches.

        Every branch runs to its end. They merge, and reply, in the order given. A write to a key
        in `reducers` is an update, which `reducer(current, update)` folds in.
        """

    @abstractmethod
    def generate(
        self,
        request: ModelRequest | Callable[[InvocationContext], Awaitable[ModelRequest]],
        *,
        model: ModelChoice | None = None,
        private: bool = False,
        check: Callable[[ModelResponse], ModelResponse | None] | None = None,
        allow_cutoff: bool = False,
    ) -> Coroutine[Any, Any, ModelResponse]:
        """Ask the agent's model, or `model`. The answer joins the conversation, unless `private`.

        Give messages as `ctx.messages` has them. `request` may be a function that makes one, which
        replay does not call. `check` may return another response to store. If it raises, the verb
        fails, and a resume asks again. A reply that did not end normally fails too, unless it is
        cut text and `allow_cutoff` is set.
        """

    @abstractmethod
    def call_tool(
        self, tool: BaseTool | Iterable[BaseTool], call: ToolCall, *, targets: Collection[str] = ()
    ) -> Coroutine[Any, Any, ToolResult]:
        """Answer a model's `call` with `tool`, or with the one of that name among several.

        It passes filters, validation and approval, and its answer joins the conversation. A failure
        or an unknown name is an answer too. The tool may transfer to the agents in `targets`.
        """

    @property
    @abstractmethod
    def agent(self) -> BaseAgent: ...

    @property
    @abstractmethod
    def parent(self) -> BaseAgent | None:
        """The agent above this one in its transfer group. The head of a group has none."""

    @property
    @abstractmethod
    def model(self) -> ModelChoice | None:
        """The model that serves this agent. A model hook may set it, for that one call."""

    @model.setter
    @abstractmethod
    def model(self, choice: ModelChoice | None) -> None: ...


class AgentOptions(TypedDict, total=False):
    """The options that every agent takes."""

    description: str
    output_key: str | None
    filters: Iterable[BaseFilter] | None
    filters_name: Iterable[str] | None


class BaseAgent(ABC, Generic[Output]):
    """A definition, with no parent link and no run data: it may serve many runs at once.

    Subclass it and write `run`. Set `catches_escalation` if it is a loop that an escalation ends.
    """

    acts_elsewhere = False  # Whether permissions know its steps by its own name, as a remote's.
    catches_escalation = False
    model: ModelChoice | None = None
    next_turn = "head"
    output_schema: Any = None
    stands_in = False  # Whether it only carries on another agent's work, which hooks have seen.
    tools: Sequence[BaseTool] = ()

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        sub_agents: Iterable[BaseAgent] = (),
        output_key: str | None = None,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise UsageError(f"{name!r} cannot name an agent. Use one short line of text.")
        if len(name) > MAX_NAME:
            raise UsageError(f"An agent's name has at most {MAX_NAME} characters: {name[:40]!r}...")
        if name == "user":
            raise UsageError("'user' names the person in a conversation. Rename the agent.")
        if output_key is not None and not (isinstance(output_key, str) and output_key):
            raise UsageError(f"The output_key of {name!r} must be a state key, such as 'draft'.")
        self.name = name
        self.identity: object = object()  # Copies of an agent share this, and so may share a name.
        self.description = description
        self.sub_agents = agents_in(sub_agents, f"sub_agents of {name!r}")
        self.output_key = output_key and fix_surrogates(output_key)
        self.filters = collect(filters, filters_name)
        self.hooks = hooks_of(self.filters)
        if name in system(self.sub_agents):
            raise _name_taken(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    @abstractmethod
    async def run(self, ctx: InvocationContext) -> Reply | str:
        """Answer `ctx.message`. The code between verbs must be deterministic: replay repeats it."""

    def uses(self) -> Sequence[BaseAgent]:
        """The agents that this one may run. Override it if some are not `sub_agents`."""
        return self.sub_agents

    @property
    def read_only(self) -> bool:
        """Whether it is known to have no effects, so that delegations to it may run at once."""
        return False

    def parse_output(self, data: Any) -> Any:
        """The instance of `output_schema` whose JSON form is `data`."""
        return data


class Model(ABC):
    """A language model. One instance may serve many runs, loops and threads at once."""

    name: str = ""
    vendor: str = ""  # The prefix of its string, by which it is priced.
    reports_cost = False  # Whether its prices come with its answers, and are in no list.

    @abstractmethod
    async def generate(self, request: ModelRequest, ctx: InvocationContext) -> ModelResponse:
        """Answer `request`, passing each piece of text to `ctx.emit` as it arrives."""

    def with_name(self, name: str) -> Model:
        """The model `name` at the same provider, with the same key and settings."""
        other = copy.copy(self)
        other.name = name
        return other


@runtime_checkable
class ForeignModel(Protocol):
    """A pydantic-ai model, known by its shape so that nothing has to import pydantic-ai."""

    @property
    def model_name(self) -> str: ...

    def request_stream(self, *args: Any, **kwargs: Any) -> Any: ...


class BaseTool(ABC):
    """Something that a model may call. `FunctionTool` explains the flags.

    `quiet` keeps its calls out of other agents' view. `transfers` marks one that passes the
    conversation on: it runs after the ordinary calls of its reply, and only the first such does.
    One that `is_control_flow`, or that `delegates` to agents, has no effect of its own to permit.
    """

    read_only = False
    idempotent = False
    reentrant = False
    background = False
    return_direct = False
    quiet = False
    transfers = False
    is_control_flow = False
    delegates = False
    timeout: float | None = None
    approval_timeout: float | None = None
    max_result: int | None = 100_000
    reconcile: Reconcile | None = None
    agents: Sequence[BaseAgent] = ()  # The agents that it may run.
    approval_warning: Callable[[], Awaitable[str]] | None = None

    def __init__(
        self,
        name: str,
        *,
        filters: Iterable[BaseFilter] | None = (),
        filters_name: Iterable[str] | None = (),
    ) -> None:
        self.given_name = name  # Whereas `name` is in a form that every provider takes.
        self.name = identifier(name)
        self.filters = collect(filters, filters_name)
        self.hooks = hooks_of(self.filters)
        if any(getattr(found, "_needs_an_agent", False) for found in self.filters):
            raise UsageError(
                f"A Guard on the tool {name} would check nothing. Give it to an agent."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    @property
    @abstractmethod
    def spec(self) -> ToolSpec:
        """The tool as a model sees it."""

    def validate(self, arguments: dict[str, Any]) -> Any:
        """What `run` takes. Raises `BadCall` if the arguments do not fit."""
        return arguments

    def describe(self, validated: Any) -> dict[str, Any] | None:
        """What will run, as an approver is to see it. None stands for the arguments as given."""
        return validated if isinstance(validated, dict) else None

    def only_reads(self, arguments: dict[str, Any]) -> bool:
        """Whether this call, not validated yet, may run at once with its like."""
        return self.read_only

    def in_background(self, arguments: dict[str, Any]) -> bool:
        """Whether this call of a `background` tool, not validated yet, becomes a task."""
        return True

    def made_agent(self, name: str) -> BaseAgent | None:
        """The agent `name` as this tool would make it for a call. None if it runs declared ones."""
        return None

    async def needs_approval(self, ctx: InvocationContext, arguments: Any) -> bool:
        return False

    @abstractmethod
    async def run(self, ctx: InvocationContext, arguments: Any) -> Any:
        """Do the work on validated arguments."""


class AgentRequest(Value, frozen=True):
    """`agent` is about to answer `message`."""

    agent: BaseAgent
    message: str


class ToolRequest(Value, frozen=True):
    """`tool` is about to run on `arguments`, which are not validated yet."""

    tool: BaseTool
    arguments: dict[str, Any]
    call_id: str = ""

    @property
    def name(self) -> str:
        return self.tool.name


class BaseFilter:
    """Middleware. Override any of the three hooks.

    A hook may change the request (`request.replace(...)`), change the result, answer without
    `call_next`, or raise to fail the run. Replay does not enter the hooks of finished work.

    Deltas wait until `model` and `agent` hooks return, unless the filter sets `observes_only`.
    An `agent` hook also holds back `model_end` and sub-agents' `agent_end`. What it replaces is
    removed as a `Guard`'s text is, unless the new text contains the old.
    """

    observes_only = False

    async def agent(
        self,
        ctx: InvocationContext,
        request: AgentRequest,
        call_next: Callable[[AgentRequest], Awaitable[Reply]],
    ) -> Reply | str:
        return await call_next(request)

    async def model(
        self,
        ctx: InvocationContext,
        request: ModelRequest,
        call_next: Callable[[ModelRequest], Awaitable[ModelResponse]],
    ) -> ModelResponse | str:
        return await call_next(request)

    async def tool(
        self,
        ctx: InvocationContext,
        request: ToolRequest,
        call_next: Callable[[ToolRequest], Awaitable[Any]],
    ) -> Any:
        """Raise `ToolError` to refuse the call and tell the model why."""
        return await call_next(request)


class Rule(BaseFilter):
    """A filter that binds all the descendants of its owner, and judges each tool call last."""

    relaxes = False  # Whether it lifts the need for approval that rules further out set.

    def needs_approval(self, tool: BaseTool) -> bool:
        """Judge a call. To deny it, raise `ToolError`."""
        return False

    def check(self, tool_names: Collection[str]) -> None:
        """Raise `UsageError` if this rule names a tool that its system does not have."""


_registry: dict[str, BaseFilter] = {}


def register_filter(name: str, filter: BaseFilter) -> None:
    """Make `filter` available as `filters_name=[name]` to whatever is built afterwards."""
    _registry[name] = _checked(filter)


def collect(
    filters: Iterable[BaseFilter] | None, names: Iterable[str] | None = None
) -> tuple[BaseFilter, ...]:
    """`filters`, then the registered filters called `names`, outermost first."""
    found = [_checked(f) for f in _several(filters)]
    for name in _several(names):
        if not (isinstance(name, str) and name in _registry):
            raise UsageError(
                f"No filter is registered as {name!r}. {choices(name, _registry)} "
                "Call register_filter(name, filter) first."
            )
        found.append(_registry[name])
    return tuple(found)


def hooks_of(filters: Sequence[BaseFilter]) -> Hooks:
    def overridden(name: str) -> tuple[Any, ...]:
        hooks, default = (getattr(f, name) for f in filters), getattr(BaseFilter, name)
        return tuple(hook for hook in hooks if getattr(hook, "__func__", None) is not default)

    return Hooks(*map(overridden, Hooks._fields)) if filters else Hooks()


def agents_in(agents: object, what: str) -> tuple[BaseAgent, ...]:
    """`agents` as a tuple, or an error that says what is wrong with them."""
    if isinstance(agents, str) or not isinstance(agents, Iterable):
        raise UsageError(f"The {what} must be a list of agents, not {agents!r}.")
    found = tuple(agents)
    for agent in found:
        if not isinstance(agent, BaseAgent):
            hint = " Wrap a function as FunctionAgent(fn)." if callable(agent) else ""
            raise UsageError(f"The {what} must be agents, and {agent!r} is not one.{hint}")
        if not hasattr(agent, "hooks"):
            raise UsageError(f"{type(agent).__name__}.__init__ must call super().__init__(name).")
    return found


def system(roots: Sequence[BaseAgent]) -> dict[str, BaseAgent]:
    """Every agent that `roots` may reach, by name."""
    found: dict[str, BaseAgent] = {}
    waiting = list(reversed(roots))
    while waiting:
        agent = waiting.pop()
        if agent.name not in found:
            found[agent.name] = agent
            waiting += reversed(agent.uses())
        elif found[agent.name].identity is not agent.identity:
            raise _name_taken(agent.name)
    return found


def check_model(model: object) -> None:
    usual = isinstance(model, Model | str | None) or callable(model)
    if isinstance(model, type) or not (usual or isinstance(model, ForeignModel)):
        raise UsageError(
            f"A {type(model).__name__} is not a model. Give a string such as 'openai:NAME', "
            "an instance of Model, or a function of the context that returns one."
        )


def _name_taken(name: str) -> UsageError:
    return UsageError(
        f"Two different agents are named {name!r}. History and transfers go by name, so rename "
        "one, or use the same object in both places."
    )


def _several(given: object) -> Iterable[Any]:
    """None stands for an empty list, and a lone item for a list of one."""
    if given is None:
        return ()
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked(filter: object) -> BaseFilter:
    if not isinstance(filter, BaseFilter):
        raise UsageError(f"{filter!r} is not a filter. Give an instance of a BaseFilter subclass.")
    for name in Hooks._fields:
        if not inspect.iscoroutinefunction(getattr(filter, name)):
            raise UsageError(
                f"{type(filter).__name__}.{name} is a filter's hook, so it must be "
                f"`async def {name}(self, ctx, request, call_next)`."
            )
    return filter
