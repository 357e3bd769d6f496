import pytest

from retinue import (
    AgentTool,
    Allow,
    Blocked,
    ChainAgent,
    FunctionAgent,
    FunctionTool,
    Guard,
    Media,
    Runner,
    TeamAgent,
    UsageError,
)
from retinue.testing import call
from tests.support.parts import always, llm, results, run

PNG, PDF = b"\x89PNG\r\n\x1a\n" + b"pixels" * 20, b"%PDF-1.7 " + b"pages" * 20


async def test_media_reaches_every_reader_and_is_stored_once(tmp_path):
    (path := tmp_path / "mislabelled.jpg").write_bytes(PNG)
    photo, bill = Media.from_file(path), Media.from_bytes(PDF, "bill.pdf")
    tool = FunctionTool(lambda: ["Found", bill], name="fetch")
    first = llm("first", call("fetch"), "Seen", "Again", tools=[tool])
    alone, last = always("alone", "Hm", include_previous_history=False), always("last", "Ok")
    agent = ChainAgent("c", sub_agents=[first, alone, last])

    for message, media in ("", [path]), ("And now?", []):
        async with Runner(agent, session_service=tmp_path / "test.db") as runner:
            await runner.run(message, media=media, session_id="s")
            export = await runner.session_service.export_session(session_id="s")

    assert photo.mime_type == "image/png"
    assert [m.media for m in first.model.requests[-1].messages[:3]] == [(photo,), (), (bill,)]
    assert [r.messages[0].media for r in alone.model.requests] == [(photo,), ()]
    assert last.model.requests[0].messages[0].media == (photo, bill)
    assert "bill.pdf (application/pdf" in results(first)[0]
    assert export.count(photo.data) == export.count(bill.data) == 1


def test_what_is_no_media_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is bytes, not str"):
        Media.from_bytes("words")
    with pytest.raises(UsageError, match="not the application/pdf that it claims"):
        Media.from_bytes(b"Not found", "bill.pdf")
    with pytest.raises(UsageError, match="no media type"):
        Media.from_bytes(b"words", mime_type="text/csv\r\nSet-Cookie: a")
    with pytest.raises(UsageError, match="cannot be read"):
        Runner(llm("a")).run_sync("Look", media=tmp_path / "absent.png")
    with pytest.raises(UsageError, match="over 32 MiB"):
        Media.from_bytes(PNG + bytes(2**25))


async def test_an_oversized_result_is_capped_and_says_so():
    tools = [FunctionTool(lambda: "x" * 200_000, name="big")]
    await run(agent := llm("a", call("big"), "Done", tools=tools))
    assert "x\n[Cut after 100,000 of 200,000 characters. " in results(agent)[0][-100:]


@pytest.mark.parametrize(
    ("content", "name", "given", "expected"),
    [
        (b"a,b", "t.CSV", None, "text/csv"),
        (b"GIF8,b", "t.csv", None, "text/csv"),
        (b"a,b", "t.bin", "Text/CSV; charset=utf-8", "text/csv"),
        (b"PK\3\4\0", "t.xlsx", None, "spreadsheetml.sheet"),
        (b"RIFF\0\0\0\0WAVE", "t.wav", None, "audio/wav"),
        (b"\x1f\x8b\0", "t.csv.gz", None, "application/gzip"),
        (PNG, "t.csv", "audio/wav", "image/png"),
        (b"\xff\0", "t.png", "application/octet-stream", "application/octet-stream"),
        (b"Words", "", None, "text/plain"),
    ],
)
def test_a_file_of_any_type(content, name, given, expected):
    media = Media.from_bytes(content, name, given)
    assert media.mime_type.endswith(expected) and media.content == content


TABLE, SOUND = Media.from_bytes(b"a,b", "t.csv"), Media.from_bytes(b"ID3\0", "s.mp3")


def maker(name, media):
    return llm(name, call("make"), "Made", tools=[FunctionTool(lambda: media, name="make")])


async def test_files_go_up_through_delegations_and_outlast_a_pause(tmp_path):
    def runner(*script):
        middle = llm("middle", call("clerk", request="Go"), "Ok", tools=[AgentTool(clerk)])
        voice = FunctionAgent(lambda ctx: SOUND, name="voice")
        pay = FunctionTool(lambda: "Paid", name="pay", requires_approval=True)
        model = llm("a", *script).model
        team = TeamAgent("team", model=model, members=[middle, voice], tools=[pay])
        return Runner(team, session_service=tmp_path / "test.db")

    clerk = maker("clerk", TABLE)
    asks = [call("delegate_to_member", member_name=name, task="Go") for name in ("middle", "voice")]
    async with runner(*asks, call("pay")) as first:
        paused = await first.run("Go", session_id="s", media=[Media.from_bytes(PNG)])
    async with runner("Done", "Welcome") as second:
        result = await second.resume("s", {paused.pending[0].id: Allow()})
        later = await second.run("Thanks", session_id="s")
        stored = await second.result("s", result.run_id)

    assert paused.media == result.media == stored.media == [TABLE, SOUND] and later.media == []
    got = [message for message in result.messages if message.role == "tool"]
    assert [message.media for message in got] == [(TABLE,), (SOUND,), ()]
    assert "Ok" in got[0].text and TABLE.label in got[0].text


async def test_code_gets_each_delegates_own_files_and_the_conversation_none():
    async def flow(ctx):
        one = await ctx.call(maker("one", TABLE), "Go")
        both = await ctx.parallel([(maker("two", SOUND), "Go"), (always("three", "No"), "Go")])
        assert [reply.media for reply in (one, *both)] == [(TABLE,), (SOUND,), ()]
        return "Done"

    result = await run(flow)
    assert result.media == [TABLE, SOUND] and not any(m.media for m in result.messages)


async def test_a_direct_reply_keeps_its_text_and_the_next_agent_sees_a_returned_file():
    direct = AgentTool(maker("clerk", TABLE), skip_summarization=True)
    result = await run(llm("a", call("clerk", request="Go"), tools=[direct]))
    assert (result.text, result.media) == ("Made", [TABLE])

    steps = [FunctionAgent(lambda ctx: ["Here", TABLE], name="b"), last := always("c", "Seen")]
    await run(ChainAgent("chain", sub_agents=steps))
    (heard,) = last.model.requests[0].messages
    assert heard.media == (TABLE,) and TABLE.data not in heard.text


async def test_a_blocked_run_hands_out_no_file():
    def block(text, ctx):
        raise Blocked("No")

    result = await run(maker("clerk", TABLE), filters=[Guard(output=block)])
    assert (result.status, result.media) == ("blocked", [])
