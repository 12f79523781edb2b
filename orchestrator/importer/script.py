"""A job script's body, once its launch line is known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.importer.findings import Findings
from orchestrator.importer.shell import Command, Span, scan, spliced
from orchestrator.importer.variables import Variables


@dataclass(frozen=True)
class Script:
    body: str
    first_line: int
    commands: list[Command]
    chosen: int
    given: Mapping[str, str]  # the variables that its job would have started with
    findings: Findings

    @property
    def launch(self) -> Command:
        return self.commands[self.chosen]

    @cached_property
    def earlier(self) -> list[Command]:
        return self.commands[: self.chosen]

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.earlier, self.given, self.findings)

    def parts(self, command: Command) -> Iterator[tuple[Span, str]]:
        """The command as it is written, and its here-document."""
        for span in filter(None, (Span(command.start, command.end), command.document)):
            yield span, self.body[span.start : span.end]

    def text(self, command: Command) -> str:
        return "\n".join(text for _, text in self.parts(command))

    def edited(self, edits: list[tuple[int, int, str]]) -> "Script":
        """The edits stay within words and add no lines, so each command keeps its place and its line."""
        if not edits:
            return self
        body = spliced(self.body, edits)
        return replace(self, body=body, commands=scan(body, self.findings, self.first_line))
