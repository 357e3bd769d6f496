import pytest

from retinue.testing.conformance import CHECKS


@pytest.fixture(scope="module")
def url(server):
    """One database for all, which sorts as people do and not by code point, if it can."""
    from psycopg import Error

    try:
        return server.database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")
    except Error:
        return server.database()


@pytest.mark.parametrize("check", CHECKS)
async def test_the_store_conforms(check, open_store):
    await check(open_store)
