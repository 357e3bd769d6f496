import pytest
from playwright.sync_api import expect

from tests.studio.browser import CHROMIUM, chromium
from tests.support.processes import PATIENCE


# Not for the session: while Playwright runs, no async test can use this thread.
@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("There is no chromium on the PATH.")
    expect.set_options(timeout=PATIENCE * 1000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that must throw nothing, break no rule of its policy and ask no other host."""
    faults = []

    def note(message):
        # The browser logs each refusal of the server's, which the page then handles.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
        yield page
        assert page.locator("[style]").count() == 0
    assert not faults
