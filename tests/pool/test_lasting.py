"""What outlives a pool's object: rooms, queued messages and agents."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from retinue import (
    Allow,
    BaseFilter,
    FunctionAgent,
    FunctionTool,
    LimitExceeded,
    Limits,
    RunCancelled,
    Runner,
    SessionError,
    SessionPaused,
    SessionService,
    UsageError,
)
from retinue.pool import AgentPool, AgentTemplate, Room
from retinue.testing import FunctionModel, ScriptedModel, call

PAY = FunctionTool(lambda: "Paid", name="pay", requires_approval=True)
MEMBER = AgentTemplate(id="member", system_prompt="{line?}", tools=[PAY, "send_message"])


def speak(request):
    """Each says its own line. It pays if it is told to, and writes to an id that ends in !."""
    last, line = request.messages[-1], request.instruction
    if last.role == "user" and last.text.endswith("pay"):
        return call("pay")
    if last.role == "user" and line.endswith("!"):
        return [call("send_message", to=to, message="Hi") for to in line[:-1].split()]
    return line


@pytest.fixture(params=["memory", "sqlite"])
async def open_pool(request, tmp_path):
    service = SessionService(None if request.param == "memory" else tmp_path / "pool.db")

    def open_pool(model=speak, **options):
        return AgentPool([MEMBER], session_service=service, model=FunctionModel(model), **options)

    yield open_pool
    await service.close()


async def seat(pool, **lines):
    room = Room(pool, id="debate")
    for name, line in lines.items():
        await pool.create(name, template_id="member", metadata={"line": line})
        room.join(name, name)
    return room


async def heard(agent):
    return [message.text for message in (await agent.session()).messages if message.role == "user"]


def speakers(room):
    return "".join(line.sender for line in room.transcript)


async def test_a_new_pool_finds_a_room_by_its_id(open_pool):
    async with open_pool() as pool:
        room = await seat(pool, A="Yes", B="No", C="Gone")
        room.leave("C")
        await room.say("M", "Well?")
    async with open_pool() as pool:
        again = Room(pool, id="debate")
        assert (again.get_members(), again.transcript) == (room.get_members(), room.transcript)
        again.join("A", "A")
        assert (await again.say("M", "@B why?"))["B"].text == "No"
        assert (speakers(again), Room(pool, id="other").get_members()) == ("MABMB", [])


async def test_a_relay_goes_on_after_an_approval_and_a_restart(open_pool):
    async with open_pool() as pool:
        room = await seat(pool, A="@B pay", B="@C done", C="The end")
        (item,) = (await room.say("M", "@A go", relay=5))["B"].pending
        assert (await room.say("M", "@B later"))["B"].pending == [item]
    async with open_pool() as pool:
        await pool.resume_all()
        await pool.get("B").decide(item.id, Allow())
        await pool.wait()
        assert await heard(pool.get("B")) == ["[from:A] @B pay", "[from:M] @B later"]
        assert await heard(pool.get("C")) == ["[from:B] @C done"]
        assert sorted(speakers(Room(pool, id="debate"))) == sorted("MAMBBC")


async def test_an_entry_that_found_its_room_held_does_not_stay_due(open_pool):
    async with open_pool() as pool:
        room, service = await seat(pool, A="Yes", B="No"), pool.session_service
        header = await service.store.header("app", "room:debate")
        async with service.locks.lease(header, 0):
            await room.say("M", "Well?")
        assert sorted(speakers(room)) == sorted("MAB")
    async with open_pool() as pool:
        await pool.resume_all()
        assert Room(pool, id="debate").transcript == room.transcript
    assert {header.due for header in await service.list_sessions(app_name="app")} == {None}


async def test_two_pools_on_one_store_deliver_each_message_once(open_pool):
    async with open_pool() as one, open_pool() as other:
        room = await seat(one, A="@B", B="@A")
        await other.resume_all()
        await asyncio.gather(room.say("M", "@A", relay=3), Room(other, id="debate").say("N", "@B"))
        await one.wait()
        assert len(one.model.requests) + len(other.model.requests) == 5
        assert Room(other, id="debate").transcript == room.transcript


@pytest.mark.parametrize(
    ("limits", "text", "most"),
    [
        (Limits(model_calls=3), "@A", 3),
        (Limits(model_calls=3), "All", 3),
        (Limits(tokens=1), "@A", 1),
    ],
)
async def test_a_say_and_its_relay_share_one_budget(open_pool, limits, text, most):
    async with open_pool(limits=limits) as pool:
        room = await seat(pool, A="@B", B="@A", C="@A", D="@A", E="@A")
        replies = await room.say("M", text, relay=40)
        assert len(pool.model.requests) == most
        assert "limit_exceeded" in [reply.error_code for reply in replies.values()]
        assert (await room.say("M", "@C anew"))["C"].status == "ok"


async def test_a_budget_outlives_a_restart_and_a_resume_raises_it(open_pool):
    async with open_pool(limits=Limits(model_calls=4)) as pool:
        room = await seat(pool, A="@B pay", B="@C", C="@D", D="@C")
        (item,) = (await room.say("M", "@A", relay=40))["B"].pending
    async with open_pool(limits=Limits(model_calls=4)) as pool:
        await (await pool.resume("B")).decide(item.id, Allow())
        await pool.resume_all()
        await pool.wait()
        room = Room(pool, id="debate")
        assert (speakers(room), len(pool.model.requests)) == ("MABC", 2)
        await pool.get("D").resume(limits=Limits(model_calls=6))
        await pool.wait()
        assert speakers(room) == "MABCDC"


async def test_an_endless_exchange_ends_at_a_limit_that_shows_the_loop(open_pool):
    async with open_pool(limits=Limits(transfers=4)) as pool:
        await seat(pool, a="b!", b="a!")
        await pool.get("a").send("Go")
        await pool.wait()
        assert await heard(pool.get("a")) == ["Go", "[from:b] Hi", "[from:b] Hi"]
        with pytest.raises(LimitExceeded, match=r"transfers=4.*b -> a -> b"):
            await pool.get("a").resume()


async def test_an_exchange_that_fans_out_shares_one_budget(open_pool):
    async with open_pool(limits=Limits(model_calls=12)) as pool:
        await seat(pool, a="b c!", b="a c!", c="a b!")
        await pool.get("a").send("Go")
        await pool.wait()
        assert len(pool.model.requests) == 12


async def test_send_message_reaches_only_a_living_agent_of_the_same_user(open_pool):
    async with open_pool() as pool:
        await seat(pool, stored="Heard", gone="")
        await pool.destroy("gone")
    async with open_pool() as pool:
        await pool.create("theirs", template_id="member", user_id="eve")
        line = "stored a gone theirs room:debate nobody \0!"
        agent = await pool.create("a", template_id="member", metadata={"line": line})
        results = [m for m in (await agent.send("Go")).messages if m.role == "tool"]
        assert [m.is_error for m in results] == [False] + [True] * 6
        assert "theirs" not in results[5].text
        assert await heard(await pool.resume("stored", auto_run=True)) == ["[from:a] Hi"]


async def test_sends_that_a_close_leaves_are_answered_by_the_next_pool(open_pool):
    entered = asyncio.Event()

    async def hang(request):
        entered.set()
        await asyncio.Event().wait()

    pool = open_pool(hang)
    agent = await pool.create("a", template_id="member", metadata={"line": "Yes"})
    sends = [asyncio.create_task(agent.send(text)) for text in "123"]
    await entered.wait()
    await pool.close(timeout=0.05)
    assert {type(e) for e in await asyncio.gather(*sends, return_exceptions=True)} == {RunCancelled}
    async with open_pool() as pool:
        (agent,) = await pool.resume_all(auto_run=True)
        assert await heard(agent) == list("123")


async def test_a_send_that_is_given_up_or_meets_a_pause_is_taken_back(open_pool):
    release = asyncio.Event()

    async def slow(request):
        await release.wait()
        return speak(request)

    async with open_pool(slow) as pool:
        agent = await pool.create("a", template_id="member", metadata={"line": "Yes"})
        first, behind = (asyncio.create_task(agent.send(text)) for text in ("pay", "behind"))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.send("given up"), 0.05)
        release.set()
        with pytest.raises(SessionPaused):
            await behind
        await agent.decide((await first).pending[0].id, Allow())
        await pool.wait()
        assert await heard(agent) == ["pay"]


async def test_what_was_pruned_says_so(open_pool):
    async with open_pool() as pool:
        room = await seat(pool, a="Yes", b="No")
        await pool.session_service.delete_session(session_id="b")
        assert [r.status for r in (await room.say("M", "Well?")).values()] == ["ok", "failed"]
        await pool.wait()
        await pool.session_service.prune_sessions(older_than=timedelta(0))
        for use in pool.get("a").send("Hi"), pool.fork("a"), room.say("M", "Hi"):
            with pytest.raises(SessionError, match="pruned or deleted"):
                await use
        await pool.destroy("a")
        assert await heard(await pool.create("a", template_id="member")) == []


async def test_a_destroyed_id_starts_afresh_and_its_conversation_is_kept(open_pool):
    for text in "One", "pay", "Three":
        async with open_pool() as pool:
            assert await pool.resume_all() == []
            try:
                agent = await pool.create("temp", template_id="member", metadata={"line": "Yes"})
                await agent.send(text)
                assert await heard(agent) == [text]
            finally:
                await pool.destroy("temp")
                await pool.destroy("unknown")
    async with open_pool() as pool:
        ids = [header.id for header in await pool.session_service.list_sessions()]
        assert [await heard(await pool.resume(id)) for id in ids] == [["Three"], ["One"], ["pay"]]
    async with open_pool() as pool:
        with pytest.raises(SessionError, match="stored already"):
            await pool.create("temp", template_id="member")


async def test_shared_keys_need_a_user():
    model = FunctionModel(lambda request: request.instruction)
    async with AgentPool([AgentTemplate(id="t", system_prompt="{user:name}")], model=model) as pool:
        for key in "user:name", "app:name":
            with pytest.raises(UsageError, match=f"{key}.*user_id="):
                await pool.create("a", template_id="t", metadata={key: "Ann"})
        for name in "Ann", "Bob":
            await pool.create(name, template_id="t", metadata={"user:name": name}, user_id=name)
        twin = await pool.fork("Ann")
        assert [(await each.send("Who?")).text for each in (pool.get("Ann"), twin)] == ["Ann"] * 2
        await pool.delete("Bob")


async def test_a_template_takes_history_filters_and_an_output_schema():
    class Verdict(BaseModel):
        score: int

    class Count(BaseFilter):
        calls = 0

        async def model(self, ctx, request, call_next):
            self.calls += 1
            return await call_next(request)

    count, model = Count(), ScriptedModel(['{"score": 1}'] * 3)
    options = {
        "history": lambda messages: messages[-1:],
        "filters": [count],
        "output_schema": Verdict,
    }
    async with AgentPool([AgentTemplate(id="t", **options)], model=model) as pool:
        agent = await pool.create("a", template_id="t")
        results = [await agent.send("One"), await agent.send("Two")]
        results.append(await agent.delegate_task("Judge", "Three", "t"))
    assert ([result.output for result in results], count.calls) == ([Verdict(score=1)] * 3, 3)
    assert [message.text for message in model.requests[1].messages] == ["Two"]


async def test_a_chain_of_messages_counts_its_other_branches_after_a_restart(open_pool):
    def model(request):
        is_new = request.messages[-1].role == "user"
        return call("pay") if is_new and request.instruction == "pays" else speak(request)

    async with open_pool(model, limits=Limits(model_calls=5)) as pool:
        await seat(pool, a="b c d!", b="pays", c="Fine", d="Fine")
        await pool.get("a").send("Go")
        await pool.wait()
        (item,) = (await pool.status("b")).pending
        assert len(pool.model.requests) == 5
    async with open_pool(model, limits=Limits(model_calls=5)) as pool:
        with pytest.raises(LimitExceeded, match="model_calls=5"):
            await (await pool.resume("b")).decide(item.id, Allow())
        assert not pool.model.requests


async def test_a_reply_in_a_room_has_its_events(open_pool):
    async with open_pool() as pool:
        replies = await (await seat(pool, A="Yes", B="No")).say("M", "Well?")
    said = [[e.text for e in r.events if e.kind == "agent_end"] for r in replies.values()]
    assert said == [["Yes"], ["No"]]


async def test_resume_all_reads_no_session_of_another_agent(open_pool, monkeypatch):
    async with open_pool() as pool:
        await seat(pool, idle="", used="Yes")
        await pool.get("used").send("Hi")
        other = FunctionAgent(lambda ctx: "Hi", name="other")
        await Runner(other, session_service=pool.session_service).run("Hi", session_id="plain")
    async with open_pool() as pool:
        store, read = pool.session_service.store, set()
        rows = store.rows
        monkeypatch.setattr(store, "rows", lambda of, *more: read.add(of.id) or rows(of, *more))
        assert [agent.id for agent in await pool.resume_all()] == ["idle", "used"]
        assert read == {"idle", "used", "room:debate"}
