"""The agents of the samples that have work ahead of them. Never change them.

Their sessions are in an app of their own. Each effect is noted in `done`.
"""

from datetime import UTC, datetime, timedelta

from retinue import FunctionAgent, FunctionTool, LlmAgent, Model, ModelResponse, Runner
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.testing import call

APP = "waiting"
LATER = datetime(2100, 1, 1, tzinfo=UTC)  # No real clock reaches it while a test runs.

done = []


async def parcel(ctx):
    if ctx.message not in ("Sleep", "Wait"):
        return f"Noted: {ctx.message}, for {ctx.state.get('name')}"
    await ctx.step("book", done.append, "book")
    if ctx.message == "Sleep":
        await ctx.sleep(LATER)
        carrier = "nobody"
    else:
        carrier = await ctx.wait_for("delivered", timeout=LATER)
    stars = await ctx.wait_for("rated")
    await ctx.step("close", done.append, "close")
    return f"Delivered by {carrier}: {stars['stars']} stars"


def refund(order: int) -> str:
    """Pay an order back."""
    done.append("refund")
    return f"Refunded order {order}"


class Clerk(Model):
    """Calls `refund` if it is asked to. Otherwise it says its instruction's last line."""

    async def generate(self, request, ctx):
        last = request.messages[-1]
        if last.role == "user" and last.text.endswith("refund, please"):
            return ModelResponse("", [call("refund", order=7)])
        if "Refunded order 7" in last.text:
            return ModelResponse("@Carol It is paid.")
        return ModelResponse(next(line for line in LINES if line in request.instruction))


LINES = ["@Bob A refund, please", "Bob here.", "Thank you.", "One moment."]
PARCEL = FunctionAgent(parcel)
DESK = LlmAgent(
    "desk",
    instruction=LINES[3],
    model=Clerk(),
    tools=[FunctionTool(refund, background=True, requires_approval=True)],
)
MEMBERS = [
    AgentTemplate(
        id=name,
        system_prompt=line,
        model=Clerk(),
        tools=[FunctionTool(refund, requires_approval=True)],
    )
    for name, line in zip(["Alice", "Bob", "Carol"], LINES, strict=False)
]


def runner(agent, store):
    return Runner(agent, app_name=APP, session_service=store)


def pool(store):
    return AgentPool(MEMBERS, app_name=APP, session_service=store)


async def begin(store):
    """Leave each session with work ahead of it."""
    async with runner(PARCEL, store) as parcels:
        for session_id, message in ("timer", "Sleep"), ("signal", "Wait"):
            await parcels.run(message, session_id=session_id)
            await parcels.signal(session_id, "rated", {"stars": 5}, id="early")
        await parcels.enqueue(
            "Thanks", session_id="signal", run_id="behind", state={"name": "Inês"}
        )
        for run_id, at in ("second", LATER + timedelta(days=1)), ("first", None):
            await parcels.enqueue(run_id, session_id="queued", run_id=run_id, at=at)
    async with runner(DESK, store) as desk:
        await desk.run("A refund, please", session_id="background")
        await desk.wait("background")
    async with pool(store) as members:
        room = Room(members, id="office")
        for template in MEMBERS:
            await members.create(template.id, template_id=template.id)
            room.join(template.id, template.id)
        await room.say("Manager", "@Alice Begin.", relay=5)
        await room.say("Manager", "@Bob Are you there?")
