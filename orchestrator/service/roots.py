"""The roots that this installation has arms under. They are noted beside the database, so as to outlive it."""

import functools
from contextlib import suppress
from pathlib import Path

from trainonce.hashing import hash_json
from trainonce.storage import Storage


@functools.cache
def note_root(home: Path, root: Path) -> None:
    path = home / "roots" / f"{hash_json(str(root))[:16]}.json"
    with suppress(OSError):  # the home may be read-only
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            Storage().replace(path, {"root": str(root)})


def known_roots(home: Path) -> list[str]:
    return sorted(record["root"] for record in map(Storage().read, home.glob("roots/[!.]*.json")) if record)
