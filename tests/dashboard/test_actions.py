"""Acting on arms from the pages."""

import re

from playwright.sync_api import expect
from support.browser import confirm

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
