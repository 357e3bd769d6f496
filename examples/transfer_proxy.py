"""The transfer proxy: a remote agent answers, and a model decides whether a colleague should go on.

retinue serve examples/transfer_proxy.py:sensors --port 18081
SENSORS_URL=http://127.0.0.1:18081 retinue run examples/transfer_proxy.py "How is the greenhouse?"

With no SENSORS_URL, the sensors are read in this process.
"""

import os

from retinue import FunctionAgent, InvocationContext, LlmAgent, RemoteA2aAgent, TransferAgent


def read_sensors(ctx: InvocationContext) -> str:
    return f"The greenhouse is at {ctx.state.get('degrees', 41)} degrees."


sensors = FunctionAgent(read_sensors, name="sensors", description="Reads the greenhouse's sensors")

gardener = LlmAgent(
    name="gardener",
    description="Says what to do when the greenhouse is too hot or too cold",
    instruction="Say in two sentences what to do about the temperature.",
)

url = os.environ.get("SENSORS_URL")
agent = TransferAgent(
    RemoteA2aAgent("sensors", agent_base_url=url) if url else sensors,
    sub_agents=[gardener],
    transfer_instruction="Transfer to gardener if it is below 10 or above 30 degrees.",
)
