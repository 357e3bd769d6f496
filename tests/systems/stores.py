"""A store that is slow, encodes its rows, and is where the world's bad luck may strike."""

from retinue.sessions.memory import MemoryStore
from tests.systems.world import World


class SlowStore(MemoryStore):
    in_process = False

    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    async def append(self, lease, batch):
        await self.world.delay()
        self.world.moment("store")
        missed = await super().append(lease, batch)
        self.world.moment("store")  # A failure here loses only the acknowledgement.
        await self.world.delay()
        return missed
