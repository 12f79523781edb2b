"""Where everything lies in an arm directory."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class AllocationPaths:
    folder: Path

    @property
    def intent(self) -> Path:
        return self.folder / "intent.json"

    @property
    def submitted(self) -> Path:
        return self.folder / "submitted.json"

    @property
    def started(self) -> Path:
        return self.folder / "started.json"

    @property
    def outcome(self) -> Path:
        return self.folder / "outcome.json"

    @property
    def script(self) -> Path:
        return self.folder / "job.sh"

    @property
    def journal(self) -> Path:
        return self.folder / "journal.jsonl"

    @property
    def supervisor_log(self) -> Path:
        return self.folder / "supervisor.log"

    def log(self, process: int) -> Path:
        """The output of one launched process: a node's, or with `launch: rank` a rank's."""
        return self.folder / f"output-{process}.log"


@dataclass(frozen=True)
class AttemptPaths:
    folder: Path

    @property
    def contract(self) -> Path:
        return self.folder / "contract.json"

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def staging(self) -> Path:
        return self.folder / "staging"

    @property
    def quarantine(self) -> Path:
        return self.folder / "quarantine"

    @property
    def allocations(self) -> Path:
        return self.folder / "allocations"

    def work(self, code_digest: str | None) -> Path:
        """The copy of the code snapshot in which the command runs."""
        return self.folder / (f"work-{code_digest[:12]}" if code_digest else "work")

    def allocation(self, number: int) -> AllocationPaths:
        return AllocationPaths(self.allocations / f"{number:04d}")


@dataclass(frozen=True)
class ArmPaths:
    folder: Path

    @property
    def record(self) -> Path:
        return self.folder / "arm.json"

    @property
    def control(self) -> Path:
        return self.folder / "control"

    @property
    def lease(self) -> Path:
        return self.folder / "lease"

    def request(self, number: int) -> Path:
        return self.control / f"{number:06d}.json"

    def attempt(self, number: int) -> AttemptPaths:
        return AttemptPaths(self.folder / f"attempt-{number}")


def shared_folder(root: Path, kind: str, digest: str) -> Path:
    """A tree that is stored once under a root, by content, for all the arms that use it."""
    return root / ".trainonce" / kind / digest[:32]
