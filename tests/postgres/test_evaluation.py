"""Backtests and evaluations that read from PostgreSQL, and keep their work there."""

from retinue import FunctionAgent, Runner, SessionService
from retinue.testing import Case, backtest_async, evaluate_async, load_report
from tests.evaluation import test_backtest, test_evaluate


async def test_a_backtest_reads_one_database_and_keeps_its_work_in_another(server, url):
    source = server.database()
    async with Runner(test_backtest.desk(), session_service=source) as runner:
        for order in 7, 8:
            await runner.run(f"Refund {order}", session_id=f"s{order}")
    for paid in 10, 0:
        report = await backtest_async(test_backtest.desk("Never 7"), source, db=url)
        assert (report.changed, report.usage.requests) == (["s7"], paid)
    service = SessionService(url)
    assert await load_report(service, report.id) == report
    await service.close()


async def test_an_evaluation_waits_and_pays_for_no_answer_twice(url):
    async def refund(ctx):
        await ctx.sleep(86400)
        ctx.state.add("user:refunds", 1)
        await ctx.call(desk, await ctx.wait_for("approved"))
        return f"Refund number {ctx.state['user:refunds']}"

    desk = test_evaluate.desk()
    agent = FunctionAgent(refund, sub_agents=[desk])
    case = Case(
        id="c", input="Go", signals={"approved": "7"}, expect="number 1", effects=["refund"]
    )
    for paid in 4, 0:
        report = await evaluate_async(agent, [case], trials=2, tools=test_evaluate.TOOLS, db=url)
        assert (report.pass_rate, report.usage.requests) == (1, paid), str(report)
