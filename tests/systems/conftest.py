from tests.systems.scale import WHOLE


def pytest_terminal_summary(terminalreporter):
    """Say how much a whole run covered."""
    if WHOLE:
        passed = [dict(report.user_properties) for report in terminalreporter.getreports("passed")]
        points = [each["crash points"] for each in passed if "crash points" in each]
        trees = {each["tree"] for each in passed if "tree" in each}
        terminalreporter.write_line(
            f"{sum(points)} crash points in {len(points)} systems, and {len(trees)} random trees"
        )
