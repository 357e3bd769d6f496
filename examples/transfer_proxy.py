"""The transfer proxy: plain code answers, and a model decides whether a colleague should go on.

retinue run examples/transfer_proxy.py "How is the greenhouse?"
"""

from retinue import FunctionAgent, LlmAgent, TransferAgent


def sensors(ctx):
    # A RemoteA2aAgent, or any agent that cannot transfer by itself, could stand here.
    return f"The greenhouse is at {ctx.state.get('degrees', 41)} degrees."


gardener = LlmAgent(
    name="gardener",
    description="Says what to do when the greenhouse is too hot or too cold",
    instruction="Say in two sentences what to do about the temperature.",
)

agent = TransferAgent(
    FunctionAgent(sensors),
    sub_agents=[gardener],
    transfer_instruction="Transfer to gardener if it is below 10 or above 30 degrees.",
)
