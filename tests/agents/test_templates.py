import pytest

from retinue import AgentError, Runner, TransferAgent
from retinue.agents.llm.template import keys_in
from retinue.pool import AgentPool, AgentTemplate
from retinue.testing import ScriptedModel
from tests.support.parts import always, llm, run

STATE = {
    "a": "x",
    "n": {"k": [1, None]},
    "user:u": {"name": "y"},
    "loop": "{a}",
    "my-key": "z",
    "order": {"total": 80, "items": [{"sku": "kettle"}, {"sku": "cup"}]},
    "order.id": "A-17",
    "v1.2": {"note": "old"},
    "7": "seven",
}


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ("{a} { a } {user:u.name} {my-key} {7}", "x x y z seven"),
        ("{n}", '{"k": [1, null]}'),
        ("{loop}", "{a}"),
        ("[{missing?}][{a?}]", "[][x]"),
        ("[{declared}][{declared.part}]", "[][]"),
        ("{{a}} {{missing}} {{order.total}} {{x[0]}}", "{a} {missing} {order.total} {x[0]}"),
        ('{"a": {"b": 1}} {} {is this ok?} {3} a{2?} {{ "a": 1 }} {a', None),
        ("{...} {1.5} {7.5} {a:b} {a.} {[0]}", None),
        ("{order.total} {n.k.1}", "80 null"),
        (
            "{order.items.0.sku} {order.items[1].sku} {order.items[-2]}",
            'kettle cup {"sku": "kettle"}',
        ),
        ("{order.id} {v1.2.note}", "A-17 old"),
        ("[{order.tax?}][{order.items[2]?}][{a.b?}][{nothing.b?}][{n.k.1.b?}]", "[][][][][]"),
    ],
)
async def test_templates(template, filled):
    agent = llm("agent", "Done", instruction=template, output_key="declared")
    await run(agent, state=STATE)
    assert agent.model.requests[0].instruction == (filled or template)


@pytest.mark.parametrize(
    ("field", "nearest"),
    [
        ("drfat", "draft"),
        ("user:v", "user:u"),
        ("ordre.total", "order.total"),
        ("order.totl", "order.total"),
        ("order.items[0].skew", "order.items[0].sku"),
        ("order.items[2]", None),
        ("a.__class__", None),
    ],
)
async def test_a_missing_key_fails_before_the_model_is_asked(field, nearest):
    agent = always("a", "Done", instruction=f"Use {{{field}}}", output_key="draft")
    with pytest.raises(AgentError) as caught:
        await run(agent, state=STATE)

    told = str(caught.value)
    assert not agent.model.requests
    assert f"{{{field}?}}" in told and f"{{{{{field}}}}}" in told
    assert f"Did you mean {{{nearest}}}?" in told if nearest else "Did you mean" not in told


async def test_a_run_that_lacked_a_key_resumes_once_the_template_is_mended():
    runner = Runner(agent := llm("a", "Done", instruction="At most {limit}"))
    with pytest.raises(AgentError, match="limit"):
        await runner.run("Go", session_id="s")
    agent.instruction = "At most {limit?}"
    assert (await runner.resume("s")).text == "Done"


async def test_a_transfer_instruction_is_a_template():
    model = ScriptedModel(["done"])
    options = {"model": model, "sub_agents": [always("other", "No")]}
    router = TransferAgent(always("a", "Hi"), transfer_instruction="Over {order.total}", **options)
    with pytest.raises(AgentError, match="'order' is not in the state"):
        await run(router)
    await run(router, state=STATE)
    assert ["Over 80" in request.instruction for request in model.requests] == [True]


async def test_a_pools_system_prompt_is_a_template():
    model = ScriptedModel(["Hi"])
    template = AgentTemplate(id="clerk", system_prompt="Refund {order.total}")
    async with AgentPool([template], model=model) as pool:
        with pytest.raises(AgentError, match="'order' is not in the state"):
            await (await pool.create("bare", template_id="clerk")).send("Go")
        await (await pool.create("told", template_id="clerk", metadata=STATE, user_id="u")).send(
            "Go"
        )
    assert [request.instruction for request in model.requests] == ["Refund 80"]


async def test_an_instruction_function_is_not_a_template():
    agent = llm("a", "Done", instruction=lambda ctx: ctx.state["loop"])
    await run(agent, state=STATE)
    assert agent.model.requests[0].instruction == "{a}"


def test_the_keys_that_a_template_reads():
    template = "{a.b} {a?} {c[0]?} {d.e.f} {{g}} {3}"
    assert keys_in(template) == {"a": False, "c": True, "d": False}
    assert keys_in(template, known={"d.e"}) == {"a": False, "c": True, "d.e": False}
