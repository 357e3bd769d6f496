"""Taking a session through its turns, whatever befalls it, and checking it at every stop."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from typing import Any

import msgspec

from retinue import BaseAgent, Limits, RetinueError, Runner, RunResult, RunStream, Session
from retinue.sessions import Store
from tests.support.journals import answered_requests
from tests.systems import people
from tests.systems.model import PureModel, request_token
from tests.systems.world import TOKEN, World

LIMITS = Limits(model_calls=5000, transfers=500, calls=10_000)
SESSION = "s"
TURNS = 2
FLEETING = {"toggle", "temp:last"}  # The only keys that may leave the state.


class Driver:
    def __init__(
        self, agent: BaseAgent, world: World, store: Store | None = None, limits: Limits = LIMITS
    ) -> None:
        self.runner = Runner(agent, session_service=store, model=PureModel(), limits=limits)
        self.world = world
        self.task: asyncio.Future[RunResult] | None = None
        self.entered: set[str] = set()
        self.keys: set[str] = set()

    async def session(self) -> Session | None:
        session = await self.runner.session_service.get_session(session_id=SESSION)
        if session:
            assert self.keys <= set(session.state), "Finished work was lost."
            self.keys = set(session.state) - FLEETING
        return session

    async def finish(self, turns: int = TURNS) -> None:
        """Go on from wherever the session stands, until that many turns are over."""
        session = await self.session()
        for turn in range(max(len(session.runs) - 1, 0) if session else 0, turns):
            while (result := await self._advance(turn)).status != "ok":
                assert result.pending, "The run paused with nothing to decide."
            reply = result.text, repr(result.output), result.agent
            seen = [turn, reply, result.state, result.messages, result.usage]
            self.world.note("result", msgspec.to_builtins(seen))

    async def _advance(self, turn: int) -> RunResult:
        session, world = await self.session(), self.world
        runner, streamed = self.runner, world.random.random() < 0.3
        if session is None or len(session.runs) == turn:
            start = runner.stream if streamed else runner.run
            call = start(f"Message {turn}.", session_id=SESSION, deps=world)
        else:
            # An empty choice is one too: a resume that decides nothing must change nothing.
            chosen = [item for item in session.pending if world.random.random() < 0.7]
            for item in session.pending:
                if item.kind == "in_doubt" and item not in chosen:  # A check may settle it unasked.
                    people.look_into(item, world)
            decisions = {item.id: people.decide(item, world) for item in chosen}
            resume = runner.resume_stream if streamed else runner.resume
            call = resume(SESSION, decisions, deps=world, limits=LIMITS)
        return await self._watch(_read(call) if streamed else call)

    async def _watch(self, call: Awaitable[RunResult]) -> RunResult:
        before = asyncio.all_tasks()
        self.task = asyncio.ensure_future(call)
        try:
            result = await self.task
        except RetinueError as error:
            if error.result is not None and (await self.session()).status == "failed":
                await self._check_stored(error.result)
            raise
        finally:
            assert asyncio.all_tasks() <= before, "A task was left behind."
        self.entered |= {event.agent for event in result.events if event.kind == "agent_start"}
        await self._check_stored(result)
        return result

    async def _check_stored(self, result: RunResult) -> None:
        session = await self.session()
        assert session.status == result.status
        assert session.state == result.state
        assert session.messages == result.messages
        assert session.pending == result.pending

    async def stored_requests(self) -> Counter[str]:
        """The token of each request that can be rebuilt from an export."""
        found: Counter[str] = Counter()
        if await self.session():
            export = await self.runner.session_service.export_session(session_id=SESSION)
            found.update(map(request_token, answered_requests(export)))
        return found

    async def write_off(self) -> None:
        """After a lost write, excuse the answers that were not stored, if nothing built on them."""
        world, stored = self.world, await self.stored_requests()
        used = TOKEN.findall(str([world.notes(kind) for kind in ("read", "effect", "work")]))
        for word in (kept_answers(world) - stored).elements():
            assert word in stored or word not in used, "An answer was used before it was stored."
            world.note("lost", word)

    async def check_records(self) -> None:
        world = self.world
        assert world.notes("invalid") == []
        effects = world.notes("effect")
        assert len(set(effects)) == len(effects), "An effect happened twice."
        assert await self.stored_requests() == kept_answers(world), "Stored is not what was sent."

    async def outcome(self) -> dict[str, Any]:
        """All that must not depend on how the session got here."""
        await self.check_records()
        world, results = self.world, {}
        effects = world.notes("effect")
        for turn, *result in world.notes("result"):
            assert results.setdefault(turn, result) == result, "A finished run changed its result."
        return {"results": results, "requests": kept_answers(world), "effects": set(effects)}


def kept_answers(world: World) -> Counter[str]:
    return Counter(world.notes("answered")) - Counter(world.notes("lost"))


async def _read(stream: RunStream) -> RunResult:
    async with stream:
        events = [event async for event in stream]
    assert events == stream.result.events
    return stream.result
