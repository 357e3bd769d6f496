"""tau-bench's airline conversations, against a model on loopback."""

import json
import os
import random
from collections import Counter
from math import comb
from pathlib import Path

import pytest

from retinue import BaseTool, FunctionAgent, LlmAgent, ToolCall, ToolSpec
from retinue.testing import Case, backtest, evaluate
from tests.support.provider import Provider, Say

SHARED = Path(__file__).parents[3] / "shared" / "conversations" / "airline.jsonl"
FILE = Path(os.environ.get("RETINUE_CONVERSATIONS", SHARED))
RULE = "\nNever send a certificate."
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not FILE.exists(), reason="../shared is absent, and RETINUE_CONVERSATIONS too"
    ),
]


class Unrunnable(BaseTool):
    @property
    def spec(self):
        return ToolSpec(self.name, "A tool.", {"type": "object"})

    async def run(self, ctx, arguments):
        pytest.fail(f"{self.name} ran")


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [ToolCall(f["name"], json.loads(f["arguments"])) for f in functions]


def history(messages):
    return repr([(m["role"], m.get("content") or "", calls_in(m)) for m in messages[1:]])


@pytest.fixture(scope="module")
def lines():
    return [json.loads(line) for line in FILE.read_text("utf-8").splitlines()]


def run(lines, rule="", noise=0.0):
    answers, draw, names = {}, random.Random(0), set()
    for messages in (line["messages"] for line in lines):
        for n, message in enumerate(messages):
            if message["role"] == "assistant":
                answers[history(messages[:n])] = Say(message["content"] or "", calls_in(message))
                names.update(call.name for call in calls_in(message))

    def script(body):
        if draw.random() < noise:
            return draw.choice(["Hm.", ToolCall(draw.choice(sorted(names)), {"n": draw.random()})])
        answer = answers[history(body["messages"])]
        sends = any(call.name == "send_certificate" for call in answer.calls)
        if sends and RULE in body["messages"][0]["content"]:
            return "I cannot."
        return answer.calls or "Some words."

    with Provider(script) as provider:
        instruction, tools = lines[0]["messages"][0]["content"], map(Unrunnable, sorted(names))
        agent = LlmAgent("airline", instruction=instruction + rule, tools=tools)
        report = backtest(agent, FILE, model=provider.model())
    print(report)
    assert (report.unfollowed, report.errors, provider.refused) == ([], [], [])
    assert report.steps == sum(m["role"] == "assistant" for c in lines for m in c["messages"])
    return report


def test_a_model_that_says_what_was_recorded_changes_nothing(lines):
    report = run(lines)
    assert (report.changes, report.unstable) == ([], [])


def test_a_new_rule_changes_exactly_the_steps_that_it_affects(lines):
    affected = [
        line["id"]
        for line in lines
        for message in line["messages"]
        if any(call.name == "send_certificate" for call in calls_in(message))
    ]
    report = run(lines, RULE)
    assert Counter(change.session_id for change in report.changes) == Counter(affected)
    assert {change.was.calls[0].name for change in report.changes} == {"send_certificate"}


def test_noise_is_not_reported_as_change(lines):
    report = run(lines, noise=0.1)
    assert len(report.changed) <= 2 < len(report.unstable)


def test_pass_k_is_what_the_file_gives(lines):
    passed = {}
    for line in lines:
        passed.setdefault(str(line["task"]), []).append(line["passed"])
    report = evaluate(
        FunctionAgent(lambda ctx: "Done", name="desk"),
        [Case(id=task, input="Go") for task in passed],
        trials=4,
        scorers=[lambda trial: passed[trial.case.id][trial.index]],
    )
    print(report.pass_rate, report.interval, [report.pass_k(k) for k in (1, 2, 3, 4)])
    for k in 1, 2, 3, 4:
        direct = sum(comb(sum(each), k) / comb(4, k) for each in passed.values()) / len(passed)
        assert report.pass_k(k) == pytest.approx(direct)
