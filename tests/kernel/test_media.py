import pytest

from retinue import ChainAgent, FunctionTool, Media, Runner, UsageError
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
    with pytest.raises(UsageError, match="not a PNG, JPEG"):
        Media.from_bytes(b"words")
    with pytest.raises(UsageError, match="cannot be read"):
        Runner(llm("a")).run_sync("Look", media=tmp_path / "absent.png")
    with pytest.raises(UsageError, match="over 32 MiB"):
        Media.from_bytes(PNG + bytes(2**25))


async def test_an_oversized_result_is_capped_and_says_so():
    tools = [FunctionTool(lambda: "x" * 200_000, name="big")]
    await run(agent := llm("a", call("big"), "Done", tools=tools))
    assert "x\n[Cut after 100,000 of 200,000 characters. " in results(agent)[0][-100:]
