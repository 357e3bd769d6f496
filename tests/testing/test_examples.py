"""A system test for each example."""

import runpy
from pathlib import Path

import pytest

from retinue import Allow, Deny
from retinue.testing import ScriptedModel, call, run_multiagent

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.usefixtures("folder", "no_live_models")


def example(name, member="agent"):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[member]


def sound(orchestrator, crew=None, **options):
    """The report of a run that is healthy, reaches its whole crew and gives nothing to remark."""
    report = run_multiagent(orchestrator, crew, **options).assert_healthy()
    assert (report.unreached, report.notes) == ([], []), report
    return report


def test_agent_as_tool():
    model = ScriptedModel([call("substitutes", request="No eggs"), "Pancakes with banana"])
    crew = {"substitutes": {"facts": {"eggs": "Half a banana for each"}}}
    report = sound(example("agent_as_tool"), crew, input="Pancakes", model=model)
    report.assert_reached("substitutes", by="cook", times=1)
    assert model.requests[1].messages[-1].text == "Half a banana for each"


def test_chain():
    crew = {
        "extractor": {"facts": {"roof": "Three quotes by May"}},
        "writer": {"facts": {"quotes": "Dear all, we will get three quotes."}},
    }
    report = sound(example("chain"), crew, input="The roof leaks", expect="Dear all")
    assert report.state == {"decisions": "Three quotes by May"}


def test_chain_on_a_recording_of_the_local_model():
    report = sound(example("chain"), recording=EXAMPLES / "system_test/chain.jsonl")
    assert "3 quotes by May" in report.state["decisions"]
    assert report.final_output.startswith("Subject: Roof Leaks")


def test_composition():
    crew = {"sights": None, "meals": None, "planner": {"script": ["word " * 90, "Tram and lunch"]}}
    report = sound(example("composition"), crew, input="Porto", expect="tram")
    report.assert_order("sights", "meals", "planner").assert_reached("planner", times=2)


def test_cycle():
    crew = {
        "writer": {"facts": {"shorter": "We fix bikes at your door"}, "default": "A long slogan"},
        "editor": {"script": ["Make it shorter", {"escalate": True}]},
    }
    sound(example("cycle"), crew, input="A van", expect="your door").assert_reached(
        "editor", times=2
    )


def test_graph():
    lister = {"facts": {"camping": {"things": ["tent", "stove"]}}, "default": {"things": []}}
    crew = {"lister": lister, "adviser": {"facts": {"tent": "Dry", "stove": "Light"}}}
    report = sound(example("graph"), crew, input="Camping", expect=["tent: Dry", "stove: Light"])
    report.assert_reached("adviser", by="advise", times=2)
    declined = run_multiagent(example("graph"), crew, input="Hello", expect="about a trip")
    declined.assert_healthy().assert_not_reached("adviser")


def test_handoffs():
    crew = {
        "sales": {"facts": {"log in": {"transfer": "support"}}},
        "support": {"script": ["Reset your password", "Look in spam"]},
    }
    report = sound(example("handoffs"), crew, input=["I can't log in", "No email"], expect="spam")
    report.assert_reached("support", by="sales").assert_reached("sales", times=1)


def test_parallel():
    crew = {name: {"default": f"{name} agrees"} for name in ("accountant", "customer", "neighbour")}
    report = sound(example("parallel"), crew, input="A night bakery")
    assert report.final_output == {name: f"{name} agrees" for name in crew}


@pytest.mark.parametrize(("decision", "paid"), [(Allow(), True), (Deny("No receipt"), False)])
def test_refund(decision, paid):
    model = ScriptedModel([call("refund", order=7, euros=80), "That is dealt with."])
    sound(
        example("refund"), input="Refund", model=model, live_tools=True, decide=lambda _: decision
    )
    assert Path("refunds.log").exists() is paid


def test_sub_agents():
    crew = {
        "front_desk": {"facts": {"card": {"transfer": "membership"}}},
        "membership": {"facts": {"card": "It is free", "book": {"transfer": "catalogue"}}},
        "catalogue": {"default": "Shelf 12"},
    }
    report = sound(example("sub_agents"), crew, input=["A card?", "A book?"], expect="shelf")
    report.assert_reached("catalogue", by="membership").assert_reached("front_desk", times=1)


def test_team():
    asks = [
        call("delegate_to_member", member_name=m, task="Lamp") for m in ("historian", "stylist")
    ]
    crew = dict.fromkeys(["briefer", "historian", "stylist"])
    crew["titler"] = {"facts": {"olive oil": "Light of Rome"}}
    model = ScriptedModel([*asks, "It burned olive oil."])
    report = sound(example("team"), crew, input="A label", model=model, expect="Rome")
    report.assert_order("briefer", "historian", "stylist", "titler")


def test_transfer_proxy():
    model = ScriptedModel([call("transfer_to_agent", agent_name="gardener")])
    crew = {"gardener": {"facts": {"41 degrees": "Open the vents"}}}
    sound(example("transfer_proxy"), crew, input="How is it?", model=model, expect="vents")


def test_support_desk():
    crew = {
        "triage": {"facts": {"charged": {"transfer": "billing"}}},
        "billing_clerk": {"default": {"topic": "double charge"}},
    }
    report = sound(
        example("support_desk/desk"),
        crew,
        input="I was charged twice for order 1042",
        decide=lambda item: Allow(),
        live_tools=True,
        expect="refunded $89",
    )
    report.assert_order("billing", "billing_clerk", "cashier")


def test_coordinator(capsys):
    def task(to):
        return call("task_run", description="Primes", prompt="Do it", agent_template_id=to)

    crew = dict.fromkeys(["researcher", "coder", "reviewer"])
    script = ScriptedModel([*map(task, crew), "primes.py is ready"])
    report = sound(example("pool/coordinator", "main"), crew, input="Primes", model=script)
    report.assert_order(*crew).assert_reached("coder", by="coordinator-1")
    assert "primes.py is ready" in capsys.readouterr().out


def test_debate():
    crew = {
        "Ban": {"script": ["@Allow Clean air", "@Allow Safe streets"]},
        "Allow": {"script": ["@Toll Deliveries", "@Toll Night shifts"]},
        "Toll": {"script": ["@Ban Money for buses"]},
    }
    report = run_multiagent(example("pool/debate", "begin"), crew).assert_healthy()
    assert [m.frm for m in report.messages] == ["Moderator", "Ban", "Allow", "Toll", "Ban"]


def test_pipeline(capsys):
    crew = {
        "researcher": {"facts": {"tides": "moon", "honey": "bees"}},
        "writer": {"facts": {"moon": "The moon pulls", "bees": "Bees work"}},
        "reviewer": {"facts": {"moon": "The Moon pulls.", "bees": "Bees work."}},
    }
    sound(example("pool/pipeline", "main"), crew).assert_reached("reviewer", times=2)
    assert capsys.readouterr().out.endswith("The Moon pulls.\n\nBees work.\n")


def test_newsroom():
    crew = EXAMPLES / "system_test/crew.json"
    report = sound(example("system_test/newsroom", "run"), crew, input={"topic": "tides"})
    assert report.final_output == {"story": "a short draft"}
