"""A refund that waits for a person, and is paid once whatever happens to the process.

retinue run examples/refund.py "Refund 80 euros for order 7, it came broken" --db refunds.db
"""

from pathlib import Path

from retinue import FunctionTool, InvocationContext, LlmAgent


def refund(order: int, euros: float, tool_context: InvocationContext) -> str:
    """Pay money back to the customer for an order."""
    # A payment provider takes this key to recognise a repeat. It is also how you check a doubt.
    with Path("refunds.log").open("a") as ledger:
        print(tool_context.idempotency_key, order, euros, file=ledger)
    return f"Paid {euros:.2f} euros back for order {order}."


agent = LlmAgent(
    name="refunds",
    instruction="Pay the refund that the customer asks for with the tool, then say what happened.",
    tools=[FunctionTool(refund, requires_approval=lambda euros: euros > 20)],
)
