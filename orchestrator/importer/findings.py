"""What an import has to say about the script."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.errors import Problem, SpecError


@dataclass(frozen=True)
class ImportFinding:
    line: int | None
    kind: Literal["check", "changed", "note"]
    message: str

    def __str__(self) -> str:
        return f"{self.kind}{f', line {self.line}' if self.line else ''}: {self.message}"


@dataclass
class ImportFindings:
    file: str
    _found: list[ImportFinding] = field(default_factory=list)

    def check(self, line: int | None, message: str) -> None:
        """Only the user can tell whether the arm will train as the script did."""
        self._found.append(ImportFinding(line, "check", message))

    def changed(self, line: int | None, message: str) -> None:
        self._found.append(ImportFinding(line, "changed", message))

    def note(self, line: int | None, message: str) -> None:
        self._found.append(ImportFinding(line, "note", message))

    def refusal(self, line: int | None, message: str) -> SpecError:
        return SpecError([Problem(self.file, line, message)])

    def in_order(self) -> list[ImportFinding]:
        kinds = ("check", "changed", "note")
        return sorted(dict.fromkeys(self._found), key=lambda each: (kinds.index(each.kind), each.line or 0))
