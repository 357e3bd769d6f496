"""What the agents that only arrange other agents have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Unpack

from retinue.agents.llm import LlmAgent
from retinue.kernel import (
    AgentOptions,
    BaseAgent,
    InvocationContext,
    Reply,
    UsageError,
    Warned,
    choices,
    system,
)


class Workflow(BaseAgent):
    def __init__(
        self, name: str, *, sub_agents: Iterable[BaseAgent], **options: Unpack[AgentOptions]
    ) -> None:
        super().__init__(name, sub_agents=sub_agents, **options)
        if not self.sub_agents:
            raise UsageError(f"The {type(self).__name__} {name!r} needs at least one sub-agent.")

    @cached_property
    def read_only(self) -> bool:
        return all(agent.read_only for agent in self.sub_agents)

    @cached_property
    def _output_keys(self) -> set[str]:
        return {agent.output_key for agent in system([self]).values() if agent.output_key}

    def _child(self, reply_from: str | None) -> str | None:
        names = [agent.name for agent in self.sub_agents]
        if reply_from is not None and reply_from not in names:
            raise UsageError(
                f"reply_from of {self.name!r} is {reply_from!r}, which is not the name of one of "
                f"its sub-agents. {choices(reply_from, names)}"
            )
        return reply_from


def warn_if_stood_in(ctx: InvocationContext, reply: Reply, silent: Sequence[BaseAgent]) -> None:
    """Say so, if `reply` is an earlier agent's because a model in `silent` gave no text."""
    for agent in system(silent).values() if reply.text else ():
        if isinstance(agent, LlmAgent) and not agent.allow_silence:
            text = (
                f"{agent.name!r} ended with no text, so the reply is that of {reply.agent!r}. "
                "If that is meant, give it allow_silence=True, or its chain reply_from=."
            )
            return ctx.emit(Warned(text))
