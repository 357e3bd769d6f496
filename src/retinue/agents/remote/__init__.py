from retinue.agents.remote.address import RemoteError
from retinue.agents.remote.agent import RemoteA2aAgent

__all__ = ["RemoteA2aAgent", "RemoteError"]
