import pytest

from retinue.agents.remote import RemoteA2aAgent
from tests.remote.harness import serve


@pytest.fixture(scope="package")
def process():
    with serve() as server:
        yield server


@pytest.fixture
def server(process):
    process.reset()
    return process


@pytest.fixture
def remote(server):
    """Makes an agent for one of the server's prefixes."""

    def make(prefix="", name="weather", **options):
        return RemoteA2aAgent(name, agent_base_url=server.url + prefix, **options)

    return make
