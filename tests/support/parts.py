"""Small agents and probes that many tests use."""

from retinue import FunctionAgent, LlmAgent, Runner
from retinue.testing import FunctionModel, ScriptedModel


def llm(name, *script, **options):
    """An agent whose model follows `script`."""
    return LlmAgent(name, model=ScriptedModel(script), **options)


def always(name, answer, **options):
    """An agent whose model gives the same answer every time."""
    return LlmAgent(name, model=FunctionModel(lambda request: answer), **options)


def writes(name, **values):
    async def write(ctx):
        ctx.state.update(values)
        return name

    return FunctionAgent(write, name=name)


def fails(name, times=10**9):
    """An agent that raises its first `times` times."""
    left = [times]

    async def fail(ctx):
        left[0] -= 1
        if left[0] >= 0:
            raise ValueError(f"{name} broke")
        return f"{name} works"

    return FunctionAgent(fail, name=name)


def runner_of(agent, **options):
    return Runner(FunctionAgent(agent) if callable(agent) else agent, **options)


async def run(agent, message="Hello", *, state=None, **options):
    return await runner_of(agent, **options).run(message, state=state)


def of_kind(result, kind):
    return [event for event in result.events if event.kind == kind]


def started(result):
    return [event.agent for event in of_kind(result, "agent_start")]


def read(agent, number=-1):
    """The roles and texts of one request to the agent's model."""
    return [(message.role, message.text) for message in agent.model.requests[number].messages]


def results(agent, number=-1):
    return [text for role, text in read(agent, number) if role == "tool"]
