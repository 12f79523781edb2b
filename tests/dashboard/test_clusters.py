"""The pages of a laptop that reaches its clusters over SSH."""

import re

from playwright.sync_api import expect
from support.browser import visit


def test_an_arm_is_moved_from_its_page_and_stays_in_view_when_its_cluster_is_lost(lab, laptop, page, monkeypatch):
    monkeypatch.setenv("TRAINONCE_POLL_INTERVAL", "10m")  # so no tick competes for the cores
    _, leo = laptop.start("newton"), laptop.start("leo")
    laptop.register()
    lab.campaign(command="true", cluster="newton", arms={"a": {"seed": 1}, "b": {"seed": 2}})
    lab.submit("--hold")
    with lab.service() as service:
        page.goto(service.link)
        row, banner = page.locator('tr[data-key="c/a"]'), page.locator("#connection")
        expect(row).to_contain_text("newton")
        row.get_by_role("link").click()
        page.get_by_role("button", name="Move a", exact=True).click()
        expect(page.get_by_role("dialog").get_by_role("option")).to_have_text(["leo"])
        page.get_by_role("button", name="Move the arm").click()
        expect(page.locator("#said")).to_contain_text("c/a is on leo.")
        expect(page.get_by_text("on leo", exact=True)).to_be_visible()

        leo.relay.mode = "silent"
        expect(banner).to_contain_text("leo cannot be reached")
        expect(banner).not_to_contain_text("The service is not answering")
        leo.relay.mode = "down"
        leo.relay.cut()
        expect(banner).to_contain_text(re.compile("leo cannot be reached: .+ Its arms are shown as they were"))
        expect(page.locator("main")).to_contain_text("leo cannot be reached, so this is the arm as it was")
        visit(page, f"{service.url}/campaigns/c")
        expect(page.locator('td[data-label="Cluster"]')).to_have_text(["newton", re.compile("^leoseen ")])

        leo.relay.mode = "up"
        expect(page.locator('td[data-label="Cluster"]')).to_contain_text([re.compile("^leo$")])
        expect(banner).to_be_empty()
        page.goto("about:blank")
    page.errors[:] = [error for error in page.errors if "503" not in error]  # of the polls that found it gone
