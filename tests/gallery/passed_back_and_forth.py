"""Billing may pass a customer back to the desk, which passes them to billing again."""

from retinue import LlmAgent
from retinue.testing import FunctionModel, call

CREW = {"desk": {"default": {"transfer": "billing"}}}


def shirk(request):
    return call("transfer_to_agent", agent_name="desk") if request.tools else "It is refunded."


def build(stays):
    billing = LlmAgent(
        "billing",
        description="Invoices",
        model=FunctionModel(shirk),
        disallow_transfer_to_parent=stays,
    )
    return LlmAgent("desk", sub_agents=[billing])


broken, mended = build(stays=False), build(stays=True)
