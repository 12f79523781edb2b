"""For a release of a framework in which a private name has moved: its adapter steps back, and the observer follows."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from typing import Any

from trainonce.hooks.briefing import briefing, tell


def missing_from(owner: Any, names: Iterable[str]) -> str | None:
    """The first of these dotted names that it lacks."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            return name
    return None


def step_back(package: str, missing: str) -> str | None:
    """Return what the script is to resume from, by the framework's own means."""
    from trainonce.hooks.observer import adapter

    say_so(package, missing)
    adapter.stand_in()
    return brief.start if (brief := briefing()) else None


def say_so(package: str, missing: str) -> None:
    tell(
        f"{_release(package)} has no {missing}, so the hook has stepped back, and the script is only observed: it is "
        "stopped after one of its own saves, and resumes as exactly as it does by itself."
    )


def note_moved(module: str, error: AttributeError) -> None:
    tell(f"trainonce cannot follow this release of {module.partition('.')[0]}, and leaves it as it is: {error}.")


def _release(package: str) -> str:
    return f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
