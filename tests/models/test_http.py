"""Retries, timeouts, proxies, connections and secrets."""

import asyncio
import logging
import socket
import subprocess
import sys
import time
import traceback
from email.utils import formatdate
from typing import get_args

import pytest

from retinue.kernel import ContextOverflow, Message, ModelError, UsageError
from retinue.models import ChatCompletionsModel, batching
from tests.models.harness import Recorder, answer, ask
from tests.support.protocols import PROVIDERS
from tests.support.provider import DONE, Provider, Raw, delta, error, event

pytestmark = pytest.mark.usefixtures("clean_environment", "no_backoff")

SECRET = "sk-do/not+show-0123456789abcdef"
HALF = delta(content="Half")


@pytest.fixture
def dead_address():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


async def failure_of(awaitable):
    with pytest.raises(ModelError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize(
    "first",
    [
        *(error(status) for status in (408, 409, 429, 500, 503, 529)),
        Raw(b"{}", 400, {"x-should-retry": "true"}),
        Raw(HALF),
        Raw(HALF, then="drop"),
        Raw(HALF + event({"error": {"message": "Overloaded"}})),
    ],
)
async def test_a_passing_fault_is_tried_again(first):
    events = Recorder()
    assert (await answer(first, "Whole", events=events)).text == "Whole"
    assert [each.kind for each in events[-2:]] == ["model_retry", "text_delta"]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (error(400, "No such field"), "HTTP 400: No such field. Check that this model supports"),
        (error(401), "check api_key="),
        (error(402), "out of credit"),
        (error(403), "may not have access"),
        (error(404), "Check the model's name and base_url="),
        (error(429, code="insufficient_quota"), "check its billing"),
        (error(500, type="exceed_context_size_error"), "does not fit the model's context"),
        (error(500, "Jinja Exception: roles"), "chat template refused"),
        (error(400, "Failed", metadata={"raw": "the cause"}), "Failed (the cause)"),
        (Raw(b'[{"error": {"message": "In a list"}}]', 400), "HTTP 400: In a list."),
        (Raw(b"Cut \x1b[2Jshort", 400, then="drop"), "HTTP 400"),
        (Raw(b"", 503, {"x-should-retry": "false"}), "HTTP 503"),
        (Raw(b"", 307, {"Location": "/v2/chat/completions"}), "Redirects are not followed"),
        (Raw(b"", 429, {"Retry-After": "3600"}), "a wait of 3600 s"),
    ],
)
async def test_a_lasting_fault_fails_at_once_with_its_fix(reply, words):
    with Provider([reply]) as provider:
        failure = await failure_of(ask(provider.model()))
    assert words in str(failure)
    assert str(failure).isprintable()
    assert (failure.status, len(provider.requests)) == (reply.status, 1)


async def test_retries_are_bounded():
    with Provider(lambda body: error(503, "Busy")) as provider:
        failure = await failure_of(ask(provider.model(retries=2)))
    assert len(provider.requests) == 3
    assert str(failure) == (
        f"Model 'test-model' at {provider.url}/chat/completions answered HTTP 503: Busy. It was"
        " tried 3 times. The fault is probably the server's or the network's: try again later."
    )


@pytest.mark.parametrize(
    ("reply", "delay"),
    [
        (Raw(b"", 429, {"retry-after-ms": "20", "Retry-After": "9"}), 0.02),
        (Raw(b"", 429, {"Retry-After": "0.01"}), 0.01),
        (Raw(b'{"error": {"details": [{"retryDelay": "0.03s"}]}}', 429), 0.03),
        (Raw(b"", 429, {"Retry-After": "soon"}), 0),
        (Raw(b"", 429, {"Retry-After": formatdate(0, usegmt=True)}), 0),
    ],
)
async def test_the_wait_that_the_provider_asks_for_is_kept(reply, delay):
    events = Recorder()
    await answer(reply, "OK", events=events)
    assert events[0].delay == pytest.approx(delay)


async def test_a_wait_may_be_a_date():
    reply = Raw(b"", 429, {"Retry-After": formatdate(time.time() + 86_400, usegmt=True)})
    assert "asks for a wait of 86" in str(await failure_of(answer(reply)))


async def test_a_server_that_never_answers_times_out():
    with Provider(lambda body: asyncio.Event().wait()) as provider:
        failure = await failure_of(ask(provider.model(first_byte_timeout=0.05, retries=1)))
    assert "sent nothing for 0.05 s. It was tried 2 times" in str(failure)


async def test_keep_alive_comments_do_not_hide_a_stall():
    reply = Raw([HALF, *[0.01, b": ping\n\n"] * 3000])
    failure = await failure_of(answer(reply, stall_timeout=0.05, retries=0))
    assert "stalled for 0.05 s" in str(failure)
    assert "raise stall_timeout=" in str(failure)


async def test_a_handshake_that_never_ends_times_out():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"https://127.0.0.1:{deaf.getsockname()[1]}"
        model = ChatCompletionsModel("test-model", base_url=url, connect_timeout=0.05, retries=0)
        assert "connect_timeout=0.05" in str(await failure_of(ask(model)))


async def test_a_server_may_stay_on_the_line_after_the_end_mark():
    assert (await answer(Raw(HALF + DONE, then="hang"))).text == "Half"


async def test_an_unreachable_url(dead_address, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", f"http://{dead_address}")
    failure = await failure_of(ask(ChatCompletionsModel("qwen3", vendor="ollama", retries=0)))
    assert str(failure) == (
        f"Model 'qwen3' at http://{dead_address}/v1/chat/completions could not be reached:"
        " connection refused. Check OLLAMA_BASE_URL, the network, and that the server is running."
    )


async def test_https_to_a_plain_server():
    with Provider() as provider:
        model = provider.model(base_url=provider.url.replace("http:", "https:"))
        assert "start base_url= with http://" in str(await failure_of(ask(model)))


async def test_a_server_that_does_not_speak_http():
    async def greet(reader, writer):
        writer.write(b"220 ready, see http://localhost/?key=sk%2ddo\r\n\r\n")
        await reader.read()
        writer.close()
        served.set()

    served = asyncio.Event()
    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1?key={SECRET}"
        failure = await failure_of(ask(ChatCompletionsModel("test-model", base_url=url)))
        await served.wait()
    assert "did not answer in HTTP" in str(failure)
    assert "key=" not in str(failure)


async def test_sizes_are_limited(monkeypatch):
    endless = Raw(b"data: " + b"x" * 17 * 2**20)
    assert "event of more than 16 MiB" in str(await failure_of(answer(endless)))
    assert len(str(await failure_of(answer(Raw(b"x" * 2**20, 400, then="hang"))))) < 1000
    monkeypatch.setattr("retinue.models.http.MAX_STREAM_BYTES", 2**20)
    assert "reply of more than 1 MiB" in str(await failure_of(answer(Raw(HALF * 20_000))))


async def test_a_large_request_and_a_large_event_pass():
    text = "x" * 3 * 2**20
    with Provider(lambda body: body["messages"][0]["content"]) as provider:
        assert (await ask(provider.model(), Message("user", text))).text == text


async def test_cancelling_hangs_up():
    with Provider([Raw(HALF, then="hang")]) as provider:
        task = asyncio.create_task(ask(provider.model()))
        assert await asyncio.to_thread(provider.asked.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(provider.hung_up.wait, 30)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_models_share_a_connection_and_no_cookies():
    reply = Raw([HALF + DONE, 0.001], headers={"Set-Cookie": "tenant=1"})
    with Provider(lambda body: reply) as provider:
        url = provider.url.replace("127.0.0.1", "localhost")
        for name in "abc":
            await ask(provider.model(name, base_url=url))
    assert len({request.port for request in provider.received}) == 1
    assert "Cookie" not in provider.received[-1].headers


async def test_no_call_waits_for_a_connection():
    count = 110  # aiohttp's own cap is 100
    barrier = asyncio.Barrier(count)

    async def once_all_have_come(body):
        await barrier.wait()
        return "OK"

    with Provider(once_all_have_come) as provider:
        model = provider.model(first_byte_timeout=30, retries=0)
        responses = await asyncio.gather(*(ask(model) for _ in range(count)))
    assert [response.text for response in responses] == ["OK"] * count


PROGRAM = """
import asyncio, sys, threading, types
from retinue.kernel import ContextOverflow, Message, ModelRequest
from retinue.models import resolve

model = resolve("openai:test-model")
assert not {"aiohttp", "pydantic"} & sys.modules.keys()
request = ModelRequest(messages=[Message("user", "Hello")])
ask = lambda: model.generate(request, types.SimpleNamespace(emit=id))

print(asyncio.run(ask()).text, asyncio.run(ask()).text)
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
print(asyncio.run_coroutine_threadsafe(ask(), loop).result().text)
"""


def test_a_program_that_closes_nothing_ends_without_a_warning(monkeypatch):
    with Provider() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        command = [sys.executable, "-W", "error", "-c", PROGRAM]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["OK"] * 3, "")


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
async def test_the_proxy_of_the_environment_is_used(variable, dead_address, monkeypatch):
    with Provider() as proxy:
        monkeypatch.setenv(variable, proxy.address.replace("//", "//me:open@"))
        await ask(proxy.model(base_url=f"http://{dead_address}"))
    [request] = proxy.received
    assert request.headers["Host"] == dead_address
    assert request.headers["Proxy-Authorization"] == "Basic bWU6b3Blbg=="


async def test_a_proxy_can_be_gone_around(dead_address, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", dead_address)
    failure = await failure_of(answer("OK", retries=0))
    assert f"through the proxy {dead_address}" in str(failure)
    assert (await answer("OK", proxy=False)).text == "OK"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (await answer("OK")).text == "OK"


async def test_a_socks_proxy_is_refused_not_ignored(dead_address, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{dead_address}")
    with pytest.raises(UsageError, match="ALL_PROXY is not an HTTP URL"):
        await answer("OK")


@pytest.mark.parametrize(
    "options",
    [
        lambda url: {"api_key": SECRET},
        lambda url: {"headers": {"api-key": SECRET}},
        lambda url: {"base_url": f"{url}?key={SECRET}"},
        lambda url: {"base_url": url.replace("//", f"//me:{SECRET.replace('/', '%2F')}@")},
        lambda url: {"proxy": url.replace("//", f"//me:{SECRET.replace('/', '%2F')}@")},
    ],
)
@pytest.mark.parametrize(
    "reply",
    [
        error(500, f"Bad key {SECRET}, or {SECRET[:20]}..."),
        Raw(event({"error": {"message": "x" * 590 + SECRET}})),
        Raw(f"<p>{SECRET}</p>".encode()),
        Raw(HALF, then="drop"),
    ],
)
async def test_a_key_is_never_shown(options, reply, caplog):
    caplog.set_level(logging.DEBUG)
    events = Recorder()
    with Provider(lambda body: reply) as provider:
        model = provider.model(retries=1, **options(provider.url))
        failure = await failure_of(ask(model, events=events))
    assert failure.__cause__ is failure.__context__ is None
    shown = [traceback.format_exception(failure), failure, model, vars(failure), events]
    assert "sk-do" not in repr(shown) + caplog.text


@pytest.fixture
def pauses(monkeypatch):
    """The transport's real pauses between attempts, noted and not slept."""
    noted, sleep = [], asyncio.sleep

    async def note(seconds):
        if sys._getframe(1).f_globals["__name__"] == "retinue.models.http":
            noted.append(seconds)
            seconds = 0
        await sleep(seconds)

    monkeypatch.setattr("retinue.models.http.FIRST_BACKOFF", 0.5)
    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


def in_stream(**fault):
    return Raw(event({"error": fault}))


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("Please try again in 11.054s. Visit", 11.054),
        ("Please try again in 820ms.", 0.82),
        ("Please try again in 1m30.5s", 90.5),
        ("Please retry after 6 seconds.", 6),
        ("Try again in 2 minutes", 120),
        ("Please retry in 34.5s.", 34.5),
    ],
)
async def test_a_wait_may_be_stated_in_words(words, seconds, pauses):
    await answer(in_stream(code="rate_limit_exceeded", message=words), "OK")
    assert pauses == [pytest.approx(seconds)]


async def test_a_wait_is_kept_up_to_two_minutes_and_within_the_timeout(pauses):
    await answer(Raw(b"", 429, {"Retry-After": "120"}), "OK")
    await failure_of(answer(Raw(b"", 429, {"Retry-After": "121"}), "OK"))
    await failure_of(answer(Raw(b"", 429, {"Retry-After": "61"}), "OK", timeout=60))
    assert pauses == [120]


@pytest.mark.parametrize(
    ("reply", "options", "least", "most"),
    [
        *((Raw(b"", status), {}, 39, 80) for status in (429, 503, 529)),
        (in_stream(type="overloaded_error"), {}, 39, 80),
        (in_stream(code="rate_limit_exceeded"), {}, 39, 80),
        (Raw(b"", 529), {"retries": 1}, 0.25, 0.5),
        (Raw(b"", 500), {}, 1.75, 3.5),
    ],
)
async def test_a_busy_provider_gets_about_a_minute(reply, options, least, most, pauses):
    await failure_of(answer(*[reply] * 20, **options))
    assert least <= sum(pauses) <= most


async def test_of_openais_codes_only_the_passing_ones_are_tried_again():
    from openai.types.responses import ResponseError

    again = set()
    with Provider(lambda body: in_stream(code=code, message="No.")) as provider:
        for code in get_args(ResponseError.model_fields["code"].annotation):
            if "tried 2 times" in str(await failure_of(ask(provider.model(retries=1)))):
                again.add(code)
    assert again == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "Prompt too long"),
        error(400, "Prompt exceeds max length"),
        error(400, "Input length 9 exceeds the maximum allowed input length of 8 tokens."),
        error(400, "prompt token count of 9 exceeds the limit of 8"),
        error(429, "Request too large for m on tokens per min (TPM): Limit 8, Requested 9."),
        Raw(b"", 413),
    ],
)
async def test_more_ways_to_say_that_a_request_is_too_long(reply):
    assert isinstance(await failure_of(answer(reply)), ContextOverflow)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (error(400, "To use function tools, use /v1/responses."), "write openai-responses:NAME"),
        (error(400, "Filtered.", code="content_filter"), "content filter refused the prompt"),
    ],
)
async def test_a_400_with_a_known_cause_names_the_way_out(reply, words):
    assert words in str(await failure_of(answer(reply)))


async def test_a_reply_that_never_ends_meets_the_timeout():
    failure = await failure_of(answer(Raw([HALF, 0.01] * 3000), timeout=0.1))
    assert "did not finish in 0.1 s. If the reply needs that long, raise" in str(failure)


@pytest.mark.skipif(not batching.IS_SUPPORTED, reason="Only Linux reads in batches.")
@pytest.mark.parametrize("streams", [1, batching.BUSY * 2])
async def test_only_a_busy_loop_reads_in_batches_and_loses_nothing(streams, monkeypatch):
    monkeypatch.setattr(batching, "WINDOW", 0.1)  # Even a slow machine then finds the loop busy.
    words, marks, set_mark = [f"{n} " for n in range(60)], {}, batching._set_mark

    def watched(sock, size):
        set_mark(sock, size)
        marks[sock] = sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)

    monkeypatch.setattr(batching, "_set_mark", watched)
    pieces = [piece for word in words for piece in (delta(content=word), 0.005)]
    with Provider(lambda _: Raw([*pieces, delta("stop"), DONE])) as provider:
        model, heard = provider.model(retries=0), [Recorder() for _ in range(streams)]
        await asyncio.gather(*[ask(model, events=events) for events in heard])
        assert [events.texts("text_delta") for events in heard] == [words] * streams
        assert set(marks.values()) == ({1} if streams > 1 else set())
        provider.script = None
        await asyncio.gather(*[ask(model) for _ in heard])
        assert len({request.port for request in provider.received}) == streams


@pytest.mark.parametrize("protocol", PROVIDERS)
async def test_no_stream_is_held_before_its_first_delta(protocol):
    events = Recorder()
    with PROVIDERS[protocol](["Hello there"]) as provider:
        model = provider.model()
        reader = model._read(events.emit)

        def take(payload, take=reader.take):
            assert reader.has_delta == bool(events)
            return take(payload)

        reader.take, model._read = take, lambda emit: reader
        assert (await ask(model)).text == "Hello there"
    assert reader.has_delta


async def test_a_stream_that_is_cancelled_in_a_batch_holds_up_no_other():
    pieces = [piece for _ in range(40) for piece in (HALF, 0.003)]

    class Cancelling(Recorder):
        def emit(self, event):
            self.append(event)
            if len(self) == 20:
                asyncio.current_task().cancel()

    with Provider(lambda _: Raw([*pieces, delta("stop"), DONE])) as provider:
        model = provider.model(retries=0)
        asked = [ask(model, events=kind()) for kind in [Cancelling, Recorder] * batching.BUSY]
        results = await asyncio.gather(*asked, return_exceptions=True)
    assert [result.text for result in results[1::2]] == ["Half" * 40] * batching.BUSY
