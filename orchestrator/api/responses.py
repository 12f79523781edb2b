"""Turning what went wrong into a response."""

import json

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from orchestrator.api.problems import MEDIA_TYPE, ProblemDetails


def problem(status: int, detail: str) -> Response:
    return _respond(ProblemDetails.of(status, detail))


def handle(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = problem(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        if any(detail["type"] == "json_invalid" or tuple(detail["loc"]) == ("body",) for detail in error.errors()):
            return problem(422, "The body must be a JSON object, sent as application/json.")
        return problem(422, "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()))
    return _respond(ProblemDetails.from_error(error))


def _respond(details: ProblemDetails) -> Response:
    # A message may quote input that is not valid Unicode.
    return Response(json.dumps(details.model_dump()), details.status, media_type=MEDIA_TYPE)
