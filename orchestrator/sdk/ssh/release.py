"""Which trainonce this is. Two checkouts may have one version number, so the sources count too."""

import functools
import hashlib
from pathlib import Path

import trainonce

PACKAGES = ("trainonce", "orchestrator", "trainer")


@functools.cache
def release() -> str:
    top, digest = Path(trainonce.__file__).parents[1], hashlib.sha256()
    for name in sorted(path.relative_to(top).as_posix() for each in PACKAGES for path in (top / each).rglob("*.py")):
        if "_bundled" not in name and "/." not in name:  # a checkout keeps one elsewhere, and a wheel lacks the other
            digest.update(f"{name}\0".encode() + (top / name).read_bytes())
    return f"{trainonce.__version__}+{digest.hexdigest()[:8]}"
