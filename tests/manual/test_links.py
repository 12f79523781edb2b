"""Every mention of a page leads to one, and the README leads to every page."""

import os
import re
import subprocess

from manual.pages import CHECKOUT, DOCS, PAGES, README


def links(text):
    return re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text)


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading():
    broken = []
    for page in (CHECKOUT / "CHANGELOG.md", *(DOCS / name for name in PAGES)):
        for file, anchor in links(page.read_text()):
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {os.path.relpath(file, "docs") for file, _ in links(PAGES[README]) if file}
    assert sorted(PAGES.keys() - listed) == [README]


def test_every_page_that_the_code_or_an_example_names_exists():
    named = subprocess.check_output(["git", "grep", "-hoE", r"\bdocs/[a-z/-]+\.md"], cwd=CHECKOUT, text=True)
    assert sorted({name for name in named.split() if not (CHECKOUT / name).exists()}) == []
