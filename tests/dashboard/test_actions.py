"""Acting on arms from the pages."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import campaigns, showcase
from support.browser import confirm, visit

COUNTED = "document.querySelector('.plot').figure.panels[1].lines.at(-1).updates"


def press(page, name):
    """Of the open dialog, if there is one."""
    page.locator("dialog[open], main:not(:has(~ dialog[open]))").get_by_role("button", name=name, exact=True).click()


def more(page, verb, whose="a"):
    press(page, f"More for {whose}")
    press(page, f"{verb} {whose}")
    return page.get_by_role("dialog")


def box(page, name):
    return page.get_by_role("dialog").get_by_role("textbox", name=re.compile(f"^{name}"))


def forgive(page, *signs):
    """The browser logs every refusal."""
    page.errors[:] = [error for error in page.errors if not any(sign in error for sign in signs)]


def enter(page, role, name):
    """Tab to it, and press Enter."""
    target = page.get_by_role(role, name=name, exact=True).first
    expect(target).to_be_visible()
    for _ in range(100):
        if target.evaluate("(node) => node === document.activeElement"):
            return page.keyboard.press("Enter")
        behind = target.evaluate("(node) => document.activeElement.compareDocumentPosition(node) & 2")
        page.keyboard.press("Shift+Tab" if behind else "Tab")
    raise AssertionError(f"Tab never reaches {name}")


def test_an_arm_is_followed_through_a_boundary_cancelled_resumed_and_amended(lab, service, page):
    expect(page.get_by_text("No arms yet")).to_be_visible()
    lab.tally(total=10**6, pace=0.2, resources={"time": "4s"})
    lab.submit()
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

    press(page, "Amend a")
    box(page, "Changes").fill("untill=5")
    press(page, "Amend the arm")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Did you mean until?")
    assert "422" in page.errors.pop()
    box(page, "Changes").fill(f"until={stopped + 5}")
    press(page, "Amend the arm")
    confirm(page, "Resume")

    expect(page.locator("#state")).to_have_text("completed")
    expect(page.get_by_role("table", name="Events")).to_contain_text("Resumed by owner.")
    page.wait_for_function(f"() => {COUNTED}.at(-1) === {stopped + 5}")
    assert page.evaluate(COUNTED) == lab.trained() == list(range(1, stopped + 6))


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_the_keyboard_alone_cancels_amends_and_resumes_on_slurm(database_url, slurm, lab, service, page):
    lab.tally(total=10**6, pace=0.1)
    lab.submit()
    enter(page, "link", "a")
    lab.await_training()

    enter(page, "button", "Cancel a")
    enter(page, "button", "Cancel the arm")
    expect(page.locator("#state")).to_have_text("cancelled")
    last = lab.show()["update"] + 3
    enter(page, "button", "Amend a")
    page.keyboard.type(f"until={last}")
    enter(page, "button", "Amend the arm")
    expect(page.get_by_role("button", name="Amend a", exact=True)).to_be_focused()
    enter(page, "button", "More for a")
    enter(page, "button", "Tag a")
    page.keyboard.type("kept\n")
    expect(page.get_by_role("dialog")).to_have_count(0)
    enter(page, "button", "Resume a")
    enter(page, "button", "Resume the arm")

    expect(page.locator("#state")).to_have_text("completed")
    shown = lab.show()
    assert (lab.trained(), shown["tags"], shown["cluster"]) == (list(range(1, last + 1)), ["kept"], "slurm")
    assert not (lab.home / "trainonce.db").exists()
    lab.assert_weights(last)


@pytest.mark.processes
def test_checkpoints_are_verified_branched_from_and_rolled_back_to(lab, service, page):
    campaigns.write(lab, until=6, checkpoints={"every": 2, "keep": 5})
    lab.submit()
    Path(lab.wait()["output"], "checkpoint-2", "model.safetensors").unlink()
    visit(page, f"{service.url}/campaigns/c/arms/a")
    dialog = more(page, "Verify")
    press(page, "Verify the arm")
    expect(dialog.locator("tbody .badge")).to_have_text(["valid", "valid", "invalid"])
    press(page, "Close")

    press(page, "Branch from update 4")
    box(page, "Name").fill("b")
    box(page, "Changes").fill("params.decay=5")
    press(page, "Show what will happen")
    expect(dialog).to_contain_text("Differs from c/a: params.decay: 1000 -> 5")
    press(page, "Branch the arm")
    expect(page.get_by_role("link", name="Open b")).to_be_visible()

    more(page, "Roll back")
    dialog.get_by_role("combobox").select_option("4")
    box(page, "Changes").fill("params.decay=5")
    press(page, "Show what will happen")
    expect(dialog.get_by_role("alert")).to_contain_text("only with a “Reason to accept”")
    box(page, "Reason to accept").fill("A spike.")
    press(page, "Show what will happen")
    expect(dialog).to_contain_text("It sets aside 1 later checkpoint.")
    assert lab.events("rollback") == []
    press(page, "Roll back the arm")
    expect(dialog).to_have_count(0)

    lab.cli("wait", "c")
    assert (campaigns.trained(lab, "b"), campaigns.trained(lab)) == ([5, 6], [1, 2, 3, 4, 5, 6, 5, 6])
    assert campaigns.weight(lab, "b") == campaigns.weight(lab)
    forgive(page, "409")


@pytest.mark.processes
def test_a_failure_is_restarted_dismissed_noted_renamed_and_deleted(lab, service, page, monkeypatch):
    monkeypatch.setenv("ONLY_IN_THIS_SHELL", "1")
    arms = {"a": {"params": {"x": 1}}, "twin": {"params": {"x": 2}}}
    lab.campaign(command="false {{params.x}}", policy={"max_failures": 1}, arms=arms)
    lab.submit("--hold")
    lab.cli("resume", "a")
    needs = page.get_by_role("region", name="Needs attention")
    dialog = more(page, "Restart")
    box(page, "Changes").fill("params.x=2")
    press(page, "Show what will happen")
    expect(box(page, "Reason for a duplicate")).to_be_hidden()
    press(page, "Restart the arm")
    expect(box(page, "Reason for a duplicate")).to_be_focused()
    page.keyboard.type("Once more.\n")
    press(page, "Restart the arm")
    expect(dialog).to_have_count(0)
    assert len(lab.wait("failed")["attempts"]) == 2

    press(page, "Amend a")
    page.get_by_label("Record the service's environment").check()
    press(page, "Show what will happen")
    press(page, "Amend the arm")
    expect(page.locator("#said")).to_contain_text(re.compile("recorded another environment: .*ONLY_IN_THIS_SHELL"))

    confirm(page, "Archive")
    expect(needs).to_have_count(0)
    visit(page, f"{service.url}/campaigns/c/arms/a")
    confirm(page, "Unarchive")
    more(page, "Annotate")
    box(page, "Note").fill("It never starts.")
    press(page, "Annotate the arm")
    expect(dialog).to_have_count(0)
    more(page, "Rename")
    page.keyboard.type("z\n")
    expect(page.get_by_role("heading", level=1)).to_have_text("z")
    shown = lab.show("z")
    assert (shown["archived"], shown["note"]) == (False, "It never starts.")

    more(page, "Delete", "z")
    expect(dialog).to_contain_text(re.compile(r"Frees [\d.]+ [kM]B"))
    assert Path(shown["directory"]).exists()
    press(page, "Delete the arm")
    expect(page).to_have_url(f"{service.url}/campaigns/c")
    expect(page.locator("#said")).to_contain_text("Deleted c/z")
    assert list(campaigns.states(lab)) == ["twin"]
    forgive(page, "409", "404")  # a poll may cross the rename or the deletion


def test_a_selection_names_what_is_unseen_and_reports_on_each_arm(lab, service, page):
    arms = {name: {"seed": seed} for seed, name in enumerate(("full", "lost", "plain", "unseen", "spared"))}
    lab.campaign(command="true", arms=arms)
    lab.submit("--hold")
    lab.cli("amend", "full", "--set", f"tags={[f't{number}' for number in range(100)]}")
    page.get_by_label("Select all listed arms").check()
    page.get_by_label("Select c/spared").uncheck()
    lab.cli("cancel", "unseen")
    lab.cli("archive", "unseen")
    expect(page.get_by_role("group", name="Selection")).to_contain_text("4 selected, 1 not listed here")

    page.route("**/lost/labels", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Tag the selection")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("Selected, but not listed now:c/unseen")
    page.keyboard.type("x, y\n")
    expect(dialog).to_contain_text("2 done, 1 refused, 1 with no reply")
    expect(dialog.get_by_role("listitem").filter(has_text="c/lost")).to_contain_text("may or may not have been done")
    press(page, "Tag 2 arms")
    expect(dialog).to_contain_text("2 done, 1 unchanged, 1 refused")
    assert set(campaigns.states(lab, "--archived", "--tag", "y")) == {"lost", "plain", "unseen"}
    press(page, "Close")

    lab.cli("delete", "plain", "--yes")
    lab.campaign(command="true", arms={"plain-s9": {"seed": 9}})  # which now answers to that name
    lab.submit("--hold")
    more(page, "Delete", "the selection")
    expect(dialog.get_by_role("listitem").filter(has_text="c/plain")).to_contain_text("no longer there")
    press(page, "Delete 3 arms")
    expect(dialog).to_contain_text("3 done, 1 left out")
    assert set(campaigns.states(lab, "--archived")) == {"spared", "plain-s9"}
    forgive(page, "422", "net::ERR_FAILED")


def test_a_selection_is_offered_the_checkpoints_that_all_have_and_the_trainer_may_skip(lab, service, page):
    trainer = {"command": None, "trainer": {"data": "/text.txt", "schedule": {"updates": 90}}}
    for name, last in (("a", 35), ("b", 45)):
        showcase.write_arm(lab.folder / "runs", "c", name, [showcase.Job(last, None)], 90, every=10, **trainer)
    showcase.load(lab)
    page.get_by_label("Select c/a").check()
    page.get_by_label("Select c/b").check()
    dialog = more(page, "Roll back", "the selection")
    expect(dialog.get_by_role("option")).to_have_text(["Update 30"])
    expect(dialog.get_by_role("alert")).to_have_count(2)  # they are another user's

    box(page, "Skip the batches").fill("31-33")
    with page.expect_request("**/b/rollback") as sent:
        press(page, "Show what will happen")
    assert {"to": 30, "skip": "31-33", "dry_run": True}.items() <= sent.value.post_data_json.items()
    expect(dialog.get_by_role("alert")).to_have_count(2)
    forgive(page, "409")


def test_tab_passes_the_chart_and_reaches_a_checkpoints_verbs(lab, service, page):
    showcase.write_arm(lab.folder / "runs", "c", "a", [showcase.Job(35, None)], 90, every=10)
    showcase.load(lab)
    visit(page, f"{service.url}/campaigns/c/arms/a")
    enter(page, "button", "Branch from update 20")
    expect(page.get_by_role("dialog").get_by_role("combobox")).to_have_value("20")
