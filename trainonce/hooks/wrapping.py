"""Wraps a function for good, or one object's method for a while."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

Call = Callable[[], Any]


def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> Any:
    """`wrapper` gets the original with its arguments bound. Returns what has taken its place."""
    original = getattr(owner, name)

    @functools.wraps(original)  # the Trainer reads some of these signatures
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, *arguments, **options))

    setattr(owner, name, method)
    return method


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> Iterator[None]:
    original, own = getattr(owner, name), name in vars(owner)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def after(first: Callable[[], object]) -> Callable[[Call], Any]:
    """A wrapper under which the original runs after that."""

    def wrapper(call: Call) -> Any:
        first()
        return call()

    return wrapper


def written_by_the_user(kind: type, libraries: tuple[str, ...]) -> list[type]:
    """That class and its ancestors, but for those of the libraries."""
    known = (*libraries, "builtins", "abc", "typing", "torch")
    return [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in known]


def names_in(kind: type) -> set[str]:
    """What a class's own methods are called, the names that they use, and the single words among their texts."""
    members = (getattr(each, "fget", getattr(each, "__func__", each)) for each in vars(kind).values())
    functions = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    codes = [each.__code__ for each in functions if inspect.isfunction(each)]
    names: set[str] = set()
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        names.update([code.co_name, *code.co_names])
        names.update(each for each in code.co_consts if isinstance(each, str) and " " not in each)
    return names


def mentions(kinds: Iterable[type], words: re.Pattern[str]) -> str | None:
    """The name of the first class that has such a name in its code."""
    return next((kind.__name__ for kind in kinds if any(map(words.search, names_in(kind)))), None)
