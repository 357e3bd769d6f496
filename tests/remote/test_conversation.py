"""What a remote is told, and in which context, wherever it stands."""

from retinue import (
    AgentTool,
    ChainAgent,
    CycleAgent,
    FunctionAgent,
    ParallelAgent,
    Runner,
    TransferAgent,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import always, llm, read, results, run


def contexts(server):
    """Each message's context, numbered as they first appear."""
    ids = [entry["context"] for entry in server.log()]
    return [list(dict.fromkeys(ids)).index(id) for id in ids]


async def test_a_session_keeps_its_context_and_starts_a_task_each_turn(server, remote):
    runner = Runner(remote())
    for session, text in [("a", "yes"), ("b", "no"), ("a", "yes"), ("b", "maybe")]:
        assert (await runner.run(text, session_id=session)).text == f"echo: {text}"
    assert contexts(server) == [0, 1, 0, 1]
    assert len({entry["task"] for entry in server.log()}) == 4


async def test_a_fork_gets_a_context_of_its_own_and_the_story_so_far(server, remote):
    runner = Runner(remote())
    await runner.run("one", session_id="s")
    fork = await runner.fork("s")
    for session, text in [(fork, "two"), ("s", "three"), (fork, "four")]:
        await runner.run(text, session_id=session)
    assert contexts(server) == [0, 1, 0, 1]
    assert server.texts()[1:] == ["[user]: one\n\n[weather]: echo: one\n\ntwo", "three", "four"]


async def test_a_remote_that_names_no_context_is_told_everything(server, remote):
    runner = Runner(remote())
    await runner.run("direct", session_id="s")
    await runner.run("More", session_id="s")
    assert server.texts()[1] == "[user]: direct\n\n[weather]: No task needed.\n\nMore"


async def test_it_hears_what_others_said_once_and_none_of_their_tools(server, remote):
    def lookup() -> str:
        return "private"

    before = llm("before", call("lookup"), "A", "C", tools=[lookup])
    runner = Runner(ChainAgent("chain", sub_agents=[before, remote(), always("after", "B")]))
    await runner.run("one", session_id="s")
    await runner.run("two", session_id="s")
    assert server.texts() == ["one\n\n[before]: A", "[after]: B\n\ntwo\n\n[before]: C"]


async def test_in_a_cycle_it_hears_each_round_once(server, remote):
    await run(CycleAgent("cycle", sub_agents=[remote(), always("critic", "No")], max_iterations=3))
    assert server.texts() == ["Hello", "[critic]: No", "[critic]: No"]
    assert contexts(server) == [0, 0, 0]


async def test_it_hears_its_parallel_siblings_on_the_next_turn(server, remote):
    branch = ChainAgent("branch", sub_agents=[always("near", "N"), remote()])
    runner = Runner(ParallelAgent("both", sub_agents=[always("far", "F"), branch]))
    result = await runner.run("one", session_id="s")
    await runner.run("two", session_id="s")
    assert result.output == {"far": "F", "branch": "echo: one\n\n[near]: N"}
    assert server.texts() == ["one\n\n[near]: N", "[far]: F\n\ntwo\n\n[near]: N"]
    assert contexts(server) == [0, 0]


async def test_two_remotes_in_parallel_keep_apart(server, remote):
    result = await run(ParallelAgent("both", sub_agents=[remote(name="a"), remote(name="b")]))
    assert result.output == {"a": "echo: Hello", "b": "echo: Hello"}
    assert contexts(server) == [0, 1]


async def test_a_delegation_neither_uses_nor_disturbs_the_sessions_context(server, remote):
    weather = remote()

    async def lead(ctx):
        await ctx.call(weather)
        await ctx.call(weather, ctx.message)
        return await ctx.call(weather)

    await run(FunctionAgent(lead))
    assert server.texts() == ["Hello", "Hello", "Go on."]
    assert contexts(server) == [0, 1, 0]


async def test_as_a_tool_it_gives_a_result_or_a_tool_error(server, remote):
    calls = [call("weather", request="Lisbon"), call("weather", request="reject")]
    lead = llm("lead", *calls, "Done", tools=[AgentTool(remote())])
    result = await run(lead, "A secret")
    assert (result.text, result.pending) == ("Done", [])
    assert results(lead)[0] == "echo: Lisbon"
    assert "rejected the task: Not my field" in results(lead)[1]
    assert server.texts() == ["Lisbon", "reject"]


async def test_as_a_sub_agent_it_gets_the_users_words(remote):
    triage = llm("triage", call("transfer_to_agent", agent_name="weather"), sub_agents=[remote()])
    result = await run(triage, "Rain?")
    assert (result.agent, result.text) == ("weather", "echo: Rain?")


async def test_under_a_transfer_agent_and_a_coordinator(remote):
    weather = remote(name="remote-weather")
    proxy = TransferAgent(weather, model=ScriptedModel([]))
    await weather.initialize()
    lead = llm("lead", call("transfer_to_agent", agent_name=proxy.name), sub_agents=[proxy])
    assert (await run(lead, "Rain?")).text == "echo: Rain?"
    assert "Knows the weather." in lead.model.requests[0].instruction


async def test_a_transfer_agent_passes_its_answer_on(remote):
    analyst = llm("analyst", "Dry.")
    model = ScriptedModel([call("transfer_to_agent", agent_name="analyst")])
    result = await run(TransferAgent(remote(), model=model, sub_agents=[analyst]), "Rain?")
    assert result.text == "Dry."
    assert "[weather]: echo: Rain?" in read(analyst)[0][1]
