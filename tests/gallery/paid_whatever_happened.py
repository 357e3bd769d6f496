"""The confirmation is fixed text, so it is sent even if the refund failed."""

from retinue import ChainAgent, FunctionAgent, LlmAgent
from retinue.testing import FunctionModel, call


def refund(euros: int, tool_context) -> str:
    """Pay money back."""
    tool_context.state["refunded"] = euros
    return "Paid"


def act(request):
    return "Done" if request.messages[-1].role == "tool" else call("refund", euros=8)


def build(confirm):
    cashier = LlmAgent("cashier", model=FunctionModel(act), tools=[refund])
    return ChainAgent("refunds", sub_agents=[cashier, FunctionAgent(confirm, name="confirm")])


broken = build(lambda ctx: "Your refund is on its way.")
mended = build(lambda ctx: f"Your refund of {ctx.state['refunded']} euros is on its way.")
