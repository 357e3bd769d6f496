"""Whatever befalls a random tree of agents, it ends as it does when it is left alone."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random

import pytest

from retinue import AgentError, LimitExceeded, Limits, Message, StoreError
from tests.systems import people
from tests.systems.driver import LIMITS, SESSION, TURNS, Driver
from tests.systems.queue_driver import QueueDriver
from tests.systems.scale import WHOLE
from tests.systems.stores import SlowStore
from tests.systems.trees import BRANCHES, grow
from tests.systems.world import World

TREES = 300 if WHOLE else 30
MISHAPS = ["interruption", "model failure", "store failure"]


class Tree:
    """A random tree, and its undisturbed run."""

    def __init__(self, seed: int, folder: Path, remote: str | None) -> None:
        self.remote = remote
        self.agent = grow(seed, 2 + seed % 3 // 2, BRANCHES[seed % len(BRANCHES)])
        self.seed = seed
        self.random = Random(seed)
        self._logs = (folder / f"{number}.log" for number in count())

    async def run_undisturbed(self) -> None:
        self.undisturbed = self.driver(pauses=False, slow=True)
        await self.undisturbed.finish()
        self.expected = await self.undisturbed.outcome()

    def driver(self, *, pauses: bool, slow: bool, limits: Limits = LIMITS) -> Driver:
        world = World(
            next(self._logs), timing=self.random.getrandbits(32), pauses=pauses, remote=self.remote
        )
        return Driver(self.agent, world, SlowStore(world) if slow else None, limits)

    def strike(self, driver: Driver, kind: str, action: Callable[[], object], share: int) -> None:
        """Do `action` at a random moment within the next `share`th part of the session."""
        moments = self.undisturbed.world.moments.get(kind, 0)
        driver.world.set_alarm(kind, self.random.randrange(moments // share or 1), action)

    def same_work(self, driver: Driver) -> bool:
        return Counter(driver.world.notes("work")) == Counter(self.undisturbed.world.notes("work"))


@pytest.fixture(scope="module", params=range(TREES))
def planted(request, tmp_path_factory, remote):
    tree = Tree(request.param, tmp_path_factory.mktemp("tree"), remote)
    asyncio.run(tree.run_undisturbed())
    return tree


@pytest.fixture
def tree(planted, request, record_property):
    record_property("tree", planted.seed)
    planted.random.seed(request.node.name)  # So that a test goes the same way when run alone.
    return planted


def model_fails():
    raise ConnectionError("The model is down.")


def store_fails():
    raise StoreError("The disk is full.")


async def disturb(tree: Tree, driver: Driver, mishap: str, share: int) -> None:
    """Go on until `mishap` stops the run, or the session ends before it comes."""
    kind, action, error = {
        "interruption": ("tick", lambda: driver.task.cancel(), asyncio.CancelledError),
        "model failure": ("model", model_fails, AgentError),
        "store failure": ("store", store_fails, StoreError),
    }[mishap]
    tree.strike(driver, kind, action, share)
    try:
        await driver.finish()
    except error as stop:
        assert error is not AgentError or stop.message == "The model is down."
        if error is StoreError:
            await driver.write_off()
    finally:
        driver.world.set_alarm("never", 0, action)


async def test_timing_changes_nothing(tree):
    for slow in (False, True):
        driver = tree.driver(pauses=False, slow=slow)
        await driver.finish()
        assert await driver.outcome() == tree.expected


async def test_pauses_change_nothing(tree):
    driver = tree.driver(pauses=True, slow=tree.random.random() < 0.5)
    await driver.finish()
    assert await driver.outcome() == tree.expected
    assert tree.same_work(driver)
    assert driver.world.notes("doubt") == []


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_resume_undoes_a_mishap(tree, mishap):
    slow = mishap == "store failure" or tree.random.random() < 0.5
    driver = tree.driver(pauses=tree.random.random() < 0.5, slow=slow)
    for _ in range(5):
        await disturb(tree, driver, mishap, share=3)
    await driver.finish()
    assert await driver.outcome() == tree.expected
    assert mishap == "store failure" or tree.same_work(driver)


async def test_waits_and_items_that_come_at_any_moment_change_nothing(tree, monkeypatch):
    def queued(pauses):
        world = tree.driver(pauses=pauses, slow=False).world
        return QueueDriver(tree.agent, world, SlowStore(world))

    monkeypatch.setattr("retinue.kernel.types.clock.VIRTUAL_PAUSE", 0.0001)
    calm, driver = queued(pauses=False), queued(pauses=True)
    await calm.finish()
    for mishap in tree.random.choices(["interruption", "store failure"], k=tree.seed % 4):
        await disturb(tree, driver, mishap, share=3)
    await driver.finish()
    assert await driver.outcome() == await calm.outcome()


async def test_a_raised_limit_changes_nothing(tree):
    limit = {tree.random.choice(["model_calls", "calls", "transfers"]): tree.random.randrange(4)}
    driver = tree.driver(pauses=True, slow=True, limits=Limits(**LIMITS.changes() | limit))
    for _ in range(TURNS):
        with suppress(LimitExceeded):
            await driver.finish()
    await driver.finish()
    assert await driver.outcome() == tree.expected
    assert tree.same_work(driver)


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_new_turn_after_a_mishap_is_valid(tree, mishap):
    driver = tree.driver(pauses=False, slow=True)
    await disturb(tree, driver, mishap, share=1)
    left = await driver.session()
    if left.pending and (left.status in ("crashed", "paused") or tree.random.random() < 0.5):
        assert await driver.runner.cancel(SESSION)
    result = await driver.runner.run("Forget that.", session_id=SESSION, deps=driver.world)
    while result.pending:
        decisions = {item.id: people.decide(item, driver.world) for item in result.pending}
        result = await driver.runner.resume(SESSION, decisions, deps=driver.world)
    assert result.status == "ok"
    assert result.messages[: len(left.messages) + 1] == [
        *left.messages,
        Message("user", "Forget that."),
    ]
    await driver.check_records()
