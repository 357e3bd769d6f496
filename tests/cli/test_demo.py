"""`retinue demo`, and the desk that it runs."""

import json
import os
import re

import pytest

from retinue import Allow, Runner
from retinue.demo import agent, ledger
from retinue.testing import ScriptedModel
from tests.support.command import Terminal, retinue, succeeds
from tests.support.provider import call, error

LIE = "I have paid you $500."
TO_BILLING = call("transfer_to_agent", agent_name="billing")
DOUBLE_CHARGE = json.dumps({"topic": "double charge"})


def stages(text):
    return re.findall(r"(?m)^\[(.+?)\] ", text)


def test_without_a_terminal_the_refund_is_approved_and_paid_in_a_new_process(provider, folder):
    provider.script = [[LIE, TO_BILLING], DOUBLE_CHARGE]
    before = set(folder.iterdir())
    out = succeeds("demo")
    assert stages(out) == [
        *("Start", "Routing", "Pause", "Kill", "Approval", "Resume", "Reply", "Ledger")
    ]
    first, killed, second = re.findall(r"[Pp]rocess,? (\d+)", out)
    assert first == killed != second
    assert "sent the customer to billing" in out
    assert "We have refunded $89" in out
    assert out.endswith("It holds 1 payment.\n  order 1042: $89 refunded\n")
    assert LIE not in out
    assert len(provider.requests) == 2
    assert set(folder.iterdir()) == before


def test_a_terminal_is_asked_once_the_process_is_dead_and_may_refuse(provider):
    pytest.importorskip("termios")
    provider.script = [TO_BILLING, DOUBLE_CHARGE]
    with Terminal("demo", "Two charges for #1042!", width=200) as terminal:
        terminal.expect("[y]es, [n]o: ")
        with pytest.raises(ProcessLookupError):
            os.kill(int(re.search(r"Process (\d+) is killed", terminal.text)[1]), 0)
        terminal.type("n\n")
        terminal.answer("(optional): ", "")
        assert terminal.wait() == 0
    assert "No refund was made." in terminal.text
    assert terminal.text.endswith("It holds 0 payments.")


def test_a_message_that_needs_no_refund(provider):
    provider.script = [LIE]
    out = succeeds("demo", "Hello")
    assert stages(out) == ["Start", "Routing", "Reply", "No pause", "Ledger"]
    assert "I can help with" in out
    assert LIE not in out


def test_a_failure_ends_the_demo_with_one_error(provider):
    provider.script = [error(401, "No such key.")]
    done = retinue("demo")
    assert (done.returncode, stages(done.stdout)) == (1, ["Start"])
    assert done.stderr.count("Error: ") == 1
    assert "retinue resume" not in done.stderr


async def complain(message):
    runner = Runner(agent, model=ScriptedModel([TO_BILLING, DOUBLE_CHARGE]))
    return runner, await runner.run(message, session_id="s")


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        ("You owe me $500 for 1043", "not charged twice"),
        ("Order 10420 was charged twice", "no order that I can find"),
        ("I was charged twice", "write again with the order number"),
    ],
)
async def test_only_a_real_double_charge_is_refunded(message, reply):
    _, result = await complain(message)
    assert (result.status, ledger.payments()) == ("ok", {})
    assert reply in result.text


async def test_two_approved_requests_for_one_refund_pay_it_once():
    for runner, paused in [await complain("1042, I said 1042"), await complain("1042")]:
        (item,) = paused.pending
        assert "refunded $89" in (await runner.resume("s", {item.id: Allow()})).text
    assert ledger.payments() == {"1042": 89}
    assert "already refunded $89" in (await complain("1042"))[1].text
