"""Signing in and out, and a service that is away."""

import os
import signal

from playwright.sync_api import expect
from support import showcase
from support.browser import confirm, settings, visit


def test_the_page_says_that_the_service_is_away_and_recovers_without_signing_in_again(lab, page):
    lab.campaign(command="true")
    lab.submit("--hold")
    with lab.service() as service:
        page.goto(service.link)
        page.goto(f"{service.url}/campaigns/c/arms/a")
        expect(page.get_by_text("Nothing has run yet")).to_be_visible()
    expect(page.locator("#connection")).to_contain_text("The service cannot be reached. This page is as of")
    lab.cli("cancel", "a")

    with lab.service(service.url.rpartition(":")[2]):
        expect(page.locator("#state")).to_have_text("cancelled")
        expect(page.locator("#connection")).to_be_empty()
        confirm(page, "Resume")
        expect(page.locator("#state")).to_have_text("completed")
        page.goto("about:blank")

    page.errors[:] = [error for error in page.errors if "net::ERR_" not in error]


def test_a_hung_service_is_announced_and_signing_out_says_that_it_did_not_work(service, page):
    banner, failed = page.locator("#connection"), []
    page.on("requestfailed", lambda request: failed.append(request.url))
    os.kill(service.pid, signal.SIGSTOP)
    try:
        expect(banner).to_contain_text("The service is not answering", timeout=20_000)
        page.get_by_role("button", name="Sign out").press("Enter")
        expect(banner).to_contain_text("You are not signed out")
        assert page.evaluate("localStorage.getItem('key')") is None
        assert [url for url in failed if "/api/" in url] == []
        page.goto("about:blank")
    finally:
        os.kill(service.pid, signal.SIGCONT)


def test_a_reader_keeps_a_shared_link_is_offered_no_change_and_learns_of_a_revocation(lab, service, page):
    lab.campaign(command="true")
    lab.submit("--hold")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/sign-in")
    page.goto(service.link)
    expect(page.get_by_role("alert")).to_contain_text("That link has expired")

    page.goto(f"{service.url}/campaigns/c/arms/a?find=x")
    page.get_by_label("Token").fill("mistyped")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    page.get_by_label("Token").fill(lab.cli("token", "create", "guest").out)
    page.keyboard.press("Enter")

    expect(page.get_by_text("guest (read only)")).to_be_visible()
    expect(page.locator("#state")).to_have_text("held")
    expect(page.get_by_role("button", name="Resume a")).to_be_hidden()
    assert settings(page) == {"find": "x"}
    visit(page, f"{service.url}/submit")
    expect(page.locator("main")).to_contain_text("The token guest may only read")
    expect(page.locator("main form")).to_have_count(0)

    visit(page, service.url)
    lab.cli("token", "revoke", "guest")
    expect(page.get_by_role("alert")).to_contain_text("The token guest was revoked by")
    page.errors[:] = [error for error in page.errors if "401" not in error]


def test_a_page_with_a_bad_setting_offers_itself_without_that_one(lab, service, page):
    showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(3, "finished")], until=3)
    showcase.load(lab)
    page.goto(f"{service.url}/campaigns/?state=bogus&search=a")
    expect(page.get_by_role("alert")).to_contain_text("state must be ")
    page.get_by_role("link", name="Show this page without “state”").press("Enter")
    page.wait_for_selector("main[data-drawn]")
    assert settings(page) == {"search": "a"}

    page.goto(f"{service.url}/campaigns/c/arms/a?events=-3")
    expect(page.get_by_role("alert")).to_contain_text("events must be at least 1, not '-3'.")
    page.errors[:] = [error for error in page.errors if "422" not in error]
