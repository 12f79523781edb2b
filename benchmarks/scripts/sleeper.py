"""Updates that sleep for a second, as if for a GPU, and a checkpoint of a few bytes."""

import time
from pathlib import Path

from loops import loop


def save(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "state").write_text("state")


loop(lambda: time.sleep(1), save, lambda folder: (folder / "state").read_text())
