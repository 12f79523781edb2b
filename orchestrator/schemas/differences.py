"""What differs between two arms."""

from typing import Literal

from pydantic import BaseModel, Field

FileChange = Literal["added", "removed", "changed", "unknown"]


class DifferingSetting(BaseModel):
    """The values are JSON in a string, so that no reader rounds a number. Secrets are masked, and digests cut short."""

    key: str
    left: str | None = Field(description="Null if it is not set.")
    right: str | None
    science: bool = Field(description="Whether it is part of what makes the experiment.")


class DifferingFile(BaseModel):
    path: str
    change: FileChange = Field(description="From left to right. It is unknown if a purge may have taken one copy.")
    diff: list[str] = Field(default_factory=list, description="The lines of a unified diff, from its first `@@` on.")
    remark: str | None = Field(default=None, description="What the diff does not show, and why.")


class CodeDifferences(BaseModel):
    same: bool = Field(description="By their digests, so it is known even where the files cannot be read.")
    files: list[DifferingFile] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


class ArmDifferences(BaseModel):
    left: str
    right: str
    settings: list[DifferingSetting]
    notes: list[str] = Field(description="On the settings.")
    code: CodeDifferences
