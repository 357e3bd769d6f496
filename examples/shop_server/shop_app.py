"""A FastAPI shop with two customers, and a reviewer who may edit their refunds.

pip install fastapi
uvicorn shop_app:app --app-dir examples/shop_server

The keys below are for trying it out. A real shop looks its users up in its own sign-in.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request

from retinue import FunctionTool, InvocationContext, LlmAgent, ToolError
from retinue.server import User, create_app


@dataclass
class Order:
    item: str
    euros: int
    refunded: int = 0


Orders = dict[int, Order]

ORDERS: dict[str, Orders] = {"ann": {1: Order("sofa", 900)}, "bob": {2: Order("lamp", 40)}}
USERS = {
    "ann-key": User("ann"),
    "bob-key": User("bob"),
    "maria-key": User("maria", approves="all"),
}


def authenticate(request: Request) -> User | None:
    return USERS.get(request.headers.get("x-api-key", ""))


def orders_of(user_id: str, session_id: str) -> Orders:
    """A run's deps hold only its owner's orders, also when a reviewer resumes it."""
    return ORDERS.get(user_id, {})


def list_orders(tool_context: InvocationContext[Orders]) -> Orders:
    """List the customer's orders, by number."""
    return tool_context.deps


def refund(order: int, euros: int, tool_context: InvocationContext[Orders]) -> str:
    """Pay money back to the customer for one of their orders."""
    found = tool_context.deps.get(order)
    if found is None or not 0 < euros <= found.euros - found.refunded:
        raise ToolError(f"The customer has no order {order} with {euros} euros left to refund.")
    found.refunded += euros
    return f"Paid {euros} euros back for the {found.item}."


desk = LlmAgent(
    name="desk",
    instruction="Help the customer with their orders. After a refund, say what was really paid.",
    tools=[FunctionTool(list_orders, read_only=True), FunctionTool(refund, requires_approval=True)],
)
agents = create_app(
    desk,
    session_service="shop.db",
    authenticate=authenticate,
    deps_factory=orders_of,
    client_tools=["list_orders"],
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with agents:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/agents", agents)


@app.get("/orders")
def my_orders(user: Annotated[User | None, Depends(authenticate)]) -> Orders:
    if user is None:
        raise HTTPException(401, "Send your key as X-API-Key.")
    return ORDERS.get(user.id, {})
