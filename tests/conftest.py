"""Rules that hold for every test."""

import ipaddress
import os
import socket

import pytest

from tests.support.provider import Provider

# With this variable, each child process of a test would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def only_loopback(request, monkeypatch):
    """No test may reach beyond this machine, or pick up a developer's keys."""
    if request.node.get_closest_marker("real_model"):
        return
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")) or name == "RETINUE_MODEL":
            monkeypatch.delenv(name)
    connect = socket.socket.connect

    def guarded(sock, address):
        if isinstance(address, tuple) and address[0] != "localhost":
            assert ipaddress.ip_address(address[0]).is_loopback, f"a test reached for {address}"
        return connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", guarded)


@pytest.fixture
def provider(monkeypatch):
    """A model server on loopback, which agents that name no model use."""
    with Provider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
    assert not provider.refused


@pytest.fixture(scope="module")
def system_programs():
    """Put `cat`, `sleep` and their kind on the PATH, for the commands that a test runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.environ.get("PATH", "") + os.pathsep + os.defpath)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs all that the tests need, so there only absent outside files excuse a skip."""
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("CI") and "shared" not in str(report.longrepr):
        report.outcome = "failed"
    return report
