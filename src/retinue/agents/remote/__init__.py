from retinue.agents.remote.address import RemoteError as RemoteError
from retinue.agents.remote.agent import RemoteA2aAgent as RemoteA2aAgent
