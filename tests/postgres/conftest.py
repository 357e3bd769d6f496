import pytest

from tests.postgres.proxy import Proxy
from tests.postgres.server import MISSING, Postgres, sql
from tests.sessions.conftest import spawn  # noqa: F401


@pytest.fixture(scope="package")
def server():
    if MISSING:
        pytest.skip(MISSING)
    with Postgres() as server:
        yield server


@pytest.fixture
def url(server):
    url = server.database()
    yield url
    sql(server.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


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


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def proxied(open_store, server, url, proxy):
    """A store on the test's database, behind the proxy."""
    return open_store(url.replace(f":{server.port}/", f":{proxy.port}/") + "?sslmode=disable")
