"""Errors that a user can act on. Each kind has its own exit status and HTTP status."""

from collections.abc import Iterable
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
