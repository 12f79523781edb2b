"""The dashboard in a real browser: on recorded arms, and then on arms that really run."""

import re
from urllib.parse import quote

from playwright.sync_api import expect
from support import showcase
from support.browser import lines, settings, visit
from support.showcase import Job

MARKUP = "<img src=x onerror=alert(1)><b>%{x}"


def test_every_page_fits_a_phone_and_the_overview_keeps_its_search_in_the_url(lab, service, page):
    showcase.write_lab(lab.folder / "runs")
    showcase.load(lab)
    page.set_viewport_size({"width": 360, "height": 740})
    long_name = next(arm["name"] for arm in lab.json("status", "long-context") if len(arm["name"]) > 50)
    for path in ("/submit", "/docs", "/campaigns/long-context", f"/campaigns/long-context/arms/{long_name}", "/"):
        visit(page, service.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    first = page.get_by_role("region").first
    expect(first).to_contain_text("Next: Amend resources.gpu_type, then resume.")
    page.get_by_label("Search").press_sequentially("episodic s429")
    page.get_by_label("State").select_option("running")
    page.get_by_label("Sort").select_option("loss")
    page.reload()
    expect(page.get_by_role("table", name="Arms").get_by_role("link")).to_have_text(["M3-s429", "M4-s429", "M2-s429"])
    assert settings(page) == {"search": "episodic s429", "state": "running", "sort": "loss"}

    page.get_by_label("Search").fill("nothing like it")
    with page.expect_response("**/overview?*"):
        expect(page.get_by_text("No arm matches")).to_be_visible()
    expect(page.get_by_label("Search")).to_be_focused()
    page.goto(f"{service.url}/campaigns/nowhere")
    expect(page.get_by_role("alert")).to_contain_text("There is no campaign 'nowhere'.")
    assert "404" in page.errors.pop()


def test_curves_grey_what_was_redone_and_zoom_to_every_update(lab, service, page):
    jobs = [Job(3000, "crashed", saved=2500), Job(6000, "finished")]
    for name, rate in (("a", 1), ("b", 2)):
        showcase.write_arm(lab.folder / "runs", "c", name, jobs, 6000, params={"rate": rate, "depth": 8})
    showcase.load(lab)
    visit(page, f"{service.url}/campaigns/c/arms/a")
    redone, coarse = lines(page)
    assert (redone["updates"][0], redone["updates"][-1], len(coarse["x"]) < 1500) == (2501, 3000, True)
    assert page.locator(".plot .line").first.get_attribute("style").startswith("stroke: var(--grey)")

    page.locator(".plot").scroll_into_view_if_needed()
    box = page.locator(".plot svg svg").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.70, box["y"] + 50)
    expect(page.locator(".tip")).to_contain_text(re.compile(r"update (3,9|4,0)\d\d: "))  # 70% of the time is at 3,990
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.78, box["y"] + 50, steps=4)
    page.mouse.up()
    expect(page.locator(".plot .line")).to_have_count(2)
    first, last = (int(settings(page)[name]) for name in ("from", "to"))
    assert 3800 < first < last < 5000
    assert lines(page)[0]["updates"] == list(range(first, last + 1))
    page.locator(".plot").press("End")
    expect(page.locator(".tip")).to_contain_text(f"update {last:,}: ")

    page.get_by_label("Metric").select_option("grad_norm")
    page.get_by_label("Log scale").check()
    page.get_by_label("Smoothing").fill("80")
    page.get_by_role("button", name="Dark theme").click()
    visit(page, page.url)
    raw, smooth = (max(line["y"][50:]) - min(line["y"][50:]) for line in lines(page))
    assert (page.evaluate("document.querySelector('.plot').figure.panels[1].log"), smooth < raw / 3) == (True, True)
    expect(page.locator(".plot .title")).to_have_text(["grad_norm", "learning rate"])
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")

    visit(page, f"{service.url}/campaigns/c")
    expect(page.get_by_role("table", name="Arms").get_by_role("columnheader")).to_contain_text(
        ["Arm", "State", "rate", "Update"]
    )
    colours = {line["name"]: line["colour"] for line in lines(page, 0)}
    page.get_by_label("Draw a").press("Space")
    expect(page.locator(".plot .line")).to_have_count(1)
    page.get_by_label("Search").fill("c/a")
    expect(page.get_by_label("Draw b")).to_have_count(0)
    page.get_by_label("Draw a").press("Space")
    expect(page.locator(".plot .line")).to_have_count(2)
    assert {line["name"]: line["colour"] for line in lines(page, 0)} == colours
    assert sorted(settings(page)["arms"].split("/")) == ["a", "b"]


def test_names_params_metrics_and_logs_stay_text(lab, service, page):
    job = Job(3, "crashed", reason=MARKUP, log=(MARKUP,), fatal=True)
    showcase.write_arm(
        lab.folder / "runs", MARKUP, MARKUP, [job], params={MARKUP: MARKUP}, metrics=lambda n: {MARKUP: n}
    )
    showcase.load(lab)

    for path in ("/", f"/campaigns/{quote(MARKUP)}", f"/campaigns/{quote(MARKUP)}/arms/{quote(MARKUP)}"):
        visit(page, service.url + path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
    expect(page.get_by_role("log")).to_contain_text(MARKUP)
    expect(page.locator(".plot .title")).to_have_text(MARKUP)
