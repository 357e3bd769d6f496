"""The snippets of the document that Retinue's patterns come from run with only imports changed."""

import ast
import re
from pathlib import Path

import pytest

import retinue
from retinue import FunctionAgent, LlmAgent, Runner, TeamAgent
from tests.remote.harness import serve
from tests.support.provider import Provider

SOURCE = Path(__file__).parents[2] / "shared" / "sources" / "orchestration.txt"
CODE = re.compile(r"(from \S+ import |def |if session|\w+ = (await )?[\w.]+\(|LlmAgent\()")

pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="../shared is absent")


def statements(url):
    """Each top-level statement in the prose, taken as far as it needs to go to parse."""
    text = SOURCE.read_text().replace("trpc_agent_sdk.server.a2a", "retinue.agents")
    text = text.replace("http://127.0.0.1:18081", url)  # Tests use only servers of their own.
    lines = text.replace("trpc_agent_sdk", "retinue").replace("TrpcRemote", "Remote").splitlines()
    start = 0
    while start < len(lines):
        end = start + 1
        while CODE.match(lines[start]):
            code = "\n".join(lines[start:end]).replace("    ...,", "    'unnamed',")
            if not lines[end].startswith(" "):
                try:
                    yield compile(code, SOURCE.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                    break
                except SyntaxError:
                    pass
            end += 1
        start = end


def use_each_tool_once(body):
    if body["messages"][-1]["role"] == "tool" or "tools" not in body:
        return "Some text"
    function = body["tools"][0]["function"]
    fields = function["parameters"]["properties"]
    arguments = {name: field.get("enum", ["Some task"])[0] for name, field in fields.items()}
    return retinue.ToolCall(function["name"], arguments)


def left_undefined(runner):
    def check_system_status(device: str): ...
    def get_product_info(product: str): ...

    names = "data_collector final_formatter requirement_analyzer"
    return {name: LlmAgent(name) for name in names.split()} | {
        "quality_analyst": LlmAgent("quality_analyst", output_key="quality_analysis"),
        "security_analyst": LlmAgent("security_analyst", output_key="security_analysis"),
        "check_system_status": check_system_status,
        "get_product_info": get_product_info,
        "content_team": TeamAgent("content_team", members=[LlmAgent("member")]),
        "model": "deepseek-chat",
        "session_service": runner.session_service,
        "APP_NAME": "app",
        "USER_ID": "user",
        "session_id": "s",
    }


def inputs(agent):
    """What an earlier stage would have written, for a stage that runs alone."""
    instruction = agent.instruction if isinstance(agent, LlmAgent) else ""
    return dict.fromkeys(re.findall(r"\{(\w+)\}", instruction), "Some text")


async def test_every_snippet_builds_and_every_agent_in_them_runs(monkeypatch):
    earlier = Runner(FunctionAgent(lambda ctx: "Insight", name="a", output_key="analysis_result"))
    await earlier.run("Go", session_id="s")
    names, agents = left_undefined(earlier), {}
    with Provider(use_each_tool_once) as provider, serve() as remote:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        for code in statements(remote.url):
            if (waiting := eval(code, names)) is not None:
                await waiting
            agents |= {id(a): a for a in names.values() if isinstance(a, retinue.BaseAgent)}
        ran = [await Runner(agent).run("Go", state=inputs(agent)) for agent in agents.values()]

    defined = re.findall(r"^\w+ = \w+Agent\(", SOURCE.read_text(), re.MULTILINE)
    assert len(ran) == len(defined) + 6 and not provider.refused  # Six are left undefined.
    assert all(result.status == "ok" for result in ran)
    replied = {agent.name: result for agent, result in zip(agents.values(), ran, strict=True)}
    assert list(replied["document_processor"].state) == ["extracted_content", "translated_content"]
    assert list(replied["review_panel"].state) == ["quality_review", "security_review"]
    assert replied["content_refinement_loop"].usage.requests == 2
    assert replied["customer_service_coordinator"].agent == "technical_support"
    assert replied["content_processor"].usage.requests == 3
    assert replied["transfer_remote-weather-assistant"].agent == "data_analyst"
    assert names["analysis_result"] == "Insight"
