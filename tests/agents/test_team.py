import asyncio

from retinue import ChainAgent, FunctionAgent, LlmAgent, TeamAgent
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.support.parts import fails, llm, read, results, run, started


def team(name, *script, **options):
    return TeamAgent(name, model=ScriptedModel(script), **options)


def give(member, task="Work"):
    return call("delegate_to_member", member_name=member, task=task)


async def test_a_leader_in_a_chain_sees_earlier_steps_and_members_only_their_task():
    def budget():
        return 40

    writer = llm("writer", "Text", description="Writes", output_key="text")
    inner = team("inner", give("writer", "Write it"), "Inner done", members=[writer])
    script = [[call("budget"), give("inner"), give("code")], "All done"]
    code = FunctionAgent(lambda ctx: {"task": ctx.message}, name="code")
    leader = team("leader", *script, members=[inner, code], tools=[budget], output_key="out")

    result = await run(ChainAgent("c", sub_agents=[llm("brief", "For children"), leader]))

    assert read(leader, 0) == [("user", "Hello\n\n[brief]: For children")]
    assert read(writer) == [("user", "Write it")]
    assert "- writer: Writes" in inner.model.requests[0].instruction
    assert results(leader) == ["40", "Inner done", '{"task": "Work"}']
    assert (result.state, result.agent) == ({"text": "Text", "out": "All done"}, "leader")


async def test_members_that_only_read_work_at_once():
    barrier = asyncio.Barrier(2)

    async def meet(request):
        await asyncio.wait_for(barrier.wait(), 10)
        return request.messages[0].text

    members = [LlmAgent("reader", model=FunctionModel(meet)), fails("acts")]
    leader = team("t", [give("reader", "A"), give("reader", "B")], "Done", members=members)
    await run(leader)
    assert results(leader) == ["A", "B"]


async def test_an_unknown_or_failing_member_goes_back_to_the_leader():
    leader = team(
        "t", give("writter"), give("writer"), "Sorry", members=[fails("writer"), llm("b")]
    )
    assert (await run(leader)).text == "Sorry"
    assert results(leader) == [
        "There is no member 'writter'. Did you mean 'writer'? Choose from: writer, b.",
        "t > writer failed with ValueError: writer broke",
    ]


async def test_a_leader_may_transfer_back_to_its_parent():
    leader = team("t", call("transfer_to_agent", agent_name="top"), members=[llm("m")])
    top = llm("top", call("transfer_to_agent", agent_name="t"), "Back", sub_agents=[leader])
    assert started(await run(top)) == ["top", "t", "top"]
