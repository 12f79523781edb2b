"""Where everything lies in an arm directory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class AllocationPaths:
    folder: Path

    @cached_property
    def intent(self) -> Path:
        return self.folder / "intent.json"

    @cached_property
    def submitted(self) -> Path:
        return self.folder / "submitted.json"

    @cached_property
    def unanswered(self) -> Path:
        return self.folder / "unanswered.json"

    @cached_property
    def started(self) -> Path:
        return self.folder / "started.json"

    @cached_property
    def outcome(self) -> Path:
        return self.folder / "outcome.json"

    @cached_property
    def script(self) -> Path:
        return self.folder / "job.sh"

    @cached_property
    def journal(self) -> Path:
        return self.folder / "journal.jsonl"

    @cached_property
    def curve(self) -> Path:
        return self.folder / "curve.json"

    @cached_property
    def supervisor_log(self) -> Path:
        return self.folder / "supervisor.log"

    @cached_property
    def versions(self) -> Path:
        return self.folder / "versions.json"

    @cached_property
    def leave(self) -> Path:
        """Made by `join`, to ask its supervisor to save and stop."""
        return self.folder / "leave"

    @cached_property
    def ahead(self) -> Path:
        """There while a standby waits for nodes, and not for the job ahead of it."""
        return self.folder / "ahead.json"

    @cached_property
    def ready(self) -> Path:
        """Made by a job that has started early, to ask the one ahead of it to save and leave."""
        return self.folder / "ready.json"

    @cached_property
    def metrics(self) -> Path:
        """What an evaluation's command writes."""
        return self.folder / "metrics.json"

    @cached_property
    def work(self) -> Path:
        """An evaluation's own working folder."""
        return self.folder / "work"

    def gate_report(self, node: int) -> Path:
        return self.folder / f"gate-{node}.log"

    def log(self, process: int) -> Path:
        """The output of one launched process: a node's, or with `launch: rank` a rank's."""
        return self.folder / f"output-{process}.log"


@dataclass(frozen=True)
class EvaluationPaths:
    folder: Path

    @cached_property
    def due(self) -> Path:
        return self.folder / "due.json"

    @cached_property
    def result(self) -> Path:
        return self.folder / "result.json"

    def allocation(self, number: int) -> AllocationPaths:
        return AllocationPaths(self.folder / f"{number:04d}")


@dataclass(frozen=True)
class AttemptPaths:
    folder: Path

    @cached_property
    def contract(self) -> Path:
        return self.folder / "contract.json"

    @cached_property
    def doubt(self) -> Path:
        return self.folder / "doubt.json"

    @cached_property
    def output(self) -> Path:
        return self.folder / "output"

    @cached_property
    def staging(self) -> Path:
        return self.folder / "staging"

    @cached_property
    def quarantine(self) -> Path:
        return self.folder / "quarantine"

    @cached_property
    def allocations(self) -> Path:
        return self.folder / "allocations"

    def work(self, code_digest: str | None) -> Path:
        """The copy of the code snapshot in which the command runs."""
        return self.folder / (f"work-{code_digest[:12]}" if code_digest else "work")

    def allocation(self, number: int) -> AllocationPaths:
        return AllocationPaths(self.allocations / f"{number:04d}")

    def evaluation(self, number: int) -> EvaluationPaths:
        return EvaluationPaths(self.folder / f"evaluations/{number:04d}")


@dataclass(frozen=True)
class ArmPaths:
    folder: Path

    @cached_property
    def record(self) -> Path:
        return self.folder / "arm.json"

    @cached_property
    def control(self) -> Path:
        return self.folder / "control"

    @cached_property
    def lease(self) -> Path:
        return self.folder / "lease"

    def request(self, number: int) -> Path:
        return self.control / f"{number:06d}.json"

    def attempt(self, number: int) -> AttemptPaths:
        return AttemptPaths(self.folder / f"attempt-{number}")


def rest_of(launch_script: Path) -> Path:
    """What follows the set-up and the gate, where those were run before the checkpoint was known."""
    return launch_script.with_suffix(".go.sh")


# In a cluster's copy of another machine's folder: what git lists there, and the cluster as it is known there.
SENT_LISTING, SENT_CLUSTER = ".trainonce/listing.json", ".trainonce/cluster.yaml"


def is_sent(path: str) -> bool:
    """Whether it lies in a cluster's copy of another machine's files."""
    return "/.trainonce/sent/" in path


def trash_of(folder: Path, arm_id: str) -> Path:
    """Where an arm's directory is while it is being deleted."""
    return folder.with_name(f".deleted-{arm_id}")


def shared_folder(root: Path, kind: str, digest: str) -> Path:
    """A tree that is stored once under a root, by content, for all the arms that use it."""
    return root / ".trainonce" / kind / digest[:32]
