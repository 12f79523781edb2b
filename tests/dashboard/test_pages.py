"""The dashboard in a real browser: on recorded arms."""

import csv
import re
from urllib.parse import quote

from playwright.sync_api import expect
from support import showcase
from support.browser import figure, lines, settings, visit
from support.showcase import Job

ZOOMED = "() => document.querySelector('.plot').figure.range[0] == new URLSearchParams(location.search).get('time')"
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
    page.get_by_label("State", exact=True).select_option("running")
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
    showcase.write_arm(lab.folder / "runs", "c", "a", jobs, 6000)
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

    page.get_by_label("Metric", exact=True).select_option("grad_norm")
    page.get_by_label("Log scale").check()
    page.get_by_label("Smoothing").fill("80")
    page.get_by_role("button", name="Dark theme").click()
    visit(page, page.url)
    raw, smooth = (max(line["y"][50:]) - min(line["y"][50:]) for line in lines(page))
    assert (page.evaluate("document.querySelector('.plot').figure.panels[1].log"), smooth < raw / 3) == (True, True)
    page.locator(".plot").press("End")
    real, smoothed = (line["y"][-1] for line in lines(page))
    expect(page.locator(".tip div")).to_have_text([f"update {last:,}: {real:#.4g}", f"smoothed: {smoothed:#.4g}"])
    expect(page.locator(".plot .title")).to_have_text(["grad_norm", "learning rate"])
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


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


def test_what_is_amiss_is_said_though_no_arm_has_failed(lab, service, page):
    showcase.write_trouble(lab.folder / "runs")
    showcase.load(lab)

    visit(page, service.url)
    needy = page.get_by_role("region", name="Needs attention").locator(".badge.warn")
    expect(needy).to_have_text(["completed, after failed", re.compile(r"running, silent for 1\d min")])
    expect(page.get_by_role("row", name="retrying")).to_contain_text(
        "Crashed after update 136; resumes from checkpoint 100."
    )
    page.get_by_role("link", name="retrying", exact=True).click()
    expect(page.locator(".callout")).to_contain_text(re.compile("Crashed after update 136.*RuntimeError: boom"))

    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = [(int(row["update"]), row["counts"]) for row in csv.DictReader(download.value.path().read_text().split())]
    lost, counted = (line["updates"] for line in lines(page))
    assert sorted(rows) == sorted([*((n, "false") for n in lost), *((n, "true") for n in counted)])
    assert lost[-1] == 136


def test_a_sparse_metric_has_its_marks_in_place_and_a_line_at_any_zoom(lab, service, page):
    def metrics(n):
        return {"loss": 1 / n, **({} if n % 100 else {"eval": n / 100})}

    params = {"id": 2**63 + 1}
    showcase.write_arm(lab.folder / "runs", "c", "a", [Job(340, None)], 999, 20.0, 160, 0, metrics, params=params)
    showcase.load(lab)
    arm = f"{service.url}/campaigns/c/arms/a?metric=eval"

    visit(page, f"{arm}&x=update")
    assert [(mark["x"], mark.get("y")) for mark in figure(page)["panels"][1]["marks"]] == [(160, 1.6), (320, None)]
    expect(page.get_by_role("region", name="Settings")).to_contain_text("9223372036854775809")
    visit(page, arm.replace("eval", "loss"))
    assert [mark["y"] for mark in figure(page)["panels"][1]["marks"]] == [1 / 160, 1 / 320]
    visit(page, arm)
    times = lines(page)[0]["x"]
    assert [round(mark["x"] - times[0]) for mark in figure(page)["panels"][1]["marks"]] == [60 * 20 + 18, 220 * 20 + 18]

    page.locator(".plot").scroll_into_view_if_needed()
    box = page.locator(".plot svg svg").bounding_box()
    for _ in range(4):
        before = page.evaluate("location.search")
        page.mouse.move(box["x"] + box["width"] * 0.50, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.56, box["y"] + 50)
        page.mouse.up()
        assert page.evaluate("location.search") != before
        page.wait_for_function(ZOOMED)
    visit(page, page.url)
    low, high = figure(page)["range"]
    assert lines(page)[0]["x"][0] < low < high < min(low + 1, lines(page)[0]["x"][-1])
    assert len(re.findall(r"\d\d:\d\d:\d\d\.\d", " ".join(page.locator(".plot text").all_text_contents()))) > 2


def test_all_attempts_are_drawn_and_downloaded(lab, service, page):
    lab.tally(total=3)
    lab.submit()
    lab.wait()
    lab.cli("restart", "a")
    lab.wait()

    visit(page, f"{service.url}/campaigns/c/arms/a?attempt=all")

    assert [(line["name"], line["updates"]) for line in lines(page)] == [(f"attempt {n}", [1, 2, 3]) for n in (1, 2)]
    expect(page.get_by_role("list", name="Legend")).to_have_text("attempt 1attempt 2")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader(download.value.path().read_text().split())
    assert [row["attempt"] + row["update"] for row in rows] == ["11", "12", "13", "21", "22", "23"]


def test_an_arm_that_races_shows_its_shapes_and_one_that_waits_its_start(lab, service, page):
    showcase.write_race(lab.folder / "runs")()
    showcase.write_arm(lab.folder / "runs", "c", "waits", [Job(100), Job(100, None, waited=0)], 300)
    showcase.load(lab)
    visit(page, f"{service.url}/campaigns/race/arms/a")
    shapes, jobs = (page.get_by_role("table", name=name).locator("tbody tr") for name in ("Shapes", "Allocations"))
    expect(shapes.nth(1).get_by_role("cell")).to_have_text(["partition h100", "1", "2 s", ""])
    expect(shapes.nth(2)).to_contain_text("A GPU ran out of memory.")
    expect(jobs).to_have_count(6)
    expect(jobs.nth(1)).to_contain_text("105 (in place)partition h100")

    page.get_by_label("Show 3 jobs that never started").check()
    expect(jobs).to_have_count(9)
    assert settings(page) == {"withdrawn": "1"}
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    visit(page, f"{service.url}/campaigns/c/arms/waits")
    expect(page.locator(".tile", has_text="Expected start")).to_contain_text("by its own waits")
    expect(page.locator(".tile", has_text="Time left")).to_contain_text("to finish about")
