"""The dashboard in a real browser, on arms that really run."""

import re

from playwright.sync_api import expect


def confirm(page, verb):
    page.get_by_role("button", name=f"{verb} a", exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name=f"{verb} the arm").click()


COUNTED = "document.querySelector('.plot').figure.panels[1].lines.at(-1).updates"


def test_an_arm_is_submitted_followed_through_a_boundary_cancelled_resumed_and_amended(lab, service, page):
    expect(page.get_by_text("No arms yet")).to_be_visible()
    lab.tally(total=10**6, pace=0.2, resources={"time": "4s"})
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Campaign file").fill(str(lab.file))
    page.get_by_role("button", name="Show the plan").click()
    expect(page.get_by_role("region", name="The plan")).to_contain_text("Promised: one trainer at a time")
    assert lab.json("status") == []
    page.get_by_role("button", name="Queue 1 arm").click()
    page.get_by_role("link", name="a", exact=True).click()

    expect(page.get_by_role("table", name="Allocations")).to_contain_text("time limit")
    expect(page.get_by_role("table", name="Boundary checks")).to_contain_text("passed")
    expect(page.get_by_role("log")).to_contain_text(re.compile(r"Allocation 2, job local-\d+\[rank0\] update"))
    expect(page.locator(".plot .rule")).to_have_attribute("d", re.compile("V"))

    page.get_by_role("button", name="Cancel a", exact=True).click()
    page.keyboard.press("Escape")
    assert lab.events("cancel") == []
    confirm(page, "Cancel")
    expect(page.locator("#state")).to_have_text("cancelled")
    stopped = lab.show()["update"]

    page.get_by_role("button", name="Amend a").click()
    page.get_by_label("Changes").fill("untill=5")
    page.get_by_role("button", name="Amend the arm").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Did you mean until?")
    assert "422" in page.errors.pop()
    page.get_by_label("Changes").fill(f"until={stopped + 5}")
    page.get_by_role("button", name="Amend the arm").click()
    confirm(page, "Resume")

    expect(page.locator("#state")).to_have_text("completed")
    expect(page.get_by_role("table", name="Events")).to_contain_text("Resumed by owner.")
    page.wait_for_function(f"() => {COUNTED}.at(-1) === {stopped + 5}")
    assert page.evaluate(COUNTED) == lab.trained() == list(range(1, stopped + 6))


def test_an_edited_file_is_taken_once_a_reason_is_given_and_the_plan_confirmed(lab, service, page):
    lab.campaign(command="echo tpyo")
    lab.submit("--hold")
    lab.campaign(command="echo mended")
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Campaign file").fill(str(lab.file))
    page.get_by_label("If a recorded arm differs").select_option("accept")
    page.get_by_role("button", name="Show the plan").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("reason", re.IGNORECASE))
    assert "422" in page.errors.pop()

    page.get_by_label("Reason to accept").fill("a slip of the finger")
    page.get_by_role("button", name="Show the plan").click()
    expect(page.get_by_role("region", name="The plan")).to_contain_text("echo mended")
    assert lab.events("amend") == []
    page.get_by_role("button", name="Apply to 1 arm").click()
    page.get_by_role("link", name="a", exact=True).click()
    confirm(page, "Resume")

    expect(page.get_by_role("log")).to_contain_text("mended")
    expect(page.get_by_role("table", name="Events")).to_contain_text("a slip of the finger")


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
