"""The effect that no replay may make."""

from pathlib import Path


def refund(order: int) -> str:
    """Pay an order back."""
    with Path("paid.log").open("a") as ledger:
        print(order, file=ledger)
    return f"Paid order {order}."
