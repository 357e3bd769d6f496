"""A backtest of a random tree against its own session compares every step, and finds nothing."""

import pytest

from retinue.sessions import MemoryStore
from retinue.testing import backtest_async
from tests.systems.driver import Driver
from tests.systems.model import PureModel
from tests.systems.scale import WHOLE
from tests.systems.trees import BRANCHES, grow
from tests.systems.world import World


class NeverErases(MemoryStore):
    """The trees read `temp:` keys that their tools wrote, which a backtest otherwise lacks."""

    async def append(self, lease, batch):
        return await super().append(lease, batch.replace(rewrite={}))


@pytest.mark.parametrize("seed", range(100 if WHOLE else 8))
async def test_an_unchanged_tree_is_sent_the_same_requests(seed, tmp_path, remote):
    agent = grow(seed, 2, BRANCHES[seed % len(BRANCHES)])
    lived, again = (World(tmp_path / name, pauses=True, remote=remote) for name in "ab")
    driver = Driver(agent, lived, NeverErases())
    await driver.finish()
    source = driver.runner.session_service
    report = await backtest_async(agent, source, model=PureModel(), deps=again, trials=0)
    assert (report.changes, report.unfollowed, report.errors) == ([], [], [])
    assert set(again.notes("answered")) == set(lived.notes("answered"))
    assert again.notes("effect") == again.notes("work") == []
