import pytest

from tests.mcp.harness import Shop


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    shop.start()
    yield shop
    shop.kill()


@pytest.fixture
def web(running):
    """A shop on HTTP that the tests share, so none may kill it."""
    running.log.write_text("")
    return running


@pytest.fixture
def short_grace(monkeypatch):
    """The SDK gives a process two seconds to end by itself."""
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.05)
