"""What becomes of the less usual values that agents, tools and models hand to the kernel."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pytest
from pydantic import BaseModel, field_validator

from retinue import (
    Answer,
    BaseFilter,
    FunctionTool,
    Limits,
    LlmAgent,
    Media,
    Model,
    Priced,
    Runner,
    SessionService,
    StoreError,
    ToolCall,
    UsageError,
)
from retinue.testing import ScriptedModel, call
from tests.support.parts import always, fails, llm, of_kind, results, run, runner_of, writes


class Order(BaseModel):
    number: int


class Markup(str):
    pass


@dataclass
class Box:
    content: object


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (Order(number=7), {"number": 7}),
        (PurePosixPath("a/b.txt"), "a/b.txt"),
        (np.array([1, 2]), [1, 2]),
        (Markup("<b>"), "<b>"),
    ],
)
async def test_a_value_inside_a_dataclass_becomes_its_json_form(value, stored):
    content = (await run(writes("packer", box=Box(value)))).state["box"]["content"]
    assert (content, type(content)) == (stored, type(stored))


async def test_deleting_a_key_that_is_not_there_raises_as_a_dict_does():
    async def tidy(ctx):
        with pytest.raises(KeyError, match="draft"):
            del ctx.state["draft"]
        return repr(ctx.state)

    assert (await run(tidy, state={"tier": "gold"})).text == "{'tier': 'gold'}"


async def test_a_list_that_was_written_back_is_still_watched():
    async def pack(ctx):
        things = ctx.state["things"]
        things.append("tent")
        ctx.state["things"] = things
        things.append("rope")

    assert (await run(pack, state={"things": []})).state == {"things": ["tent", "rope"]}


async def test_a_replayed_step_changes_what_its_agent_already_holds():
    async def count(ctx):
        tally = ctx.state["tally"]
        await ctx.step("add", lambda: tally.update(seen=tally["seen"] + 1))
        await ctx.ask("Go on?")
        return str(tally["seen"])

    runner = runner_of(count)
    paused = await runner.run("Count", session_id="s", state={"tally": {"seen": 0}})
    result = await runner.resume("s", {paused.pending[0].id: Answer("Yes")})
    assert (result.text, result.state) == ("1", {"tally": {"seen": 1}})


async def test_a_delegation_that_fails_in_a_forgiving_branch_stays_private():
    async def lead(ctx):
        (reply,) = await ctx.parallel([(fails("helper"), "Help")], on_error="continue")
        assert reply.error == "ValueError: helper broke"
        return "Managed alone"

    assert [message.text for message in (await run(lead)).messages] == ["Hello", "Managed alone"]


async def test_a_sync_tool_emits_from_its_thread():
    def work(tool_context):
        tool_context.emit("Half way")
        return "Worked"

    result = await run(llm("desk", call("work"), "Done", tools=[work]))
    assert [event.text for event in of_kind(result, "text_delta")] == ["Half way", "Done"]


async def test_a_tools_own_timeout_is_not_taken_for_its_limit():
    async def fetch():
        raise TimeoutError("the shop is slow")

    tool = FunctionTool(fetch, read_only=True, timeout=60)
    await run(desk := llm("desk", call("fetch"), "Sorry", tools=[tool]))
    assert "the shop is slow" in results(desk)[0]


async def test_a_tool_named_with_spaces_is_offered_with_underscores():
    tool = FunctionTool(lambda: "Found", name="find order")
    await run(desk := llm("desk", call("find_order"), "Done", tools=[tool]))
    assert [spec.name for spec in desk.model.requests[0].tools] == ["find_order"]
    assert results(desk) == ["Found"]


@pytest.mark.parametrize("arguments", [[7], {"order": object()}], ids=["a list", "not data"])
async def test_a_call_whose_arguments_are_no_json_object_is_not_run(arguments):
    paid = []
    tool = FunctionTool(lambda order=0: paid.append(order), name="refund")
    result = await run(llm("desk", ToolCall("refund", arguments), "Sorry", tools=[tool]))
    assert [event.is_error for event in of_kind(result, "tool_executed")] == [True]
    assert (result.text, paid) == ("Sorry", [])


async def test_a_model_may_answer_with_plain_text():
    class Terse(Model):
        async def generate(self, request, ctx):
            return "Yes"

    result = await run(LlmAgent("desk", model=Terse()))
    assert (result.text, result.usage.requests) == ("Yes", 1)


async def test_a_cost_limit_cannot_be_put_on_a_run_whose_cost_is_unknown():
    tool = FunctionTool(lambda: "Paid", name="refund", requires_approval=True)
    runner = Runner(desk := llm("desk", call("refund"), "Done", tools=[tool]))
    paused = await runner.run("Refund", session_id="s")
    with pytest.raises(UsageError, match="cost of this run so far is unknown"):
        await runner.resume("s", {paused.pending[0].id: Answer("Paid")}, limits=Limits(cost=1))
    assert len(desk.model.requests) == 1


async def test_a_cost_limit_stops_a_run_at_the_first_answer_with_no_price():
    with pytest.raises(UsageError, match="price of 'function' is unknown"):
        await run(always("desk", "Hi"), limits=Limits(cost=1))
    priced = LlmAgent("desk", model=Priced(ScriptedModel(["Hi"]), input=1, output=1))
    assert (await run(priced, limits=Limits(cost=1))).text == "Hi"


def test_webp_is_told_from_other_riff_files():
    assert Media.from_bytes(b"RIFF\0\0\0\0WEBPVP8 ").mime_type == "image/webp"
    assert not Media.from_bytes(b"RIFF\0\0\0\0WAVEfmt ").mime_type.startswith("image/")


class Price(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def from_euros(cls, euros):
        return euros * 100


async def test_a_validator_is_not_applied_to_its_own_result():
    assert (await run(llm("desk", '{"cents": 3}', output_schema=Price))).output.cents == 300


async def test_an_output_that_a_filter_changed_is_read_back_as_changed():
    class Renumber(BaseFilter):
        async def agent(self, ctx, request, call_next):
            return (await call_next(request)).replace(output=Order(number=8))

    runner = Runner(llm("desk", '{"number": 7}', output_schema=Order), filters=[Renumber()])
    assert (await runner.run("Which?", session_id="s")).output == Order(number=8)
    assert (await runner.result("s")).output == Order(number=8)


async def test_a_stored_output_that_its_schema_no_longer_fits_is_refused():
    service = SessionService()
    before = llm("desk", '{"number": 7}', output_schema=Order)
    await Runner(before, session_service=service).run("Which?", session_id="s")
    with pytest.raises(UsageError, match=r"(?s)output of 'desk' is not valid.*cents"):
        await Runner(llm("desk", output_schema=Price), session_service=service).result("s")


async def test_an_export_with_nul_bytes_is_refused_as_no_text():
    service = SessionService()
    await service.create_session(session_id="s")
    export = await service.export_session(session_id="s")
    with pytest.raises(StoreError, match=r"NUL bytes.*Save it as UTF-8"):
        await service.import_session(export.encode("utf-16-le"), session_id="copy")
