"""Holds a script that was started while its checkpoint was still being verified, as soon as it could do harm.

That is when it opens a file of the checkpoint, saves anything, or makes an optimizer.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from trainonce.channel import ADDRESS_VARIABLE, Channel, ChannelClosedError
from trainonce.hooks.briefing import Briefing

ROLE = "held"
_guard: _GuardedOpen | None = None  # until the verdict is known


class _GuardedOpen:
    """Not a function, which would become a method of a class that holds it."""

    def __init__(self, original: Callable[..., Any], checkpoint: Path, brief: Briefing) -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self._checkpoint = checkpoint
        self._places = brief.places
        self._folder = Path(os.path.realpath(checkpoint if checkpoint.is_dir() else checkpoint.parent))

    def __call__(self, file: Any, *arguments: Any, **options: Any) -> Any:
        if _guard and isinstance(file, (str, bytes, os.PathLike)) and self._covers(os.fsdecode(file)):
            await_the_verdict()
        return self.original(file, *arguments, **options)

    def _covers(self, path: str) -> bool:
        """Our copy may be a link to the script's own file. A single file may have companions beside it."""
        copy = self._checkpoint / self._places.name_of(path)
        return self._folder in Path(os.path.realpath(path)).parents or os.path.exists(copy)

    def __reduce__(self) -> str:
        return "open"


def guard(brief: Briefing) -> None:
    global _guard
    if brief.unverified and brief.checkpoint:
        builtins.open = io.open = _guard = _GuardedOpen(builtins.open, Path(brief.checkpoint), brief)


def await_the_verdict() -> None:
    """Unlike all else of the observer's, this does not let the script go on without an answer."""
    global _guard
    if (guarded := _guard) is None:
        return
    try:
        with closing(Channel.connect(os.environ[ADDRESS_VARIABLE], ROLE)) as channel:
            if not channel.receive()["cleared"]:
                print("trainonce: Waiting until the checkpoint has been verified.", file=sys.stderr)
                channel.receive()
    except ChannelClosedError as error:
        sys.exit(f"trainonce: The checkpoint has not been verified. {error}")
    _guard = None
    if vars(builtins)["open"] is guarded:  # or else something has wrapped it since
        builtins.open = io.open = guarded.original
