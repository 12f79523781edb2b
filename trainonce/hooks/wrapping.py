"""Wraps one object's method for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[[], Any]


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> Iterator[None]:
    """`wrapper` gets the original method with its arguments bound."""
    original, own = getattr(owner, name), name in vars(owner)

    @functools.wraps(original)  # the Trainer reads some of these signatures
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, *arguments, **options))

    setattr(owner, name, method)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
