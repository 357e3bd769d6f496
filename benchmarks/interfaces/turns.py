"""One more turn of a session, through each route and with each feature."""

import re
import sys
from functools import partial

from retinue import Allow, Guard, Runner
from retinue.testing import VirtualClock

from .desk import desk, numbers, text
from .measuring import Group, expect
from .served import GrowingSession


async def python_turn(at, tool="book", status="ok"):
    result = await at.runner.run(at.said(tool), session_id=at.id)
    expect(result.status, status)
    return result


async def streamed_turn(at):
    async with at.runner.stream(at.said(), session_id=at.id) as stream:
        deltas = [event.text async for event in stream if event.kind == "text_delta"]
    expect("".join(deltas), stream.result.text)


async def queued_turn(at):
    job = await at.runner.enqueue(at.said(), session_id=at.id)
    expect((await job.result()).status, "ok")


async def guarded_turn(at):
    def mask(text, ctx):
        return re.sub(r"\d{16}", "****", text)

    runner = Runner(desk, session_service=at.service, filters=[Guard(input=mask, output=mask)])
    expect((await runner.run(at.said(), session_id=at.id)).status, "ok")


async def approved_turn(at):
    (pending,) = (await python_turn(at, "refund", "paused")).pending
    expect((await at.runner.resume(at.id, {pending.id: Allow()})).status, "ok")


async def signalled_turn(at):
    await python_turn(at, "await_parcel", "waiting")
    await at.runner.signal(at.id, "delivered", text("tool", next(numbers)))
    expect((await at.runner.wait(at.id)).status, "ok")


async def timed_turn(at):
    with VirtualClock():
        await python_turn(at, "await_morning", "waiting")
        expect((await at.runner.wait(at.id)).status, "ok")


async def background_turn(at):
    first = await python_turn(at, "survey")
    expect((await at.runner.wait(at.id)).run_id == first.run_id, False)


def http_turn(at, tool="book", status="ok", headers=None, **options):
    body = {"message": at.said(tool), **options}
    return at.post(f"/api/sessions/{at.id}/runs", body, f'"status":"{status}"', headers)


def keyed_turn(at):
    return http_turn(at, headers={"Idempotency-Key": str(next(numbers))})


async def approved_http_turn(at):
    (pending,) = (await http_turn(at, "refund", "paused")).json()["pending"]
    body = {"decisions": {pending["id"]: {"type": "allow"}}}
    await at.post(f"/api/sessions/{at.id}/resume", body, '"status":"ok"')


def a2a_turn(at, method):
    message = {"messageId": str(next(numbers)), "contextId": at.id, "role": "ROLE_USER"}
    return at.a2a(method, message=message | {"parts": [{"text": at.said()}]})


def agui_turn(at):
    messages = [{"id": str(next(numbers)), "role": "user", "content": at.said()}]
    body = {"threadId": at.id, "runId": str(next(numbers)), "messages": messages, "state": {}}
    return at.post(
        "/agui", body | {"tools": [], "context": [], "forwardedProps": {}}, "RUN_FINISHED"
    )


def openai_turn(at, stream=False, earlier=0):
    """This protocol has no session: the client sends the `earlier` turns."""
    roles = "user", "assistant"
    messages = [{"role": role, "content": text(role, n)} for n in range(earlier) for role in roles]
    messages.append({"role": "user", "content": at.said()})
    body = {"model": "desk", "messages": messages, "stream": stream}
    return at.post("/v1/chat/completions", body, '"finish_reason":"stop"')


async def mcp_turn(at):
    result = await at.call_mcp(message=at.said(), session_id=at.id)
    expect(result["structuredContent"]["status"], "ok")


PLAIN = "Turn, HTTP"
BESIDE_PLAIN = {
    "Turn, HTTP, streamed": partial(http_turn, stream=True),
    "Turn, HTTP, keyed": keyed_turn,
    "Turn, A2A": partial(a2a_turn, method="SendMessage"),
    "Turn, A2A, streamed": partial(a2a_turn, method="SendStreamingMessage"),
    "Turn, AG-UI": agui_turn,
    "Turn, OpenAI": openai_turn,
    "Turn, OpenAI, streamed": partial(openai_turn, stream=True),
}
FLAT = {
    "Turn, Python": python_turn,
    "Turn, Python, streamed": streamed_turn,
    PLAIN: http_turn,
    **BESIDE_PLAIN,
    **({"Turn, MCP": mcp_turn} if sys.platform == "linux" else {}),
    "Turn, guarded": guarded_turn,
    "Turn, queued": queued_turn,
    "Turn with an approval": approved_turn,
    "Turn with an approval, HTTP": approved_http_turn,
    "Turn with a signal": signalled_turn,
    "Turn with a timer": timed_turn,
    "Turn with a background task": background_turn,
}
WITH_HISTORY = {"Turn, OpenAI, history sent": lambda at: openai_turn(at, earlier=at.n)}

GROUPS = [Group(GrowingSession, (10, 100, 1000), "turns", FLAT | WITH_HISTORY, calls=3)]
