"""What the agents that only arrange other agents have in common."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Unpack

from retinue.kernel import AgentOptions, BaseAgent, UsageError, choices, system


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
