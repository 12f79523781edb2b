"""What a check comes to."""

from typing import Literal

from pydantic import BaseModel, Field


class CheckResult(BaseModel):
    check: str
    status: Literal["ok", "warning", "problem"]
    message: str
    fix: str | None = None
    arms: list[str] = Field(default_factory=list, description="Those that it concerns, unless that is all.")


def ok(check: str, message: str) -> CheckResult:
    return CheckResult(check=check, status="ok", message=message)


def warning(check: str, message: str, fix: str) -> CheckResult:
    return CheckResult(check=check, status="warning", message=message, fix=fix)


def problem(check: str, message: str, fix: str) -> CheckResult:
    return CheckResult(check=check, status="problem", message=message, fix=fix)
