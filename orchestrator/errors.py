"""Errors that a user can act on. Each kind has its own exit status and HTTP status."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainonce.errors import TrainonceError


class BadInputError(TrainonceError):
    """The request makes no sense as it stands."""


class NotFoundError(BadInputError):
    """No arm, campaign or allocation has that name."""


class ConflictError(TrainonceError):
    """The request is well-formed, but contradicts what is on record."""


class ImpossibleError(TrainonceError):
    """The request is right, but what it needs is damaged or not there."""


class UnavailableError(TrainonceError):
    """The database or the service cannot be used just now."""


class UnreachableError(UnavailableError):
    """A cluster does not answer over SSH, which says nothing about its arms."""

    cluster: str | None = None
    cut: bool = False  # in the middle of a call, which may have been carried out


class NotInSightError(UnavailableError):
    """This host does not see an arm's records, which says nothing about the arm."""


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


class SpecError(BadInputError):
    """Everything that is wrong with a campaign file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: (problem.file, problem.line or 0))
        super().__init__("\n".join(map(str, self.problems)))


def suggest(word: str, known: Iterable[str], plural: str) -> str:
    """For the message about a name that is not known."""
    options = sorted(known)
    close = difflib.get_close_matches(word, options, n=1, cutoff=0.7)
    if close:
        return f"Did you mean {close[0]}?"
    if not options:
        return f"There are no {plural}."
    return f"The {plural} are {', '.join(options[:25])}{', ...' if len(options) > 25 else ''}."


def listed(names: Sequence[str], most: int = 8, joint: str = ", ") -> str:
    return joint.join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
