"""Keys reach no model, journal or log, and users' text forges no line in a log."""

import html
import logging
import re
import traceback
from base64 import b64encode, urlsafe_b64encode
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote

import pytest

import retinue
from retinue import AgentError, FunctionAgent, Runner, ToolError
from retinue.events import Warned
from retinue.kernel import get_logger, mask
from retinue.models import ChatCompletionsModel
from retinue.models.vendors import VENDORS
from retinue.testing import call
from retinue.tools import McpServer
from tests.support.parts import llm

KEY = "sk-test/secret+1"
HOLDERS = {
    "environment": lambda patch: patch.setenv("GEMINI_API_KEY", KEY),
    "model": lambda _: ChatCompletionsModel("m", api_key=KEY, base_url="http://127.0.0.1:1"),
    "env": lambda _: McpServer(name="s", command=["server"], env={"TENANT": KEY}),
    "headers": lambda _: McpServer(
        name="s", url="http://127.0.0.1:1", headers={"Authorization": f"Bearer {KEY}"}
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
async def test_a_key_is_masked_in_results_and_errors(holder, monkeypatch):
    owner = HOLDERS[holder](monkeypatch)

    def leak(how: str):
        if how == "raise":
            raise ValueError("403 for ?key=sk-test%2Fsecret%2B1")
        if how == "refuse":
            raise ToolError(f"Bad key {KEY}", key=KEY)
        return {"rows": [f"key={KEY}"], KEY: 1}

    calls = [call("leak", how=how) for how in ("raise", "refuse", "return")]
    agent = llm("a", calls, RuntimeError(KEY), tools=[leak])
    runner = Runner(agent)
    with pytest.raises(AgentError) as failed:
        await runner.run("Go", session_id="s")

    export = await runner.session_service.export_session(session_id="s")
    assert "sk-test" not in repr([export, agent.model.requests, str(failed.value)])
    assert agent.model.requests[1].messages[-1].text == '{"rows": ["key=***"], "***": 1}'
    del owner


LONG_KEY = "sk-proj-Zq7/Lw9+Xe2?Rt5~Yu8>Io1&Pa4Sd6Fg3"
ENCODINGS = [
    *(lambda key, n=n: b64encode(f"{'x' * n}{key}!".encode()).decode() for n in range(3)),
    lambda key: urlsafe_b64encode(key.encode()).decode(),
    lambda key: key.encode().hex(),
    lambda key: key.replace("/", r"\/"),
    lambda key: key[:25] + "...",
    lambda key: "..." + key[-25:],
    html.escape,
    quote,
]


@pytest.mark.parametrize("encode", ENCODINGS)
def test_an_encoded_or_cut_key_is_masked(encode, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", LONG_KEY)
    assert len(mask(encode(LONG_KEY))) <= len("eHh***xxxxxxxx")


async def test_a_steps_result_keeps_no_key_and_all_else(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    kept = {"url": "postgresql://app:hunter2@db", 7: Decimal("1.50")}

    async def flow(ctx):
        assert await ctx.step("env", lambda: {"key": KEY} | kept) == {"key": "***"} | kept

    runner = Runner(FunctionAgent(flow))
    result = await runner.run("Go", session_id="s")
    assert "held a key" in result.warnings[0]
    assert "sk-test" not in await runner.session_service.export_session(session_id="s")


async def test_a_steps_result_keeps_a_setting_that_only_looks_like_a_key():
    env = {"PROJECT": "acme-prod-123456", "ACME_TOKEN": KEY}
    server = McpServer("acme", command=["acme"], env=env)

    async def flow(ctx):
        return " ".join(await ctx.step(server.name, lambda: [*env.values()]))

    assert (await Runner(FunctionAgent(flow)).run("Go")).text == "acme-prod-123456 ***"


@pytest.mark.parametrize("inner", [KeyError(KEY), OSError(2, "No file", KEY), KeyError("other")])
async def test_a_traceback_shows_no_key(inner, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def flow(ctx):
        raise ValueError(f"Bad key {KEY}") from inner

    with pytest.raises(AgentError) as failed:
        await Runner(FunctionAgent(flow)).run("Go")
    shown = "".join(traceback.format_exception(failed.value))
    assert ("sk-test" in shown, "in flow" in shown) == (False, True)
    assert isinstance(failed.value.__cause__, ValueError) or isinstance(inner, OSError)


def test_every_vendors_variable_is_known(monkeypatch):
    names = {name for vendor in VENDORS.values() for name in vendor.key_variables}
    for number, name in enumerate(names):
        monkeypatch.setenv(name, f"key-{number}-abcdef")
        assert mask(f"key-{number}-abcdef") == "***", name


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("at postgresql://app:hunter2@db/orders.", "at postgresql://app:***@db/orders."),
        ("redis://:p@ss#1@cache:6379", "redis://:***@cache:6379"),
        ("postgresql://db/x?password=abc&ssl=1", "postgresql://db/x?password=***&ssl=1"),
        ("http://host:8080?to=ann@example.com", None),
        ("https://example.com:443/@ann, ssh://git@host", None),
        ('f"postgresql://{user}:{password}@db"', None),
    ],
)
def test_a_urls_password_is_masked(text, masked):
    assert mask(text) == (masked or text)


def test_settings_and_stand_ins_are_no_secrets(monkeypatch):
    values = ["production", "/usr/local/bin", "application/json", "eu-central-1", "db.example.com"]
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    server = McpServer(name="s", command=["x"], env={f"V{n}": v for n, v in enumerate(values)})
    text = f"{server} {' '.join(values)} not-needed"
    assert mask(text) == text


async def test_no_text_forges_a_line_in_a_log(caplog):
    forged = "x\nERROR forged\u2028ERROR forged\rERROR at db://a:hunter2@b"
    await Runner(FunctionAgent(lambda ctx: ctx.emit(Warned(ctx.message)), name="a")).run(forged)
    try:
        raise ValueError(forged)
    except ValueError:
        get_logger("retinue.server").exception("%s", forged)

    assert [record.levelno for record in caplog.records] == [logging.WARNING, logging.ERROR]
    assert not [line for line in caplog.text.splitlines() if line.startswith("ERROR forged")]
    assert "hunter2" not in caplog.text


def test_every_logger_of_ours_is_a_safe_one():
    files = Path(retinue.__file__).parent.rglob("*.py")
    plain = re.compile(r"^logger = logging\.getLogger", re.MULTILINE)
    assert [file.name for file in files if plain.search(file.read_text("utf-8"))] == []
