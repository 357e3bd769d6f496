"""Taking a session through its turns by way of its inbox alone, on a virtual clock."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from retinue import Runner, Session, StoreError
from retinue.runner.queued import resume_item
from retinue.testing import VirtualClock
from tests.systems import people
from tests.systems.driver import LIMITS, SESSION, TURNS, Driver
from tests.systems.model import PureModel

STEERING = "Mind the cost."


class QueueDriver(Driver):
    """Its messages are queued, the first payment steers the run, and some questions become waits.

    Signals and decisions are sent as soon as they are seen to be awaited, even to a live run.
    Everything is sent again after a mishap, as a sender that was killed would do.
    """

    def __init__(self, agent, world, store=None) -> None:
        super().__init__(agent, world, store)
        self.runner = Runner(
            agent,
            session_service=store,
            model=PureModel(),
            limits=LIMITS,
            deps_factory=lambda *_: world,
        )
        world.waits, world.before_payment = True, self._steer

    async def finish(self, turns: int = TURNS) -> None:
        runner, sending = self.runner, asyncio.create_task(self._keep_sending())
        try:
            with VirtualClock() as clock:
                clock.advance(datetime.fromtimestamp(await self._latest_send(), UTC))
                for turn in range(turns):
                    await runner.enqueue(f"Message {turn}.", session_id=SESSION, run_id=str(turn))
                while True:
                    self.task = asyncio.ensure_future(runner.advance(SESSION))
                    due, session = await self.task, await self.session()
                    if await self._send_what_is_awaited(session):
                        continue
                    if due is None:
                        break
                    clock.advance(datetime.fromtimestamp(due, UTC))
        finally:
            sending.cancel()
            with suppress(asyncio.CancelledError, StoreError):
                await sending
        service = runner.session_service
        header = await service.require("app", "user", SESSION)
        runs = (await service.read(header)).runs()
        assert [run.status for run in runs] == ["ok"] * len(runs)
        steps = [step for run in runs for step in run.steps().values()]
        self.entered |= {step.name for step in steps if step.kind == "call"}
        self.kinds = {step.kind for step in steps}
        self.was_steered = any(any(run.steered.values()) for run in runs)
        has_steering = bool(await service.store.item(header, "message:steering"))
        assert [m.text for m in session.messages].count(STEERING) == has_steering
        seen = [0, session.runs, session.state, session.messages, [run.usage for run in runs]]
        self.world.note("result", msgspec.to_builtins(seen))

    async def _latest_send(self) -> float:
        """A killed process takes its virtual clock with it, and time must not go back."""
        store = self.runner.session_service.store
        header = await store.header("app", SESSION)
        items = await store.items(header, closed=True) if header else []
        return max((item.time for item in items), default=0)

    async def _steer(self) -> None:
        await self.runner.enqueue(STEERING, session_id=SESSION, run_id="steering", steer=True)

    async def _keep_sending(self) -> None:
        while self.world.pauses:
            await asyncio.sleep(self.world.random.choice([0.001, 0.003, 0.02]))
            if session := await self.runner.session_service.get_session(session_id=SESSION):
                pending = [item for item in session.pending if item.kind != "in_doubt"]
                await self._send_what_is_awaited(session.replace(pending=pending))

    async def _send_what_is_awaited(self, session: Session) -> bool:
        runner = self.runner
        header = await runner.session_service.require("app", "user", SESSION)
        names = [wait.name for wait in session.waits if wait.until is None]
        for name in names:
            await runner.signal(SESSION, name, name, id=name)
        for item in session.pending:
            decided = resume_item(session.runs[-1], {item.id: people.decide(item, self.world)})
            await runner.inbox.send(header, decided, item.id)
        return bool(names or session.pending)
