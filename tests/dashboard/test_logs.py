"""The Logs card of an arm's page."""

from playwright.sync_api import expect
from support import showcase
from support.browser import settings, visit
from support.showcase import Job

BELOW = "(log) => log.scrollHeight - log.scrollTop"


def test_a_long_log_is_read_back_searched_and_downloaded(lab, service, page):
    directory = showcase.write_arm(lab.folder / "runs", "c", "a", [Job(1), Job(2, None)], ended=-60)
    first, second = (directory.allocation(number).log(0) for number in (1, 2))
    first.write_text("The Needle\n")
    second.write_text("".join(f"line {number}\n" for number in range(1, 1501)))
    showcase.load(lab)
    visit(page, f"{service.url}/campaigns/c/arms/a")
    log, status = page.get_by_role("log"), page.get_by_role("region", name="Logs").get_by_role("status")
    expect(status).to_have_text("There are earlier lines.")

    log.evaluate("(log) => { log.scrollTop = 100 }")
    below = log.evaluate(BELOW)
    page.get_by_role("button", name="Load earlier lines").press("Enter")
    expect(log).to_contain_text("line 201 ")
    expect(status).to_have_text("There are earlier lines.")
    page.keyboard.press("Enter")
    expect(status).to_have_text("The log is shown from its start.")
    expect(log).to_be_focused()
    expect(log.locator("b")).to_contain_text(["Allocation 1", "Allocation 2"])
    assert log.text_content().endswith(second.read_text())
    assert abs(log.evaluate(BELOW) - below) <= 2

    page.get_by_label("Search the log").press_sequentially("needle")
    assert settings(page) == {"find": "needle"}
    page.reload()
    expect(status).to_have_text("1 matching line in the whole log.")
    with second.open("a") as file:
        file.write("hay\nanother NEEDLE\n")
    expect(status).to_have_text("2 matching lines in the whole log.")
    expect(log).not_to_contain_text("hay")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download the log").press("Enter")
    assert download.value.path().read_text().endswith(second.read_text())


def test_the_gates_report_and_an_evaluations_log_are_sources(lab, service, page):
    lab.tally(total=2, gate="echo the gate spoke", evaluate={"command": "echo judging {{update}}"})
    lab.submit()
    lab.wait()
    visit(page, f"{service.url}/campaigns/c/arms/a?evaluation=2")
    expect(page.get_by_role("log")).to_contain_text("judging 2")

    page.get_by_role("combobox", name="Source").select_option(label="Gate's report")
    expect(page.get_by_role("log")).to_contain_text("the gate spoke")
    assert settings(page) == {"source": "gate"}
