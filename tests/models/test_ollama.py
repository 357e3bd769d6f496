"""Ollama's own route, on which a prompt that is too long is refused and not cut."""

import json

import pytest
from aiohttp import web

from retinue import ContextOverflow, LlmAgent, Media, ModelError, Runner
from retinue.kernel import Message, ReplyCutOff
from tests.models.harness import IMAGE, ask
from tests.support.provider import Provider, Raw, Say, call

pytestmark = pytest.mark.usefixtures("clean_environment", "no_backoff")

CONTEXT = 100  # Words.


def line(done_reason=None, **said):
    fields = {"model": "m", "message": {"role": "assistant", "content": "", **said}, "done": False}
    if done_reason:
        fields |= {"done": True, "done_reason": done_reason}
        fields |= {"prompt_eval_count": 10, "prompt_eval_cached_count": 4, "eval_count": 5}
    return json.dumps(fields).encode() + b"\n"


class Ollama(Provider):
    """Has both routes. `versions` are its answers to /api/version, with a number for a status."""

    def __init__(self, script=None, versions=("0.24.0",), **options):
        super().__init__(script, **options)
        self.versions = list(versions)

    def model(self, **options):
        return super().model(vendor="ollama", **options)

    def add_routes(self, router):
        router.add_get("/api/version", self.version)
        router.add_post("/api/chat", self._handle)
        router.add_post("/v1/chat/completions", self._handle)

    async def version(self, request):
        assert self.key in (None, self.given_key(request.headers))
        found = self.versions.pop(0)
        if isinstance(found, int):
            return web.Response(status=found)
        return web.json_response({"version": found})

    @property
    def is_native(self):
        return self.received[-1].target == "/api/chat"

    def check(self, request):
        if not self.is_native:
            return super().check(request)
        words = sum(len(message["content"].split()) for message in request.body["messages"])
        if request.body.get("truncate") is False:
            assert words <= CONTEXT, "the input length exceeds the context length"

    def render(self, reply):
        if not self.is_native:
            return super().render(reply)
        calls = [{"function": {"name": c.name, "arguments": c.arguments}} for c in reply.calls]
        lines = [line(thinking=reply.reasoning), *(line(content=each) for each in reply.text)]
        lines += [line(tool_calls=[each]) for each in calls]
        return b"".join([*lines, line(reply.finish or "stop")])


async def test_one_word_too_many_is_an_overflow():
    with Ollama(key="sk-of-a-gateway") as ollama:
        runner = Runner(LlmAgent(name="a", model=ollama.model()))
        assert (await runner.run("word " * CONTEXT)).text == "OK"
        with pytest.raises(ContextOverflow, match=r"/api/chat .*OLLAMA_CONTEXT_LENGTH"):
            await runner.run("word " * (CONTEXT + 1))


async def test_calls_reasoning_and_images_go_there_and_back():
    def weather(city: str) -> str:
        """The weather."""
        return f"Sun in {city}"

    calls = [call("weather", city="Oslo"), call("weather", city="Rome")]
    with Ollama([Say(calls=calls, reasoning="Ask both."), "Sunny"]) as ollama:
        agent = LlmAgent(name="a", model=ollama.model(), tools=[weather])
        result = await Runner(agent).run("Where?", media=[IMAGE])
    assert result.text == "Sunny"
    usage = result.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (20, 8, 10)
    asked, said, *results = ollama.requests[1]["messages"]
    assert asked == {"role": "user", "content": "Where?", "images": [IMAGE.data]}
    assert (said["content"], said["thinking"]) == ("", "Ask both.")
    assert [each["function"]["arguments"] for each in said["tool_calls"]] == [
        {"city": "Oslo"},
        {"city": "Rome"},
    ]
    assert [(each["tool_name"], each["content"]) for each in results] == [
        ("weather", "Sun in Oslo"),
        ("weather", "Sun in Rome"),
    ]
    assert ollama.requests[1]["tools"][0]["function"]["name"] == "weather"


async def test_settings_take_their_native_names():
    schema = {"type": "object", "properties": {}}
    extra = {"seed": 7, "keep_alive": "1h", "options": {"num_ctx": 8192}}
    with Ollama() as ollama:
        model = ollama.model(
            temperature=0, max_tokens=9, stop="END", reasoning_effort="none", extra_body=extra
        )
        await ask(model, output_schema=schema)
    (body,) = ollama.requests
    options = {"temperature": 0, "num_predict": 9, "stop": ["END"], "seed": 7, "num_ctx": 8192}
    assert body["options"] == options
    assert (body["think"], body["shift"], body["stream"]) == (False, False, True)
    assert (body["format"]["type"], body["keep_alive"]) == ("object", "1h")


async def test_a_pdf_is_not_dropped_in_silence():
    with Ollama() as ollama:
        pdf = Media(mime_type="application/pdf", data="JVBERi0=")
        result = await Runner(LlmAgent(name="a", model=ollama.model())).run("Read", media=[pdf])
    assert "cannot read" in ollama.requests[0]["messages"][0]["content"]
    assert "Ollama reads no PDF" in result.warnings[0]


@pytest.mark.parametrize(
    ("end", "kind", "says"),
    [
        (line("length"), ReplyCutOff, "token limit"),
        (b"", ReplyCutOff, "in the middle"),
        (b'{"error": "the runner stopped"}\n', ModelError, "the runner stopped"),
    ],
    ids=["full", "broken", "error"],
)
async def test_a_reply_that_does_not_end_well_fails(end, kind, says):
    with Ollama([Raw(line(content="Half") + end)]) as ollama, pytest.raises(kind, match=says):
        await Runner(LlmAgent(name="a", model=ollama.model(retries=0))).run("Go")


@pytest.mark.parametrize(
    ("versions", "second_route"),
    [
        (["0.12.3"], "/v1/chat/completions"),
        ([404], "/v1/chat/completions"),
        ([503, "0.12.11"], "/api/chat"),
    ],
)
async def test_any_other_server_gets_the_compatible_route(versions, second_route):
    with Ollama(versions=versions) as ollama:
        model = ollama.model()
        for _ in range(2):
            assert (await ask(model, Message("user", "Hi"))).text == "OK"
    assert [each.target for each in ollama.received] == ["/v1/chat/completions", second_route]
