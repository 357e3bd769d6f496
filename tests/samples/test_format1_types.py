"""A run of format 1 reads its dates, decimals and keys back as the text that they were then."""

import json
from datetime import date
from decimal import Decimal
from pathlib import Path

from retinue import Answer, FunctionAgent, Runner

EXPORT = Path(__file__).with_name("typed-state-format-1.jsonl")


async def order(ctx):
    ctx.state["due"] = {7: date(2026, 1, 31), 8: Decimal("1.50")}
    await ctx.step("note", len, str(ctx.state["due"]))
    await ctx.ask("Go on?")
    return json.dumps(ctx.state["due"])


async def test_a_run_that_wrote_typed_values_finishes():
    runner = Runner(FunctionAgent(order))
    (item,) = (await runner.session_service.import_session(EXPORT.read_bytes())).pending
    result = await runner.resume("s", {item.id: Answer("Yes")})
    assert result.text == '{"7": "2026-01-31", "8": "1.50"}'
