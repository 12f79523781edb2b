"""Signing in and out, and a service that is away."""

from playwright.sync_api import expect
from support.browser import confirm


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


def test_a_reader_signs_in_with_a_token_and_is_offered_no_change(lab, service, page):
    lab.campaign(command="true")
    lab.submit("--hold")
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill(lab.cli("token", "create", "guest").out)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="a", exact=True).click()

    expect(page.locator("#who")).to_have_text("guest (read only)")
    expect(page.locator("#state")).to_have_text("held")
    expect(page.get_by_role("button", name="Resume a")).to_be_hidden()
    page.errors[:] = [error for error in page.errors if "401" not in error]  # a poll may cross the sign-out
