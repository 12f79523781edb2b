"""Comparing two arms."""

from playwright.sync_api import expect
from support.browser import settings, visit


def test_a_reader_compares_a_selection_and_a_writer_sees_the_code_too(lab, service, page):
    for name, rate in (("a", 1), ("b", 2)):
        lab.write("train.py", f"print('<b>{rate}</b>')\n")
        lab.campaign(command="python3 train.py", arms={name: {"params": {"id": 2**53 + rate}}})
        lab.submit("--hold")
    visit(page, f"{service.url}/differences?left=c/a")
    page.get_by_label("Right arm").fill("c/")
    expect(page.locator("#right-names option")).to_have_text(["c/a", "c/b"])
    page.get_by_label("Right arm").fill("c/b")
    page.keyboard.press("Enter")
    expect(page.locator("ins")).to_have_text("+print('<b>2</b>')")
    page.get_by_role("button", name="Swap").click()
    expect(page.locator("ins")).to_have_text("+print('<b>1</b>')")
    page.go_back()
    expect(page.get_by_label("Left arm")).to_have_value("c/a")
    page.get_by_label("Left arm").fill("c/nobody")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("c/nobody")
    assert "404" in page.errors.pop()

    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill(lab.cli("token", "create", "guest").out)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Overview").click()
    for name in ("b", "a"):
        page.get_by_label(f"Select c/{name}").check()
    expect(page.get_by_role("group", name="Selection").get_by_role("button")).to_have_text(["Clear"])
    page.get_by_role("link", name="Compare").click()

    row = page.get_by_role("row").filter(has_text="params.id")
    expect(row.locator("code")).to_have_text(["9007199254740994", "9007199254740993"])
    expect(page.get_by_role("region", name="Code")).to_contain_text("only a write token is shown its text")
    assert settings(page) == {"left": "c/b", "right": "c/a"}
    page.errors[:] = [error for error in page.errors if "401" not in error]  # a poll may cross the sign-out
