"""Finding sessions by what was said in them."""

import random
import re
from datetime import timedelta

import pytest

from retinue import (
    Answer,
    Blocked,
    Caller,
    FunctionAgent,
    Guard,
    LlmAgent,
    Message,
    Runner,
    SessionService,
    UsageError,
    search_memory,
    tool,
)
from retinue.kernel import ToolCall
from retinue.sessions import Batch, Selection
from retinue.sessions.names import new_header
from retinue.sessions.sqlite import search
from retinue.testing import ScriptedModel
from tests.sessions.test_erasure import on_disk


async def said(service, id, text, reply="Noted.", **names):
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
    await service.import_messages(messages, session_id=id, **names)


async def found(service, query="", **options):
    return [header.id for header in await service.list_sessions(query=query, **options)]


async def desk(ctx):
    if "ask" in ctx.message:
        await ctx.ask("Sure?")
    if "fail" in ctx.message:
        raise ValueError("stacktrace")
    return f"Reply {ctx.message[::-1]}"


async def test_messages_and_replies_are_found_with_the_other_filters(service):
    runner = Runner(FunctionAgent(desk), session_service=service)
    await runner.run("parcel drawer", session_id="c", user_id="ann")
    await runner.run("ask parcel", session_id="a", user_id="bob")
    with pytest.raises(Exception, match="stacktrace"):
        await runner.run("fail parcel", session_id="b", user_id="ann")
    await runner.run("lost", session_id="c", user_id="ann")
    assert await found(service, "Parcel!") == ["a", "b", "c"]
    assert await found(service, "lost reward parcel") == ["c"]
    assert await found(service, "stacktrace") == await found(service, "parcel absent") == []
    assert await found(service, "parcel", user_id="ann", after="b") == ["c"]
    assert await found(service, "parcel", status="paused") == ["a"]
    assert await found(service, "parcel", user_id="ann", newest_first=True) == ["c", "b"]
    middle = (await service.store.header("app", "b")).last_update_time
    assert await found(service, "parcel", until=middle) == ["a"]
    assert await found(service, since=middle) == ["b", "c"]
    assert await found(service, until=timedelta(days=1)) == []
    paused = await service.get_session(session_id="a", user_id="bob")
    await runner.resume("a", {paused.pending[0].id: Answer("yes")}, user_id="bob")
    assert await found(service, "ask ksa") == ["a"]


SCRIPTS = [
    ("Un CAFÉ à Zürich, Straße 5", "cafe zu\u0308rich strasse", "caf"),
    ("Верните ДЕНЬГИ", "деньги", "день"),
    ("ΟΔΟΣ Αθήνα", "οδός αθηνα", "οδο"),
    ("İSTANBUL ILIK", "istanbul ılık", "stanbul"),  # noqa: RUF001
    ("مَرْحَبًا بالعالم", "مرحبا", "مرح"),
    ("שָׁלוֹם עולם", "שלום", "של"),
    ("मुझे किताब चाहिए", "किताब", "कताब"),
    ("我想退款。订单A17", "退款 a17 单", "款退"),
    ("ﾃﾞｰﾀを東京へ", "データ 東京", "テータ"),
    ("서울에서 환불을", "환불 서울", "화"),
    ("ฉันต้องการคืนเงิน", "คืนเงิน", "เงินคืน"),
    ("great👍job co\u00adop", "👍 job coop", "👎"),
    ("x" * 5000 + " nul\0byte", "x" * 400 + " byte", "x" * 10),
]


async def test_any_script_is_found(service):
    for number, (text, _, _) in enumerate(SCRIPTS):
        await said(service, str(number), text)
    for number, (_, query, miss) in enumerate(SCRIPTS):
        assert (await found(service, query), await found(service, miss)) == ([str(number)], [])


async def test_a_query_is_never_syntax(service):
    await said(service, "a", "cats or dogs")
    await said(service, "b", "cats")
    for query in '"cats" OR dogs*', "-dogs", "dogs' or --", "(dogs):\\", "dogs\0\ud800":
        assert await found(service, query) == ["a"]
    for query in "%", "*", "_", "ca%", "cats NOT dogs", '"':
        assert await found(service, query) == []
    assert await found(service, "  ") == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"query": "x" * 501}, "at most 500"),
        ({"query": ["x"]}, "Give some words"),
        ({"status": "pased"}, "paused"),
        ({"until": "today"}, "until is 'today'"),
        ({"newest_first": True, "user_id": "ann", "after": "a"}, "page with until"),
        ({"newest_first": True}, "Give a user_id"),
    ],
)
async def test_a_bad_search_says_how_to_mend_it(options, fix):
    with pytest.raises(UsageError, match=fix):
        await SessionService().list_sessions(**options)


async def test_tools_state_and_delegations_are_not_indexed(service):
    helper = LlmAgent(name="helper", model=ScriptedModel(["delegated"]))

    def look(key: str) -> str:
        return "toolresult"

    model = ScriptedModel([ToolCall("look", {"key": "argument"}), "spoken"])
    inner = LlmAgent(name="inner", model=model, tools=[look], instruction="instructed")

    async def outer(ctx):
        ctx.state["note"] = "stateful"
        await ctx.call(helper, "briefing")
        return await ctx.call(inner)

    agent = FunctionAgent(outer, sub_agents=[helper, inner])
    await Runner(agent, session_service=service).run("hello", session_id="s")
    assert await found(service, "hello spoken") == ["s"]
    for hidden in "delegated briefing toolresult argument stateful instructed".split():  # noqa: SIM905
        assert await found(service, hidden) == []


async def test_a_background_task_and_its_result_are_not_indexed(service):
    @tool(background=True)
    def build(target: str) -> str:
        return "toolresult"

    model = ScriptedModel([ToolCall("build", {"target": "argument"}), "started", "finished"])
    runner = Runner(LlmAgent(name="a", model=model, tools=[build]), session_service=service)
    await runner.run("hello", session_id="s")
    await runner.wait("s")
    assert await found(service, "hello started finished") == ["s"]
    assert await found(service, "toolresult") == await found(service, "argument") == []
    await runner.close()


async def test_forks_and_imports_have_their_own_terms(service):
    runner = Runner(FunctionAgent(desk), session_service=service)
    first = await runner.run("early", session_id="s")
    await runner.run("late", session_id="s")
    await service.fork_session(session_id="s", at=first.run_id, new_session_id="fork")
    await service.import_session(await service.export_session(session_id="s"), session_id="copy")
    await service.delete_session(session_id="s")
    assert await found(service, "early") == ["copy", "fork"]
    assert await found(service, "late") == ["copy"]


async def test_the_index_follows_a_front_end_that_changes_the_history(service):
    runner = Runner(FunctionAgent(desk), session_service=service)
    await runner.run("kept", session_id="s")
    await runner.run("dropped", session_id="s")
    caller = Caller(keep=2, history=(Message("user", "added"),))
    await runner.run("again", session_id="s", caller=caller)
    assert await found(service, "kept added again") == ["s"]
    assert await found(service, "dropped") == []


async def test_a_crashed_run_is_indexed_by_the_run_that_closes_it(service):
    async def copy_midway(ctx):
        await ctx.step("note", lambda: None, idempotent=True)
        exports.append(await service.export_session(session_id="s"))

    exports = []
    await Runner(FunctionAgent(copy_midway), session_service=service).run("cut", session_id="s")
    await service.delete_session(session_id="s")
    await service.import_session(exports[0])
    lease = await service.store.acquire(await service.store.header("app", "s"), lambda: None)
    await service.store.append(lease, Batch([], "running", lease.header.run_id, 1, reindex=True))
    await service.store.release(lease)
    assert await found(service, status="running") == await found(service, "cut") == []
    assert await found(service, status="crashed") == ["s"]
    await Runner(FunctionAgent(desk), session_service=service).run("next", session_id="s")
    assert await found(service, "cut next") == ["s"]


async def test_each_erasure_leaves_no_term_in_the_files(stored, path):
    for name in "deleted", "forgotten", "pruned", "kept":
        await said(stored, name[0], f"ZQ{name.upper()}", user_id=name[0])
    await stored.delete_session(session_id="d", user_id="d")
    await stored.delete_user("f")
    await stored.prune_sessions(older_than=timedelta(0), user_id="p")
    assert set(re.findall(rb"zq[a-z]{4,}", on_disk(path))) == {b"zqkept"}
    assert await found(stored, "noted") == ["k"]


async def test_text_that_a_guard_replaced_or_blocked_is_in_no_index(stored, path):
    def check(text, ctx):
        if "zqblocked" in text.lower():
            raise Blocked("Refused.")
        return re.sub("(?i)zq[a-z]+", "masked", text)

    agent = FunctionAgent(desk)
    runner = Runner(agent, session_service=stored, filters=[Guard(input=check, output=check)])
    await runner.run("ZQBLOCKED", session_id="a")
    await runner.run("ZQMESSAGE", session_id="b")
    await runner.run("YLPERQZ", session_id="c")
    assert await found(stored, "refused") == ["a"]
    assert await found(stored, "masked") == ["b", "c"]
    assert not re.search(rb"zq(blocked|message|reply)", on_disk(path))


async def test_a_guard_erases_what_an_earlier_pause_had_indexed(stored, path):
    draft = LlmAgent(name="draft", model=ScriptedModel(["ZQDRAFT"]))

    async def flow(ctx):
        await ctx.call(draft)
        await ctx.ask("Send it?")
        return "sent"

    agent = FunctionAgent(flow, sub_agents=[draft])
    await said(stored, "s", "earlier")
    paused = await Runner(agent, session_service=stored).run("write", session_id="s")
    assert await found(stored, "zqdraft") == ["s"]
    guard = Guard(output=lambda text, ctx: text.replace("ZQDRAFT", "masked"))
    guarded = Runner(agent, session_service=stored, filters=[guard])
    await guarded.resume("s", {paused.pending[0].id: Answer("yes")})
    assert await found(stored, "earlier write masked sent") == ["s"]
    assert await found(stored, "zqdraft") == []
    assert b"zqdraft" not in on_disk(path)


async def test_sqlite_agrees_with_plain_sets_when_hashes_collide(stored, monkeypatch):
    monkeypatch.setattr(search, "HASHES", 8)
    monkeypatch.setattr(search, "COMMON", 40)
    monkeypatch.setattr(search, "FEW", 5)
    rng, words, live = random.Random(1), [f"w{n}" for n in range(20)], {}
    for number in range(100):
        id = f"{number:03}"
        live[id] = terms = set(rng.sample(words, rng.randrange(9)))
        await stored.store.create(new_header("app", "user", id), [], {}, terms=terms)
        if number % 5 == 0:
            await stored.delete_session(session_id=(gone := rng.choice(list(live))))
            del live[gone]
    for _ in range(100):
        terms = set(rng.sample(words, rng.choice([1, 1, 2, 3, 5])))
        headers = await stored.store.headers("app", selection=Selection(terms=terms))
        assert [h.id for h in headers] == [id for id in live if terms <= live[id]]


async def test_search_memory_recalls_only_the_users_other_sessions(service):
    await said(service, "dog", "Filler. " * 200 + "My dog is Rex.", "A fine name.", user_id="ann")
    await said(service, "tea", "My tea is cold.", user_id="ann")
    await said(service, "bobs", "My dog is Fido.", user_id="bob")
    await said(service, "apps", "My dog is Spot.", user_id="ann", app_name="other")
    await said(service, "now", "My dog barks.", user_id="ann")
    queries = "what is my dog called", "zebra", "x" * 501
    calls = [ToolCall("search_memory", {"query": query}) for query in queries]
    agent = LlmAgent(name="a", model=ScriptedModel([*calls, "Rex."]), tools=[search_memory])
    result = await Runner(agent, session_service=service).run("?", session_id="now", user_id="ann")
    hits, none, refused = [message for message in result.messages if message.role == "tool"]
    assert re.findall(r'"session_id": ?"(\w+)"', hits.text) == ["dog", "tea"]
    assert "My dog is Rex." in hits.text and "A fine name." in hits.text and len(hits.text) < 1200
    assert none.text.startswith("No earlier conversation")
    assert refused.is_error and "at most 500" in refused.text


async def test_a_page_of_crashed_or_running_sessions_reads_few_others(service, monkeypatch):
    store, leases, read = service.store, [], []
    for number in range(40):
        await store.create(header := new_header("app", "user", f"{number:02}"), [], {})
        leases.append(await store.acquire(header, lambda: None))
        await store.append(leases[-1], Batch([], "running", "r", number * 100))
        if number % 3:
            await store.release(leases[-1])
    headers = store.headers

    async def counted(*args, **kwargs):
        read.extend(page := await headers(*args, **kwargs))
        return page

    async def ids(status, **more):
        return [header.id for header in await service.list_sessions(status=status, **more)]

    monkeypatch.setattr(store, "headers", counted)
    assert await ids("crashed", limit=3, after="01") == ["02", "04", "05"]
    assert await ids("running", limit=2) == ["00", "03"]
    assert len(read) < 20
    assert await ids("running", limit=0) == []
    assert len(await ids("running")) == 14
    assert await ids("crashed", user_id="user", newest_first=True, limit=2) == ["38", "37"]
    for lease in leases:
        await store.release(lease)


@pytest.mark.parametrize("rewinder", ["the same", "another"])
async def test_a_word_that_left_the_index_is_found_when_it_is_said_again(service, rewinder):
    runner = Runner(FunctionAgent(desk), session_service=service)
    other = Runner(runner.agent, session_service=SessionService(service.store))
    for text in "first", "parcel":
        await runner.run(text, session_id="s")
    rewinding = runner if rewinder == "the same" else other
    await rewinding.run("again", session_id="s", caller=Caller(keep=2))
    assert await found(service, "parcel") == []
    await runner.run("parcel", session_id="s")
    assert await found(service, "first parcel") == ["s"]
