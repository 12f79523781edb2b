"""Errors on the wire (RFC 9457), in both directions."""

from http import HTTPStatus

from pydantic import BaseModel, Field

from orchestrator.errors import (
    BadInputError,
    ConflictError,
    ImpossibleError,
    NotFoundError,
    Problem,
    SpecError,
    UnavailableError,
)
from trainonce.errors import TrainonceError

MEDIA_TYPE = "application/problem+json"
_STATUS: dict[type[TrainonceError], int] = {
    NotFoundError: 404,
    ConflictError: 409,
    BadInputError: 422,
    ImpossibleError: 424,
    UnavailableError: 503,
}


class ProblemDetails(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    problems: list[Problem] = Field(default_factory=list, description="For a bad spec: file, line and cause.")
    rejected: dict[str, str] = Field(default_factory=dict, description="For a bad query: the values, by parameter.")

    @classmethod
    def of(cls, status: int, detail: str) -> "ProblemDetails":
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail)

    @classmethod
    def from_error(cls, error: Exception) -> "ProblemDetails":
        """What is left (damaged records, a failing disk) is the state of the service's storage."""
        details = cls.of(next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 503), str(error))
        details.problems = error.problems if isinstance(error, SpecError) else []
        return details

    def to_error(self) -> TrainonceError:
        if self.problems:
            return SpecError(self.problems)
        return next((kind for kind, code in _STATUS.items() if code == self.status), UnavailableError)(self.detail)
