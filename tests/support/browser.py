"""The system's Chromium, under Playwright."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import sync_playwright

# It calls home at every start unless no name resolves.
_QUIET = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium():
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        try:
            yield browser
        finally:
            browser.close()


def visit(page, url):
    page.goto(url)
    page.wait_for_selector("main[data-drawn]")


def settings(page):
    return {name: values[0] for name, values in parse_qs(urlsplit(page.url).query).items()}


def figure(page, chart=0):
    return page.evaluate("(chart) => document.querySelectorAll('.plot')[chart].figure", chart)


def lines(page, panel=1):
    return page.evaluate("(panel) => document.querySelector('.plot').figure.panels[panel].lines", panel)


def confirm(page, verb):
    page.get_by_role("button", name=f"{verb} a", exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=f"{verb} the arm").click()
