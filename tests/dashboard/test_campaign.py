"""Choosing a sweep's winner, and sharing the view."""

import pytest
from playwright.sync_api import expect
from support import showcase
from support.browser import figure, visit


@pytest.fixture
def sweep(lab, service, page):
    showcase.write_sweep(lab.folder / "runs", until=400)
    showcase.load(lab)
    visit(page, f"{service.url}/campaigns/sweep")


def legend(page):
    return page.get_by_role("region", name="Curves").get_by_role("listitem")


def arms(page):
    return page.get_by_role("table", name="Arms").get_by_role("link")


def looks(page):
    return [[(line["name"], line["colour"], line["dash"]) for line in each["lines"]] for each in figure(page)["panels"]]


def test_the_winner_is_found_by_the_chosen_metric_and_in_groups(sweep, page):
    best = page.get_by_role("region", name="The best")
    expect(best).to_contain_text("Best by eval_loss: lr=3e-4, 2.140 ± 0.02 over 3 arms.")
    expect(legend(page)).to_have_count(10)
    expect(page.locator(".tile", has_text="GPU hours")).to_contain_text("of a budget of 360, for 9 arms")
    expect(page.locator(".tile", has_text="Disk use")).to_contain_text("Measure again")
    dots = [line for line in figure(page, 1)["panels"][0]["lines"] if line.get("apart")]
    assert sorted(line["y"] for line in dots if line["x"] == [0.001] * 3) == [[2.32, 2.34, 2.36]]

    page.get_by_label("Metric", exact=True).select_option("loss")
    expect(arms(page).first).to_have_text("cooldown")
    expect(page.locator(".plot .title").first).to_have_text("loss")
    panel = figure(page)["panels"][0]
    parent, branch = (next(each for each in panel["lines"] if each["name"] == n) for n in ("lr=3e-4-s1", "cooldown"))
    assert (branch["x"][0], branch["y"][0]) == (200, parent["y"][199])
    assert {(mark["shape"], mark["x"]) for mark in panel["marks"]} == {
        ("circle", 200),
        ("circle", 400),
        ("square", 200),
    }

    page.get_by_label("Last update shown").fill("150")
    page.keyboard.press("Enter")
    expect(page.get_by_role("region", name="Curves")).not_to_contain_text("where a branch leaves")
    page.get_by_role("button", name="Reset zoom").click()

    page.get_by_label("Group by").select_option("optimizer")
    page.get_by_label("Also show").select_option("accuracy")
    expect(page.locator(".plot").first.locator(".title")).to_have_text(["loss", "accuracy"])
    expect(legend(page)).to_have_text(["optimizer=adamw", "optimizer=lion"])
    expect(page.locator(".plot .spread")).to_have_count(4)
    page.locator(".plot").first.press("End")
    expect(page.locator(".tip").first).to_contain_text("6 arms, from")
    page.get_by_label("Filter groups by Arms").fill("<5")
    expect(legend(page)).to_have_text(["optimizer=adamw"])


def test_the_view_is_in_the_url_and_back_undoes_each_step_by_keyboard_alone(sweep, page):
    page.set_viewport_size({"width": 1200, "height": 500})
    page.get_by_label("Search").press_sequentially("optimizer=lion")
    expect(arms(page)).to_have_count(7)
    page.get_by_label("Filter seed").press_sequentially(">1")
    page.get_by_role("button", name="lr", exact=True).press("Enter")
    page.get_by_role("button", name="lr", exact=True).press("Enter")
    expect(arms(page)).to_have_text(["lr=1e-3-s2", "lr=1e-3-s3", "lr=3e-4-s2", "lr=3e-4-s3"])
    page.get_by_label("Draw lr=1e-3-s2").press("Space")
    expect(legend(page)).to_have_count(3)
    drawn, copy = looks(page), page.context.new_page()
    visit(copy, page.url)
    assert looks(copy) == drawn
    copy.close()

    link = page.get_by_role("table", name="Arms").get_by_role("link", name="lr=3e-4-s3")
    link.focus()
    scrolled = page.evaluate("scrollY")
    link.press("Enter")
    expect(page.get_by_role("table", name="Evaluations")).to_contain_text("accuracy 0.4630")
    page.go_back()
    page.wait_for_selector("main[data-drawn]")
    assert (scrolled > 500, page.evaluate("scrollY")) == (True, scrolled)

    for _ in range(4):
        page.go_back()
    expect(arms(page)).to_have_count(7)
    expect(page.get_by_label("Filter seed")).to_have_value("")
    page.go_back()
    expect(arms(page)).to_have_count(10)
    expect(page.get_by_label("Search")).to_have_value("")
