import pytest

from tests.systems.remote import HAS_A2A, serve
from tests.systems.scale import WHOLE

pytest.register_assert_rewrite("tests.systems.driver")


@pytest.fixture(scope="package")
def remote(tmp_path_factory):
    """The URL of an A2A server, or None without the extra."""
    with serve(tmp_path_factory.getbasetemp()) as url:
        yield url if HAS_A2A else None


def pytest_terminal_summary(terminalreporter):
    """Say how much a whole run covered."""
    if WHOLE:
        passed = [dict(report.user_properties) for report in terminalreporter.getreports("passed")]
        for key in "crash points on SQLite", "crash points on PostgreSQL":
            points = [each[key] for each in passed if key in each]
            terminalreporter.write_line(f"{sum(points)} {key}, in {len(points)} systems")
        trees = {each["tree"] for each in passed if "tree" in each}
        terminalreporter.write_line(f"{len(trees)} random trees")
