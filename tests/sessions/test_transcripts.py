"""Conversations brought in from Chat Completions messages."""

import base64
import json

import pytest

from retinue import LlmAgent, Media, Runner, SessionError, SessionService, UsageError
from retinue.sessions.transcripts import conversations_in
from retinue.testing import ScriptedModel


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*made, content=None):
    listed = [{"id": id, "function": {"name": name, "arguments": raw}} for id, name, raw in made]
    return said("assistant", content, tool_calls=listed)


def result(id, content):
    return said("tool", content, tool_call_id=id)


CHAT = [
    said("system", "Be brief."),
    said("user", "Find 7 and 8"),
    calls(("a", "find", '{"n": 7}'), ("b", "find", '{"n": 8}'), content="Looking."),
    result("b", ""),
    result("a", "Error: no such order"),
    calls(("a", "find", '{"n": 9}')),
    result("a", '{"n": 9}'),
    said("assistant", "Only 9."),
    said("user", [{"type": "text", "text": "Thanks"}]),
]


async def test_any_agent_continues_it_and_reads_each_result_beside_its_own_call(tmp_path):
    service = SessionService(tmp_path / "s.db")
    await service.import_messages(CHAT, session_id="s", user_id="mia")
    session = await service.get_session(session_id="s", user_id="mia")
    assert (session.status, session.runs) == ("ok", ["turn-1", "turn-2"])
    model = ScriptedModel(["Bye"])
    runner = Runner(LlmAgent("desk", model=model), session_service=service)
    assert (await runner.run("Bye", session_id="s", user_id="mia")).text == "Bye"
    sent = model.requests[0].messages
    arguments = {call.id: call.arguments["n"] for m in sent for call in m.tool_calls}
    results = [(arguments[m.call_id], m.text) for m in sent if m.role == "tool"]
    assert results == [(7, "Error: no such order"), (8, ""), (9, '{"n": 9}')]
    assert [m.text for m in sent if m.role == "assistant"] == ["Looking.", "", "Only 9."]
    assert sent[-1].text == "Thanks\n\nBye"
    log = await service.read(await service.require("app", "mia", "s"))
    numbers = [event.seq for _, event in log.events()]
    assert numbers == list(range(1, len(numbers) + 1))
    assert (await service.usage(by=()))[0].requests == 1
    await service.close()


async def test_a_greeting_split_answers_and_broken_arguments_are_kept():
    chat = [said("assistant", "Hi"), said("user", "Go"), said("assistant", "One moment.")]
    session = await SessionService().import_messages([*chat, calls(("x", "find", '{"n": '))])
    assert [m.text for m in session.messages] == ["", "Hi", "Go", "One moment."]
    assert session.messages[-1].tool_calls[0].raw == '{"n": '


@pytest.mark.parametrize(
    ("messages", "fact"),
    [
        ("hello", "must be a list"),
        ([said("system", "x")], "no message of a user"),
        ([said("user", "x"), said("robot", "y")], "Message 2 .* no role"),
        ([said("user", "x"), result("a", "y")], "Message 2 .* no call awaits"),
        ([said("user", [{"type": "input_audio"}])], "input_audio"),
        ([{"content": "x"}], "role"),
    ],
)
async def test_what_is_no_conversation_is_refused_and_nothing_is_stored(messages, fact):
    service = SessionService()
    with pytest.raises(UsageError, match=fact):
        await service.import_messages(messages)
    assert await service.list_sessions() == []


async def test_a_taken_id_is_left_as_it_is():
    service = SessionService()
    await service.import_messages(CHAT, session_id="s")
    with pytest.raises(SessionError, match="exists already"):
        await service.import_messages(CHAT[:2], session_id="s")


def test_lines_are_all_checked_and_an_export_has_none():
    line = json.dumps({"id": 7, "messages": CHAT, "passed": True})
    assert [each.id for each in conversations_in(f"\n{line}\n\n")] == ["7"]
    assert conversations_in('{"retinue":2,"checksum":"","shared":{"messages":1}}') == []
    with pytest.raises(UsageError, match=r"Line 2 .* earlier line's"):
        conversations_in(f"{line}\n{line}")


async def test_an_inline_image_is_kept_and_a_linked_one_is_not_fetched(service):
    gif = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"
    urls = [f"data:image/gif;base64,{base64.b64encode(gif).decode()}", "https://example.com/a.gif"]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    (message,) = (await service.import_messages([{"role": "user", "content": parts}])).messages
    assert (message.text, message.media) == (urls[1], (Media.from_bytes(gif),))
