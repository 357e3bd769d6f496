"""A tool that calls a human agent has the name of the tool for transfers."""

from retinue import FunctionTool, LlmAgent


def transfer_to_agent(reason: str) -> str:
    """Put the customer through to a person."""
    return f"A person is on the way: {reason}"


def build(name):
    billing = LlmAgent("billing", description="Invoices")
    return LlmAgent(
        "desk", tools=[FunctionTool(transfer_to_agent, name=name)], sub_agents=[billing]
    )


broken, mended = build(None), build("call_a_person")
