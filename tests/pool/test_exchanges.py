"""An exchange of messages that passes through background tasks."""

import asyncio

from retinue import FunctionTool, Limits
from retinue.pool import AgentPool, AgentTemplate
from retinue.testing import FunctionModel, call


async def test_a_loop_of_messages_and_tasks_ends():
    done = []

    def work() -> str:
        done.append(1)
        return "worked"

    def answer(request):
        last = request.messages[-1]
        if last.role == "tool" or len(done) > 8:
            return "Done."
        if "[Background task a" in last.text:
            return call("send_message", to="b", message="Yours")
        if "[Background task b" in last.text:
            return call("send_message", to="a", message="Yours")
        return call("work")

    template = AgentTemplate(id="t", tools=["send_message", FunctionTool(work, background=True)])
    async with AgentPool(
        [template], model=FunctionModel(answer), limits=Limits(transfers=3)
    ) as pool:
        first = await pool.create("a", template_id="t")
        await pool.create("b", template_id="t")
        await first.send("Go")
        await asyncio.wait_for(pool.wait(), 30)
    assert len(done) == 4
