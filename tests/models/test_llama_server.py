"""A tool loop against llama.cpp's own server, on each of the three protocols that it speaks."""

import os
from typing import Literal

import pytest
from pydantic import BaseModel

from retinue import ContextOverflow, LlmAgent, Runner
from retinue.kernel import Message
from retinue.models import AnthropicModel, ChatCompletionsModel, OpenAIResponsesModel
from retinue.models.local.task import BlockingTask
from tests.models.harness import HELLO, IMAGE, Recorder, ask
from tests.support.provider import KEY

pytestmark = pytest.mark.real_model

# The model's own template has no place for tools. The server learns from this one how to parse a
# call, and the model, at 135M parameters, needs its examples to make one.
TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}
{%- for city, sky in [('Oslo', 'raining'), ('Rome', 'sunny'), ('Cairo', 'windy')] %}
{{- '<|im_start|>user\nWhat is the weather in ' + city + '?<|im_end|>\n<|im_start|>assistant\n' }}
{{- '<tool_call>{"name": "weather", "arguments": {"city": "' + city + '"}}</tool_call>' }}
{{- '<|im_end|>\n<|im_start|>tool\n' + sky + '<|im_end|>\n' }}
{{- '<|im_start|>assistant\nIt is ' + sky + '.<|im_end|>\n' }}
{%- endfor %}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""


@pytest.fixture(scope="module")
def address():
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    import xllamacpp

    from retinue.models.local.weights import locate

    params = xllamacpp.CommonParams()
    params.model.path = str(locate("HuggingFaceTB/SmolLM2-135M-Instruct", BlockingTask(id)))
    params.chat_template = TEMPLATE
    params.n_ctx, params.n_parallel = 1024, 1
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    params.hostnames, params.api_keys = ["127.0.0.1"], [KEY]
    params.ui = params.warmup = False
    params.verbosity = -1
    server = xllamacpp.Server(params)
    yield server.listening_address
    del server


@pytest.fixture(params=[ChatCompletionsModel, OpenAIResponsesModel, AnthropicModel])
def make(request, address):
    def make(**options):
        options = {"api_key": KEY, "temperature": 0, "max_tokens": 60, "proxy": False, **options}
        return request.param("smol", base_url=address, **options)

    return make


async def test_a_tool_loop(make):
    asked = []

    def weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "snowing"

    agent = LlmAgent(name="guide", model=make(), tools=[weather])
    async with Runner(agent).stream("What is the weather in Lisbon?") as run:
        events = [event async for event in run]
    first, second = [event for event in events if event.kind == "model_end"]
    assert asked == ["Lisbon"] and "snow" in run.result.text
    assert "".join(e.text for e in events if e.kind == "text_delta") == first.text + second.text
    assert second.usage.input_tokens > first.usage.input_tokens > first.usage.output_tokens > 0
    assert second.usage.cached_tokens > first.usage.input_tokens / 2


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


# On the other two protocols the server ignores a schema.
@pytest.mark.parametrize("make", [ChatCompletionsModel], indirect=True)
async def test_typed_output(make):
    agent = LlmAgent(name="tutor", model=make(native_schema=True), output_schema=Capital)
    result = await Runner(agent).run("What is the capital of France?")
    assert isinstance(result.output, Capital)


async def test_the_token_limit(make):
    assert (await ask(make(max_tokens=2), Message("user", "Tell a story."))).finish == "length"


async def test_an_overflow(make):
    with pytest.raises(ContextOverflow):
        await ask(make(), Message("user", "word " * 2000))


async def test_an_image_that_the_model_cannot_take_becomes_its_label(make):
    events = Recorder()
    await ask(make(), HELLO.replace(media=(IMAGE,)), events=events)
    assert "only labels for image/png" in events.texts("warning")[0]
