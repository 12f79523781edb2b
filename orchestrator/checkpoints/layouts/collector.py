"""Keeps Python's garbage collector out of the reading of a large index."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """An index becomes many small objects that all stay alive, and each collection would walk them again for nothing.

    Only whoever paused it resumes it, so threads that overlap cannot keep it paused.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
