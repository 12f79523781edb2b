"""Where a chunk starts from: the checks before any command runs, and setting aside what failed them."""

from pathlib import Path

from orchestrator.job.directory import ArmDirectory
from orchestrator.rules.history import History
from orchestrator.spec.inputs import digest_input
from trainonce.checkpoints import Checkpoints, Choice
from trainonce.contract import SCIENCE, Contract
from trainonce.coordinator import Recorder
from trainonce.errors import ContractError


class Preflight:
    def __init__(self, directory: ArmDirectory, history: History, checkpoints: Checkpoints, record: Recorder) -> None:
        self._directory = directory
        self._history = history
        self._checkpoints = checkpoints
        self._record = record

    def check(self) -> tuple[Choice, Contract]:
        """Changes no checkpoint. Raises ContractError to refuse, and OSError for what cannot be read."""
        spec = self._history.spec
        warn = self._warn if spec.policy.on_mismatch == "warn" else None
        for name, source in spec.all_inputs().items():
            if (found := digest_input(source)) != (recorded := spec.science["inputs"][name]):
                change = (
                    f"The input {name} ({source.path}) has changed since the arm was submitted: "
                    f"its digest was {recorded[:12]} and is now {found[:12]}."
                )
                if warn is None:
                    raise ContractError(f"{change} Put it back and resume, or restart.")
                warn(change)
        self._directory.storage.make_folder(self._checkpoints.output)
        choice = self._checkpoints.choose()
        if choice.seal is None:
            self._refuse_to_start_over(choice)
        contract = Contract(choice.seal.contract if choice.seal else {}, warn)
        contract.declare({SCIENCE: spec.digest})
        return choice, contract

    def commit(self, choice: Choice) -> None:
        """For when every node has passed the gate: only now is anything moved."""
        for update, problems in choice.rejected.items():
            self._reject(update, problems, self._checkpoints.quarantine(update))
        if choice.seal is None:
            self._record("fresh", "Starting from update 1.")
            return
        endings = (allocation.ending for allocation in reversed(self._history.allocations))
        newest = max([*choice.rejected, next((ending.sealed for ending in endings if ending and ending.sealed), 0)])
        if newest > choice.update:
            message = f"Fell back to checkpoint-{choice.update}. Updates up to {newest} will be trained again."
            self._record("fell_back", message, update=choice.update)
        message = f"Resuming from checkpoint-{choice.update}."
        self._record("resumed", message, update=choice.update, path=str(choice.folder), size=choice.seal.size)

    def _refuse_to_start_over(self, choice: Choice) -> None:
        for update, problems in choice.rejected.items():
            self._reject(update, problems, None)
        # Journals too: a job on a lost node can save after its outcome was written for it.
        journals = (self._directory.sealed_by(a.number) for a in self._history.allocations if a.started)
        sealed = self._history.sealed or next(filter(None, journals), None)
        if choice.rejected:
            cause = f"No checkpoint is valid ({choice.describe_rejected()})"
        elif sealed:
            cause = f"Update {sealed} was saved, yet no checkpoint is there now"
        else:
            return
        raise ContractError(f"{cause}, and the attempt will not start from zero. Restore one and resume, or restart.")

    def _reject(self, update: int, problems: list[str], moved_to: Path | None) -> None:
        was = self._checkpoints.path(update)
        message = f"{was.name} is invalid: {'; '.join(problems)}.{' It was moved to quarantine.' if moved_to else ''}"
        self._record("rejected", message, update=update, was=str(was), path=str(moved_to or was), problems=problems)

    def _warn(self, message: str) -> None:
        self._record("warning", message)
