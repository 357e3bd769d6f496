"""Unedited crews of other frameworks, under the real command."""

import json
import shutil
from pathlib import Path

import pytest

from retinue.testing import call
from tests.support.processes import python
from tests.support.protocols import AnthropicProvider, ResponsesProvider
from tests.support.provider import KEY, Provider

NAMED = {name: {"prompt_has": f"You are {name}"} for name in ("triage", "billing", "shipping")}
PERSONAS = NAMED | {
    "billing": NAMED["billing"] | {"facts": {"order 7": "No refund"}},
    "shipping": NAMED["shipping"] | {"facts": {"parcel": "It is lost"}},
}
HANDOFF = [call("transfer_to_billing")]
BOTH = [call("ask_billing", request="Refund order 7"), call("ask_shipping", request="My parcel?")]

# One process makes all the runs, since importing a framework takes seconds.
COMMANDS = """
import json, os, sys
from retinue.cli.app import app

for env, args in json.loads(sys.argv[1]):
    os.environ.update(env)
    try:
        app(["multiagent", "run", *args])
    except SystemExit as ended:
        with open("codes", "a") as codes:
            print(ended.code, file=codes)
"""


def model(first):
    """Triage makes the `first` calls, billing refunds, and each then says that it is done."""

    def answer(body):
        text = json.dumps(body)
        if "You are billing" in text:
            return "Refunded" if "Paid order 7" in text else call("refund", order=7)
        if "You are shipping" in text:
            return "On its way"
        if "lawyer" in text:
            return call("transfer_to_legal")
        said = [one for one in ("Refunded", "On its way", "No refund", "It is lost") if one in text]
        return ", ".join(said) or first

    return answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crew", "server", "first", "real", "played"),
    [
        ("in_langgraph", Provider, HANDOFF, "Refunded", "No refund"),
        ("in_openai_agents", ResponsesProvider, HANDOFF, "Refunded", "No refund"),
        (
            "in_pydantic_ai",
            AnthropicProvider,
            BOTH,
            "Refunded, On its way",
            "No refund, It is lost",
        ),
    ],
)
def test_a_crew_is_recorded_replayed_played_and_caught(crew, server, first, real, played, folder):
    shutil.copytree(Path(__file__).with_name("crews"), folder, dirs_exist_ok=True)
    Path("named.json").write_text(json.dumps(NAMED))
    Path("personas.json").write_text(json.dumps(PERSONAS))

    def test(out, members, *flags, message="Refund order 7"):
        system = ["--orchestrator", f"{crew}:run", "--tool", "shop:refund", "--out", out]
        return [*system, "--counterparties", members, "--input", json.dumps(message), *flags]

    with server(model(first), key=KEY) as upstream:
        urls = {"OPENAI_BASE_URL": upstream.url, "ANTHROPIC_BASE_URL": upstream.address}
        on = urls | {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
        off = dict.fromkeys(urls, "http://127.0.0.1:9")
        runs = [
            (on, test("live", "named.json", "--record", "real.jsonl", "--live-tools")),
            (
                on,
                test("tried", "personas.json", "--recording", "real.jsonl", "--record", "p.jsonl"),
            ),
            (on, test("astray", "named.json", "--record", "legal.jsonl", message="A lawyer!")),
            (off, test("replayed", "named.json", "--recording", "real.jsonl")),
            (off, test("played", "personas.json", "--recording", "p.jsonl")),
            (off, test("caught", "named.json", "--recording", "legal.jsonl", message="A lawyer!")),
        ]
        done = python(COMMANDS, json.dumps(runs))

    assert Path("codes").read_text().split() == list("009009"), done.stdout + done.stderr
    live, replayed, by_personas, caught = (
        json.loads(Path(name).read_text()) for name in ("live", "replayed", "played", "caught")
    )
    assert (replayed, live["final_output"], upstream.refused) == (live, real, [])
    assert [(m["frm"], m["to"]) for m in live["messages"]] == [
        ("orchestrator", "triage"),
        *(("triage", one.name.rpartition("_")[2]) for one in first),
    ]
    assert [(use["agent"], use["arguments"]) for use in live["tool_calls"]] == [
        ("billing", {"order": 7})
    ]
    assert (by_personas["final_output"], by_personas["tool_calls"]) == (played, [])
    assert caught["unknown_agents"] == ["legal"]
    assert Path("paid.log").read_text() == "7\n"
