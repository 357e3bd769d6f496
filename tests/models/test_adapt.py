"""Tool choices, files and schemas, as each protocol is sent them."""

import json
from base64 import b64encode

import pytest
from pydantic import BaseModel, TypeAdapter

from retinue import BaseFilter, LlmAgent, Media, ModelError, Runner
from retinue.kernel import Message, ModelRequest, ToolSpec
from retinue.models import OpenAIResponsesModel
from retinue.models.adapt import fitted
from retinue.models.schemas import output_format, portable_tools
from retinue.testing import ScriptedModel
from tests.models import sdk_types
from tests.models.harness import HELLO, IMAGE, PDF, SCHEMA, WEATHER, Recorder, ask, turn
from tests.support.journals import answered_requests
from tests.support.protocols import PROVIDERS, AnthropicProvider
from tests.support.provider import Provider, call, error

TOOLS = [WEATHER, ToolSpec("tides", "High water.", SCHEMA)]


@pytest.fixture(params=PROVIDERS)
def protocol(request):
    return request.param


def choice_in(body):
    return body.get("tool_choice") or body.get("toolConfig", {}).get("functionCallingConfig")


CHOICES = {
    "chat": ["required", "none", {"type": "function", "function": {"name": "tides"}}],
    "responses": ["required", "none", {"type": "function", "name": "tides"}],
    "anthropic": [{"type": "any"}, {"type": "none"}, {"type": "tool", "name": "tides"}],
    "gemini": [
        {"mode": "ANY"},
        {"mode": "NONE"},
        {"mode": "ANY", "allowedFunctionNames": ["tides"]},
    ],
}


async def test_a_tool_choice_is_sent_if_its_tools_are(protocol):
    with PROVIDERS[protocol]() as provider:
        for choice in "required", "none", "tides", None, "withheld":
            await ask(provider.model(), tools=TOOLS, tool_choice=choice)
        await ask(provider.model(), tool_choice="required")
    assert list(map(choice_in, provider.requests)) == [*CHOICES[protocol], None, None, None]
    for body in provider.requests:
        sdk_types.check(protocol, body)


async def test_a_tool_choice_that_is_refused_is_put_in_words(protocol):
    refusal = error(400, "Thinking mode does not support this tool_choice")
    with PROVIDERS[protocol]([refusal, call("tides")]) as provider:
        await ask(provider.model(), tools=TOOLS, tool_choice="tides")
    again = provider.requests[1]
    assert not choice_in(again) and "weather" not in str(again)
    assert "Call a tool" in str(again) and "tides" in str(again)


@pytest.mark.parametrize(("kind", "sent"), [("enabled", None), ("adaptive", {"type": "any"})])
async def test_anthropic_is_not_forced_beside_a_thinking_budget(kind, sent):
    with AnthropicProvider() as provider:
        model = provider.model(extra_body={"thinking": {"type": kind}})
        await ask(model, tools=TOOLS, tool_choice="required")
    assert choice_in(provider.requests[0]) == sent


async def test_the_journal_rebuilds_the_tool_choice_of_each_request():
    choices = ["required", None, "none"]

    class Choose(BaseFilter):
        async def model(self, ctx, request, call_next):
            return await call_next(request.replace(tool_choice=choices[len(model.requests)]))

    model = ScriptedModel(["One", "Two", "Three"])
    runner = Runner(LlmAgent("a", model=model, filters=[Choose()]))
    for _ in choices:
        await runner.run("Go", session_id="s")
    rebuilt = answered_requests(await runner.session_service.export_session(session_id="s"))
    assert [request.tool_choice for request in rebuilt] == choices


def file(kind, content, name):
    return Media(kind, b64encode(content).decode(), name)


CSV = file("text/csv", "town,°C\nEly,9".encode("utf-16"), "towns.csv")
ZIP = file("application/zip", b"PK\x03\x04 all of it", "all.zip")
WAV = file("audio/wav", b"RIFF....WAVE a call", "call.wav")


@pytest.mark.parametrize("name", ["test-model", "test-audio"])
async def test_a_file_goes_as_it_is_as_text_or_as_its_label(protocol, name):
    with PROVIDERS[protocol]([call("weather"), "OK"]) as provider:
        model = provider.model(name)
        _, *rest = turn(await ask(model), Message("tool", media=(CSV, ZIP, WAV)))
        await ask(model, Message("user", media=(CSV, ZIP, WAV)), *rest)
    sdk_types.check(protocol, provider.requests[1])
    sent = json.dumps(provider.requests[1], ensure_ascii=False)
    hears = protocol == "gemini" or (protocol, name) == ("chat", "test-audio")
    assert [sent.count(part) for part in ("town,°C", ZIP.label, ZIP.data)] == [2, 2, 0]
    assert sent.count(WAV.data if hears else WAV.label) == 2
    assert (WAV.data in sent) == hears


async def test_a_long_text_file_is_cut_and_says_so():
    with Provider() as provider:
        for size in 100_000, 100_001:
            await ask(provider.model(), HELLO.replace(media=(file("text/plain", b"x" * size, ""),)))
    whole, cut = (body["messages"][0]["content"] for body in provider.requests)
    assert whole.endswith(f"\n{'x' * 100_000}\n[End of the file]")
    assert cut.endswith(f"\n{'x' * 100_000}\n[The rest is left out]")


@pytest.mark.parametrize(
    ("refused", "kept", "words"),
    [(IMAGE, PDF, "image dimensions exceed 8000 pixels"), (PDF, IMAGE, "Invalid value: 'file'.")],
)
async def test_refused_media_becomes_its_label_at_once_and_stays_so(protocol, refused, kept, words):
    with PROVIDERS[protocol](lambda b: error(400, words) if refused.data in str(b) else "OK") as p:
        runner = Runner(LlmAgent("a", model=p.model()))
        first = await runner.run("Look", session_id="s", media=[IMAGE, PDF])
        await runner.run("Thanks", session_id="s")
    assert first.text == "OK" and words in str(first.warnings)
    assert len(p.requests) == 3
    assert all(refused.label in str(body) and kept.data in str(body) for body in p.requests[1:])


async def test_media_that_one_model_read_does_not_stop_another():
    with Provider(
        lambda b: error(400, "No images") if "blind" in str(b) and IMAGE.data in str(b) else "OK"
    ) as p:
        runner = Runner(LlmAgent("a", model=lambda ctx: p.model(ctx.state["model"])))
        await runner.run("Look", session_id="s", media=[IMAGE], state={"model": "sighted"})
        for name in "blind", "blind", "sighted":
            await runner.run("Well?", session_id="s", state={"model": name})
    assert [IMAGE.data in str(body) for body in p.requests] == [True, True, False, False, True]


async def test_a_refusal_of_something_else_keeps_the_media_and_warns_of_nothing():
    events = Recorder()
    refusal = error(400, "See the documentation of this profile.")
    with Provider([refusal]) as provider, pytest.raises(ModelError, match="holds image/png, which"):
        await ask(provider.model(), HELLO.replace(media=(IMAGE,)), events=events)
    assert not events


def parameters(schema):
    return portable_tools([ToolSpec("t", "", schema)])[0].parameters


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
BY_ID = {"properties": {"kind": {"const": "id"}, "id": NUMBER}, "required": ["kind", "id"]}
BY_URL = {"properties": {"kind": {"const": "url"}, "url": TEXT}, "required": ["kind", "url"]}


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf"])
async def test_a_choice_at_the_root_is_sent_as_one_object(protocol, keyword):
    schema = {keyword: [BY_ID, {"$ref": "#/$defs/url"}], "$defs": {"url": BY_URL}}
    with PROVIDERS[protocol]() as provider:
        await ask(provider.model(), tools=[ToolSpec("open", "Open.", schema)])
    assert keyword in schema and str(parameters(schema)) in str(provider.requests[0])
    assert parameters(schema) == {
        "$defs": {"url": BY_URL},
        "type": "object",
        "properties": {
            "kind": {"anyOf": [{"const": "id"}, {"const": "url"}]},
            "id": NUMBER,
            "url": TEXT,
        },
        "required": ["kind"],
        "description": "Give at least (kind, id) or (kind, url).",
    }


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({}, {}),
        (
            {
                "anyOf": [{"$ref": "#/$defs/a"}, True],
                "$defs": {"a": {"allOf": [{"$ref": "#/$defs/a"}]}},
            },
            None,
        ),
        (
            {"allOf": [BY_ID, {"properties": {"at": TEXT}}]},
            BY_ID | {"properties": BY_ID["properties"] | {"at": TEXT}},
        ),
        ({"properties": {"items": {"default": {"type": "array"}}}}, None),
    ],
)
def test_any_root_becomes_an_object(given, sent):
    sent = {key: given[key] for key in given if key != "anyOf"} if sent is None else sent
    assert parameters(given) == {"type": "object", "properties": {}} | sent


@pytest.mark.parametrize(
    ("array", "items"),
    [
        (TypeAdapter(tuple[float, float]).json_schema(), NUMBER),
        (TypeAdapter(tuple[str, float]).json_schema(), {"anyOf": [TEXT, NUMBER]}),
        ({"type": "array", "items": [TEXT, NUMBER]}, {"anyOf": [TEXT, NUMBER]}),
        ({"type": "array", "prefixItems": [TEXT], "items": False}, TEXT),
        ({"type": ["array", "null"]}, {}),
    ],
)
def test_every_array_has_items_at_any_depth(array, items):
    deep = {"properties": {"at": {"anyOf": [{"type": "array", "items": array}]}}}
    assert parameters(deep)["properties"]["at"]["anyOf"][0]["items"]["items"] == items


class Score(BaseModel):
    points: int


class Tree(BaseModel):
    score: Score
    branches: list["Tree"]


class Loose(BaseModel):
    note: str = ""


def test_an_output_is_strict_unless_that_would_change_it():
    tree = output_format(Tree.model_json_schema())
    assert tree["strict"] and tree["schema"]["required"] == ["score", "branches"]
    for each in tree["schema"], *tree["schema"]["$defs"].values():
        assert each["additionalProperties"] is False
    loose = Loose.model_json_schema()
    assert output_format(loose) == {"name": "output", "schema": loose, "strict": False}
    assert output_format({"type": "array"}) is None


@pytest.mark.parametrize(
    ("name", "vendor", "present", "absent"),
    [
        ("anthropic/claude-sonnet-5-6", "openrouter", "cache_control", "max_completion_tokens"),
        ("openai/gpt-5.4", "openrouter", "max_completion_tokens", "cache_control"),
        ("gpt-6-astra", "openai", "max_completion_tokens", "max_tokens"),
        ("openai/gpt-oss-20b", "groq", "max_tokens", "random_seed"),
        ("mistral-large", "mistral", "random_seed", "stream_options"),
    ],
)
async def test_the_fields_that_chat_servers_differ_in(name, vendor, present, absent):
    with Provider() as provider:
        await ask(provider.model(name, vendor=vendor, max_tokens=9, seed=1))
    assert present in provider.requests[0] and absent not in provider.requests[0]


async def test_mistral_gets_no_user_turn_right_after_a_result():
    with Provider([call("weather"), "OK"]) as provider:
        model = provider.model(vendor="mistral")
        await ask(model, *turn(await ask(model)), HELLO)
    roles = [message["role"] for message in provider.requests[1]["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]


async def test_ollama_ignores_a_tool_choice_so_it_is_offered_only_those_tools():
    with Provider() as provider:
        for choice in "none", "tides":
            await ask(provider.model(vendor="ollama"), tools=TOOLS, tool_choice=choice)
    offered = [[t["function"]["name"] for t in body.get("tools", ())] for body in provider.requests]
    assert offered == [[], ["tides"]]


def test_office_files_are_for_openais_own_host():
    sheet = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
    request = ModelRequest(messages=[HELLO.replace(media=(file(sheet, b"PK cells", "q.xlsx"),))])
    for url, sent in (None, True), ("http://localhost:9", False):
        model = OpenAIResponsesModel("m", base_url=url)
        body = model._payload(fitted(request, model._media_types()))
        sdk_types.check("responses", body)
        assert ("input_file" in str(body)) == sent and "q.xlsx" in str(body)
