"""Searching on PostgreSQL, both by reading the first sessions and through the index."""

import pytest

from retinue import SessionService
from retinue.sessions.postgres import search
from tests.postgres.server import sql
from tests.sessions import test_search


@pytest.mark.parametrize("first", [1, search.FIRST])
@pytest.mark.parametrize(
    "case",
    [
        test_search.test_messages_and_replies_are_found_with_the_other_filters,
        test_search.test_any_script_is_found,
    ],
)
async def test_a_search_agrees_with_the_other_stores(open_store, url, monkeypatch, case, first):
    monkeypatch.setattr(search, "FIRST", first)
    await case(service := SessionService(open_store()))
    for header in await service.list_sessions():
        await service.delete_user(header.user_id)
    assert sql(url, "SELECT * FROM retinue.terms") == []
