"""The manual's pages, by their path below docs/."""

import os
import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DOCS = CHECKOUT / "docs"
PAGES = {os.path.relpath(path, DOCS): path.read_text() for path in (CHECKOUT / "README.md", *DOCS.rglob("*.md"))}
README = "../README.md"


def blocks(language, *pages):
    """The code blocks of those pages, or of all."""
    text = "".join(PAGES[page] for page in pages or PAGES)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
