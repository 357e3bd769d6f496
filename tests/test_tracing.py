import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from retinue import (
    AgentError,
    Allow,
    ChainAgent,
    Fallback,
    FunctionTool,
    Guard,
    LlmAgent,
    ParallelAgent,
    Runner,
    Throttled,
    Tracing,
)
from retinue.testing import call
from tests.support.parts import llm, run
from tests.support.processes import python
from tests.support.provider import DONE, Provider, Raw, error, event


class Spans:
    def __init__(self):
        self.exporter, self.provider = (
            InMemorySpanExporter(),
            TracerProvider(shutdown_on_exit=False),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def filters(self, **options):
        return [Tracing(tracer_provider=self.provider, **options)]

    def take(self):
        """The finished spans, each under the names from the root down to it."""
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}
        self.exporter.clear()

        def path(span):
            return f"{path(spans[span.parent.span_id])} / {span.name}" if span.parent else span.name

        return {path(span): span for span in spans.values()}


@pytest.fixture
def spans():
    return Spans()


async def test_spans_nest_as_the_run_does(spans):
    def look_up():
        with spans.provider.get_tracer("app").start_as_current_span("query"):
            return "Sunny"

    with Provider() as provider:
        agents = [llm("a", call("look_up"), "Warm", tools=[look_up]), LlmAgent("b")]
        runner = Runner(
            ParallelAgent("p", sub_agents=agents), model=provider.model(), filters=spans.filters()
        )
        result = await runner.run("Go", session_id="s")

    found = {path.replace("invoke_agent ", ""): span for path, span in spans.take().items()}
    assert sorted(found) == [
        "p",
        "p / a",
        "p / a / chat scripted",
        "p / a / execute_tool look_up",
        "p / a / execute_tool look_up / query",
        "p / b",
        "p / b / chat test-model",
    ]
    assert dict(found["p / b / chat test-model"].attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "b",
        "gen_ai.conversation.id": "s",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "test-model",
        "gen_ai.response.model": "test-model",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "retinue.run.id": result.run_id,
        "server.address": "127.0.0.1",
        "server.port": int(provider.address.rpartition(":")[2]),
    }
    tool = found["p / a / execute_tool look_up"]
    assert tool.attributes["gen_ai.tool.call.id"] == result.messages[2].call_id


@pytest.mark.parametrize("content", [None, True])
async def test_content_is_recorded_only_when_asked(spans, content):
    tool = FunctionTool(lambda text: "secret-result", name="f")
    script = [["secret-reply", call("f", text="secret-argument")], OSError("secret-error")]
    agent = llm("a", *script, instruction="secret-instruction", tools=[tool])
    with pytest.raises(AgentError):
        await run(agent, "secret-message", filters=spans.filters(content=content))

    found = spans.take()
    text = "".join(span.to_json() for span in found.values())
    for part in "message", "instruction", "reply", "argument", "result", "error":
        assert (f"secret-{part}" in text) == bool(content), part
    assert found["invoke_agent a"].attributes["error.type"] == "OSError"
    assert not found["invoke_agent a"].status.is_ok


async def test_a_pause_is_no_error_and_replayed_work_makes_no_spans(spans):
    pay = FunctionTool(lambda: "Paid", name="pay", requires_approval=True)
    chain = ChainAgent(
        "c", sub_agents=[llm("first", "One"), llm("payer", call("pay"), "Done", tools=[pay])]
    )
    runner = Runner(chain, filters=spans.filters())

    paused = await runner.run("Go", session_id="s")
    root = spans.take()["invoke_agent c"]
    assert root.status.is_ok and root.attributes["retinue.paused"]

    await runner.resume("s", {paused.pending[0].id: Allow()})
    names = [span.name for span in spans.exporter.get_finished_spans()]
    assert names == ["execute_tool pay", "chat scripted", "invoke_agent payer", "invoke_agent c"]


def test_a_global_provider_turns_tracing_on_and_without_one_nothing_is_loaded():
    code = """
import sys
from retinue import FunctionAgent, Runner
runner = Runner(FunctionAgent(lambda ctx: "Hi", name="a"))
runner.run_sync("Go")
print("opentelemetry.trace" in sys.modules)

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name)
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
runner.run_sync("Go")
"""
    assert python(code).stdout == "False\ninvoke_agent a"


async def test_a_span_names_the_model_inside_a_wrapper(spans):
    with Provider(["OK", "OK", error(400), "OK"]) as provider:
        first = provider.model()
        second = first.with_name("second")
        for model, answered in (
            (Throttled(first, max_concurrency=1), first),
            (Fallback(first, second), first),
            (Fallback(first, second), second),
        ):
            await Runner(LlmAgent("a"), model=model, filters=spans.filters()).run("Hi")
            (span,) = [s for s in spans.take().values() if s.name.startswith("chat")]
            assert span.attributes["gen_ai.provider.name"] == "openai"
            assert span.attributes["gen_ai.request.model"] == answered.name


async def test_a_model_call_is_described_and_measured_as_the_conventions_ask(spans):
    chunk = {"id": "chatcmpl-7", "model": "gpt-5.4-2026-03-05"}
    chunk |= {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    chunk |= {"usage": {"prompt_tokens": 10, "completion_tokens": 5}}
    reader = InMemoryMetricReader()
    filters = spans.filters(meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    with Provider([Raw(event(chunk) + DONE), error(403)]) as provider:
        model = provider.model("ours", vendor="azure", temperature=0, max_tokens=50)
        runner = Runner(LlmAgent("a", model=model), filters=filters)
        await runner.run("Go")
        facts = spans.take()["invoke_agent a / chat ours"].attributes
        with pytest.raises(AgentError):
            await runner.run("Go")
    assert {
        "gen_ai.provider.name": "azure.ai.openai",
        "gen_ai.request.model": "ours",
        "gen_ai.request.temperature": 0,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.response.model": "gpt-5.4-2026-03-05",
        "gen_ai.response.id": "chatcmpl-7",
    }.items() <= dict(facts).items()
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {(metric.name, metric.unit): metric.data.data_points for metric in metrics}
    tokens = points["gen_ai.client.token.usage", "{token}"]
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in tokens} == {"input": 10, "output": 5}
    times = points["gen_ai.client.operation.duration", "s"]
    assert [point.attributes.get("error.type") for point in times] == [None, "ModelError"]
    assert all(point.attributes["gen_ai.operation.name"] == "chat" for point in times)


def test_a_global_meter_provider_alone_gets_the_metrics():
    code = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from retinue import LlmAgent, Runner
from retinue.runner.tracing import is_configured
from retinue.testing import ScriptedModel

assert not is_configured()
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
Runner(LlmAgent("a", model=ScriptedModel(["Hi"]))).run_sync("Go")
print(reader.get_metrics_data().to_json())
"""
    assert "gen_ai.client.operation.duration" in python(code).stdout


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("card", ["4111", "none"])
async def test_spans_keep_no_text_that_a_guard_removed(spans, side, card, outside):
    guard = [Guard(**{side: lambda text, ctx: text.replace("4111", "****")})]
    tracing = spans.filters(content=True)
    agent = llm("a", f"Looking up {card}" if side == "output" else "Hello")
    message = f"Card {card}" if side == "input" else "Hi"
    await run(agent, message, filters=tracing + guard if outside else guard + tracing)

    found = spans.take()
    recorded = repr([dict(span.attributes) for span in found.values()])
    assert len(found) == 2
    assert (card in recorded, "withheld" in recorded) == (card == "none", card != "none")
