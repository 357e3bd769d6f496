"""A real model, from the hub to a finished run. It is too small to judge, but it must obey."""

from typing import Literal

import pytest
from pydantic import BaseModel

from retinue import FunctionTool, LlmAgent, Runner
from retinue.models.local import decode

pytestmark = pytest.mark.real_model

MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"


class Capital(BaseModel):
    city: Literal["Paris", "Rome", "Oslo"]


async def test_it_knows_what_only_rightly_converted_weights_know():
    async with (
        Runner(LlmAgent(name="tutor"), model=MODEL) as runner,
        runner.stream("What is the capital of France?") as run,
    ):
        deltas = [event.text async for event in run if event.kind == "text_delta"]
    assert "Paris" in run.result.text
    assert len(deltas) > 1 and "".join(deltas) == run.result.text
    assert run.result.usage.input_tokens > 0 and run.result.usage.output_tokens > 0


async def test_a_transfer_and_a_tool_call(monkeypatch):
    # At 135M parameters, whether to act at all is a toss-up. What it then writes is its own.
    monkeypatch.setattr(decode, "RELUCTANCE_TO_REPLY", 100)

    def get_weather(city: Literal["Lisbon", "Oslo"]) -> str:
        """Get the weather in a city."""
        return f"Sunny in {city}"

    forecaster = LlmAgent(
        name="forecaster",
        description="Knows the weather",
        tools=[FunctionTool(get_weather, return_direct=True)],
        disallow_transfer_to_parent=True,
    )
    async with Runner(LlmAgent(name="desk", sub_agents=[forecaster]), model=MODEL) as runner:
        result = await runner.run("What is the weather in Lisbon?")
    assert (result.agent, result.text) == ("forecaster", "Sunny in Lisbon")


async def test_typed_output():
    async with Runner(LlmAgent(name="tutor", output_schema=Capital), model=MODEL) as runner:
        result = await runner.run("What is the capital of France?")
    assert result.output == Capital(city="Paris")
