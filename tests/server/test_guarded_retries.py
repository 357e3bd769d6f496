"""A retry is known with nothing stored by which to test a guess at what a guard erased."""

import re

import pytest

from retinue import Answer, Blocked, Guard, LlmAgent, Runner, SessionError, SessionService, ask_user
from retinue.testing import FunctionModel, call
from tests.server.test_effects import rpc, say, serving
from tests.support.parts import always

PINS = "My PIN is 1234.", "My PIN is 9876."
# An item's digest, and the short ones in ids and operations. The other hex strings are random.
DIGEST = re.compile(r'"digest":"\w+"|(?<=["-])(?<!"id":")[0-9a-f]{12}(?:[0-9a-f]{12})?(?=[".-])')


def shop(verdict="mask"):
    judge = always("judge", "Seen")

    async def check(text, ctx):
        await ctx.call(judge, text)
        await ctx.step("moderate", len, text, idempotent=True)
        if "PIN" in text and verdict == "block":
            raise Blocked("No.")
        return re.sub(r"\d", "*", text)

    def answer(request):
        asks = request.messages[-1].text == "Ask"
        return call("ask_user", question="PIN?") if asks else "Done"

    return LlmAgent(
        "shop", model=FunctionModel(answer), tools=[ask_user], filters=[Guard(input=check)]
    )


async def queued(http, text):
    body = {"message": text, "queue": True}
    return await http.post("/api/sessions/s/runs", json=body, headers={"Idempotency-Key": "k"})


async def keyed(http, text):
    body = {"message": text}
    return await http.post("/api/sessions/s/runs", json=body, headers={"Idempotency-Key": "k"})


async def a2a(http, text):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}], "contextId": "s"}
    return await rpc(http, "SendMessage", {"message": message})


async def a2a_answer(http, text):
    await say(http, "m2", text, (await a2a(http, "Ask"))["task"]["id"])


async def agui(http, text):
    messages = [{"id": "m", "role": "user", "content": text}]
    body = {"threadId": "s", "runId": "r", "messages": messages, "state": {}, "tools": []}
    await http.post("/agui/shop", json=body | {"context": [], "forwardedProps": {}})


async def left_by(send, texts, agent):
    """The session's runs and the digests in its export, once `texts` are sent under one id."""
    service = SessionService()
    async with serving(agent, service) as http:
        for text in texts:
            await send(http, text)
        await Runner(agent, session_service=service).wait("s")
        session = await service.get_session(session_id="s")
        export = await service.export_session(session_id="s")
    return session.runs, set(DIGEST.findall(export))


@pytest.mark.parametrize("verdict", ["mask", "block"])
@pytest.mark.parametrize("send", [queued, keyed, a2a, a2a_answer, agui])
async def test_two_secrets_leave_the_same_digests_and_a_retry_runs_nothing(send, verdict):
    first, second = [await left_by(send, [text] * 2, shop(verdict)) for text in PINS]
    assert first == second
    assert len(first[0]) == 1


@pytest.mark.parametrize(("send", "runs"), [(queued, 1), (keyed, 1), (a2a, 2), (agui, 2)])
async def test_texts_that_passed_are_told_apart_at_any_length(send, runs):
    statuses = []

    async def noted(http, text):
        statuses.append(getattr(await send(http, text), "status_code", 422))

    assert len((await left_by(noted, ["Left", "Lift", "Lift"], shop()))[0]) == runs
    assert statuses[1:] == [422, 422]


@pytest.mark.parametrize("is_taken", [False, True])
async def test_the_inbox_compares_the_text_for_as_long_as_it_has_it(is_taken):
    runner = Runner(shop())
    for id, text in ("plain", "Left"), ("secret", PINS[0]):
        job = await runner.enqueue(text, session_id="s", run_id=id)
        if is_taken:
            await job.result()
        assert (await runner.enqueue(text, session_id="s", run_id=id)).run_id == id
    for id, text in ("plain", "Lift"), ("secret", "Another length"):
        with pytest.raises(SessionError, match="other content"):
            await runner.enqueue(text, session_id="s", run_id=id)


async def test_a_steering_message_is_compared_with_what_the_run_read():
    runner = Runner(LlmAgent("shop", model=shop().model, tools=[ask_user]))
    (question,) = (await runner.run("Ask", session_id="s")).pending
    options = {"session_id": "s", "run_id": "aside", "steer": True}
    await runner.enqueue("Left", **options)
    result = await runner.resume("s", {question.id: Answer("None")})
    assert (await (await runner.enqueue("Left", **options)).result()).run_id == result.run_id
    with pytest.raises(SessionError, match="other content"):
        await runner.enqueue("Lift", **options)
