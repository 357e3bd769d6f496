import asyncio

import pytest

from retinue import (
    AgentError,
    Allow,
    BaseFilter,
    FunctionTool,
    LimitExceeded,
    Limits,
    RunCancelled,
    SessionBusy,
    SessionError,
    SessionPaused,
    UsageError,
)
from retinue.pool import AgentPool, AgentTemplate, Permission
from retinue.sessions import items
from retinue.testing import FunctionModel, ScriptedModel, call
from tests.support.provider import KEY, Provider

PLAIN = AgentTemplate(id="plain", system_prompt="You argue {position?}.")


async def echo(request):
    await asyncio.sleep(0)
    return f"Re: {request.messages[-1].text}"


@pytest.fixture(params=["memory", "sqlite"])
async def pool(request, tmp_path):
    store = None if request.param == "memory" else tmp_path / "pool.db"
    async with AgentPool([PLAIN], session_service=store, model=FunctionModel(echo)) as pool:
        yield pool


async def said(agent):
    return [message.text for message in (await agent.session()).messages if message.role == "user"]


async def test_create_get_list_and_status(pool):
    for id in "b-1", "a-1", "../b-2":
        await pool.create(id, template_id="plain")

    assert (pool.list(), pool.list(prefix="b-")) == (["b-1", "a-1", "../b-2"], ["b-1"])
    assert (pool.get("a-1").id, (await pool.status("a-1")).state) == ("a-1", "READY")
    assert pool.get("nobody") is await pool.status("nobody") is None


async def test_send_gives_the_reply_and_metadata_reaches_the_prompt(pool):
    agent = await pool.create("a", template_id="plain", metadata={"position": "pro"})
    result = await agent.send("Hi")

    assert (f"{result}", result.state) == ("Re: Hi", {"position": "pro"})
    assert pool.model.requests[0].instruction == "You argue pro."


async def test_overlapping_sends_queue_and_each_gets_its_own_reply(pool):
    agent = await pool.create("a", template_id="plain")
    done = await asyncio.gather(*(agent.send(str(n)) for n in range(10)))
    assert [result.text for result in done] == [f"Re: {n}" for n in range(10)]
    assert await said(agent) == list("0123456789")


async def test_a_model_failure_is_never_the_previous_reply(pool):
    agent = await pool.create(
        "a", template_id="plain", model=ScriptedModel(["One", OSError(), "Two"])
    )
    await agent.send("First")
    with pytest.raises(AgentError):
        await agent.send("Second")
    assert (await agent.resume()).text == "Two"


async def test_the_limit_holds_under_concurrent_creates_and_counts_forks(pool):
    pool.max_agents = 2
    creates = [pool.create(f"a{n}", template_id="plain") for n in range(4)]
    made = await asyncio.gather(*creates, return_exceptions=True)

    assert ["pool is full" in str(each) for each in made] == [False, False, True, True]
    with pytest.raises(UsageError, match="pool is full"):
        await pool.fork("a0")
    await pool.destroy("a1")
    await pool.fork("a0")
    with pytest.raises(UsageError, match="pool is full"):
        await pool.resume("a1")


async def test_prompts_do_not_grow_with_the_number_of_agents(pool):
    for n in range(3):
        await (await pool.create(f"a{n}", template_id="plain")).send("Hi")
    assert pool.model.requests[0] == pool.model.requests[2]


async def test_a_fork_starts_at_its_snapshot_and_outlives_its_parent(pool):
    parent = await pool.create("parent", template_id="plain", metadata={"position": "pro"})
    points = [await parent.snapshot()]
    for text in "One", "Two":
        await parent.send(text)
        points.append(await parent.snapshot())
    forks = [await pool.fork("parent", point) for point in [*points[:2], None]]

    await pool.delete("parent")

    assert pool.list() == [fork.id for fork in forks]
    assert [await said(fork) for fork in forks] == [[], ["One"], ["One", "Two"]]
    for fork in forks:
        await pool.destroy(fork.id)
        assert (await (await pool.resume(fork.id)).send("Hi")).state == {"position": "pro"}


async def test_destroy_keeps_the_data_and_delete_erases_it(pool):
    agent = await pool.create("a", template_id="plain")
    sending = asyncio.create_task(agent.send("One"))
    await asyncio.sleep(0)
    await pool.destroy("a")

    assert ((await sending).text, pool.list()) == ("Re: One", [])
    with pytest.raises(UsageError, match="no longer in its pool"):
        await agent.send("Two")
    assert await said(await pool.resume("a")) == ["One"]
    await pool.destroy("a")
    await pool.delete("a")
    assert await said(await pool.create("a", template_id="plain")) == []


async def test_mistakes_are_named(pool):
    await pool.create("agent", template_id="plain")
    await pool.session_service.create_session(session_id="foreign")
    for mistake, told in [
        (pool.create("agent", template_id="plain"), "has an agent 'agent' already"),
        (pool.create("b", template_id="plian"), "Did you mean 'plain'"),
        (pool.fork("agnet"), "Did you mean 'agent'"),
        (pool.fork("agent", "nowhere"), "no finished run 'nowhere'"),
        (pool.create("foreign", template_id="plain"), "stored already"),
        (pool.create("room:a", template_id="plain"), "those of rooms"),
        (pool.delete("b"), "no session 'b'"),
        (pool.resume("b"), "no session 'b'"),
        (pool.delete("foreign"), "not made by a pool"),
        (pool.resume("agent", strategy="crsh"), "Did you mean 'crash'"),
    ]:
        with pytest.raises((UsageError, SessionError), match=told):
            await mistake
    assert pool.list() == ["agent"]


@pytest.mark.parametrize(
    ("templates", "told"),
    [
        ([PLAIN, PLAIN], "Two templates"),
        ([], "no templates"),
        ([AgentTemplate(id="a", tools=["fs_raed"])], "Did you mean 'fs_read'"),
        ([AgentTemplate(id="a", tools=["fs_read"])], "Give workspace="),
        ([AgentTemplate(id="a", permission=Permission(deny_tools=["fs_wrte"]))], "'fs_write'"),
    ],
)
def test_bad_templates_are_refused_at_once(templates, told):
    with pytest.raises(UsageError, match=told):
        AgentPool(templates)


class Payments:
    """A pool on disk whose agent pays, and can be left in the middle of that."""

    def __init__(self, path):
        self.path, self.paid, self.entered = path, [], asyncio.Event()

    def pool(self, *script, approval=False, hang=False):
        async def pay():
            self.paid.append(1)
            self.entered.set()
            if hang:
                await asyncio.Event().wait()

        template = AgentTemplate(id="payer", tools=[FunctionTool(pay, requires_approval=approval)])
        return AgentPool([template], session_service=self.path, model=ScriptedModel(script))


@pytest.fixture
def payments(tmp_path):
    return Payments(tmp_path / "pool.db")


@pytest.mark.parametrize("strategy", ["manual", "crash"])
async def test_an_approval_survives_a_restart_and_is_not_forked(payments, strategy):
    async with payments.pool(call("pay"), approval=True) as pool:
        (pending,) = (await (await pool.create("a", template_id="payer")).send("Pay")).pending
        assert (await (await pool.fork("a")).session()).messages == []

    async with payments.pool("Paid", approval=True) as pool:
        agent = await pool.resume("a", strategy=strategy, auto_run=True)
        status = await pool.status("a")
        assert (status.state, status.pending) == ("PAUSED", [pending])
        assert ((await agent.decide(pending.id, Allow())).text, payments.paid) == ("Paid", [1])


@pytest.mark.parametrize("auto_run", [False, True])
@pytest.mark.parametrize("strategy", ["manual", "crash"])
async def test_close_stops_late_work_and_resume_settles_its_doubt(payments, strategy, auto_run):
    pool = payments.pool(call("pay"), hang=True)
    agent = await pool.create("a", template_id="payer")
    sends = [asyncio.create_task(agent.send(text)) for text in ("Pay", "Queued")]
    await payments.entered.wait()
    assert (await pool.status("a")).state == "WORKING"
    await pool.close(timeout=0.01)
    stopped = await asyncio.gather(*sends, return_exceptions=True)
    assert [type(error) for error in stopped] == [RunCancelled, RunCancelled]

    async with payments.pool("Unsure", "Next", "Last") as pool:
        agent = await pool.resume("a", strategy=strategy, auto_run=auto_run)
        status = await pool.status("a")
        if strategy == "manual":
            assert (status.state, status.pending[0].kind) == ("PAUSED", "in_doubt")
            with pytest.raises(SessionPaused, match=status.pending[0].id):
                await agent.send("Pay")
        else:
            assert (status.state, len(pool.model.requests)) == ("READY", 2 * auto_run)
            assert (await agent.send("And?")).text == "Last"
            assert "interrupted" in pool.model.requests[0].messages[2].text
            assert await said(agent) == ["Pay", "Queued", "And?"]
    assert payments.paid == [1]


async def test_close_lets_work_finish_and_auto_run_leaves_a_finished_agent_alone(tmp_path):
    options = {"session_service": tmp_path / "pool.db", "model": FunctionModel(echo)}
    async with AgentPool([PLAIN], **options) as pool:
        agent = await pool.create("a", template_id="plain")
        sends = asyncio.gather(agent.send("One"), agent.send("Two"))
        await asyncio.sleep(0)
    assert [result.text for result in await sends] == ["Re: One", "Re: Two"]
    with pytest.raises(UsageError, match="closed"):
        await pool.create("b", template_id="plain")

    async with AgentPool([PLAIN], **options) as pool:
        await pool.resume("a", auto_run=True)
        assert len(pool.model.requests) == 2


async def test_a_models_name_is_stored_and_its_key_is_not(tmp_path, monkeypatch):
    with Provider(key=KEY) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        async with AgentPool([PLAIN], session_service=tmp_path / "pool.db") as pool:
            await pool.create("named", template_id="plain", model="openai:stored")
            await (await pool.create("live", template_id="plain", model=provider.model())).send(
                "Hi"
            )
        async with AgentPool([PLAIN], session_service=tmp_path / "pool.db") as pool:
            await (await pool.resume("named")).send("Hi")
            await (await pool.resume("live", model="openai:given")).send("Hi")

    assert [request["model"] for request in provider.requests] == ["test-model", "stored", "given"]
    assert not any(
        KEY.encode() in path.read_bytes() for path in tmp_path.iterdir() if path.is_file()
    )


async def test_handlers_run_outside_the_run(payments, caplog):
    seen, decided = [], asyncio.get_running_loop().create_future()
    async with payments.pool(call("pay"), "Paid", "Hi", approval=True) as pool:
        agent = await pool.create("a", template_id="payer")

        async def approve(event):
            decided.set_result(await agent.decide(event.pending.id, Allow()))

        agent.on("pending", approve)
        agent.on("model_start", lambda event: 1 / 0)
        unsubscribe = agent.on("model_end", lambda event: seen.append(event.text))
        assert (await agent.send("Pay")).status == "paused"
        assert (await decided).text == "Paid"
        unsubscribe()
        await agent.send("Hello")
        with pytest.raises(UsageError, match="Did you mean 'tool_executed'"):
            agent.on("tool_execute", print)

    assert seen == ["", "Paid"]
    assert "ZeroDivisionError" in caplog.text


async def test_deps_limits_and_filters_reach_every_run():
    class Loud(BaseFilter):
        async def tool(self, ctx, request, call_next):
            return (await call_next(request)).upper()

    template = AgentTemplate(
        id="t", tools=[FunctionTool(lambda tool_context: tool_context.deps, name="f")]
    )
    model = FunctionModel(lambda request: call("f"))
    options = {"deps": "mine", "limits": Limits(model_calls=2), "filters": [Loud()], "model": model}
    async with AgentPool([template], **options) as pool:
        with pytest.raises(LimitExceeded):
            await (await pool.create("a", template_id="t")).send("Go")
    assert [request.messages[-1].text for request in model.requests] == ["Go", "MINE"]


async def test_an_agent_that_sends_to_itself_is_refused_and_does_not_hang():
    async def ask_myself():
        with pytest.raises(SessionBusy):
            await pool.get("a").send("Again")
        return "Refused"

    model = ScriptedModel([call("ask_myself"), "Done"])
    async with AgentPool([AgentTemplate(id="t", tools=[ask_myself])], model=model) as pool:
        await (await pool.create("a", template_id="t")).send("Go")
    assert model.requests[1].messages[-1].text == "Refused"


async def test_loading_and_unloading_at_once_leave_a_live_agent(pool):
    release = asyncio.Event()

    async def slow(request):
        await release.wait()
        return "Late"

    agent = await pool.create("a", template_id="plain", model=FunctionModel(slow))
    sending = asyncio.create_task(agent.send("One"))
    await asyncio.sleep(0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pool.destroy("a"), 0.01)
    release.set()
    assert (await agent.send("Two")).text == (await sending).text == "Late"

    _, first, second = await asyncio.gather(pool.destroy("a"), pool.resume("a"), pool.resume("a"))
    assert first is second and (await first.send("Three")).text == "Re: Three"


async def test_options_in_a_dict_are_refused_with_the_fix(pool):
    await pool.create("a", template_id="plain")
    with pytest.raises(UsageError, match=r"not in a dict.*pool\.list\(prefix="):
        pool.list({"prefix": "a"})
    with pytest.raises(UsageError, match=r"not in a dict.*await agent\.snapshot\(\)"):
        await pool.fork("a", {"at": "beginning"})
    assert pool.list() == ["a"]


@pytest.mark.parametrize("method", ["get", "status", "fork", "resume", "destroy", "delete"])
async def test_an_id_that_is_no_text_is_refused(pool, method):
    agent = await pool.create("a", template_id="plain")
    for wrong in {"id": "a"}, agent:
        with pytest.raises(UsageError, match=r"id is text.*agent\.id"):
            await getattr(pool, method)(wrong)


async def test_an_id_is_created_again_though_its_destroyed_agent_has_a_queued_message(pool):
    await pool.create("a", template_id="plain")
    store = pool.session_service.store
    await pool.destroy("a")
    header = await store.header(pool.app_name, "a")
    await items.send(store, header, items.MessageItem("plain", "Later"), "m", 4e9)
    await pool.create("a", template_id="plain")
    _, aside = await pool.session_service.list_sessions(app_name=pool.app_name)
    assert "message:m" in [item.id for item in await store.items(aside)]
