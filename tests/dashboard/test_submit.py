"""The Submit page, and the examples on the API page."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect
from support.browser import confirm, visit

TEXT = "campaign: c\ncluster: local\ncommand: echo {{seed}}\nseeds: [1, 2]\narms:\n  a: {until: soon}\n"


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

    page.get_by_label("If a recorded arm differs").select_option("list")
    page.get_by_label("Reason to accept").fill("a slip of the finger")
    expect(page.get_by_label("If a recorded arm differs")).to_have_value("accept")
    page.get_by_role("button", name="Show the plan").click()
    expect(page.get_by_role("region", name="The plan")).to_contain_text("echo mended")
    assert lab.events("amend") == []
    page.get_by_role("button", name="Apply to 1 arm").click()
    page.get_by_role("link", name="a", exact=True).click()
    confirm(page, "Resume")

    expect(page.get_by_role("log")).to_contain_text("mended")
    expect(page.get_by_role("table", name="Events")).to_contain_text("a slip of the finger")


def test_pasted_text_has_its_errors_pointed_at_and_lasts_until_signing_out(lab, service, page):
    visit(page, f"{service.url}/submit")
    text = page.get_by_label("Campaign text")
    page.get_by_label("A file on the service's host").press("ArrowDown")
    page.keyboard.press("Tab")
    page.keyboard.insert_text(TEXT)
    page.keyboard.press("Tab")
    page.keyboard.insert_text(str(lab.file))
    page.get_by_label("Hold").press("Space")
    page.reload()
    page.get_by_role("button", name="Show the plan").press("Enter")

    expect(page.get_by_role("alert")).to_contain_text("until: must be a whole number")
    expect(page.locator(".numbers .wrong")).to_have_text("6")
    assert "422" in page.errors.pop()
    page.get_by_role("button", name="Line 6").press("Enter")
    page.keyboard.insert_text("  a: {resources: {gpus: 2, time: 3h}}")
    expect(text).to_have_value(TEXT.replace("until: soon", "resources: {gpus: 2, time: 3h}"))
    page.get_by_role("button", name="Show the plan").press("Enter")
    expect(page.get_by_role("definition")).to_have_text(["seed: 1, 2", "12.0, for one job of each new arm"])
    page.get_by_role("button", name="Record 2 arms").press("Enter")
    done = page.get_by_role("region", name="Submitted 2 arms")
    expect(done).to_contain_text("2 held")
    expect(done.get_by_role("link").first).to_have_attribute("href", "/campaigns/c/arms/a-s1")

    page.get_by_role("button", name="Sign out").press("Enter")
    page.wait_for_url("**/sign-in")
    assert page.evaluate("sessionStorage.length") == 0


def test_text_that_is_pasted_as_the_path_is_taken_as_text(service, page):
    visit(page, f"{service.url}/submit")
    page.context.grant_permissions(["clipboard-write"])
    page.evaluate("(text) => navigator.clipboard.writeText(text)", TEXT)
    page.get_by_label("Campaign file").press("Control+v")
    expect(page.get_by_label("Campaign text")).to_have_value(TEXT)
    expect(page.get_by_label("Campaign text")).to_be_focused()


@pytest.mark.parametrize("arrives", [True, False], ids=["the reply is lost", "the request is lost"])
def test_without_a_reply_the_page_finds_out_what_became_of_the_submit(lab, service, page, arrives):
    def lose(route):
        if arrives and route.request.post_data_json.get("confirm"):
            route.fetch()
        route.abort()

    lab.campaign(command="true")
    visit(page, f"{service.url}/submit")
    page.get_by_label("Campaign file").fill(str(lab.file))
    page.get_by_label("Hold").check()
    page.get_by_role("button", name="Show the plan").click()
    record = page.get_by_role("button", name="Record 1 arm")
    record.wait_for()
    page.route("**/api/v1/campaigns", lose)
    record.click()
    expect(page.get_by_role("heading", name="It is not known whether that was submitted")).to_be_visible()
    page.reload()
    page.unroute("**/api/v1/campaigns")

    if not arrives:
        expect(page.get_by_role("heading", name="That has not been submitted so far")).to_be_visible()
        assert lab.json("status") == []
        record.click()
    expect(page.get_by_role("region", name="Submitted 1 arm")).to_contain_text("1 held")
    page.errors[:] = [error for error in page.errors if "net::ERR_" not in error]


def test_every_example_on_the_api_page_is_copied_and_runs(lab, service, page):
    lab.write(
        "campaign.yaml",
        json.dumps({"campaign": "c", "cluster": "local", "command": "echo an error", "arms": {"a": {}}}),
    )
    token = lab.write("../token.txt", lab.cli("token", "create", "me", "--write").out)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit(page, f"{service.url}/docs")
    examples = page.locator(".example")
    untried = {each.get_attribute("aria-label") for each in examples.all()}

    def copy(title):
        untried.remove(title)
        example = page.get_by_role("group", name=title, exact=True)
        example.get_by_role("button").press("Enter")
        expect(example.get_by_role("status")).to_have_text("Copied")
        return page.evaluate("navigator.clipboard.readText()")

    variables = copy("Set these first, in bash").replace("/home/me/project", str(lab.project))
    variables = variables.replace("my-campaign", "c").replace("my-arm", "a")

    def start(title):
        command = ["bash", "-c", f"{variables}\nexec {copy(title)}"]
        with token.open() as typed:
            return subprocess.Popen(command, stdin=typed, stdout=subprocess.PIPE, text=True)

    def run(title):
        return start(title).communicate()[0]

    assert json.loads(run("Plan a file, and queue nothing"))["dry_run"]
    assert json.loads(run("Submit a file"))["arms"][0]["new"]
    lab.wait()
    assert [arm["name"] for arm in json.loads(run("List a campaign's arms"))] == ["a"]
    assert json.loads(run("Show an arm"))["state"] == "completed"
    assert "completed" in run("Get a campaign's results")
    assert "update" in run("Get an arm's metrics").splitlines()[0].split(",")
    assert all("\nan error\n" in run(title) for title in ("Download an arm's log", "Search an arm's log"))

    lab.campaign(command="true", arms={"b": {}})
    lab.submit("--hold")
    variables += "\nARM=b"
    assert all(json.loads(run(f"{verb} an arm"))["changed"] for verb in ("Cancel", "Amend", "Resume"))
    with start("Follow the events") as stream:
        event = next(line for line in stream.stdout if line.startswith("data: "))
        stream.terminate()
    assert json.loads(event.removeprefix("data: "))["arm"] == "c/a"
    assert untried == set()
