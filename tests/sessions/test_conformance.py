import pytest

from retinue.sessions import MemoryStore
from retinue.testing.conformance import CHECKS, a_former_holder_can_do_nothing
from tests.support.processes import python


@pytest.mark.parametrize("check", CHECKS)
async def test_store(check, open_store):
    await check(open_store)


async def test_the_suite_names_the_rule_that_a_store_breaks():
    class Unfenced(MemoryStore):
        def _held(self, lease):
            return self._entries[lease.header.uid]

    store = Unfenced()
    with pytest.raises(AssertionError, match="A released lease cannot append"):
        await a_former_holder_can_do_nothing(lambda: store)


def test_the_suite_imports_neither_pytest_nor_sqlite():
    code = "import sys, retinue.testing.conformance; print({'pytest', 'sqlite3'} & {*sys.modules})"
    assert python(code).stdout.strip() == "set()"
