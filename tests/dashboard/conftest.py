import pytest
from playwright.sync_api import expect
from support.browser import chromium, find_chromium
from support.needs import missing

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        missing("Chromium", "sudo apt-get install chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def window(browser):
    """A new one costs five times as much as a tab."""
    context = browser.new_context(timezone_id="America/New_York")
    context.set_default_timeout(90_000)
    return context


@pytest.fixture
def page(window):
    """Fails the test if it logged an error or asked another host for anything. A test may take errors off `errors`."""
    page, asked = window.new_page(), []
    page.errors = []
    page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("request", lambda request: asked.append(request.url))
    yield page
    page.close()
    window.clear_cookies()
    assert page.errors == []
    assert [url for url in asked if not url.startswith("http://127.0.0.1:")] == []


@pytest.fixture
def service(lab, page):
    """A real service, which `page` is signed in to."""
    with lab.service() as service:
        page.goto(service.link)
        page.wait_for_selector("main[data-drawn]")
        yield service
        page.goto("about:blank")
