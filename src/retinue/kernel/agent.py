"""The base of every agent."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from retinue.kernel.filters import BaseFilter, Hooks, collect
from retinue.kernel.types.errors import UsageError
from retinue.kernel.types.jsonable import fix_surrogates
from retinue.kernel.types.messages import Reply

if TYPE_CHECKING:
    from retinue.kernel.context import InvocationContext
    from retinue.kernel.engine.model import ModelChoice
    from retinue.kernel.engine.tool import BaseTool

MAX_NAME = 128


class AgentOptions(TypedDict, total=False):
    """The options that every agent takes."""

    description: str
    output_key: str | None
    filters: Iterable[BaseFilter] | None
    filters_name: Iterable[str] | None


class BaseAgent(ABC):
    """A definition, with no parent link and no run data: it may serve many runs at once.

    Subclass it and write `run`. Set `catches_escalation` if it is a loop that an escalation ends.
    """

    catches_escalation = False
    model: ModelChoice | None = None
    next_turn = "head"
    output_schema: Any = None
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
        self.identity: object = object()  # Its variants share this, and so may share its name.
        self.description = description
        self.sub_agents = agents_in(sub_agents, f"sub_agents of {name!r}")
        self.output_key = output_key and fix_surrogates(output_key)
        self.filters = collect(filters, filters_name)
        self.hooks = Hooks.of(self.filters)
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


def agents_in(agents: object, place: str) -> tuple[BaseAgent, ...]:
    """`agents` as a tuple, or an error that says what is wrong with `place`."""
    if isinstance(agents, str) or not isinstance(agents, Iterable):
        raise UsageError(f"The {place} must be a list of agents, not {agents!r}.")
    found = tuple(agents)
    for agent in found:
        if not isinstance(agent, BaseAgent):
            hint = " Wrap a function as FunctionAgent(fn)." if callable(agent) else ""
            raise UsageError(f"The {place} must be agents, and {agent!r} is not one.{hint}")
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


def _name_taken(name: str) -> UsageError:
    return UsageError(
        f"Two different agents are named {name!r}. History and transfers go by name, so rename "
        "one, or use the same object in both places."
    )
