"""The Submit page."""

import re

from playwright.sync_api import expect
from support.browser import confirm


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
