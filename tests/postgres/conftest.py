import pytest

from tests.postgres.server import MISSING, Postgres


@pytest.fixture(scope="package")
def server():
    if MISSING:
        pytest.skip(MISSING)
    with Postgres() as server:
        yield server


@pytest.fixture
def url(server):
    return server.database()


@pytest.fixture
async def open_store(url):
    """Opens a store, by default on the test's database, and closes it afterwards."""
    from retinue.sessions.postgres import PostgresStore

    stores = []

    def open_store(at=url):
        stores.append(PostgresStore(at))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.close()
