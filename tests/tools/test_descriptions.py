"""What a model is told of a tool, and the tools of other libraries."""

import asyncio
import json
from typing import Annotated

import pytest
from langchain_core import tools as langchain
from pydantic import AfterValidator, BaseModel, Field

from retinue import AgentTool, Allow, FunctionTool, InvocationContext, Runner
from retinue.testing import call
from tests.support.parts import always, llm, results, run


@pytest.mark.parametrize(
    ("doc", "description", "note"),
    [
        ("Erase.\n\nArgs:\n    key (str): Which\n        one.", "Erase.", "Which\none."),
        ("Erase.\n\nArgs:\n    key (cents): Which.", "Erase.", "(cents) Which."),
        ("Erase.\n\nArgs:\n    key: Which.\n    ctx: Ours.\n\nAsk.", "Erase.\n\nAsk.", "Which."),
        ("Args:\n    key: Which.\n\nReturns:\n    Cents.", "Returns:\n    Cents.", "Which."),
        ("Erase.\n\nParameters\n----------\nkey : str\n    Which.", "Erase.", "Which."),
        (
            "Erase.\n\n:param key: Which.\n:raises E: Never.",
            "Erase.\n\n:raises E: Never.",
            "Which.",
        ),
        (
            "Erase.\n\nArgs:\n    other: Kept.\n    key: Which.",
            "Erase.\n\nArgs:\n    other: Kept.",
            "Which.",
        ),
        ("Erase.\n\nArgs:\n    - key: Which.", None, None),
        ("删除。\n\nArgs:\n    key：哪个。", None, None),  # noqa: RUF001
        ("Erase.\n\nWarning\n-------\nAsk.\n\nExample:\n    erase('a')", None, None),
    ],
)
def test_each_word_of_a_docstring_is_given_once(doc, description, note):
    def erase(key: str, ctx: InvocationContext): ...

    erase.__doc__ = f"\n{doc}"
    spec = FunctionTool(erase).spec
    assert spec.description == (description or doc)
    assert spec.parameters["properties"]["key"].get("description") == note


def test_words_come_from_annotations_and_from_call():
    class Forecast:
        """Weather."""

        def __call__(
            self,
            town: Annotated[str, "In English"],
            days: Annotated[int, Field(description="Ahead")] = 1,
            unit: Annotated[str, "C or F"] | None = None,
        ):
            """Up to a week.

            Args:
                days: From today.
            """

    spec = FunctionTool(Forecast()).spec
    assert spec.description == "Weather.\n\nUp to a week."
    notes = [field["description"] for field in spec.parameters["properties"].values()]
    assert notes == ["In English", "Ahead\nFrom today.", "C or F"]


def test_a_derived_name_comes_with_the_real_one():
    def 查询天气(): ...

    agent = always("翻译", "Ok", description="Translates.")
    assert FunctionTool(FunctionTool(查询天气), read_only=True).spec.description == "查询天气"
    assert AgentTool(agent).spec.description == "翻译: Translates."
    named = AgentTool(agent, name="translate", description="To English.").spec
    assert (named.name, named.description) == ("translate", "To English.")


@langchain.tool(parse_docstring=True)
def double(number: int, secret: Annotated[str, langchain.InjectedToolArg] = "ours") -> dict:
    """Double a number.

    Args:
        number: Which one.
    """
    return {secret: number * 2}


class Amount(BaseModel):
    euros: Annotated[int, AfterValidator(lambda euros: euros * 100)]


class Pay(langchain.BaseTool):
    name: str = "pay"
    description: str = "Pay."
    args_schema: type = Amount

    def _run(self, euros):
        return f"{euros} cents"


async def test_a_langchain_tool_works_as_it_is():
    @langchain.tool(return_direct=True)
    async def finish() -> str:
        """End."""
        return "The end"

    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    tools = [
        double,
        Pay(),
        langchain.Tool(name="shout", func=str.upper, description="Shout."),
        langchain.StructuredTool(name="raw", func=lambda a: -a, args_schema=schema),
        finish,
    ]
    calls = [call("double", number="2", secret="theirs"), call("pay", euros=1)]
    calls += [call("shout", tool_input="hi"), call("raw", a=1), call("double", number="x")]
    result = await run(agent := llm("a", calls, call("finish"), tools=tools))

    *good, bad = results(agent)
    assert good == ['{"ours": 4}', "100 cents", "HI", "-1"] and "valid integer" in bad
    assert result.text == "The end"
    spec = agent.model.requests[0].tools[0]
    assert spec.description == "Double a number." and "secret" not in json.dumps(spec.parameters)
    assert spec.parameters["properties"]["number"]["description"] == "Which one."


async def test_a_langchain_tool_takes_our_options():
    tool = FunctionTool(FunctionTool(double), requires_approval=lambda number: number > 1)
    runner = Runner(agent := llm("a", call("double", number="2"), "Done", tools=[tool]))
    (pending,) = (await runner.run("Go", session_id="s")).pending
    await runner.resume("s", {pending.id: Allow()})
    assert pending.arguments == {"number": 2} and results(agent) == ['{"ours": 4}']


@pytest.mark.parametrize("read_only", [True, False])
async def test_a_timeout_leaves_the_clean_up_to_finish_alone(read_only):
    release, cleaned = asyncio.Event(), asyncio.Event()

    async def slow():
        try:
            await asyncio.Event().wait()
        finally:
            await release.wait()
            cleaned.set()

    tool = FunctionTool(slow, timeout=0.01, read_only=read_only)
    result = await run(agent := llm("a", call("slow"), "Done", tools=[tool]))
    if read_only:
        assert "no result within 0.01 s" in results(agent)[0]
    else:
        assert result.pending[0].kind == "in_doubt"
    release.set()
    await cleaned.wait()
